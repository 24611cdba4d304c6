-- needs: lease
-- keys: active stalled bw:revoking bw:suspects
-- Extends leases. Input: base, lease, ids, tokens.
-- Returns for each delivery: 0 lost, 1 held, 2 held and revoked.
local base, lease, ids, tokens = unpack(input)

local locks, keys = locks_of(base, ids)
local any_revoked = call('EXISTS', base .. 'bw:revoking') == 1
local any_stalled = call('EXISTS', base .. 'stalled') == 1
local answers = {}
-- This delete must be the first write. See write_even_if_full.
call('HDEL', base .. 'bw:suspects', unpack(ids))
for index, id in ipairs(ids) do
  answers[index] = 0
  if owns(base, id, tokens[index], locks[index]) then
    call('SET', keys[index], tokens[index], 'PX', lease)
    -- Bull's stall check then needs to see the job twice more before it may take it.
    if any_stalled then call('SREM', base .. 'stalled', id) end
    answers[index] = any_revoked and is_revoked(base, id) and 2 or 1
  end
end
return answers
