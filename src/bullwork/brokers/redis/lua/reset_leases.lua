-- needs: ready lease recovery
-- keys: wait paused meta-paused priority active stalled bw:suspects
-- Renews one holder's leases in a slice of `active`, or with a lease of 0 takes its jobs back.
-- Input: base, offset, prefix of the holder's tokens, lease, planned. Returns the next offset, or -1.
local base, offset, prefix, lease, planned = unpack(input)

local ids, taken = active_slice(base, offset), {}
if #ids == 0 then return -1 end
local locks, keys = locks_of(base, ids)
for index, id in ipairs(ids) do
  local token = locks[index] or claimed_by(base, id) or ''
  if string.sub(token, 1, #prefix) == prefix then
    if lease > 0 then
      call('HDEL', base .. 'bw:suspects', id)
      call('SREM', base .. 'stalled', id)
      call('SET', keys[index], token, 'PX', lease)
    else
      taken[#taken + 1] = index
    end
  end
end
redeliver(base, offset, ids, taken, planned)
return #ids == 500 and offset + 500 - #taken or -1
