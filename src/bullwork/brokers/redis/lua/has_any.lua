-- Input: bases, names. Returns for each of the first bases how many keys with those names it has.
local bases, names = unpack(input)

local counts = {}
for index, base in ipairs(bases) do
  local keys = {}
  for at, name in ipairs(names) do keys[at] = base .. name end
  counts[index] = call('EXISTS', unpack(keys))
  work = work + COMMAND * #names
  if work >= MOST_BYTES then break end
end
return counts
