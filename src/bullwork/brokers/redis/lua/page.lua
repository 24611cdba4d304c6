-- needs: line ending states
-- One page of the jobs in a state, or of the dead letters. Looks at a bounded number of ids and bytes.
-- Input: base, state or "dead", cursor, limit, task or false. Returns the next cursor, or false, and the jobs.
local base, wanted, cursor, limit, task = unpack(input)
local MOST_SCANNED, MOST_BYTES = 2000, 2 * 1024 * 1024

local sources = {
  started = 'active', scheduled = 'delayed', retry = 'bw:retry', success = 'completed', failure = 'failed',
  dead = 'failed', revoked = 'bw:revoked',
}
local key = wanted == 'pending' and ready_list(base) or base .. sources[wanted]

local function matches(id)
  if task and (fields(base .. id, 'name')[1] or '__default__') ~= task then return false end
  if wanted == 'dead' then return is_dead_letter(base, id) end
  return wanted == 'pending' or wanted == 'started' or state_of(base, id) == wanted
end

local jobs, bytes = {}, 0
local function take(id)
  local job = matches(id) and read_job(base, id)
  if not job then return end
  jobs[#jobs + 1] = job
  for _, part in ipairs(job[3]) do bytes = bytes + #part end
end

if is_set(key) then
  local scan = call('SSCAN', key, digits(cursor), 'COUNT', limit)
  for _, id in ipairs(scan[2]) do take(id) end
  return {scan[1] ~= '0' and scan[1], jobs}
end

local function ids_from(first, count)
  local last = first + count - 1
  if wanted == 'pending' then return reversed(call('LRANGE', key, -last - 1, -first - 1)) end
  if wanted == 'started' then return call('LRANGE', key, first, last) end
  return call((wanted == 'scheduled' or wanted == 'retry') and 'ZRANGE' or 'ZREVRANGE', key, first, last)
end

local offset = cursor
while true do
  local ids = ids_from(offset, math.max(limit + 1, 200))
  if #ids == 0 then return {false, jobs} end
  for _, id in ipairs(ids) do
    if #jobs == limit or offset - cursor == MOST_SCANNED or bytes > MOST_BYTES then
      return {digits(offset), jobs}
    end
    take(id)
    offset = offset + 1
  end
end
