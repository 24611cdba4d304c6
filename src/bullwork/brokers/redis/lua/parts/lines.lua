-- Changing lines. A script opens those that it needs, changes their tables, and saves them together.
-- A line's name is the JSON array of its group and key.
--
-- Invariant: a line is in `bw:lines`, in `bw:line-states` and in its group's count, or in none of them. Its score in
-- `bw:lines` is when a claim must next look at it: now or earlier if it has both credit and jobs, else its deadline.

local opened = {}

local function open_line(base, name, state)
  local lines = opened[base] or {}
  opened[base], lines[name] = lines, lines[name] or read_line(state)
  return lines[name]
end

local function group_of(name)
  return string.match(name, '^%["([^"\\]*)"') or cjson.decode(name)[1]
end

-- `bw:line-groups` has "<how many lines> <rule>" for each group, or only the number before its first hold.
-- A `rule` that differs from the recorded one is recorded as "", unless it `replaces` that.
local function change_group(base, group, added, rule, replaces)
  local key = base .. 'bw:line-groups'
  local count, rest = string.match(call('HGET', key, group) or '0', '^(%d+)(.*)$')
  if count + added <= 0 then return call('HDEL', key, group) end
  if rule then rest = (replaces or rest == '' or rest == ' ' .. rule) and ' ' .. rule or ' ' end
  call('HSET', key, group, digits(count + added) .. rest)
end

-- `rules` has, by group, the rule of the holds that were just stored.
local function save_lines(base, rules)
  local states, dues, gone, added, first_due = {}, {}, {}, {}, nil
  for name, line in pairs(opened[base] or {}) do
    local has_jobs, is_over = line.has_jobs, line.deadline <= now()
    if has_jobs == nil and (is_over or line.credit > 0) then
      has_jobs = holds_jobs(base, name)
    end
    local stays = has_jobs or not is_over
    if stays then
      local due = has_jobs and line.credit > 0 and math.min(line.due or now(), now()) or line.deadline
      local at = #states + 1
      states[at], states[at + 1] = name, cmsgpack.pack(LINE_FORMAT, line.credit, line.deadline, line.spacing, due)
      dues[at], dues[at + 1] = due, name
      if has_jobs ~= false then first_due = math.min(due, first_due or due) end
    else
      gone[#gone + 1] = name
    end
    if stays == (line.is_new or false) then
      local group = group_of(name)
      added[group] = (added[group] or 0) + (stays and 1 or -1)
    end
  end
  opened[base] = nil
  if #gone > 0 then
    call('ZREM', base .. 'bw:lines', unpack(gone))
    call('HDEL', base .. 'bw:line-states', unpack(gone))
  end
  if #states > 0 then
    call('ZADD', base .. 'bw:lines', unpack(dues))
    call('HSET', base .. 'bw:line-states', unpack(states))
  end
  for group in pairs(rules) do added[group] = added[group] or 0 end
  for group, count in pairs(added) do change_group(base, group, count, rules[group]) end
  if first_due then announce_due(base, math.floor(first_due)) end
end
