-- Keeps further calls from being merged into debounced jobs, until rekey.lua gives them a likeness again.
-- Input: base, ids. Returns {`opts`, `bw`} for each job.
local base, ids = unpack(input)

local stored = {}
for at, id in ipairs(ids) do
  call('HDEL', base .. id, 'bw:like')
  stored[at] = fields(base .. id, 'opts', 'bw')
end
return stored
