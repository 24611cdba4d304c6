-- Applies changes to limits. brokers/contracts/permits.py has the rules.
-- Input: base, lease, RATE_STEPS, changes. A change is {concurrency, starts, period, returns, requests}, with its key
--   in KEYS. A return is {job, token, is_unused}, and a request {job, token, line, has_turn, is_last, is_running}.
-- Returns, as MessagePack, {granted, room, wait, waiting} for each change.
--
-- A limit is one hash. A job's field is its permit: its token, when it lapses, and when its start was counted or 0.
-- The field "" holds the rest: see `read_limit`. Invariant: `held` is the number of permits, and none of them lapses
-- before `first_lapse`, so until then a change reads only the permits that it names.
local base, lease, RATE_STEPS, changes = unpack(input)
local PERMITS_FORMAT, UNLIMITED = 1, 2 ^ 30
local time = now()

-- `steps` are {latest start, how many starts} each, oldest first. `needed` is when the last start lapses.
local function read_limit(key)
  local stored, _, held, first_lapse, needed, steps, waiting = call('HGET', key, '')
  if stored then _, held, first_lapse, needed, steps, waiting = cmsgpack.unpack(stored) end
  return {
    key = key, held = held or 0, first_lapse = first_lapse or 0, needed = needed or 0, steps = steps or {},
    waiting = waiting or {}, started = 0,
  }
end

-- renew_permits.lua cannot reach the limits whose permits it extends, so one that has permits is kept for a day more.
local lease_text, lease_and_a_day = digits(lease), digits(lease + 86400000)
local function save_limit(limit, concurrency)
  local key, held, needed = limit.key, limit.held, limit.needed
  if held == 0 and needed <= time and #limit.waiting == 0 then return call('DEL', key) end
  call('HSET', key, '', cmsgpack.pack(PERMITS_FORMAT, held, limit.first_lapse, needed, limit.steps, limit.waiting))
  local ttl = held > 0 and concurrency > 0 and lease_and_a_day or lease_text
  local left = needed - time + (#limit.waiting > 0 and lease or 0)
  call('PEXPIRE', key, left > tonumber(ttl) and left or ttl)
end

-- When a permit that is past its `lapse` really lapses. See renew_permits.lua.
local function extended(token, lapse)
  local key = base .. string.match(token, '^[^:]*') .. ':extension'
  local since = tonumber(call('GET', key))
  return since and since < lapse and time + call('PTTL', key) or lapse
end

local function read_permit(limit, job)
  local stored = limit.held > 0 and call('HGET', limit.key, job)
  if stored then return cmsgpack.unpack(stored) end
end

-- Without a limit on concurrency nothing waits for a lapse, so the permits are read only once a lease.
local function drop_lapsed_permits(limit, concurrency)
  if limit.held == 0 or time < limit.first_lapse + (concurrency > 0 and 0 or lease) then return end
  local stored = call('HGETALL', limit.key)
  limit.first_lapse = time + lease
  for index = 1, #stored, 2 do
    if stored[index] ~= '' then
      local token, lapse = cmsgpack.unpack(stored[index + 1])
      if lapse <= time and concurrency > 0 then lapse = extended(token, lapse) end
      if lapse <= time then
        limit.held = limit.held - call('HDEL', limit.key, stored[index])
      else
        limit.first_lapse = math.min(limit.first_lapse, lapse)
      end
    end
  end
end

local function drop_old_starts(limit, period)
  local steps = limit.steps
  while steps[1] and steps[1][1] + period <= time do table.remove(steps, 1) end
  for _, step in ipairs(steps) do limit.started = limit.started + step[2] end
  if steps[1] then limit.needed = steps[#steps][1] + period end -- A deploy may have changed the period.
end

local function count_start(limit, period)
  local steps, width = limit.steps, period / RATE_STEPS
  local last = steps[#steps]
  if last and math.floor(last[1] / width) >= math.floor(time / width) then
    last[1], last[2] = math.max(last[1], time), last[2] + 1
  else
    steps[#steps + 1] = {time, 1}
  end
  limit.started, limit.needed = limit.started + 1, math.max(limit.needed, time + period)
end

local function give_back(limit, period, job, token, is_unused)
  local owner, _, started_at = read_permit(limit, job)
  if owner ~= token then return end
  limit.held = limit.held - call('HDEL', limit.key, job)
  if not is_unused or started_at + period <= time then return end
  for _, step in ipairs(limit.steps) do
    if step[1] >= started_at then
      step[2] = math.max(step[2] - 1, 0)
      return
    end
  end
end

local function index_of(items, wanted)
  for index, item in ipairs(items) do
    if item == wanted then return index end
  end
end

local function ask(limit, concurrency, starts, period, job, token, line, has_turn, is_last, is_running)
  local owner, _, started_at = read_permit(limit, job)
  local waits_at = index_of(limit.waiting, line)
  if owner ~= token then
    if is_running and owner then return true end
    started_at = 0
    if not is_running then
      local has_slot = owner or ((has_turn or not waits_at) and (concurrency == 0 or limit.held < concurrency))
      if not has_slot or (starts > 0 and limit.started >= starts) then
        if not waits_at then table.insert(limit.waiting, line) end
        return false
      end
      if starts > 0 then
        count_start(limit, period)
        started_at = time
      end
    end
  end
  if is_last and waits_at then table.remove(limit.waiting, waits_at) end
  if has_turn and not is_last and not waits_at then table.insert(limit.waiting, line) end
  if not owner then limit.held = limit.held + 1 end
  limit.first_lapse = limit.held == 1 and time + lease or math.min(limit.first_lapse, time + lease)
  call('HSET', limit.key, job, cmsgpack.pack(token, time + lease, started_at))
  return true
end

local function room_and_wait(limit, concurrency, starts, period)
  local room, opens = UNLIMITED, time
  if concurrency > 0 then
    room = concurrency - limit.held
    if room <= 0 then opens = limit.first_lapse end
  end
  if starts > 0 then
    local left = starts - limit.started
    room = math.min(room, left)
    for _, step in ipairs(limit.steps) do
      if left > 0 then break end
      left, opens = left + step[2], math.max(opens, step[1] + period)
    end
  end
  return math.max(room, 0), (opens - time) / 1000
end

write_even_if_full()
local answers = {}
for index, change in ipairs(changes) do
  local concurrency, starts, period, returns, requests = unpack(change)
  local limit, granted = read_limit(KEYS[index + 1]), {}
  for _, each in ipairs(returns) do give_back(limit, period, unpack(each)) end
  drop_lapsed_permits(limit, concurrency)
  -- Code without a rate leaves the starts alone: during a deploy, other workers may still have one.
  if starts > 0 then drop_old_starts(limit, period) end
  for at, each in ipairs(requests) do granted[at] = ask(limit, concurrency, starts, period, unpack(each)) end
  save_limit(limit, concurrency)
  local room, wait = room_and_wait(limit, concurrency, starts, period)
  answers[index] = {granted, room, wait, limit.waiting}
end
return cmsgpack.pack(answers)
