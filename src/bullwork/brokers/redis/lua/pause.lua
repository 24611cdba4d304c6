-- keys: wait paused meta-paused meta bw:lines bw:fair
-- Pauses or resumes as Bull does: workers stop because `wait` is gone.
-- Input: base, paused. Returns 1 if it has yet to finish, and must be run again.
local base, paused = unpack(input)

local from, to = base .. 'paused', base .. 'wait'
if paused then from, to = to, from end
write_even_if_full()

local function fold(source, target)
  for _ = 1, 10000 do
    if not call('RPOPLPUSH', source, target) then return true end
  end
end

if call('EXISTS', from) == 1 then
  -- Both lists exist if Bull 3 retried a job during a pause, and a rename would drop one. Fold the shorter
  -- into the longer.
  if call('LLEN', from) < call('LLEN', to) then
    if not fold(from, to) then return 1 end
  else
    if not fold(to, from) then return 1 end
    call('RENAME', from, to)
  end
end
if paused then
  call('SET', base .. 'meta-paused', '1')
  call('HSET', base .. 'meta', 'paused', '1')
else
  call('DEL', base .. 'meta-paused')
  call('HDEL', base .. 'meta', 'paused')
  -- Idle workers ignored the lines that became due during the pause, and the jobs with a fair key.
  if call('EXISTS', base .. 'bw:lines', base .. 'bw:fair') > 0 then publish(base .. 'delayed', digits(now())) end
end
local word = paused and 'paused' or 'resumed'
publish(base .. word, word)
