-- needs: finished ending held states indexes
-- keys: delayed bw:retry bw:swept bw:ttl bw:ttl:producers
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- Deletes a slice of our own finished jobs whose time is up, other than dead letters. Jobs that Bull added are kept.
-- Input: base, ttl, the caller's role ("worker" or "producer" of this queue, or "outsider").
-- Returns 1 if there may be more.
--
-- A job is kept for as long as the process that ended it promised. So that a result takes no memory for that,
-- the promise is stored once for each worker, and the result's `bw:by` names the worker. `bw:promise:<ttl>` holds
-- those who promised that ttl, each with the time of its latest ending. A job in `failed` has it in `bw:keep`.
-- Each promise is swept by itself, in order of finish time, and `bw:promises` says how far each has got.
-- A job without a promise was ended by Node or an older bullwork. It is kept for `ttl`, and `bw:swept` says how far
-- that sweep has got.
local base, ttl, role = unpack(input)
local SLICE, swept = 1000, base .. 'bw:swept'

local function announced(name)
  return tonumber(call('GET', base .. name)) or 0
end

local function announce(name)
  if ttl >= announced(name) then
    redis.pcall('SET', base .. name, digits(ttl), 'PX', digits(ttl + math.min(ttl, 120000)))
  end
end

if role == 'worker' then announce('bw:ttl') elseif role == 'producer' then announce('bw:ttl:producers') end

if call('EXISTS', base .. 'completed', base .. 'failed', base .. 'bw:revoked', base .. 'bw:dropped',
  base .. 'bw:retry', base .. 'bw:revoking', base .. 'bw:promises') == 0 then
  return 0
end

-- Nobody keeps a job for less than the queue's workers do, and an outsider defers to its producers too.
ttl = math.max(ttl, announced('bw:ttl'), role == 'outsider' and announced('bw:ttl:producers') or 0)

local oldest_follow_up = tonumber(call('ZRANGE', base .. 'bw:follow-ups', 0, 0, 'WITHSCORES')[2]) or math.huge
local function cutoff_for(duration)
  return math.min(now() - duration, oldest_follow_up - 1)
end

-- Longest first.
local promises, stored = {}, call('HGETALL', base .. 'bw:promises')
for index = 1, #stored, 2 do
  local name = stored[index]
  promises[#promises + 1] = {
    name = name, ttl = tonumber(name), key = base .. 'bw:promise:' .. name, swept = tonumber(stored[index + 1]),
    latest = {},
  }
end
table.sort(promises, function(one, other) return one.ttl > other.ttl end)

local function latest_ending(promise, holder)
  promise.latest[holder] = promise.latest[holder] or tonumber(call('ZSCORE', promise.key, holder)) or 0
  return promise.latest[holder]
end

-- Whether the job is ours to delete, the promise whose sweep has yet to reach it if there is one, and when it ended.
local function examine(id, has_failed)
  local marker, by, stalls, finished, ended, keep =
    unpack(fields(base .. id, 'bw', 'bw:by', 'stalledCounter', 'finishedOn', 'bw:ended', 'bw:keep'))
  -- Node hands on only `opts` to the next occurrence of a repeatable job, so those are marked there.
  if not (marker or string.sub(id, 1, 7) == 'repeat:'
    and string.find(fields(base .. id, 'opts')[1] or '', '"bullwork":', 1, true)) then
    return call('EXISTS', base .. id) == 0
  end
  -- If the job went back in line after that claim or ending, somebody else has ended it. See lease.lua.
  local holder, stalls_then = string.match(by or '', '^([^-][^:]*):[^#]*#?(.*)$')
  if has_failed then
    holder = ended == finished and ''
  elseif stalls_then ~= (stalls or '') then
    holder = nil
  end
  finished = tonumber(finished)
  for _, promise in ipairs(holder and finished and promises or {}) do
    if (not has_failed or keep == promise.name)
      and promise.swept < finished and finished <= latest_ending(promise, holder) then
      return true, promise, finished
    end
  end
  return true, nil, finished
end

local is_plain_set = is_set(base .. 'completed')
local indexes = {'bw:revoked', 'bw:dropped', not is_plain_set and 'completed' or nil}

