-- Held jobs. brokers/contracts/lines.py has the rules.
--
-- A held job is in Bull's `delayed`, with a score that never comes, so whatever counts, lists or removes scheduled
-- jobs needs no change. It has the same score in its line, `bw:line:<name>`. Node may remove or promote it without
-- knowing of the line, so a member counts only while the two scores agree.
-- The job's `bw:held` is "<place> <name>", from the hold until its next claim.

local LINE_FORMAT = 1

-- A place is a time in microseconds, which this turns into one after the year 8000. Doubles that large are 128 apart.
local function score_of(place)
  return digits(2 ^ 59 + 128 * place)
end

-- `due` is the line's score in `bw:lines`. A new line has none.
local function read_line(base, name)
  local stored = call('HGET', base .. 'bw:line-states', name)
  if not stored then return {credit = 0, deadline = now(), spacing = 0, is_new = true} end
  local _, credit, deadline, spacing, due = cmsgpack.unpack(stored)
  return {credit = credit, deadline = deadline, spacing = spacing, due = due}
end

-- Takes the job out of its line, if `held` (its `bw:held`) names one. Returns that line's name and the job's place.
local function leave_line(base, id, held)
  local place, name = string.match(held or '', '^(%d+) (.*)$')
  if not name then return end
  call('ZREM', base .. 'bw:line:' .. name, id)
  call('HDEL', base .. id, 'bw:held')
  return name, place
end

-- For a job with this score in `delayed`: when it is expected to start, 0 if that is unknown, or nil if it is not held.
local function expected_start(base, id, score)
  local name = string.match(fields(base .. id, 'bw:held')[1] or '', ' (.*)$')
  if not name or call('ZSCORE', base .. 'bw:line:' .. name, id) ~= score then return nil end
  local line = read_line(base, name)
  if line.spacing == 0 then return 0 end
  return math.max(line.deadline, now()) + call('ZRANK', base .. 'bw:line:' .. name, id) * line.spacing
end
