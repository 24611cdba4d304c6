-- needs: ready ending lease limiter held lines turns adding writes effects
-- keys: wait paused meta-paused priority active delayed stalled limiter:index bw:retry
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises bw:lines bw:line-states bw:line-groups
-- Stores outcomes, then claims up to `want` jobs, from earlier queues first.
-- Input: token, lease, want, bases, successes, others, limiter (see limiter.lua) or false, promise (see finish).
--   successes: for each queue {base, ids, tokens, values, follow-ups}; successes that are stored together. A follow-up
--     is under its job's id, as its effects (see effects.lua), or as `true` if it has none.
--   others: base, id, token, fields (for HSET), then one of: `ending` (see finish) and optionally effects;
--     `hold` (line's name, group, rule, spacing, delay or false, place or false); or delay, retry, front.
-- Returns the claims ({queue's index, ids, jobs} each), the milliseconds until a delayed job or a line is due or -1,
-- the time of the claim in microseconds, 1 if it stopped short, and notes. A note is {"groups", base, the queue's
-- `bw:line-groups`}, or {"refused", "revoked" or "owed", base, id, token} for an outcome (see Exchange).
local token, lease, want, bases, successes, others, limiter, promise = unpack(input)
local notes, next_due, stopped_short = {}, nil, false
-- What is left, for all the queues together, of the bytes to claim and of the delayed jobs to promote.
local room, promotions = MOST_BYTES, 1000

local function note(...)
  notes[#notes + 1] = {...}
end

local function note_due(due)
  if due then next_due = math.min(due, next_due or due) end
end

local function refuse_unless_stored(base, id, token)
  local job = fields(base .. id, 'bw:by', 'finishedOn', 'returnvalue', 'stalledCounter')
  local as_success = job[2] and job[3] and job[1] == (job[4] and token .. '#' .. job[4] or token)
  if not (as_success or job[1] == '-' .. token) then
    note('refused', base, id, token)
  elseif call('ZSCORE', base .. 'bw:follow-ups', id) then
    note('owed', base, id, token)
  end
end

-- A Node worker that was held up between taking a job and locking it may put the job off for its limiter,
-- long after we recovered and claimed it. The lock is still ours, so our outcome stands and the copy goes.
local function leave_active_alone(base, id)
  if call('LREM', base .. 'active', '-1', id) == 1 then return end
  for _, name in ipairs({'delayed', 'priority'}) do call('ZREM', base .. name, id) end
  for _, name in ipairs({'wait', 'paused'}) do call('LREM', base .. name, 0, id) end
  leave_limited(base, id)
end

-- A lone worker's batch is usually the oldest part of the list, and then goes in one cut.
local function leave_active(base, ids)
  local active = base .. 'active'
  if #ids > 3 then
    local oldest, same = call('LRANGE', active, -#ids, -1), true
    for index, id in ipairs(ids) do same = same and oldest[#ids + 1 - index] == id end
    if same then return call('LTRIM', active, 0, -#ids - 1) end
  end
  for _, id in ipairs(ids) do leave_active_alone(base, id) end
end

local function store_successes(base, ids, tokens, values, follow_ups)
  local locks, lock_keys = locks_of(base, ids)
  local done, held, results, owners = {}, {}, {}, {}
  for index, id in ipairs(ids) do
    if locks[index] == tokens[index] or owns(base, id, tokens[index], locks[index]) then
      local at = #done + 1
      done[at], held[at], results[at], owners[at] = id, lock_keys[index], values[index], tokens[index]
    else
      refuse_unless_stored(base, id, tokens[index])
    end
  end
  if #done == 0 then return end
  -- A delete comes first: at maxmemory Redis then lets the script run on, so workers can drain.
  call('DEL', unpack(held))
  leave_active(base, done)
  local time, listed = digits(now()), {}
  for index, id in ipairs(done) do
    call('HSET', base .. id, 'returnvalue', results[index], 'finishedOn', time)
    local effects = follow_ups[id]
    if effects and (effects == true or not apply_effects(effects)) then
      listed[#listed + 1] = id
      if effects ~= true then note('owed', base, id, owners[index]) end
    end
  end
  if #listed > 0 then add_members(base .. 'bw:follow-ups', listed) end
  add_members(base .. 'completed', done)
  record_promise(base, promise, holder_of(token))
  if call('EXISTS', base .. 'stalled', base .. 'bw:revoking') > 0 then
    call('SREM', base .. 'stalled', unpack(done))
    call('SREM', base .. 'bw:revoking', unpack(done))
  end
  if heard(base, 'completed') then
    for index, id in ipairs(done) do
      publish(base .. 'completed', cjson.encode({jobId = id, val = results[index]}))
    end
  end
end

local function store_ending(base, id, outcome)
  if outcome.effects then
    outcome.ending.follow_up = not apply_effects(outcome.effects)
    if outcome.ending.follow_up then note('owed', base, id, outcome.token) end
  end
  finish(base, id, outcome.ending, promise, outcome.token)
end

local function store_hold(base, id, rules, name, group, rule, spacing, delay, place)
  local line = open_line(base, name)
  line.has_jobs, line.spacing, rules[group] = true, spacing, (rules[group] or rule) == rule and rule or ''
  if delay then line.deadline = now() + delay end
  put_in_line(base, id, name, place)
end

local function store_others()
  local requeued, first_due, rules = {}, {}, {}
  for _, outcome in ipairs(others) do
    local base, id = outcome.base, outcome.id
    if not owns(base, id, outcome.token, call('GET', base .. id .. ':lock')) then
      refuse_unless_stored(base, id, outcome.token)
    elseif not outcome.ending and is_revoked(base, id) then
      note('revoked', base, id, outcome.token)
    else
      call('DEL', base .. id .. ':lock')
      leave_active_alone(base, id)
      call('SREM', base .. 'stalled', id)
      if not (outcome.ending and outcome.ending.set == 'completed') then
        redis.pcall('HSET', base .. id, 'bw:by', '-' .. outcome.token, unpack(outcome.fields))
      end
      if outcome.ending then
        store_ending(base, id, outcome)
      elseif outcome.hold then
        rules[base] = rules[base] or {}
        store_hold(base, id, rules[base], unpack(outcome.hold))
      elseif outcome.delay > 0 then
        local due = now() + outcome.delay
        delay(base, id, due)
        call('HSET', base .. id, 'bw:due', digits(due))
        if outcome.retry then call('ZADD', base .. 'bw:retry', due, id) end
        first_due[base] = math.min(due, first_due[base] or due)
      else
        requeued[base] = requeued[base] or {[true] = {}, [false] = {}}
        table.insert(requeued[base][outcome.front], id)
      end
    end
  end
  for base, ends in pairs(requeued) do
    for front, ids in pairs(ends) do make_stored_ready(base, ids, front) end
  end
  for base, due in pairs(first_due) do announce_due(base, due) end
  for base, by_group in pairs(rules) do save_lines(base, by_group) end
end

-- Promotes what is due, and returns when the next job will be.
local function promote_due(base)
  local key = base .. 'delayed'
  local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if first and math.floor(first / 4096) <= now() then
    if promotions == 0 or work >= MOST_BYTES then return now() end
    local due = affordable(base, call('ZRANGEBYSCORE', key, '-inf', now() * 4096 + 4095, 'LIMIT', 0, promotions))
    promotions = promotions - #due
    promote(base, due, false)
    first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    if first then announce_due(base, math.floor(first / 4096)) end
  end
  return first and math.floor(first / 4096)
end

-- The rest of what a job with a past, or one in Bull's old layout, has stored.
local function add_past(base, id, job)
  local past = call('HMGET', base .. id, 'bw:requeues', 'bw:due', 'stacktrace', 'bw:attempts', 'attempts',
    'backoff', 'backoffDelay', 'bw:end', 'bw:held')
  local line, place = leave_line(base, id, table.remove(past))
  if table.remove(past) then
    -- Bull retried a job that we had ended. It must get its run, whatever count had ended it.
    call('HDEL', base .. id, 'bw:end', 'bw:ended', 'bw:keep', 'bw:requeues', 'stalledCounter')
    call('HSET', base .. id, 'bw:by', token)
    past[1], job[7] = false, false
    forget_ending(base, id)
  end
  room = room - #(past[3] or '') - #(past[4] or '')
  past[#past + 1] = is_revoked(base, id)
  if line then
    past[2], past[#past + 1] = now(), {line, place, 1 - call('EXISTS', base .. 'bw:line:' .. line)}
  end
  job[8] = past
end

local function claim(base, count, has_lines)
  local popped, due
  if limiter then
    popped, due = pop_within_limit(base, count, room, limiter)
    note_due(due)
  else
    popped = call('RPOP', base .. 'wait', count)
  end
  if not popped then return end
  local ids, jobs, time, lease_text = {}, {}, digits(now()), digits(lease)
  for index, id in ipairs(popped) do
    if room <= 0 then
      call('RPUSH', base .. 'wait', unpack(reversed({unpack(popped, index)})))
      popped = {unpack(popped, 1, index - 1)}
      break
    end
    local key = base .. id
    local job = redis.pcall('HMGET', key, 'name', 'data', 'opts', 'timestamp', 'bw', 'attemptsMade',
      'stalledCounter')
    if has_lines and joins_line(base, id, job[5]) then
      room = room - #(job[2] or '')
    elseif job[2] or job[1] or job[3] or job[4] then
      call('SET', key .. ':lock', token, 'PX', lease_text)
      call('HSET', key, 'processedOn', time, 'bw:by', job[7] and token .. '#' .. job[7] or token)
      if job[6] or job[7] or not job[1] then add_past(base, id, job) end
      local at = #ids + 1
      ids[at], jobs[at] = id, job
      room = room - #(job[2] or '') - #(job[3] or '') - #(job[5] or '')
    else
      -- An id without a hash was removed by its owner, and has nothing to run.
      stopped_short = true
    end
  end
  if call('EXISTS', base .. 'priority', base .. 'limiter:index') > 0 then
    call('ZREM', base .. 'priority', unpack(popped))
    -- Node's workers may have a limiter although this one has none.
    if not limiter and call('EXISTS', base .. 'limiter:index') == 1 then
      for _, id in ipairs(popped) do leave_limited(base, id) end
    end
  end
  if #ids > 0 then call('LPUSH', base .. 'active', unpack(ids)) end
  if heard(base) then
    for _, id in ipairs(ids) do publish(base .. 'active@' .. token, id) end
  end
  return ids, jobs
end

local claims = {}

-- Claims again for as long as jobs join lines instead of being delivered.
local function claim_from(index, has_lines)
  while want > 0 and room > 0 and joins_left > 0 do
    local joins_before = joins_left
    local ids, jobs = claim(bases[index], want, has_lines)
    if ids and #ids > 0 then claims[#claims + 1], want = {index - 1, ids, jobs}, want - #ids end
    if joins_left == joins_before then return end
  end
end

local function claim_with_lines(index)
  local base = bases[index]
  local due = first_line_due(base)
  if not due then return claim_from(index, false) end
  if call('EXISTS', base .. 'meta-paused') == 0 then
    if due <= now() and want > 0 and room > 0 then
      let_out(base, want, lease)
      due = first_line_due(base)
    end
    note_due(due)
    claim_from(index, true)
  end
  note('groups', base, call('HGETALL', base .. 'bw:line-groups'))
end

-- One look tells that none of the queues has a key with one of these names.
local function any_has(name, other)
  local keys = {}
  for index, base in ipairs(bases) do keys[index] = base .. name end
  for index, base in ipairs(other and bases or {}) do keys[#bases + index] = base .. other end
  return call('EXISTS', unpack(keys)) > 0
end

for _, batch in ipairs(successes) do store_successes(unpack(batch)) end
if #others > 0 then store_others() end
add_following_jobs()

if want > 0 then
  local has_lines = false
  if any_has('delayed', 'bw:lines') then
    for _, base in ipairs(bases) do note_due(promote_due(base)) end
    has_lines = #bases == 1 or any_has('bw:lines')
  end
  if has_lines then
    for index in ipairs(bases) do claim_with_lines(index) end
  elseif #bases == 1 or any_has('wait') then
    for index in ipairs(bases) do claim_from(index, false) end
  end
end
stopped_short = stopped_short or room <= 0 or joins_left <= 0 or (next_due ~= nil and next_due <= now())
if want > 0 and not stopped_short then
  local worked = {}
  for _, batch in ipairs(successes) do worked[batch[1]] = true end
  for _, outcome in ipairs(others) do worked[outcome.base] = true end
  for base in pairs(worked) do
    if heard(base, 'drained') then publish(base .. 'drained', '') end
  end
end
local due_in = next_due and math.min(math.max(next_due - now(), 0), 3600000) or -1
return {claims, due_in, microseconds or 0, stopped_short and 1 or 0, notes}
