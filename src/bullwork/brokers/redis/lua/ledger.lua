-- Reads, then writes, groups of the ledger. Each group is a hash.
-- Input: reads ({key, fields} each), writes. A write has key, expect (field, value or false, ...),
--   puts (field, value, ...), deletes, keep_existing, and optionally ttl (-1 clears it).
-- Returns the server's TIME, the values read, for each write the group's size, or -1 if `expect` failed, and how
-- many values it left out. Once it has read enough bytes, it gives only the length of each large value.
local reads, writes = unpack(input)

local function in_slices(command, key, items)
  for first = 1, #items, 2000 do
    call(command, key, unpack(items, first, math.min(first + 1999, #items)))
  end
end

local function apply(write)
  local key, expect, puts = write.key, write.expect, write.puts
  for index = 1, #expect, 2 do
    if call('HGET', key, expect[index]) ~= expect[index + 1] then return -1 end
  end
  in_slices('HDEL', key, write.deletes)
  if write.keep_existing then
    for index = 1, #puts, 2 do call('HSETNX', key, puts[index], puts[index + 1]) end
  else
    in_slices('HSET', key, puts)
  end
  if write.ttl == -1 then call('PERSIST', key) elseif write.ttl then call('PEXPIRE', key, write.ttl) end
  return call('HLEN', key)
end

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
for index, read in ipairs(reads) do
  local found = {}
  for at, field in ipairs(read[2]) do found[at] = value_of(read[1], field) end
  values[index] = found
end
for index, write in ipairs(writes) do sizes[index] = apply(write) end
return {call('TIME'), values, sizes, left_out}
