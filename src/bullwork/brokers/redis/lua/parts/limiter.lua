-- Bull's queue limiter. `limiter` has max, duration and grouped; the budget is shared with Node's workers.

-- Spends one start, or else says for how many milliseconds the job must be put off.
local function limiter_wait(base, id, limiter)
  local group = limiter.grouped and string.match(id, ':([^:]*)$')
  local key = base .. 'limiter' .. (group and ':' .. group or '')
  local limited, gap = key .. ':limited', limiter.duration / limiter.max
  local starts, left = tonumber(call('GET', key)) or 0, call('PTTL', key)
  -- A job that was put off has had its turn in line. A newcomer waits behind those that still are.
  local ahead = call('SISMEMBER', limited, id) == 1 and 0 or call('SCARD', limited)
  leave_limited(base, id)
  call('SREM', limited, id)
  if ahead == 0 and starts < limiter.max then
    call('INCR', key)
    if left < 0 then call('PEXPIRE', key, limiter.duration) end
    return nil
  end
  call('SADD', limited, id)
  call('HSET', base .. 'limiter:index', id, limited)
  return math.ceil(math.max(left, 1) + (ahead > 0 and 1.1 * ahead or starts - limiter.max) * gap)
end

-- Takes ids off `wait` until `count` may start or their data fills `room`, and delays the others.
-- Also returns when the first of those is due.
local function pop_within_limit(base, count, room, limiter)
  local allowed, first_due = {}, nil
  for _ = 1, 1000 do
    local id = #allowed < count and room > 0 and call('RPOP', base .. 'wait')
    if not id then break end
    local wait = call('EXISTS', base .. id) == 1 and limiter_wait(base, id, limiter)
    if wait then
      call('ZREM', base .. 'priority', id)
      delay(base, id, now() + wait)
      first_due = math.min(now() + wait, first_due or math.huge)
    else
      if wait == false then leave_limited(base, id) end
      allowed[#allowed + 1] = id
      room = room - (tonumber(redis.pcall('HSTRLEN', base .. id, 'data')) or 0)
    end
  end
  if first_due then announce_due(base, first_due) end
  return #allowed > 0 and allowed, first_due
end
