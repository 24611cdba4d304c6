-- needs: ready lease recovery
-- keys: wait paused meta-paused priority active stalled bw:suspects
-- Looks through one slice of `active` for jobs without a lock, and takes back those that were already seen so.
-- Input: base, offset, grace, and the longer grace for a job that we did not claim: a Bull worker takes a
--   job first and locks it in a second step.
-- Returns the next offset, or -1 after the last slice, and how many jobs are under suspicion.
local base, offset, grace, foreign_grace = unpack(input)
local suspects = base .. 'bw:suspects'

local ids = active_slice(base, offset)
local lapsed, watching = {}, 0
if #ids > 0 then
  local locks = locks_of(base, ids)
  for index, id in ipairs(ids) do
    if not locks[index] then
      -- Having been seen without a lock counts only for the same delivery of the job.
      local job = fields(base .. id, 'processedOn', 'stalledCounter')
      local delivery = (job[1] or '') .. '/' .. (job[2] or '')
      local since, seen = string.match(call('HGET', suspects, id) or '', '^(%d+) (.*)$')
      if seen == delivery and since + (claimed_by(base, id) and grace or foreign_grace) <= now() then
        lapsed[#lapsed + 1] = index
      else
        watching = watching + 1
        if seen ~= delivery then
          write_even_if_full()
          call('HSET', suspects, id, digits(now()) .. ' ' .. delivery)
        end
      end
    end
  end
  redeliver(base, offset, ids, lapsed)
end
if watching > 0 then call('PEXPIRE', suspects, foreign_grace + 600000) end
if offset == 0 and #ids < 500 and watching == 0 then call('DEL', suspects) end
return {#ids == 500 and offset + 500 - #lapsed or -1, watching}
