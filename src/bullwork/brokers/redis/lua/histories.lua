-- Reads jobs' histories, which append.lua describes. Input: base, wanted ({id, how many entries to skip} each).
-- Returns the values of each, and adds none once it has MOST_BYTES.
local base, wanted = unpack(input)

local found, room = {}, MOST_BYTES
for index, each in ipairs(wanted) do
  local key, values = base .. each[1], {}
  for place = each[2] + 1, tonumber(fields(key, 'bw:entries')[1]) or 0 do
    if room <= 0 then break end
    values[#values + 1] = call('HGET', key, 'bw:e:' .. place)
    room = room - #values[#values]
  end
  found[index] = values
end
return found
