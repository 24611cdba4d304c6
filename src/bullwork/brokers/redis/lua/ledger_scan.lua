-- Reads about `limit` entries of a group of the ledger, or fewer if they are large.
-- Input: key, cursor, limit. Returns the next cursor, and the entries (field, value, ...).
local key, cursor, limit = unpack(input)

local entries = {}
repeat
  -- A few at a time, since a scan cannot tell their size before it has read them.
  local scan = call('HSCAN', key, cursor, 'COUNT', 4)
  cursor = scan[1]
  for _, part in ipairs(scan[2]) do
    entries[#entries + 1] = part
    work = work + #part
  end
  limit = limit - math.max(#scan[2] / 2, 1)
until cursor == '0' or limit <= 0 or work >= MOST_BYTES
return {cursor, entries}
