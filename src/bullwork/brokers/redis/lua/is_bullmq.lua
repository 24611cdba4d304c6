-- BullMQ uses the same prefix and key names as Bull, with other meanings. Input: base. Returns 1 or 0.
local base = input[1]

local meta = fields(base .. 'meta', 'version', 'opts.maxLenEvents')
local owned = string.find(meta[1] or '', '^bullmq') or meta[2] or call('TYPE', base .. 'events').ok == 'stream'
return owned and 1 or 0
