-- needs: ready finished ending held states
-- keys: wait paused meta-paused active delayed bw:retry bw:line-states completed failed bw:revoked bw:dropped bw:fair
-- One page of the jobs in a state, or of the dead letters. Looks at a bounded number of ids and bytes.
-- Input: base, state or "dead", cursor, limit, and the set of wanted task names, which is empty for all.
-- Returns the next cursor, or false, and the jobs.
local base, wanted, cursor, limit, tasks = unpack(input)
local MOST_SCANNED = 2000

local sources = {
  started = 'active', scheduled = 'delayed', retry = 'bw:retry', success = 'completed', failure = 'failed',
  dead = 'failed', revoked = 'bw:revoked',
}
local key = wanted == 'pending' and ready_list(base) or base .. sources[wanted]

local function matches(id)
  if next(tasks) and not tasks[fields(base .. id, 'name')[1] or '__default__'] then return false end
  if wanted == 'dead' then return is_dead_letter(base, id) end
  return wanted == 'pending' or wanted == 'started' or state_of(base, id) == wanted
end

local jobs = {}
local function take(id)
  jobs[#jobs + 1] = matches(id) and read_job(base, id) or nil
end

local function is_full()
  return #jobs == limit or work > MOST_BYTES / 2
end

if is_set(key) then
  -- The cursor holds that of a scan, and how many of the ids from that scan the earlier pages took.
  local SCALE = 10000
  local from = math.floor(cursor / SCALE)
  local scan = call('SSCAN', key, digits(from), 'COUNT', 200)
  for index = cursor % SCALE + 1, #scan[2] do
    if is_full() then return {digits(from * SCALE + index - 1), jobs} end
    take(scan[2][index])
  end
  return {scan[1] ~= '0' and digits(scan[1] * SCALE), jobs}
end

local function ids_from(first, count)
  local last = first + count - 1
  if wanted == 'pending' then
    local length = call('LLEN', key)
    if first >= length then return call('ZRANGE', base .. 'bw:fair', first - length, last - length) end
    return reversed(call('LRANGE', key, -last - 1, -first - 1))
  end
  if wanted == 'started' then return call('LRANGE', key, first, last) end
  return call((wanted == 'scheduled' or wanted == 'retry') and 'ZRANGE' or 'ZREVRANGE', key, first, last)
end

local offset = cursor
while true do
  local ids = ids_from(offset, math.max(limit + 1, 200))
  if #ids == 0 then return {false, jobs} end
  for _, id in ipairs(ids) do
    if is_full() or offset - cursor == MOST_SCANNED then return {digits(offset), jobs} end
    take(id)
    offset = offset + 1
  end
end
