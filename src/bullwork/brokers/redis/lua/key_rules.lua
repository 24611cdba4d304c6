-- keys: bw:key-rules
-- Input: bases. Returns the key rules of each.
local rules = {}
for index, base in ipairs(input[1]) do rules[index] = call('SMEMBERS', base .. 'bw:key-rules') end
return rules
