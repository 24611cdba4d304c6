-- needs: writes
-- Reads, then writes, groups of the ledger. Input: reads, writes (a list for each, as in writes.lua).
-- The reads are one list, with the index of a group in KEYS and then a field for each value.
-- Returns the server's TIME, the values read, for each write the group's size, or -1 if `expect` failed, and how
-- many values it left out. Once it has read enough bytes, it gives only the length of each large value.
local reads, writes = unpack(input)

local LARGE, left_out = 4096, 0
local function value_of(key, field)
  local length = work >= MOST_BYTES and call('HSTRLEN', key, field) or 0
  if length >= LARGE then
    left_out = left_out + 1
    return length
  end
  local value = call('HGET', key, field)
  work = work + #(value or '')
  return value
end

local values, sizes = {}, {}
for index = 1, #reads / 2 do values[index] = value_of(KEYS[reads[2 * index - 1]], reads[2 * index]) end
for index, write in ipairs(writes) do
  local commands_at = check_expected(write, 1)
  if commands_at then run_commands(write, commands_at) end
  sizes[index] = commands_at and call('HLEN', write[1]) or -1
end
return {call('TIME'), values, sizes, left_out}
