-- needs: ending states indexes
-- Deletes a slice of our own jobs that finished over `ttl` ago, other than dead letters. Jobs that Bull
-- added are kept; `bw:swept` remembers how far those go, so that they are passed over only once.
-- Input: base, ttl, whether the caller is a worker. Returns 1 if there may be more.
local base, ttl, by_worker = unpack(input)
local SLICE, swept = 1000, base .. 'bw:swept'

-- Workers leave word of how long they keep results, and a producer never deletes one sooner.
local promised = tonumber(call('GET', base .. 'bw:ttl')) or 0
if not by_worker then
  ttl = math.max(ttl, promised)
elseif ttl >= promised then
  redis.pcall('SET', base .. 'bw:ttl', digits(ttl), 'PX', digits(ttl + math.min(ttl, 120000)))
end

if call('EXISTS', base .. 'completed', base .. 'failed', base .. 'bw:revoked', base .. 'bw:dropped',
  base .. 'bw:retry', base .. 'bw:revoking') == 0 then
  return 0
end

local cutoff = now() - ttl
local oldest_follow_up = tonumber(call('ZRANGE', base .. 'bw:follow-ups', 0, 0, 'WITHSCORES')[2])
cutoff = math.min(cutoff, oldest_follow_up and oldest_follow_up - 1 or cutoff)

-- Node hands on only `opts` to the next occurrence of a repeatable job, so those are marked there.
local function is_ours(id)
  if fields(base .. id, 'bw')[1] then return true end
  return string.sub(id, 1, 7) == 'repeat:' and string.find(fields(base .. id, 'opts')[1] or '', '"bullwork":', 1, true)
end

local function sweep_sorted(name, home)
  local key, from = base .. name, '(' .. (call('HGET', swept, name) or '-1')
  local edge = call('ZRANGEBYSCORE', key, from, cutoff, 'WITHSCORES', 'LIMIT', SLICE, 1)[2]
  local kept = false
  -- Whole milliseconds at a time, so that the mark never falls inside one.
  for _, id in ipairs(call('ZRANGEBYSCORE', key, from, edge or cutoff)) do
    if name ~= home and not is_marked(base, name, id) then
      call('ZREM', key, id)
    elseif is_ours(id) or call('EXISTS', base .. id) == 0 then
      delete_job(base, id)
      call('ZREM', key, id)
      if name ~= home then remove_member(base .. home, id) end
    else
      kept = true
    end
  end
  if kept then redis.pcall('HSET', swept, name, edge or digits(cutoff)) end
  return edge ~= nil
end

local function sweep_plain_set(name)
  local scan = call('SSCAN', base .. name, call('HGET', swept, 'cursor') or '0', 'COUNT', SLICE)
  for _, id in ipairs(scan[2]) do
    local job = fields(base .. id, 'bw', 'finishedOn')
    if job[1] and (tonumber(job[2]) or cutoff + 1) <= cutoff then
      delete_job(base, id)
      call('SREM', base .. name, id)
    end
  end
  if scan[1] == '0' then call('HDEL', swept, 'cursor') else call('HSET', swept, 'cursor', scan[1]) end
  return scan[1] ~= '0'
end

local function heal_a_sample()
  for _, name in ipairs({'bw:revoked', 'bw:dropped', 'bw:retry'}) do
    heal(base, name, call('ZRANDMEMBER', base .. name, 100) or {})
  end
  heal(base, 'bw:retry', call('ZRANGEBYSCORE', base .. 'bw:retry', '-inf', now(), 'LIMIT', 0, SLICE))
  for _, id in ipairs(call('SRANDMEMBER', base .. 'bw:revoking', 20)) do
    if fields(base .. id, 'finishedOn')[1] or not is_job(base .. id) then call('SREM', base .. 'bw:revoking', id) end
  end
end

local more
if is_set(base .. 'completed') then
  more = sweep_plain_set('completed')
else
  more = sweep_sorted('completed', 'completed')
end
if call('EXISTS', base .. 'bw:revoked', base .. 'bw:dropped', base .. 'bw:retry', base .. 'bw:revoking') > 0 then
  more = sweep_sorted('bw:revoked', 'failed') or more
  more = sweep_sorted('bw:dropped', 'failed') or more
  heal_a_sample()
end
return more and 1 or 0
