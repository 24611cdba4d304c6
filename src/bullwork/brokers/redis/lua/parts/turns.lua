-- What an exchange does with lines: it holds jobs in them, and lets jobs out.

-- What is left, for all the queues together, of the lines and members to look at.
local looks_left = 2000
local places_given = 0

-- Without a `place` the job goes to the back. A hold takes over a microsecond, so places rise from script to script.
local function put_in_line(base, id, name, place, ...)
  if not place then
    now()
    place, places_given = microseconds + places_given, places_given + 1
  end
  local score = score_of(place)
  call('ZADD', base .. 'delayed', score, id)
  call('ZADD', base .. 'bw:line:' .. name, score, id)
  redis.pcall('HSET', base .. id, 'bw:held', digits(place) .. ' ' .. name, ...)
end

-- Holds a job that has just left `wait`, if it was never claimed and its `marker` names a line that holds jobs.
local function joins_line(base, id, marker)
  local name = marker and string.match(marker, ',"line":(%[.*%])}$')
  if not name or call('EXISTS', base .. 'bw:line:' .. name) == 0 then return false end
  local past = fields(base .. id, 'processedOn', 'bw:held', 'attemptsMade')
  if past[1] or past[2] then return false end
  -- A claim reads `bw:held` only for a job with a count of attempts.
  put_in_line(base, id, name, nil, 'attemptsMade', past[3] or '0')
  return true
end

-- Adds to `ids` the jobs that a due line lets out, until there are `want`.
local function take_turns(base, name, ids, want, lease)
  local line, before = open_line(base, name), #ids
  want = math.min(want, before + math.max(line.credit, 1))
  repeat
    local count = want - #ids
    local members = call('ZPOPMIN', base .. 'bw:line:' .. name, count)
    for index = 1, #members, 2 do
      if call('ZSCORE', base .. 'delayed', members[index]) == members[index + 1] then ids[#ids + 1] = members[index] end
    end
    looks_left = looks_left - math.max(#members / 2, 1)
    if #members < 2 * count then line.has_jobs = false end
  until #ids == want or line.has_jobs == false or looks_left <= 0
  if #ids > before then
    line.credit, line.deadline, line.due = math.max(line.credit - (#ids - before), 0), now() + lease, nil
  end
end

-- Moves up to `want` jobs from the due lines to the front of `wait`, and deletes the due lines that are empty.
local function let_out(base, want, lease)
  local ids, seen = {}, 0
  while #ids < want and looks_left > 0 do
    local names = call('ZRANGEBYSCORE', base .. 'bw:lines', '-inf', now(), 'LIMIT', seen, want + seen)
    for _, name in ipairs(names) do
      if #ids < want and looks_left > 0 then take_turns(base, name, ids, want, lease) end
    end
    if #names < want + seen then break end
    seen = seen + #names
  end
  if opened[base] then save_lines(base, {}) end
  if #ids > 0 then
    call('ZREM', base .. 'delayed', unpack(ids))
    make_stored_ready(base, ids, true)
  end
end
