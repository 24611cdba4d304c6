-- Held jobs. brokers/contracts/lines.py has the rules.
--
-- A held job is in Bull's `delayed`, with a score that never comes, so whatever counts, lists or removes scheduled
-- jobs needs no change. It has the same score in its line, `bw:line:<name>`. Node may remove or promote it without
-- knowing of the line, so a member counts only while the two scores agree. A job with an expiry differs: it is
-- delayed until then, and so is promoted like any other.
-- The job's `bw:held` is "<place> <name>", from the hold until its next claim.

local LINE_FORMAT = 1

-- A place is a time in microseconds, as text. As a score, a hundred times that is due after the year 3000.
local function score_of(place)
  return place .. '00'
end

-- For a job's `bw`.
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

-- For a job's `bw:held`.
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

-- Takes the job out of its line, if it has one, and returns that line's key.
local function leave_line(base, id, held)
  if not held then return end
  local key = base .. 'bw:line:' .. (line_name(held) or '')
  call('ZREM', key, id)
  call('HDEL', base .. id, 'bw:held')
  return key
end

-- For a job with this score in `delayed`: when it is expected to start, 0 if that is unknown, or nil if it is not held.
local function expected_start(base, id, score)
  local job = fields(base .. id, 'bw:held', 'bw:blocked')
  if job[2] then return 0 end
  local name = line_name(job[1])
  if not name or not is_held(base, id, name, call('ZSCORE', base .. 'bw:line:' .. name, id), score) then return nil end
  local line = read_line(line_states(base, {name})[1])
  if line.spacing == 0 then return 0 end
  return math.max(line.deadline, now()) + call('ZRANK', base .. 'bw:line:' .. name, id) * line.spacing
end
