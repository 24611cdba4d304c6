-- Held jobs. brokers/contracts/lines.py has the rules.
--
-- A held job is in Bull's `delayed`, with a due time after the year 3000, so whatever counts, lists or removes scheduled
-- jobs needs no change. It has the same score in its line, `bw:line:<name>`. Node may remove or promote it without
-- knowing of the line, so a member counts only while the two scores agree. A job with an expiry differs: it is
-- delayed until then, and so is promoted like any other.
-- The job's `bw:held` is "<place> <name>", from the hold until its next claim.
--
-- A job with a fair key is in a *part* of its line instead, whose name goes on with ":<key>". The line's own set is the
-- part ''. While any other part has members, `bw:line-keys:<name>` has all that do, in the order of their turns.

local LINE_FORMAT = 1

-- A place is a time in microseconds, as text. As a score, a hundred times that is due after the year 3000.
local function score_of(place)
  return place .. '00'
end

-- Giving out a place takes more than a microsecond, so a later script always gives out higher places.
local places_given = 0
local function next_place()
  now()
  places_given = places_given + 1
  return microseconds + places_given - 1
end

local function part_for(fair_key)
  return fair_key and ':' .. fair_key or ''
end

local function holds_jobs(base, name)
  return call('EXISTS', base .. 'bw:line:' .. name, base .. 'bw:line-keys:' .. name) > 0
end

-- Subtracted from the score of a part that is owed a turn, which puts it ahead of all the others.
local OWED = 2 ^ 52
-- For each `bw:line-keys:<name>` that this script has looked for, whether it has existed since.
local parts_seen = {}

local function has_parts(turns)
  if parts_seen[turns] == nil then parts_seen[turns] = call('EXISTS', turns) == 1 end
  return parts_seen[turns]
end

local function enter_line(base, id, name, score, fair_key, is_owed)
  local key, turns, part = base .. 'bw:line:' .. name, base .. 'bw:line-keys:' .. name, part_for(fair_key)
  if fair_key and not has_parts(turns) then
    parts_seen[turns] = true
    if call('EXISTS', key) == 1 then call('ZADD', turns, digits(-OWED), '') end
  end
  call('ZADD', key .. part, score, id)
  if has_parts(turns) then call('ZADD', turns, 'LT', digits(next_place() - (is_owed and OWED or 0)), part) end
end

-- Returns the score that the job had there, if any.
local function leave_part(base, id, name, fair_key)
  local part = part_for(fair_key)
  local key = base .. 'bw:line:' .. name .. part
  local score = call('ZSCORE', key, id)
  if score then
    call('ZREM', key, id)
    if call('EXISTS', key) == 0 then call('ZREM', base .. 'bw:line-keys:' .. name, part) end
  end
  return score
end

-- Reads `expires_at` from a job's field `bw`.
local function expiry_in(marker)
  return marker and tonumber(string.match(marker, ',"expires_at":([%d.e+-]+)') or '')
end

local function expiry_score(expires_at)
  return expires_at and math.ceil(expires_at * 1000) * 4096
end

local function line_states(base, names)
  return #names > 0 and call('HMGET', base .. 'bw:line-states', unpack(names)) or {}
end

-- From one of the `line_states`. `due` is the line's score in `bw:lines`, which a new line does not have.
local function read_line(state)
  if not state then return {credit = 0, deadline = now(), spacing = 0, is_new = true} end
  local _, credit, deadline, spacing, due = cmsgpack.unpack(state)
  return {credit = credit, deadline = deadline, spacing = spacing, due = due}
end

-- Reads the line's name from a job's field `bw:held`.
local function line_name(held)
  return held and string.match(held, ' (.*)$')
end

-- Whether a line's member is still held there, by its scores in that line and in `delayed`.
local function is_held(base, id, name, score, delayed)
  if not score or not delayed then return false end
  if score == delayed then return true end
  local job = fields(base .. id, 'bw:held', 'bw')
  return line_name(job[1]) == name and expiry_score(expiry_in(job[2])) == tonumber(delayed)
end

-- Takes the job out of its line, if it has one, and returns that line's name.
local function leave_line(base, id, held)
  if not held then return end
  local name = line_name(held) or ''
  leave_part(base, id, name, fields(base .. id, 'bw:fair')[1])
  call('HDEL', base .. id, 'bw:held')
  return name
end

-- For a job with this score in `delayed`: when it is expected to start, 0 if that is unknown, or nil if it is not held.
local function expected_start(base, id, score)
  local job = fields(base .. id, 'bw:held', 'bw:blocked', 'bw:fair')
  if job[2] then return 0 end
  local name = line_name(job[1])
  local key = name and base .. 'bw:line:' .. name .. part_for(job[3])
  if not name or not is_held(base, id, name, call('ZSCORE', key, id), score) then return nil end
  local line = read_line(line_states(base, {name})[1])
  if line.spacing == 0 or call('ZCARD', base .. 'bw:line-keys:' .. name) > 1 then return 0 end
  return math.max(line.deadline, now()) + call('ZRANK', key, id) * line.spacing
end
