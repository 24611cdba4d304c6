-- For exchange.lua: putting jobs in lines.

local first_expiries = {}

-- Without an `old_place` the job goes to the back. Returns the job's score, for `delayed`.
local function put_in_line(base, id, name, old_place, expires_at, has_keys, ...)
  local place = old_place or digits(next_place())
  local score = score_of(place)
  enter_line(base, id, name, score, has_keys and fields(base .. id, 'bw:fair')[1], old_place)
  redis.pcall('HSET', base .. id, 'bw:held', place .. ' ' .. name, ...)
  if expires_at and expires_at < (first_expiries[base] or math.huge) then
    first_expiries[base] = expires_at
    announce_due(base, math.ceil(expires_at * 1000))
    note_due(math.ceil(expires_at * 1000))
  end
  return expiry_score(expires_at) or score
end

-- Holds the jobs at the `owned` indexes. For each there is a line's name, and `terms`: {rule, spacing, delay or false,
-- place or false, `expires_at` or false, counters (for HSET), whether the job may have a fair key}.
local function store_holds(owned, base, ids, tokens, names, terms)
  if #owned == 0 then return end
  local states, delayed, rules = line_states(base, names), {}, {}
  for at, index in ipairs(owned) do
    local id, name = ids[index], names[index]
    local rule, spacing, delay, place, expires_at, counters, has_keys = unpack(terms[index])
    local line, group = open_line(base, name, states[index]), group_of(name)
    line.has_jobs, line.spacing, rules[group] = true, spacing, (rules[group] or rule) == rule and rule or ''
    if delay then line.deadline = now() + delay end
    delayed[2 * at - 1] =
      put_in_line(base, id, name, place, expires_at, has_keys, 'bw:by', '-' .. tokens[index], unpack(counters))
    delayed[2 * at] = id
  end
  call('ZADD', base .. 'delayed', unpack(delayed))
  save_lines(base, rules)
end

-- Holds a job that has just left `wait`, if it was never claimed and its `marker` names a line that holds jobs.
local function joins_line(base, id, marker)
  local name = marker and string.match(marker, ',"line":(%[.*%])}$')
  if not name or not holds_jobs(base, name) or call('HEXISTS', base .. id, 'processedOn') == 1 then
    return false
  end
  local has_keys = string.find(marker, ',"fair_key":', 1, true)
  call('ZADD', base .. 'delayed', put_in_line(base, id, name, false, expiry_in(marker), has_keys), id)
  return true
end
