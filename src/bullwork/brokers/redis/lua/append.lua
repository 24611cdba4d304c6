-- needs: lease
-- needs on demand: ready
-- keys: wait paused meta-paused priority active delayed bw:retry
-- Adds entries to jobs' histories. brokers/contracts/histories.py has the rules.
-- A history is in its job's hash, so that it goes with the job even if Node deletes that: `bw:entries` is its length,
-- `bw:e:<place>` each value from 1 on, and `bw:k:<key>` marks each key.
-- Input: base, appends (id, key, value, token, wakes and limit or false of each, in one flat list).
-- Returns for each the history's length, or a refusal.
local base, appends = unpack(input)
local MISSING, NOT_OWNER, FINISHED, FULL = -1, -2, -3, -4

-- Entries with a token come from running jobs, which must be able to finish.
if appends[4] ~= '' then write_even_if_full() end

local woken = {}

local function append(id, name, value, token, wakes, limit)
  local key = base .. id
  local job = fields(key, 'timestamp', 'bw:entries', 'bw:k:' .. name, 'finishedOn', 'bw:wait', 'stalledCounter')
  local length = tonumber(job[2]) or 0
  if not job[1] and not is_job(key) then return MISSING end
  if token ~= '' and not owns(base, id, token, call('GET', key .. ':lock')) then return NOT_OWNER end
  if job[3] then return length end
  if job[4] then return FINISHED end
  if limit and length >= limit then return FULL end
  local place = digits(length + 1)
  call('HSET', key, 'bw:entries', place, 'bw:e:' .. place, value, 'bw:k:' .. name, '')
  if token ~= '' and job[6] then
    -- `bw:by` has the stall count in it. See lease.lua.
    call('HDEL', key, 'stalledCounter')
    call('HSET', key, 'bw:by', token)
  end
  if wakes ~= '' and string.sub(job[5] or '', 1, #wakes) == wakes and call('ZREM', base .. 'delayed', id) == 1 then
    call('HSET', key, 'bw:due', digits(now()))
    woken[#woken + 1] = id
  end
  return length + 1
end

local answers = {}
for at = 1, #appends, 6 do answers[#answers + 1] = append(unpack(appends, at, at + 5)) end
if #woken > 0 then on_demand().promote(base, woken, false) end
return answers
