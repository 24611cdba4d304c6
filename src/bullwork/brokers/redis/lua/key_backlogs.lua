-- needs: ready
-- keys: wait paused meta-paused delayed bw:fair
-- Tallies the keys of one slice of the waiting jobs. Input: base, "bw:fair", "delayed" or "wait", offset, count.
-- Returns how many jobs it read, and for each key {kind, key, its jobs, the time of the oldest}.
local base, source, offset, count = unpack(input)

local ids = source == 'wait' and call('LRANGE', ready_list(base), offset, offset + count - 1)
  or call('ZRANGE', base .. source, offset, offset + count - 1)
local tallies, found = {}, {}
for _, id in ipairs(ids) do
  local job = fields(base .. id, 'bw:fair', 'bw:order', 'timestamp')
  for index, kind in ipairs({'fair', 'order'}) do
    if job[index] then
      local name = kind .. job[index]
      if not found[name] then
        found[name] = {kind, job[index], 0, now()}
        tallies[#tallies + 1] = found[name]
      end
      found[name][3], found[name][4] = found[name][3] + 1, math.min(found[name][4], tonumber(job[3]) or now())
    end
  end
end
return {#ids, tallies}
