-- Writing to the ledger, where each group is a hash. ledger.py turns a write into what it `expects`
-- (key, field, value or false, ...) and its `commands`.

local function is_expected(expects)
  for index = 1, #expects, 3 do
    if call('HGET', expects[index], expects[index + 1]) ~= expects[index + 2] then return false end
  end
  return true
end

local function run_commands(commands)
  for _, command in ipairs(commands) do call(unpack(command)) end
end
