-- needs: line ending
-- Stores jobs of one queue, in order. An id that exists changes nothing.
-- Input: base, receipt (or false), runs. A run is jobs that differ only in id and data: fields (for HSET),
--   priority, lifo, ids, datas, and optionally due, dedupe_key, dedupe_ttl.
-- Returns the queue's counter, then each deduplicated id followed by the id that holds its key.
local base, receipt, runs = unpack(input)

local total = 0
for _, run in ipairs(runs) do total = total + #run.ids end
-- First, because at maxmemory Redis refuses a script only at its first write.
local reply = {call('INCRBY', base .. 'id', total)}

-- A job that is deleted as it finishes cannot stop its own repeat after a lost reply. A receipt can.
local repeated = receipt and not call('SET', base .. 'bw:sent:' .. receipt, '1', 'NX', 'PX', 30000)

local function dedupe_holder(run, id)
  local key = base .. 'de:' .. run.dedupe_key
  local holder = call('GET', key)
  -- Bull's empty() and its 3.x workers leave keys behind that nobody would release.
  if holder and call('PTTL', key) == -1 then
    local job = fields(base .. holder, 'data', 'finishedOn')
    holder = job[1] and not job[2] and holder
  end
  if holder or repeated then return holder end
  call('SET', key, id)
  if run.dedupe_ttl then call('PEXPIRE', key, run.dedupe_ttl) end
end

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
    line_up(base, run.lifo and reversed(added) or added, run.priority, run.lifo)
  end
end
return reply