-- Where a slice that starts after `from` ends. It never splits the jobs of one millisecond, since progress is stored
-- as a time.
local function slice_end(name, from, cutoff)
  return tonumber(call('ZRANGEBYSCORE', base .. name, '(' .. from, cutoff, 'WITHSCORES', 'LIMIT', SLICE, 1)[2])
    or cutoff
end

-- Deletes the jobs with this promise, or with none. Returns whether it passed over any others.
-- It stops early if they are large, and the stored progress must then stay where it is.
local seen = 0
local function sweep_sorted(name, from, to, wanted)
  local key, has_failed, kept = base .. name, name ~= 'completed', false
  for _, id in ipairs(call('ZRANGEBYSCORE', key, '(' .. from, to)) do
    if work >= MOST_BYTES then break end
    seen = seen + 1
    local is_ours, promise = examine(id, has_failed)
    if has_failed and not is_marked(base, name, id) then
      call('ZREM', key, id)
    elseif is_ours and promise == wanted then
      delete_and_count(base, id)
      call('ZREM', key, id)
      if has_failed then remove_member(base .. 'failed', id) end
    else
      kept = true
    end
  end
  return kept
end

local function sweep_promise(promise)
  local cutoff, from = cutoff_for(promise.ttl), digits(promise.swept)
  if cutoff <= promise.swept then return false end
  local to = cutoff
  for _, name in ipairs(indexes) do to = slice_end(name, from, to) end
  for _, name in ipairs(indexes) do sweep_sorted(name, from, to, promise) end
  if work >= MOST_BYTES then return true end
  promise.swept = to
  call('ZREMRANGEBYSCORE', promise.key, '-inf', to)
  if call('EXISTS', promise.key) == 1 then
    call('HSET', base .. 'bw:promises', promise.name, digits(to))
  else
    call('HDEL', base .. 'bw:promises', promise.name)
  end
  return to < cutoff
end

local function sweep_unpromised(name)
  local cutoff, from = cutoff_for(ttl), call('HGET', swept, name) or '-1'
  local to = slice_end(name, from, cutoff)
  local kept = sweep_sorted(name, from, to, nil)
  if work >= MOST_BYTES then return true end
  if kept then redis.pcall('HSET', swept, name, digits(to)) end
  return to < cutoff
end

local function sweep_plain_set()
  local scan = call('SSCAN', base .. 'completed', call('HGET', swept, 'cursor') or '0', 'COUNT', SLICE)
  for _, id in ipairs(scan[2]) do
    local is_ours, promise, finished = examine(id, false)
    if is_ours and finished and finished <= cutoff_for(promise and promise.ttl or ttl) then
      delete_and_count(base, id)
      call('SREM', base .. 'completed', id)
      if work >= MOST_BYTES then return true end
    end
  end
  if scan[1] == '0' then call('HDEL', swept, 'cursor') else redis.pcall('HSET', swept, 'cursor', scan[1]) end
  return scan[1] ~= '0'
end

local function drop_some_stale_entries()
  for _, name in ipairs({'bw:revoked', 'bw:dropped', 'bw:retry'}) do
    drop_stale_entries(base, name, call('ZRANDMEMBER', base .. name, 100) or {})
  end
  drop_stale_entries(base, 'bw:retry', call('ZRANGEBYSCORE', base .. 'bw:retry', '-inf', now(), 'LIMIT', 0, SLICE))
  for _, id in ipairs(call('SRANDMEMBER', base .. 'bw:revoking', 20)) do
    if fields(base .. id, 'finishedOn')[1] or not is_job(base .. id) then call('SREM', base .. 'bw:revoking', id) end
  end
end

if is_plain_set and sweep_plain_set() then return 1 end
for _, promise in ipairs(promises) do
  if seen >= SLICE or sweep_promise(promise) then return 1 end
end
for _, name in ipairs(indexes) do
  if seen >= SLICE or sweep_unpromised(name) then return 1 end
end
if call('EXISTS', base .. 'bw:revoked', base .. 'bw:dropped', base .. 'bw:retry', base .. 'bw:revoking') > 0 then
  drop_some_stale_entries()
end
return 0
