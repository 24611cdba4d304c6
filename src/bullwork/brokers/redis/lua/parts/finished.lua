-- Recording that jobs have finished.

-- Bull 0.x to 2.x keep `completed` and `failed` as plain sets. They stay what they are.
-- If only one of the two exists yet, the other follows it.
local kinds = {}
local function is_set(key)
  kinds[key] = kinds[key] or call('TYPE', key).ok
  if kinds[key] == 'none' then
    local completed, failed = string.match(key, '^(.*:)completed$'), string.match(key, '^(.*:)failed$')
    local other = completed and completed .. 'failed' or failed and failed .. 'completed'
    kinds[key] = other and call('TYPE', other).ok == 'set' and 'set' or 'zset'
  end
  return kinds[key] == 'set'
end

local function add_members(key, ids)
  if is_set(key) then return call('SADD', key, unpack(ids)) end
  local scored, score = {}, digits(now())
  for index, id in ipairs(ids) do scored[2 * index - 1], scored[2 * index] = score, id end
  call('ZADD', key, unpack(scored))
end

-- Records that `holder` has just ended jobs, which are to be kept for `promise` milliseconds. See sweep.lua.
local function record_promise(base, promise, holder)
  if call('ZADD', base .. 'bw:promise:' .. promise, 'GT', digits(now()), holder) == 1 then
    call('HSETNX', base .. 'bw:promises', promise, digits(now() - 1))
  end
end

local function holder_of(token)
  return string.match(token, '^[^:]*')
end
