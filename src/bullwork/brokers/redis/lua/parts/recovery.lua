-- Taking jobs back from owners that are gone.

-- Takes back the jobs at these `places` in a slice of `active`. A `planned` stop of their owner counts no redelivery.
local function redeliver(base, offset, slice, places, planned)
  if #places == 0 then return end
  -- The ids are overwritten where they stand, so that one pass over the list removes them all.
  local GONE, back = 'bw:route', {}
  for _, place in ipairs(reversed(places)) do
    local id = slice[place]
    call('DEL', base .. id .. ':lock')
    call('HDEL', base .. 'bw:suspects', id)
    call('SREM', base .. 'stalled', id)
    call('LSET', base .. 'active', place - #slice - offset - 1, GONE)
    if is_job(base .. id) then
      if planned then
        -- The stall count stays as it is, so only this keeps the old token from owning the job again.
        call('HDEL', base .. id, 'bw:by')
      else
        local stalls = tonumber(fields(base .. id, 'stalledCounter')[1]) or 0
        call('HSET', base .. id, 'stalledCounter', digits(stalls + 1))
        publish(base .. 'stalled@', id)
      end
      back[#back + 1] = id
    end
  end
  call('LREM', base .. 'active', -#places, GONE)
  make_stored_ready(base, back, true)
end

-- One slice of `active`, counted from its oldest end, where new claims do not shift it.
local function active_slice(base, offset)
  return call('LRANGE', base .. 'active', -offset - 500, -offset - 1)
end
