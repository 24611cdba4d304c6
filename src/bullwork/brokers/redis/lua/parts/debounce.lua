-- Debounced calls. A run's `debounce` is {likeness, the longest wait since the first call, Bull's opts}.

local function has_not_run(base, id)
  local key = base .. id
  local claimed, held, attempts, finished = unpack(fields(key, 'processedOn', 'bw:held', 'attemptsMade', 'finishedOn'))
  if finished or (tonumber(attempts) or 0) > 0 then return false end
  for _, past in ipairs(fields(key, 'stalledCounter', 'bw:requeues', 'bw:wait', 'bw:entries')) do
    if past then return false end
  end
  -- Only a delayed job can outlast Bull's empty(), and asking about a ready one would search the queue.
  if (held or fields(key, 'delay')[1] ~= '0') and was_emptied(base, id) then return false end
  return not claimed or (held and call('ZSCORE', base .. 'delayed', id))
end

-- Takes a job that is due out of its line or its queue. False if it is about to start: it has been let out of its line,
-- or a Bull worker has taken it.
local function withdraw(base, id, held)
  if held then
    if not call('ZSCORE', base .. 'delayed', id) then return false end
    leave_line(base, id, held)
    call('HDEL', base .. id, 'processedOn')
    return true
  end
  if leave_rounds(base, id) == 1 then return true end
  -- From the nearer end: it has been ready for less than the longest wait, and jobs with a priority are at the right.
  local direction = call('ZREM', base .. 'priority', id) == 1 and -1 or 1
  return call('LREM', ready_list(base), direction, id) == 1
end

-- Returns the id of the job that the call was merged into. Otherwise the call's own job takes the key.
local function merge_or_take_key(base, run, id, data, marker, repeated)
  local key = base .. 'de:' .. run.dedupe_key
  local holder = call('GET', key)
  local job = holder and fields(base .. holder, 'bw:like', 'timestamp', 'bw:held', 'bw:blocked') or {}
  if job[1] ~= run.debounce[1] or not tonumber(job[2]) or not has_not_run(base, holder) then
    if not repeated then call('SET', key, id) end
    return repeated and holder
  end
  call('HSET', base .. holder, 'data', data, 'bw', marker, 'opts', run.debounce[3], 'priority', digits(run.priority))
  local due = math.min(run.due, job[2] + run.debounce[2])
  local is_delayed = not job[3] and call('ZSCORE', base .. 'delayed', holder)
  if is_delayed or (due > now() and withdraw(base, holder, job[3])) then
    if job[4] then call('HSET', base .. holder, 'bw:blocked', digits(due)) else delay(base, holder, due) end
    -- A claim reads `bw:due` only for a job with a count of attempts.
    call('HSET', base .. holder, 'delay', digits(due - job[2]), 'bw:due', digits(due), 'attemptsMade', '0')
    announce_due(base, due)
  end
  return holder
end
