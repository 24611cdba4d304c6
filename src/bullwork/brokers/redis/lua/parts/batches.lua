-- For exchange.lua: storing many outcomes of one queue together.

-- With one worker, a batch is usually the oldest part of the list, and one LTRIM then removes it.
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

-- Takes out of `active` the jobs that these deliveries still own, and notes the others. Returns their indexes and ids,
-- and whether the queue may have order keys.
local function end_deliveries(base, ids, tokens, unless_revoked)
  local locks, lock_keys = locks_of(base, ids)
  local is_listed = call('EXISTS', base .. 'stalled', base .. 'bw:revoking', base .. 'bw:orders') > 0
  local owned, done, held = {}, {}, {}
  for index, id in ipairs(ids) do
    if locks[index] ~= tokens[index] and not owns(base, id, tokens[index], locks[index]) then
      on_demand().refuse_unless_stored(base, id, tokens[index])
    elseif unless_revoked and is_listed and is_revoked(base, id) then
      note('revoked', base, id, tokens[index])
    else
      local at = #done + 1
      owned[at], done[at], held[at] = index, id, lock_keys[index]
    end
  end
  if #done > 0 then
    -- This delete must be the first write. See write_even_if_full.
    call('DEL', unpack(held))
    leave_active(base, done)
    if is_listed then
      call('SREM', base .. 'stalled', unpack(done))
      call('SREM', base .. 'bw:revoking', unpack(done))
    end
  end
  return owned, done, is_listed
end

local function store_successes(base, ids, tokens, values, follow_ups)
  local owned, done, may_have_orders = end_deliveries(base, ids, tokens)
  if #done == 0 then return end
  if may_have_orders and call('EXISTS', base .. 'bw:orders') == 1 then
    for _, id in ipairs(done) do on_demand().leave_order(base, id) end
  end
  local time, listed = digits(now()), {}
  for at, id in ipairs(done) do
    call('HSET', base .. id, 'returnvalue', values[owned[at]], 'finishedOn', time)
    local follow_up = follow_ups[owned[at]]
    if follow_up and (follow_up == true or not on_demand().apply_effects(follow_up)) then
      listed[#listed + 1] = id
      if follow_up ~= true then note('owed', base, id, tokens[owned[at]]) end
    end
  end
  if #listed > 0 then add_members(base .. 'bw:follow-ups', listed) end
  add_members(base .. 'completed', done)
  record_promise(base, promise, holder_of(token))
  if has_listeners(base, 'completed') then
    for at, id in ipairs(done) do publish(base .. 'completed', cjson.encode({jobId = id, val = values[owned[at]]})) end
  end
end
