-- Order keys. brokers/contracts/keys.py has the rules.
--
-- `bw:order:<key>` has the key's unfinished jobs, in order, and each job's field `bw:order` names its key. A blocked job
-- is in Bull's `delayed` with the same score, which is never due. It has its own due time, or 0, in `bw:blocked`.
-- Node can end or remove a job without knowing of its key, so `bw:orders` has when a claim must next look at each key.

local CHECK_AFTER = 5000
-- By base, the keys that have lost a job in this script.
local changed_orders = {}

local function note_order(base, key)
  local keys = changed_orders[base] or {list = {}, has = {}}
  changed_orders[base] = keys
  if not keys.has[key] then keys.has[key], keys.list[#keys.list + 1] = true, key end
end

-- Puts a job behind the others of the key. If there are some, it is now blocked, and this returns true.
local function join_order(base, id, key, due)
  local members = base .. 'bw:order:' .. key
  local last = call('ZRANGE', members, -1, -1, 'WITHSCORES')
  now()
  -- The score has the same scale as a held job's. It is above the last one even if the clock was set back.
  local score = digits(math.max(microseconds * 100, (tonumber(last[2]) or 0) + 128))
  call('ZADD', members, score, id)
  if not last[1] then
    call('ZADD', base .. 'bw:orders', now() + CHECK_AFTER, key)
    return false
  end
  call('ZADD', base .. 'delayed', score, id)
  call('HSET', base .. id, 'bw:blocked', digits(due or 0))
  return true
end

-- For a job that is ending or being deleted. `unblock_jobs` must follow.
local function leave_order(base, id)
  local job = fields(base .. id, 'bw:order', 'bw:blocked')
  if not job[1] then return end
  if job[2] then call('HDEL', base .. id, 'bw:blocked') end
  call('ZREM', base .. 'bw:order:' .. job[1], id)
  note_order(base, job[1])
end

-- Adds a blocked job to `ready`, or has it wait for its own due time.
local function release(base, id, due, ready)
  call('HDEL', base .. id, 'bw:blocked')
  call('ZREM', base .. 'delayed', id)
  if due == 0 then
    ready[#ready + 1] = id
  else
    delay(base, id, due)
    announce_due(base, due)
  end
end

-- Bull's empty() leaves the hashes of delayed jobs behind.
local function was_emptied(base, id)
  local job = fields(base .. id, 'delay', 'attemptsMade', 'bw:held')
  if (job[1] or '0') == '0' and not (job[2] or job[3]) then return false end
  if call('ZSCORE', base .. 'delayed', id) or call('ZSCORE', base .. 'bw:fair', id) then return false end
  for _, list in ipairs({base .. 'active', ready_list(base)}) do
    work = work + PASS * call('LLEN', list)
    if work >= MOST_BYTES or call('LPOS', list, id) then return false end
  end
  return true
end

local function unblock_first(base, key, ready)
  local members = base .. 'bw:order:' .. key
  repeat
    local first = call('ZRANGE', members, 0, 0, 'WITHSCORES')
    local id = first[1]
    if not id then return call('ZREM', base .. 'bw:orders', key) end
    local job = fields(base .. id, 'bw:order', 'bw:blocked', 'finishedOn')
    if job[1] == key and not job[3] then
      if not job[2] then
        if not was_emptied(base, id) then return end
      elseif call('ZSCORE', base .. 'delayed', id) == first[2] then
        return release(base, id, tonumber(job[2]) or 0, ready)
      end
    end
    -- Node has ended, removed or promoted it.
    call('ZREM', members, id)
    work = work + 4 * COMMAND
  until work >= MOST_BYTES
  call('ZADD', base .. 'bw:orders', 0, key)
end

local function unblock_jobs()
  for base, keys in pairs(changed_orders) do
    local ready = {}
    for _, key in ipairs(keys.list) do unblock_first(base, key, ready) end
    make_stored_ready(base, ready, false)
  end
  changed_orders = {}
end

-- True if keys are left that must be looked at without delay.
local function check_orders(base)
  local keys = call('ZRANGEBYSCORE', base .. 'bw:orders', '-inf', now(), 'LIMIT', 0, 20)
  if #keys > 0 then write_even_if_full() end
  for _, key in ipairs(keys) do
    call('ZADD', base .. 'bw:orders', now() + CHECK_AFTER, key)
    note_order(base, key)
  end
  return #keys == 20 and call('ZCOUNT', base .. 'bw:orders', 0, 0) > 0
end

-- Takes jobs out of `bw:fair` other than for a claim. Returns how many were in it.
local function leave_rounds(base, ...)
  local removed = call('ZREM', base .. 'bw:fair', ...)
  if removed > 0 and call('EXISTS', base .. 'bw:fair') == 0 then
    call('UNLINK', base .. 'bw:fair-keys', base .. 'bw:plain-round')
  end
  return removed
end
