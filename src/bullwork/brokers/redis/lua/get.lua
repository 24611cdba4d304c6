-- needs: finished ending held states
-- keys: active delayed bw:retry bw:line-states completed failed bw:revoked bw:dropped
-- Input: base, ids. Returns read_job of the first ids, and of at least one.
local base, ids = unpack(input)

local jobs = {}
for index, id in ipairs(ids) do
  jobs[index] = read_job(base, id)
  if work >= MOST_BYTES then break end
end
return jobs
