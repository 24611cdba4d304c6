-- needs: ending states
-- Input: base, ids. Returns read_job of each.
local base, ids = unpack(input)

local jobs = {}
for index, id in ipairs(ids) do jobs[index] = read_job(base, id) end
return jobs
