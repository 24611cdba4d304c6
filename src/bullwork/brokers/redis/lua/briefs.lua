-- needs: finished ending held states briefs
-- keys: active delayed bw:retry completed failed bw:revoked
-- Input: base, state, ids. Returns what brief_reader gives for the first ids, and for at least one.
local base, wanted, ids = unpack(input)

local briefs = {}
local read = brief_reader(base, wanted, briefs)
for _, id in ipairs(ids) do
  read(id)
  if work >= MOST_BYTES then break end
end
return briefs
