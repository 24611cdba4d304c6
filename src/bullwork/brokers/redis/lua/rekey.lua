-- needs: ready orders finished ending held states
-- keys: wait paused meta-paused priority active delayed bw:retry completed failed bw:fair bw:orders bw:key-rules
-- Changes the keys of unfinished jobs. Input: base, and for each job {id, its `bw`, fair key, order key, rule,
-- likeness}, with false for any of the last four that it lacks. Returns nothing.
local base, changes = unpack(input)

local function set_field(id, name, value)
  if value then call('HSET', base .. id, name, value) else call('HDEL', base .. id, name) end
end

local ready = {}
for _, change in ipairs(changes) do
  local id, marker, fair_key, order_key, rule, likeness = unpack(change)
  local state = is_job(base .. id) and state_of(base, id)
  local old_fair_key, old_order_key, blocked, held =
    unpack(fields(base .. id, 'bw:fair', 'bw:order', 'bw:blocked', 'bw:held'))
  if state == 'pending' or state == 'scheduled' or state == 'retry' or (state == 'started' and old_order_key) then
    local is_reordered = order_key ~= old_order_key
    local has_moved = (blocked and is_reordered)
      or ((is_reordered or fair_key ~= old_fair_key) and leave_rounds(base, id) == 1)
    if is_reordered and old_order_key then
      call('ZREM', base .. 'bw:order:' .. old_order_key, id)
      call('ZADD', base .. 'bw:orders', now() + 60000, old_order_key)
    end
    local line = fair_key ~= old_fair_key and line_name(held)
    local score = line and leave_part(base, id, line, old_fair_key)
    if score then enter_line(base, id, line, score, fair_key, false) end
    call('HSET', base .. id, 'bw', marker)
    set_field(id, 'bw:fair', fair_key)
    set_field(id, 'bw:order', order_key)
    if likeness then call('HSET', base .. id, 'bw:like', likeness) end
    if rule then call('SADD', base .. 'bw:key-rules', rule) end
    local due = tonumber(blocked) or 0
    if has_moved then
      if not (is_reordered and order_key and join_order(base, id, order_key, due)) then release(base, id, due, ready) end
    elseif is_reordered and order_key then
      call('ZADD', base .. 'bw:order:' .. order_key, 0, id)
      call('ZADD', base .. 'bw:orders', now() + CHECK_AFTER, order_key)
    end
  end
end
make_stored_ready(base, ready, false)
