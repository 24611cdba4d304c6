-- Put ahead of every script. docs/internals/redis.md maps the keys.
-- `base` is "<prefix>:<queue>:". Times are milliseconds on the server's clock.
-- A script's input is one MessagePack array. KEYS[1] only routes the call in a cluster. The other KEYS
-- are those that the script's `-- keys:` lines name, which it declares and then reaches by their names.
-- Redis does not roll a script back, so nothing here may fail on what another client stored.

local call = redis.call
local input = cmsgpack.unpack(ARGV[1])

local clock, microseconds
local function now()
  if not clock then
    local time = call('TIME')
    clock, microseconds = time[1] * 1000 + math.floor(time[2] / 1000), time[1] * 1000000 + time[2]
  end
  return clock
end

-- Redis serves nobody else while a script runs, so a script that could go on for long counts its work and
-- stops early. The unit is the time that it takes to read one byte into Lua and send it on.
-- MOST_BYTES is MAX_BATCH_BYTES, which scripts.py puts ahead of this file.
local work = 0
-- What it costs for a command to pass over one entry of a list, to pop one and push it back, and to look at a key.
local PASS, LIFT, COMMAND = 5, 150, 500

-- Lua itself would print 14 digits at most.
local function digits(number)
  return string.format('%.0f', number)
end

-- At maxmemory, Redis refuses a script only if its first write can take more memory. After a delete, even of a key that
-- does not exist, it lets the script run on. Workers need that, since only they can make room.
local function write_even_if_full()
  call('DEL', KEYS[1])
end

-- Notifications are hints, and an ACL may forbid them.
local function publish(channel, text)
  redis.pcall('PUBLISH', channel, text)
end

-- Publishing costs as much as a write, so a batch first asks whether anyone may be listening. Bull subscribes by pattern
-- to the channels whose names have a token. A cluster node knows only its own subscribers, so the answer is always yes
-- for a queue with braces, which every queue in a cluster has.
local patterns
local function has_listeners(base, channel)
  if string.find(base, '{', 1, true) then return true end
  patterns = patterns or redis.pcall('PUBSUB', 'NUMPAT')
  return patterns ~= 0 or (channel ~= nil and redis.pcall('PUBSUB', 'NUMSUB', base .. channel)[2] ~= 0)
end

-- Asks without reading `data`, which can be megabytes.
local function is_job(key)
  return redis.pcall('HEXISTS', key, 'data') == 1 or redis.pcall('HEXISTS', key, 'timestamp') == 1
end

-- As HMGET, but a key that is not a hash has no values instead of causing an error.
local function fields(key, ...)
  local values = redis.pcall('HMGET', key, ...)
  return values.err and {} or values
end
