-- Putting jobs in line: ready, or delayed.

local function ready_list(base)
  return base .. (call('EXISTS', base .. 'meta-paused') == 1 and 'paused' or 'wait')
end

local function reversed(items)
  local result = {}
  for index = #items, 1, -1 do result[#result + 1] = items[index] end
  return result
end

-- Lifts `count` entries off one end of the list, pushes the ids there, and puts the entries back.
local function insert_under(list, pop, push, count, ids)
  local lifted = count > 0 and reversed(call(pop, list, count)) or {}
  call(push, list, unpack(ids))
  for first = 1, #lifted, 4000 do call(push, list, unpack(lifted, first, math.min(first + 3999, #lifted))) end
end

-- Inserts ids, first to run first, with `ahead` entries still to their right. It goes in from the cheaper
-- side, so a few urgent jobs never pay for a long plain backlog.
local function insert(list, ids, ahead)
  local behind = math.max(call('LLEN', list) - ahead, 0)
  -- LINSERT passes over about this many entries in the time that it takes to lift one and put it back.
  local LIFT = 30
  if behind > 0 and behind * #ids < LIFT * math.min(ahead, behind) then
    local pivot = call('LINDEX', list, behind - 1)
    for _, id in ipairs(ids) do call('LINSERT', list, 'AFTER', pivot, id) end
  elseif behind <= ahead then
    insert_under(list, 'LPOP', 'LPUSH', behind, ids)
  else
    insert_under(list, 'RPOP', 'RPUSH', ahead, reversed(ids))
  end
end

-- Lines up ids of one priority in the order given. The right end of the list stays exactly the members of
-- `priority`, which Bull's placement relies on: so "front" is the front of a priority, not of the list.
local function line_up(base, ids, priority, front)
  if #ids == 0 then return end
  local list, index = ready_list(base), base .. 'priority'
  if priority > 0 then
    insert(list, ids, call('ZCOUNT', index, 0, front and '(' .. digits(priority) or priority))
    for _, id in ipairs(ids) do call('ZADD', index, priority, id) end
  elseif front then
    insert(list, ids, call('ZCARD', index))
  else
    call('LPUSH', list, unpack(ids))
  end
  if heard(base, 'jobs') then
    for _, id in ipairs(ids) do
      publish(base .. 'waiting@bullwork', id)
      publish(base .. 'jobs', id)
    end
  end
end

-- The same for stored jobs, each by its own priority.
local function line_up_stored(base, ids, front)
  local by_priority = {}
  for _, id in ipairs(ids) do
    local priority = tonumber(fields(base .. id, 'priority')[1]) or 0
    if not (priority > 0 and priority < 2 ^ 53) then priority = 0 end
    by_priority[priority] = by_priority[priority] or {}
    table.insert(by_priority[priority], id)
  end
  for priority, same in pairs(by_priority) do line_up(base, same, priority, front) end
end

-- Equal due times keep their order: the tie-breaker follows the last one in that millisecond.
local function delay(base, id, due)
  local key, score = base .. 'delayed', due * 4096
  local last = call('ZREVRANGEBYSCORE', key, score + 4095, score, 'WITHSCORES', 'LIMIT', 0, 1)[2]
  call('ZADD', key, last and math.min(last + 1, score + 4095) or score, id)
end

local function announce_due(base, due)
  publish(base .. 'delayed', digits(due))
end

-- Makes delayed jobs ready.
local function promote(base, ids, front)
  call('ZREM', base .. 'delayed', unpack(ids))
  call('ZREM', base .. 'bw:retry', unpack(ids))
  for _, id in ipairs(ids) do
    if fields(base .. id, 'delay')[1] then call('HSET', base .. id, 'delay', '0') end
  end
  line_up_stored(base, ids, front)
end
