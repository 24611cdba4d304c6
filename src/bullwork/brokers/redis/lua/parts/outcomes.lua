-- For exchange.lua: storing the outcomes that are not stored in bulk.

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
local function drop_copy(base, id)
  for _, name in ipairs({'delayed', 'priority'}) do call('ZREM', base .. name, id) end
  for _, name in ipairs({'wait', 'paused'}) do call('LREM', base .. name, 0, id) end
  leave_limited(base, id)
end

local has_orders = {}

local function store_ending(base, id, outcome)
  has_orders[base] = has_orders[base] or call('EXISTS', base .. 'bw:orders')
  if has_orders[base] == 1 then leave_order(base, id) end
  if outcome.effects then
    outcome.ending.follow_up = not apply_effects(outcome.effects)
    if outcome.ending.follow_up then note('owed', base, id, outcome.token) end
  end
  finish(base, id, outcome.ending, promise, outcome.token)
end

-- Whether a job that is about to wait has entries in its history that it has not seen.
local function has_news(base, id, seen)
  return seen and (tonumber(fields(base .. id, 'bw:entries')[1]) or 0) > seen
end

local function store_others()
  local requeued, first_due = {}, {}
  for _, outcome in ipairs(others) do
    local base, id = outcome.base, outcome.id
    if not owns(base, id, outcome.token, call('GET', base .. id .. ':lock')) then
      refuse_unless_stored(base, id, outcome.token)
    elseif not outcome.ending and is_revoked(base, id) then
      note('revoked', base, id, outcome.token)
    else
      call('DEL', base .. id .. ':lock')
      if call('LREM', base .. 'active', '-1', id) == 0 then drop_copy(base, id) end
      call('SREM', base .. 'stalled', id)
      if not (outcome.ending and outcome.ending.set == 'completed') then
        redis.pcall('HSET', base .. id, 'bw:by', '-' .. outcome.token, unpack(outcome.fields))
      end
      if outcome.ending then
        store_ending(base, id, outcome)
      elseif outcome.delay > 0 and not has_news(base, id, outcome.seen) then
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
end
