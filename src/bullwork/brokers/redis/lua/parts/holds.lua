-- For exchange.lua: putting jobs in lines.

local places_given, first_expiries = 0, {}

-- Without a `place` the job goes to the back. A hold takes over a microsecond, so places rise from script to script.
-- Returns the job's score, for `delayed`.
local function put_in_line(base, id, name, place, expires_at, ...)
  if not place then
    now()
    place, places_given = digits(microseconds + places_given), places_given + 1
  end
  local score = score_of(place)
  call('ZADD', base .. 'bw:line:' .. name, score, id)
  redis.pcall('HSET', base .. id, 'bw:held', place .. ' ' .. name, ...)
  if expires_at and expires_at < (first_expiries[base] or math.huge) then
    first_expiries[base] = expires_at
    announce_due(base, math.ceil(expires_at * 1000))
    note_due(math.ceil(expires_at * 1000))
  end
  return expiry_score(expires_at) or score
end

-- Holds the jobs at the `owned` indexes. For each there is a line's name, and `terms`: {rule, spacing, delay or false,
-- place or false, `expires_at` or false, counters (for HSET)}.
local function store_holds(owned, base, ids, tokens, names, terms)
  if #owned == 0 then return end
  local states, delayed, rules = line_states(base, names), {}, {}
  for at, index in ipairs(owned) do
    local id, name = ids[index], names[index]
    local rule, spacing, delay, place, expires_at, counters = unpack(terms[index])
    local line, group = open_line(base, name, states[index]), group_of(name)
    line.has_jobs, line.spacing, rules[group] = true, spacing, (rules[group] or rule) == rule and rule or ''
    if delay then line.deadline = now() + delay end
    delayed[2 * at - 1] = put_in_line(base, id, name, place, expires_at, 'bw:by', '-' .. tokens[index], unpack(counters))
    delayed[2 * at] = id
  end
  call('ZADD', base .. 'delayed', unpack(delayed))
  save_lines(base, rules)
end

-- Holds a job that has just left `wait`, if it was never claimed and its `marker` names a line that holds jobs.
local function joins_line(base, id, marker)
  local name = marker and string.match(marker, ',"line":(%[.*%])}$')
  if not name or call('EXISTS', base .. 'bw:line:' .. name) == 0 or call('HEXISTS', base .. id, 'processedOn') == 1 then
    return false
  end
  call('ZADD', base .. 'delayed', put_in_line(base, id, name, false, expiry_in(marker)), id)
  return true
end
