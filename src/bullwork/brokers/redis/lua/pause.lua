-- Pauses or resumes as Bull does: workers stop because `wait` is gone. Input: base, paused.
local base, paused = unpack(input)

local from, to = base .. 'paused', base .. 'wait'
if paused then from, to = to, from end
call('DEL', base .. 'meta-paused') -- A delete first, so that this works at maxmemory.
if call('EXISTS', from) == 1 then
  -- Both lists exist if Bull 3 retried a job during a pause, and a rename would drop one. Fold the shorter
  -- into the longer.
  if call('LLEN', from) < call('LLEN', to) then
    while call('RPOPLPUSH', from, to) do end
  else
    while call('RPOPLPUSH', to, from) do end
    call('RENAME', from, to)
  end
end
if paused then
  call('SET', base .. 'meta-paused', '1')
  call('HSET', base .. 'meta', 'paused', '1')
else
  call('HDEL', base .. 'meta', 'paused')
end
local word = paused and 'paused' or 'resumed'
publish(base .. word, word)
