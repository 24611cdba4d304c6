-- Writing to the ledger, where each group is a hash. A write is {key, expect (field, value or false, ...),
-- puts (field, value, ...), deletes, keep_existing, ttl (-1 clears it) or false}.

local function is_expected(write)
  local key, expect = write[1], write[2]
  for index = 1, #expect, 2 do
    if call('HGET', key, expect[index]) ~= expect[index + 1] then return false end
  end
  return true
end

local function in_slices(command, key, items)
  for first = 1, #items, 2000 do
    call(command, key, unpack(items, first, math.min(first + 1999, #items)))
  end
end

local function apply_write(write)
  local key, _, puts, deletes, keep_existing, ttl = unpack(write)
  in_slices('HDEL', key, deletes)
  if keep_existing then
    for index = 1, #puts, 2 do call('HSETNX', key, puts[index], puts[index + 1]) end
  else
    in_slices('HSET', key, puts)
  end
  if ttl == -1 then call('PERSIST', key) elseif ttl then call('PEXPIRE', key, ttl) end
end
