-- Ending and deleting jobs.

local function is_member(key, id)
  if is_set(key) then return call('SISMEMBER', key, id) == 1 end
  return call('ZSCORE', key, id) ~= false
end

local function remove_member(key, id)
  return call(is_set(key) and 'SREM' or 'ZREM', key, id) == 1
end

-- Bull may since have retried, removed or replaced a job in `bw:revoked` or `bw:dropped`. An entry counts
-- only while its score is the job's `finishedOn`.
local function is_marked(base, index, id)
  local score = tonumber(call('ZSCORE', base .. index, id))
  return score ~= nil and score == tonumber(fields(base .. id, 'finishedOn')[1])
end

-- Everything in `failed` is a dead letter unless it says otherwise, so Bull's own retry needs to undo nothing.
local function is_dead_letter(base, id)
  return is_member(base .. 'failed', id)
    and not is_marked(base, 'bw:revoked', id)
    and not is_marked(base, 'bw:dropped', id)
end

-- For as long as any id is listed as put off by Bull's limiter, the limiter puts off every new job too.
local function leave_limited(base, id)
  local limited = call('HGET', base .. 'limiter:index', id)
  if limited then
    call('HDEL', base .. 'limiter:index', id)
    redis.pcall('SREM', limited, id)
  end
end

-- A repeatable job continues only when its latest occurrence is claimed. If that is removed, Bull must stop listing it.
local function end_schedule(base, id)
  local due = string.match(id, '^repeat:.*:(%d+)$')
  if not due then return end
  local _, key = pcall(function() return cjson.decode(fields(base .. id, 'opts')[1])['repeat'].key end)
  if type(key) == 'string' and tonumber(call('ZSCORE', base .. 'repeat', key)) == tonumber(due) then
    call('ZREM', base .. 'repeat', key)
  end
end

local function release_dedupe_key(base, id, keep_window)
  local job = fields(base .. id, 'deid', 'bw:until')
  local key = job[1] and base .. 'de:' .. job[1]
  if not key or call('GET', key) ~= id then return end
  if keep_window and (tonumber(job[2]) or 0) > now() then
    call('PEXPIREAT', key, job[2])
  elseif not keep_window or call('PTTL', key) == -1 then
    call('DEL', key)
  end
end

local function delete_job(base, id)
  call('UNLINK', base .. id, base .. id .. ':logs')
end

-- For deleting many. Redis frees a hash of few fields at once, in about a twentieth of the time that reading it takes.
local function delete_and_count(base, id)
  for _, field in ipairs({'data', 'returnvalue'}) do
    work = work + (tonumber(redis.pcall('HSTRLEN', base .. id, field)) or 0) / 20
  end
  delete_job(base, id)
end

local function forget_ending(base, id)
  call('ZREM', base .. 'bw:revoked', id)
  call('ZREM', base .. 'bw:dropped', id)
  call('ZREM', base .. 'bw:follow-ups', id)
end

-- All the endings of one script share this many deletions. Each ending adds two, so that trimming always keeps up.
local trims_left = 1000

local function trim(base, set, ids)
  trims_left = trims_left - #ids
  for _, id in ipairs(ids) do
    if not call('ZSCORE', base .. 'bw:follow-ups', id) then
      delete_and_count(base, id)
      forget_ending(base, id)
      call('ZREM', set, id)
      if work >= MOST_BYTES then return end
    end
  end
end

-- `ending`: set ("completed" or "failed"), text (the value or the reason), fields (for HSET), and optionally
-- index ("bw:revoked" or "bw:dropped"), follow_up, and Bull's keep_count and keep_age.
-- A success comes with the token of its claim.
local function finish(base, id, ending, promise, token)
  local set = base .. ending.set
  release_dedupe_key(base, id, true)
  call('SREM', base .. 'bw:revoking', id)
  if ending.keep_count == 0 and not ending.follow_up then
    delete_job(base, id)
  else
    call('HSET', base .. id, 'finishedOn', digits(now()), unpack(ending.fields))
    if ending.set == 'failed' then call('HSET', base .. id, 'bw:ended', digits(now())) end
    add_members(set, {id})
    if ending.index then
      call('ZADD', base .. ending.index, now(), id)
      call('HSET', base .. id, 'bw:keep', promise)
      record_promise(base, promise, '')
    elseif ending.set == 'completed' then
      record_promise(base, promise, holder_of(token))
    end
    if ending.follow_up then call('ZADD', base .. 'bw:follow-ups', now(), id) end
    trims_left = trims_left + 2
    if ending.keep_age and not is_set(set) then
      trim(base, set, call('ZRANGEBYSCORE', set, '-inf', now() - ending.keep_age * 1000, 'LIMIT', 0, trims_left))
    end
    if (ending.keep_count or 0) > 0 and not is_set(set) then
      local excess = math.min(call('ZCARD', set) - ending.keep_count, trims_left)
      if excess > 0 then trim(base, set, call('ZRANGE', set, 0, excess - 1)) end
    end
  end
  if has_listeners(base, ending.set) then publish(set, cjson.encode({jobId = id, val = ending.text})) end
end

local function has_follow_up(base, id)
  return string.find(fields(base .. id, 'bw')[1] or '', '"follow_up":"', 1, true) ~= nil
end
