-- For exchange.lua: claiming jobs from one queue.

-- Promotes what is due, and returns when the next job will be.
local function promote_due(base)
  local key = base .. 'delayed'
  local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if first and math.floor(first / 4096) <= now() then
    if promotions == 0 or work >= MOST_BYTES then return now() end
    local due = call('ZRANGEBYSCORE', key, '-inf', now() * 4096 + 4095, 'LIMIT', 0, promotions)
    due = on_demand().as_many_as_fit(base, due)
    promotions = promotions - #due
    on_demand().promote(base, due, false)
    first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    if first then on_demand().announce_due(base, math.floor(first / 4096)) end
  end
  return first and math.floor(first / 4096)
end

-- Reads the further fields of a job that has run before or is in Bull's old layout. Also returns its count of stalls.
local function read_past(base, id, stalls)
  local past = call('HMGET', base .. id, 'bw:requeues', 'bw:due', 'stacktrace', 'bw:attempts', 'attempts',
    'backoff', 'backoffDelay', 'bw:wait', 'bw:end')
  if table.remove(past) then
    -- Bull has retried a job that we had ended. Its counters are reset, so that they do not end it again at once.
    call('HDEL', base .. id, 'bw:end', 'bw:ended', 'bw:keep', 'bw:requeues', 'stalledCounter')
    call('HSET', base .. id, 'bw:by', token)
    past[1], stalls = false, false
    on_demand().forget_ending(base, id)
  end
  room = room - #(past[3] or '') - #(past[4] or '')
  past[#past + 1] = is_revoked(base, id)
  return past, stalls
end

-- Returns the ids, the fields of all the jobs, and turns ({index from 0, `bw:held`, 1 if it was its line's last} each).
-- The fields are one list, with eight for each job, since a table in a reply costs Redis as much as a command.
local function claim(base, count, has_lines)
  local popped, due
  if limiter then
    popped, due = on_demand().pop_within_limit(base, count, room, limiter)
    note_due(due)
  else
    popped = call('RPOP', base .. 'wait', count)
  end
  if not popped then return end
  local ids, jobs, turns, time, lease_text = {}, {}, {}, digits(now()), digits(lease)
  local wanted = {'name', 'data', 'opts', 'timestamp', 'bw', 'attemptsMade', 'stalledCounter'}
  if has_lines then wanted[8] = 'bw:held' end
  for index, id in ipairs(popped) do
    if room <= 0 then
      call('RPUSH', base .. 'wait', unpack(on_demand().reversed({unpack(popped, index)})))
      popped = {unpack(popped, 1, index - 1)}
      break
    end
    local key = base .. id
    local name, data, opts, timestamp, marker, attempts, stalls, held = unpack(redis.pcall('HMGET', key, unpack(wanted)))
    if has_lines and not held and on_demand().joins_line(base, id, marker) then
      room, joins_left = room - #(data or ''), joins_left - 1
    elseif data or name or opts or timestamp then
      call('SET', key .. ':lock', token, 'PX', lease_text)
      call('HSET', key, 'processedOn', time, 'bw:by', stalls and token .. '#' .. stalls or token)
      local count, past = #ids, false
      if attempts or stalls or not name then past, stalls = read_past(base, id, stalls) end
      local at = 8 * count
      ids[count + 1], jobs[at + 1], jobs[at + 2], jobs[at + 3], jobs[at + 4] = id, name, data, opts, timestamp
      jobs[at + 5], jobs[at + 6], jobs[at + 7], jobs[at + 8] = marker, attempts, stalls, past
      if held then turns[#turns + 1] = {count, held, on_demand().end_turn(base, id, held)} end
      room = room - #(data or '') - #(opts or '') - #(marker or '')
    else
      -- An id without a hash was removed by its owner, and has nothing to run.
      stopped_short = true
    end
  end
  if call('EXISTS', base .. 'priority', base .. 'limiter:index') > 0 then
    call('ZREM', base .. 'priority', unpack(popped))
    -- Node's workers may have a limiter although this one has none.
    if not limiter and call('EXISTS', base .. 'limiter:index') == 1 then
      for _, id in ipairs(popped) do on_demand().leave_limited(base, id) end
    end
  end
  if #ids > 0 then call('LPUSH', base .. 'active', unpack(ids)) end
  if has_listeners(base) then
    for _, id in ipairs(ids) do publish(base .. 'active@' .. token, id) end
  end
  return ids, jobs, turns
end

-- Claims again for as long as jobs join lines instead of being delivered.
local function claim_from(index, has_lines)
  while want > 0 and room > 0 and joins_left > 0 do
    local joins_before = joins_left
    if has_fair_jobs then on_demand().put_fair_jobs_in_front(bases[index], want) end
    local ids, jobs, turns = claim(bases[index], want, has_lines)
    if ids and #ids > 0 then claims[#claims + 1], want = {index - 1, ids, jobs, turns}, want - #ids end
    if joins_left == joins_before then return end
  end
end

local function first_line_due(base)
  return tonumber(call('ZRANGE', base .. 'bw:lines', 0, 0, 'WITHSCORES')[2])
end

local function claim_with_lines(index)
  local base = bases[index]
  local due = first_line_due(base)
  if not due then return claim_from(index, false) end
  if call('EXISTS', base .. 'meta-paused') == 0 then
    if due <= now() and want > 0 and room > 0 then
      local by_chance = (now() + microseconds) % 2
      local kept = has_fair_jobs and math.min(call('ZCARD', base .. 'bw:fair'), (want + by_chance) / 2) or 0
      on_demand().let_out(base, want - math.floor(kept), lease)
      due = first_line_due(base)
    end
    note_due(due)
    claim_from(index, true)
  end
  note('groups', base, call('HGETALL', base .. 'bw:line-groups'))
end
