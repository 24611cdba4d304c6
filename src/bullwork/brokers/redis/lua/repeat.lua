-- needs: ready finished ending
-- keys: id repeat delayed completed failed bw:revoked bw:dropped bw:follow-ups
-- Adds one occurrence of a repeatable job. Its id is fixed by its time, so adding it twice changes nothing.
-- Input: base, occurrence: key (the member of `repeat`), stem (an id without its time), id, due, fields
--   (for HSET), and unless it is the first: previous (the time of the claimed occurrence) and again (that
--   one has been run before).
local base, occurrence = unpack(input)
local id, schedules = occurrence.id, base .. 'repeat'

if occurrence.previous then
  local latest = tonumber(call('ZSCORE', schedules, occurrence.key))
  if not latest then return end
  -- If a later occurrence has been added, a retry of this one must not start a second series. A later score alone does
  -- not prove that, because Bull sets the score before it adds the job.
  if latest > occurrence.previous
    and (occurrence.again or call('EXISTS', base .. occurrence.stem .. digits(latest)) == 1) then
    return
  end
  write_even_if_full()
elseif is_marked(base, 'bw:revoked', id) then
  -- The schedule was stopped by revoking this very occurrence, and is now started again.
  remove_member(base .. 'failed', id)
  forget_ending(base, id)
  delete_job(base, id)
end

call('ZADD', schedules, occurrence.due, occurrence.key)
call('INCR', base .. 'id')
if call('EXISTS', base .. id) == 0 then
  call('HSET', base .. id, unpack(occurrence.fields))
  delay(base, id, occurrence.due)
  announce_due(base, occurrence.due)
end
