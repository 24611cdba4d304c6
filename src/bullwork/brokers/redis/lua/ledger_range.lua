-- Reads up to `limit` entries of an ordered group of the ledger, or fewer if they are large.
-- Input: key, the key of the sorted set of its fields, the first field, limit.
-- Returns the field that comes next or false, and the entries (field, value, ...).
local key, index, start, limit = unpack(input)

local entries = {}
for at, field in ipairs(call('ZRANGEBYLEX', index, '[' .. start, '+', 'LIMIT', 0, limit + 1)) do
  if at > limit or work >= MOST_BYTES then return {field, entries} end
  local value = call('HGET', key, field)
  if value then
    entries[#entries + 1] = field
    entries[#entries + 1] = value
    work = work + #value
  end
end
return {false, entries}
