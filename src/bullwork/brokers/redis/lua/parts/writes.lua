-- Writing to the ledger, where each group is a hash. ledger.py packs writes into one flat list, since Redis takes
-- longer to unpack a small table than to run a command. Each function reads from `at` on, and returns where it ended.

-- For each write its key, a count, and that many of (field, value or false). Then false.
-- Returns nothing if a field has another value.
local function check_expected(list, at)
  while list[at] do
    local key, last = list[at], at + 1 + 2 * list[at + 1]
    for index = at + 2, last, 2 do
      if call('HGET', key, list[index]) ~= list[index + 1] then return end
    end
    at = last + 1
  end
  return at + 1
end

-- Commands, each after its length. Then false. A command's key is given as its index in the list.
local function run_commands(list, at)
  while list[at] do
    local last = at + list[at]
    call(list[at + 1], list[list[at + 2]], unpack(list, at + 3, last))
    at = last + 1
  end
  return at + 1
end
