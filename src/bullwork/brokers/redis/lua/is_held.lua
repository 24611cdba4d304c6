-- needs: held
-- keys: delayed
-- Input: base, id. Returns 1 if the job waits in a line, and otherwise 0.
local base, id = unpack(input)

local job = fields(base .. id, 'bw:held', 'bw:fair')
local name = line_name(job[1])
if not name then return 0 end
local score = call('ZSCORE', base .. 'bw:line:' .. name .. part_for(job[2]), id)
return is_held(base, id, name, score, call('ZSCORE', base .. 'delayed', id)) and 1 or 0
