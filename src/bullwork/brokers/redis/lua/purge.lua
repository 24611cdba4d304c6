-- needs: ready orders finished ending held
-- keys: wait paused priority delayed bw:retry limiter:index repeat meta-paused bw:fair bw:orders
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- Deletes a slice of the waiting jobs; one that has a follow-up, or waits for a child, is revoked instead.
-- Input: base, limit, ending and promise (see finish). Returns how many ids it took.
local base, limit, ending, promise = unpack(input)
ending.follow_up = true

local ids, list = call('ZRANGE', base .. 'delayed', 0, limit - 1), nil
if #ids == 0 then ids = call('ZRANGE', base .. 'bw:fair', 0, limit - 1) end
if #ids == 0 then
  list = base .. (call('EXISTS', base .. 'wait') == 1 and 'wait' or 'paused')
  ids = call('RPOP', list, limit)
end
if not ids then return 0 end
call('DEL', KEYS[1]) -- A delete first, so that this works at maxmemory.
local taken = 0
while taken < #ids and work < MOST_BYTES do
  taken = taken + 1
  local id = ids[taken]
  release_dedupe_key(base, id, false)
  leave_limited(base, id)
  leave_line(base, id, fields(base .. id, 'bw:held')[1])
  leave_order(base, id)
  end_schedule(base, id)
  if has_follow_up(base, id) or string.find(fields(base .. id, 'bw:wait')[1] or '', '^child:') then
    call('HSETNX', base .. id, 'attemptsMade', '0')
    finish(base, id, ending, promise)
  else
    delete_and_count(base, id)
  end
end
for _, index in ipairs({'delayed', 'bw:retry', 'priority'}) do call('ZREM', base .. index, unpack(ids, 1, taken)) end
call('SREM', base .. 'bw:revoking', unpack(ids, 1, taken))
if list then
  for index = #ids, taken + 1, -1 do call('RPUSH', list, ids[index]) end
end
leave_rounds(base, unpack(ids, 1, taken))
unblock_jobs()
return taken
