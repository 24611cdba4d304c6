-- keys: meta events wait paused active delayed priority completed failed
-- Whose keys these are. BullMQ uses the same prefix and key names as Bull, with other meanings, and any program
-- may have a key that ends in ":id". Input: bases. Returns "bull", "bullmq" or "other" for each.
local TYPES = {
  wait = 'list', paused = 'list', active = 'list', delayed = 'zset', priority = 'zset',
  completed = 'zset', failed = 'zset',
}

local function kind_of(base)
  local meta = fields(base .. 'meta', 'version', 'opts.maxLenEvents')
  if string.find(meta[1] or '', '^bullmq') or meta[2] or call('TYPE', base .. 'events').ok == 'stream' then
    return 'bullmq'
  end
  for name, expected in pairs(TYPES) do
    local actual = call('TYPE', base .. name).ok
    local is_old_layout = actual == 'set' and (name == 'completed' or name == 'failed')
    if actual ~= 'none' and actual ~= expected and not is_old_layout then return 'other' end
  end
  return 'bull'
end

local kinds = {}
for index, base in ipairs(input[1]) do kinds[index] = kind_of(base) end
return kinds
