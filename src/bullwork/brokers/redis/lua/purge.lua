-- needs: ready orders finished ending held
-- keys: wait paused priority delayed bw:retry limiter:index repeat meta-paused bw:fair bw:orders
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- Deletes a slice of the waiting jobs; one that has a follow-up, or waits for a child, is revoked instead.
-- Input: base, limit, how many jobs the earlier slices spared, ending and promise (see finish), and false or the time
-- after which a job must have been enqueued to be spared. Returns how many ids it took, and how many more it spared.
local base, limit, skip, ending, promise, enqueued_by = unpack(input)
ending.follow_up = true

-- The ids that follow those that were spared, and the list that they are in, if they are in one.
local function next_slice()
  for _, name in ipairs({'delayed', 'bw:fair'}) do
    local size = call('ZCARD', base .. name)
    if skip < size then return call('ZRANGE', base .. name, skip, skip + limit - 1) end
    skip = skip - size
  end
  for _, name in ipairs({'wait', 'paused'}) do
    local size = call('LLEN', base .. name)
    if skip < size then return reversed(call('LRANGE', base .. name, -skip - limit, -skip - 1)), base .. name end
    skip = skip - size
  end
  return {}
end

local function purge(id)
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

local ids, list = next_slice()
write_even_if_full()
local taken, spared = {}, 0
for _, id in ipairs(ids) do
  if work >= MOST_BYTES then break end
  if enqueued_by and (tonumber(fields(base .. id, 'timestamp')[1]) or 0) > enqueued_by then
    spared = spared + 1
  else
    taken[#taken + 1] = id
    if list then
      call('LREM', list, -1, id)
      work = work + PASS * (skip + spared)
    end
    purge(id)
  end
end
if #taken > 0 then
  for _, index in ipairs({'delayed', 'bw:retry', 'priority'}) do call('ZREM', base .. index, unpack(taken)) end
  call('SREM', base .. 'bw:revoking', unpack(taken))
  leave_rounds(base, unpack(taken))
  unblock_jobs()
end
return {#taken, spared}
