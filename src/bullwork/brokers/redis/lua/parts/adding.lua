-- Adding jobs. A run is a series of similar jobs: fields (for HSET), priority, lifo, ids, datas, markers (the field
-- `bw` of each, or one for all), and optionally due, dedupe_key, dedupe_ttl, debounce, fair_key, order_key and
-- key_rule.

local function dedupe_holder(base, run, id, repeated)
  local key = base .. 'de:' .. run.dedupe_key
  local holder = call('GET', key)
  -- Bull's empty() and its 3.x workers leave keys behind that nobody would release.
  if holder and call('PTTL', key) == -1 then
    holder = is_job(base .. holder) and not fields(base .. holder, 'finishedOn')[1] and holder
    if holder and on_demand().was_emptied(base, holder) then holder = false end
  end
  if holder or repeated then return holder end
  call('SET', key, id)
  if run.dedupe_ttl then call('PEXPIRE', key, run.dedupe_ttl) end
end

-- Stores the runs in order. An id that exists changes nothing, and nor does a call that is `repeated`.
-- Appends to `reply` each deduplicated id and the id that holds its key.
local function add_runs(base, runs, repeated, reply)
  local keys, count = {}, 0
  for _, run in ipairs(runs) do
    for _, id in ipairs(run.ids) do
      count = count + 1
      keys[count] = base .. id
    end
  end
  local may_exist = call('EXISTS', unpack(keys)) > 0
  local back, front, fair, seen, rule, at = {}, {}, {}, {}, nil, 0
  for _, run in ipairs(runs) do
    local datas, markers, shared, due, dedupe_key = run.datas, run.markers, run.fields, run.due, run.dedupe_key
    local groups, priority, fair_key, order_key = run.lifo and front or back, run.priority, run.fair_key, run.order_key
    if run.key_rule and run.key_rule ~= rule then
      rule = run.key_rule
      call('SADD', base .. 'bw:key-rules', rule)
    end
    for index, id in ipairs(run.ids) do
      at = at + 1
      if seen[id] or (may_exist and call('EXISTS', keys[at]) == 1) then
        publish(base .. 'duplicated@bullwork', id)
      else
        local holder
        if run.debounce then
          holder = on_demand().merge_or_take_key(base, run, id, datas[index], markers[index] or markers[1], repeated)
        elseif dedupe_key then
          holder = dedupe_holder(base, run, id, repeated)
        end
        if holder then
          reply[#reply + 1] = id
          reply[#reply + 1] = holder
          publish(base .. 'debounced@bullwork', holder)
        elseif not repeated then
          call('HSET', keys[at], 'data', datas[index], 'bw', markers[index] or markers[1], unpack(shared))
          seen[id] = true
          if order_key and on_demand().join_order(base, id, order_key, due) then
            -- It is blocked.
          elseif due then
            delay(base, id, due)
          elseif fair_key then
            fair[#fair + 1], fair[#fair + 2], fair[#fair + 3] = id, priority, fair_key
          else
            add_to_group(groups, priority, id)
          end
        end
      end
    end
    if due then announce_due(base, due) end
  end
  make_ready(base, back, false)
  for priority, ids in pairs(front) do front[priority] = reversed(ids) end
  make_ready(base, front, true)
  if #fair > 0 then give_rounds(base, fair) end
end
