-- Writing to the ledger, where each group is a hash. ledger.py packs writes into one flat list, since Redis takes
-- longer to unpack a small table than to run a command. Each function reads from `at` on, and returns where it ended.

-- A count, and then that many of (key, field, value or false). Returns nothing if a field has another value.
local function check_expected(list, at)
  local last = at + 3 * list[at]
  for index = at + 1, last, 3 do
    if call('HGET', list[index], list[index + 1]) ~= list[index + 2] then return end
  end
  return last + 1
end

-- Commands, each after its length, and then 0.
local function run_commands(list, at)
  while list[at] > 0 do
    local last = at + list[at]
    call(unpack(list, at + 1, last))
    at = last + 1
  end
  return at + 1
end
