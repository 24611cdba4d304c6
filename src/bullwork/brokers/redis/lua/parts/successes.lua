-- For exchange.lua: storing many successes of one queue together.

-- A lone worker's batch is usually the oldest part of the list, and then goes in one cut.
local function leave_active(base, ids)
  local active = base .. 'active'
  if #ids > 3 then
    local oldest, same = call('LRANGE', active, -#ids, -1), true
    for index, id in ipairs(ids) do same = same and oldest[#ids + 1 - index] == id end
    if same then return call('LTRIM', active, 0, -#ids - 1) end
  end
  for _, id in ipairs(ids) do
    if call('LREM', active, '-1', id) == 0 then on_demand().drop_copy(base, id) end
  end
end

local function store_successes(base, ids, tokens, values, follow_ups)
  local locks, lock_keys = locks_of(base, ids)
  local done, held, results, owners = {}, {}, {}, {}
  for index, id in ipairs(ids) do
    if locks[index] == tokens[index] or owns(base, id, tokens[index], locks[index]) then
      local at = #done + 1
      done[at], held[at], results[at], owners[at] = id, lock_keys[index], values[index], tokens[index]
    else
      on_demand().refuse_unless_stored(base, id, tokens[index])
    end
  end
  if #done == 0 then return end
  -- A delete comes first: at maxmemory Redis then lets the script run on, so workers can drain.
  call('DEL', unpack(held))
  leave_active(base, done)
  local time, listed = digits(now()), {}
  for index, id in ipairs(done) do
    call('HSET', base .. id, 'returnvalue', results[index], 'finishedOn', time)
    local effects = follow_ups[id]
    if effects and (effects == true or not on_demand().apply_effects(effects)) then
      listed[#listed + 1] = id
      if effects ~= true then note('owed', base, id, owners[index]) end
    end
  end
  if #listed > 0 then add_members(base .. 'bw:follow-ups', listed) end
  add_members(base .. 'completed', done)
  record_promise(base, promise, holder_of(token))
  if call('EXISTS', base .. 'stalled', base .. 'bw:revoking') > 0 then
    call('SREM', base .. 'stalled', unpack(done))
    call('SREM', base .. 'bw:revoking', unpack(done))
  end
  if heard(base, 'completed') then
    for index, id in ipairs(done) do
      publish(base .. 'completed', cjson.encode({jobId = id, val = results[index]}))
    end
  end
end
