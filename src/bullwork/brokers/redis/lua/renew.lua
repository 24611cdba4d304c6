-- needs: lease
-- Extends leases. Input: base, lease, ids, tokens.
-- Returns for each delivery: 0 lost, 1 held, 2 held and revoked.
local base, lease, ids, tokens = unpack(input)

local locks, keys = locks_of(base, ids)
local any_revoked = call('EXISTS', base .. 'bw:revoking') == 1
local answers = {}
-- Also a delete before any write, so that leases are still renewed at maxmemory.
call('HDEL', base .. 'bw:suspects', unpack(ids))
for index, id in ipairs(ids) do
  answers[index] = 0
  if owns(base, id, tokens[index], locks[index]) then
    call('SET', keys[index], tokens[index], 'PX', lease)
    answers[index] = 1 + (any_revoked and call('SISMEMBER', base .. 'bw:revoking', id) or 0)
  end
end
return answers
