-- needs: ending
-- keys: wait paused priority delayed bw:retry limiter:index repeat
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- Deletes a slice of the waiting jobs; one with a follow-up is revoked instead.
-- Input: base, limit, ending and promise (see finish). Returns how many ids it took.
local base, limit, ending, promise = unpack(input)
ending.follow_up = true

local ids = call('ZRANGE', base .. 'delayed', 0, limit - 1)
if #ids == 0 then ids = call('RPOP', base .. 'wait', limit) or call('RPOP', base .. 'paused', limit) end
if not ids then return 0 end
for _, index in ipairs({'delayed', 'bw:retry', 'priority'}) do call('ZREM', base .. index, unpack(ids)) end
call('SREM', base .. 'bw:revoking', unpack(ids))
for _, id in ipairs(ids) do
  release_dedupe_key(base, id, false)
  leave_limited(base, id)
  end_schedule(base, id)
  if has_follow_up(base, id) then
    call('HSETNX', base .. id, 'attemptsMade', '0')
    finish(base, id, ending, promise)
  else
    delete_job(base, id)
  end
end
return #ids
