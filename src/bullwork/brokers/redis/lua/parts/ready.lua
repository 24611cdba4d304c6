-- Placing jobs in Bull's structures: among the ready ones, or the delayed.

local function ready_list(base)
  return base .. (call('EXISTS', base .. 'meta-paused') == 1 and 'paused' or 'wait')
end

local function reversed(items)
  local result = {}
  for index = #items, 1, -1 do result[#result + 1] = items[index] end
  return result
end

-- Pops entries off one end of the list, and pushes them back with new ids among them. That is called lifting them.
-- `layers` are {how many entries go back on top of the ids, the ids in the order of pushing}, deepest first.
local function insert_under(list, pop, push, layers)
  local depth = layers[1][1]
  local lifted, items, count = depth > 0 and call(pop, list, depth), {}, 0
  layers[#layers + 1] = {0, {}}
  for _, layer in ipairs(layers) do
    for index = depth, layer[1] + 1, -1 do
      count = count + 1
      items[count] = lifted[index]
    end
    for _, id in ipairs(layer[2]) do
      count = count + 1
      items[count] = id
    end
    depth = layer[1]
  end
  for first = 1, count, 4000 do call(push, list, unpack(items, first, math.min(first + 3999, count))) end
end

-- Inserts groups of ids, first to run first. Each has `ids`, and how many entries stay `ahead` of them.
-- The first groups go in from the right and the others from the left, split where that costs least. So a few
-- urgent jobs never pay for a long plain backlog, and any number of groups lift no entry twice.
local function insert(list, groups)
  local length = call('LLEN', list)
  for _, group in ipairs(groups) do group.ahead = math.min(group.ahead, length) end
  local split, least, by_search, searches = #groups, LIFT * groups[#groups].ahead, false, 0
  for index = #groups, 1, -1 do
    local behind = length - groups[index].ahead
    searches = searches + PASS * behind * #groups[index].ids
    local cost = math.min(searches, LIFT * behind) + (index > 1 and LIFT * groups[index - 1].ahead or 0)
    if cost <= least then split, least, by_search = index - 1, cost, searches < LIFT * behind end
  end
  work = work + least

  local left, right = {}, {}
  for index = split + 1, #groups do
    local behind, ids = length - groups[index].ahead, groups[index].ids
    if by_search and behind > 0 then
      local pivot = call('LINDEX', list, behind - 1)
      for _, id in ipairs(ids) do call('LINSERT', list, 'AFTER', pivot, id) end
    else
      left[#left + 1] = {behind, ids}
    end
  end
  for index = split, 1, -1 do right[#right + 1] = {groups[index].ahead, reversed(groups[index].ids)} end
  if #left > 0 then insert_under(list, 'LPOP', 'LPUSH', left) end
  if #right > 0 then insert_under(list, 'RPOP', 'RPUSH', right) end
end

-- Places the ids of each priority in the order given. The right end of the list stays exactly the members of
-- `priority`, which Bull's placement relies on: so "front" is the front of a priority, not of the list.
local function make_ready(base, by_priority, front)
  if not next(by_priority) then return end
  local list, index, plain = ready_list(base), base .. 'priority', by_priority[0]
  local groups = {}
  for priority, ids in pairs(by_priority) do
    if priority > 0 then
      local ahead = call('ZCOUNT', index, 0, front and '(' .. digits(priority) or priority)
      groups[#groups + 1] = {priority = priority, ids = ids, ahead = ahead}
    end
  end
  if plain and front then groups[#groups + 1] = {priority = math.huge, ids = plain, ahead = call('ZCARD', index)} end
  if #groups > 0 then
    table.sort(groups, function(one, other) return one.priority < other.priority end)
    insert(list, groups)
    for priority, ids in pairs(by_priority) do
      if priority > 0 then
        for _, id in ipairs(ids) do call('ZADD', index, priority, id) end
      end
    end
  end
  if plain and not front then call('LPUSH', list, unpack(plain)) end
  if has_listeners(base, 'jobs') then
    for _, ids in pairs(by_priority) do
      for _, id in ipairs(ids) do
        publish(base .. 'waiting@bullwork', id)
        publish(base .. 'jobs', id)
      end
    end
  end
end

local function add_to_group(groups, name, id)
  local group = groups[name]
  if group then group[#group + 1] = id else groups[name] = {id} end
end

-- Also returns the job's fair key.
local function priority_of(base, id)
  local job = fields(base .. id, 'priority', 'bw:fair')
  local priority = tonumber(job[1]) or 0
  return priority > 0 and priority < 2 ^ 53 and priority or 0, job[2]
end

-- A ready job with a fair key waits in `bw:fair`, where its score is ROUNDS times its rank, plus its round. Its rank is
-- its priority, or LAST_RANK. `bw:fair-keys` has the score of the last job of each "<rank> <key>".
local ROUNDS, LAST_RANK = 2 ^ 31, 2 ^ 21 + 1

local function rank_of(priority)
  return priority > 0 and math.min(priority, LAST_RANK - 1) or LAST_RANK
end

-- `jobs` has an id, a priority and a fair key for each, in one flat list.
local function give_rounds(base, jobs)
  local pool, index = base .. 'bw:fair', base .. 'bw:fair-keys'
  local lowest, last, scored, changed = {}, {}, {}, {}
  for at = 1, #jobs, 3 do
    local rank = rank_of(jobs[at + 1])
    if not lowest[rank] then
      local first = call('ZRANGEBYSCORE', pool, rank * ROUNDS, (rank + 1) * ROUNDS - 1, 'WITHSCORES', 'LIMIT', 0, 1)
      lowest[rank] = tonumber(first[2]) or rank * ROUNDS
    end
    local name = rank .. ' ' .. jobs[at + 2]
    last[name] = math.max((last[name] or tonumber(call('ZSCORE', index, name)) or 0) + 2, lowest[rank] + 1)
    scored[#scored + 1], scored[#scored + 2] = digits(last[name]), jobs[at]
  end
  for name, score in pairs(last) do changed[#changed + 1], changed[#changed + 2] = digits(score), name end
  -- Idle workers watch only Bull's list. This message makes them claim, and they go on until no fair job is left.
  if call('EXISTS', pool) == 0 then publish(base .. 'delayed', digits(now())) end
  call('ZADD', pool, unpack(scored))
  call('ZADD', index, unpack(changed))
end

-- As make_ready for stored jobs, each by its own priority and fair key.
local function make_stored_ready(base, ids, front)
  local by_priority, fair = {}, {}
  for _, id in ipairs(ids) do
    local priority, fair_key = priority_of(base, id)
    if fair_key and not front then
      fair[#fair + 1], fair[#fair + 2], fair[#fair + 3] = id, priority, fair_key
    else
      add_to_group(by_priority, priority, id)
    end
  end
  make_ready(base, by_priority, front)
  if #fair > 0 then give_rounds(base, fair) end
end

-- Returns the first of the ids, as many as one script should make ready. That is all of them, unless so many jobs with a
-- priority are waiting that lifting them would take too long. Then each job searches for its own place.
local function as_many_as_fit(base, ids)
  local MOST_LIFTED = 250000
  if call('ZCARD', base .. 'priority') <= MOST_LIFTED then return ids end
  local some, cost, search = {}, 0, PASS * call('LLEN', ready_list(base))
  for index, id in ipairs(ids) do
    some[index] = id
    if priority_of(base, id) > 0 then cost = cost + search end
    if cost >= LIFT * MOST_LIFTED then break end
  end
  return some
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
  make_stored_ready(base, ids, front)
end
