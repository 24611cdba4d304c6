-- keys: active bw:checked
-- Which queues are worth a recovery pass: those with active jobs. One EXISTS tells if none has any.
-- Input: bases, interval. A long list is offered to one worker of the fleet in each interval.
-- Returns indexes into bases, from 0.
local bases, interval = unpack(input)

local keys, busy = {}, {}
for index, base in ipairs(bases) do keys[index] = base .. 'active' end
if call('EXISTS', unpack(keys)) > 0 then
  for index, base in ipairs(bases) do
    local length = call('LLEN', keys[index])
    if length > 500 and redis.pcall('SET', base .. 'bw:checked', '1', 'NX', 'PX', interval) == false then
      length = 0
    end
    if length > 0 then busy[#busy + 1] = index - 1 end
  end
end
return busy
