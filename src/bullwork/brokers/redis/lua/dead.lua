-- needs: ready orders finished ending
-- keys: wait paused meta-paused priority completed failed bw:revoked bw:dropped bw:follow-ups
-- Replays or deletes those of the ids that are dead letters. Input: base, ids, replay, and false or
-- pairs of an id and when it must have ended.
-- Returns how many there were, and how many of the first ids it has dealt with.
local base, ids, replay, endings = unpack(input)
local seen = endings and {}
for _, ending in ipairs(endings or {}) do seen[ending[1]] = ending[2] end
if replay then ids = as_many_as_fit(base, ids) end

-- A value that is not a usable time is read as 0, as in layout.py.
local function is_as_seen(id)
  local ended = tonumber(fields(base .. id, 'finishedOn')[1]) or 0
  return math.abs(((ended > 0 and ended < 1e19) and ended or 0) - seen[id]) < 0.01
end

local count, taken, back = 0, 0, {}
for _, id in ipairs(ids) do
  if work >= MOST_BYTES then break end
  taken = taken + 1
  if is_dead_letter(base, id) and (not seen or is_as_seen(id)) then
    local key = base .. id
    local exists, dedupe_key = is_job(key), fields(key, 'deid')[1]
    remove_member(base .. 'failed', id)
    forget_ending(base, id)
    if exists then count = count + 1 end
    if replay and exists then
      call('HDEL', key, 'finishedOn', 'processedOn', 'failedReason', 'stacktrace', 'stalledCounter', 'progress',
        'bw:by', 'bw:end', 'bw:ended', 'bw:revoke', 'bw:attempts', 'bw:requeues')
      if fields(key, 'bw:wait')[1] then call('HSET', key, 'bw:wait', '') end
      call('HSET', key, 'attemptsMade', '0', 'retriedOn', digits(now()), 'bw:due', digits(now()))
      if dedupe_key then call('SET', base .. 'de:' .. dedupe_key, id, 'NX') end
      local order_key = fields(key, 'bw:order')[1]
      if not (order_key and join_order(base, id, order_key)) then back[#back + 1] = id end
    else
      release_dedupe_key(base, id, false)
      delete_and_count(base, id)
    end
  end
end
make_stored_ready(base, back, false)
return {count, taken}
