-- needs: line
-- keys: id wait paused meta-paused priority delayed
-- Stores jobs of one queue, in order. An id that exists changes nothing.
-- Input: base, receipt (or false), how many of the ids are not from the counter, the highest that is (or false),
--   and runs. A run is jobs that differ only in id and data: fields (for HSET),
--   priority, lifo, ids, datas, and optionally due, dedupe_key, dedupe_ttl.
-- Returns 1 if the queue had no counter and else 0, then each deduplicated id and the id that holds its key.
local base, receipt, unnumbered, highest, runs = unpack(input)

-- Every job raises the counter once, as in Bull, and a numbered job did so when it took its id.
-- First, because at maxmemory Redis refuses a script only at its first write.
local counter = call('INCRBY', base .. 'id', unnumbered)
local reply = {counter == unnumbered and 1 or 0}
-- A failover may have lost that step, and the id must not be given out again.
if highest and counter < tonumber(highest) then call('SET', base .. 'id', highest) end

-- A job that is deleted as it finishes cannot stop its own repeat after a lost reply. A receipt can.
local repeated = receipt and not call('SET', base .. 'bw:sent:' .. receipt, '1', 'NX', 'PX', 30000)

local function dedupe_holder(run, id)
  local key = base .. 'de:' .. run.dedupe_key
  local holder = call('GET', key)
  -- Bull's empty() and its 3.x workers leave keys behind that nobody would release.
  if holder and call('PTTL', key) == -1 then
    holder = is_job(base .. holder) and not fields(base .. holder, 'finishedOn')[1] and holder
  end
  if holder or repeated then return holder end
  call('SET', key, id)
  if run.dedupe_ttl then call('PEXPIRE', key, run.dedupe_ttl) end
end

local back, front = {}, {}
for _, run in ipairs(runs) do
  local keys = {}
  for index, id in ipairs(run.ids) do keys[index] = base .. id end
  local may_exist = call('EXISTS', unpack(keys)) > 0
  local added, seen, datas, shared = {}, {}, run.datas, run.fields
  for index, id in ipairs(run.ids) do
    if seen[id] or (may_exist and call('EXISTS', keys[index]) == 1) then
      publish(base .. 'duplicated@bullwork', id)
    else
      local holder = run.dedupe_key and dedupe_holder(run, id)
      if holder then
        reply[#reply + 1] = id
        reply[#reply + 1] = holder
        publish(base .. 'debounced@bullwork', holder)
      elseif not repeated then
        call('HSET', keys[index], 'data', datas[index], unpack(shared))
        added[#added + 1], seen[id] = id, true
      end
    end
  end
  if run.due then
    for _, id in ipairs(added) do delay(base, id, run.due) end
    announce_due(base, run.due)
  else
    for _, id in ipairs(added) do add_to_group(run.lifo and front or back, run.priority, id) end
  end
end
line_up(base, back, false)
for priority, ids in pairs(front) do front[priority] = reversed(ids) end
line_up(base, front, true)
return reply
