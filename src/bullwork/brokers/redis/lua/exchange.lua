-- keys: wait paused meta-paused priority active delayed stalled limiter:index bw:retry
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- keys: bw:lines bw:line-states bw:line-groups bw:fair bw:orders
-- Stores outcomes, then claims up to `want` jobs, from earlier queues first.
-- Input: token, lease, want, bases, successes, holds, others, limiter (see limiter.lua) or false, promise (see finish),
-- effects and job_kinds (see effects.lua).
--   successes: for each queue {base, ids, tokens, values, follow-ups}; successes that are stored together. A follow-up
--     is the index at which its effects start, `true` if it has none, or `false` for a job without a follow-up.
--   holds: for each queue {base, ids, tokens, names, terms} (see holds.lua).
--   others: base, id, token, fields (for HSET), then either `ending` (see finish) and that index as `effects`,
--     or delay, retry, front.
-- Returns claims ({queue's index, ids, jobs, turns} each), the milliseconds until a delayed job or a line is due or -1,
-- the time of the claim in microseconds, 1 if it stopped short, and notes. A note is {"groups", base, the queue's
-- `bw:line-groups`}, or {"refused", "revoked" or "owed", base, id, token} for an outcome (see Exchange).
local token, lease, want, bases, successes, holds, others, limiter, promise, effects, job_kinds = unpack(input)
local claims, notes, next_due, stopped_short, has_fair_jobs = {}, {}, nil, false, false
-- What is left, for all the queues together, of the bytes to claim, the delayed jobs to promote and the jobs to hold.
local room, promotions, joins_left = MOST_BYTES, 1000, 1000

local function note(...)
  notes[#notes + 1] = {...}
end

local function note_due(due)
  if due then next_due = math.min(due, next_due or due) end
end

-- needs: finished lease
-- needs on demand: ready rounds orders ending limiter held lines holds turns adding writes effects outcomes
-- needs: batches claim

-- One look tells that none of the queues has a key with one of these names.
local function any_has(...)
  local keys = {}
  for _, name in ipairs({...}) do
    for _, base in ipairs(bases) do keys[#keys + 1] = base .. name end
  end
  return call('EXISTS', unpack(keys)) > 0
end

for _, batch in ipairs(successes) do store_successes(unpack(batch)) end
for _, batch in ipairs(holds) do
  on_demand().store_holds((end_deliveries(batch[1], batch[2], batch[3], true)), unpack(batch))
end
if #others > 0 then on_demand().store_others() end
if demanded then
  demanded.unblock_jobs()
  demanded.add_following_jobs()
end

if want > 0 then
  local has_lines = false
  if any_has('delayed', 'bw:lines', 'bw:fair', 'bw:orders') then
    if any_has('bw:orders') then
      for _, base in ipairs(bases) do stopped_short = on_demand().check_orders(base) or stopped_short end
      demanded.unblock_jobs()
    end
    for _, base in ipairs(bases) do note_due(promote_due(base)) end
    has_fair_jobs = any_has('bw:fair')
    has_lines = #bases == 1 or any_has('bw:lines')
  end
  if has_lines then
    for index in ipairs(bases) do claim_with_lines(index) end
  elseif #bases == 1 or has_fair_jobs or any_has('wait') then
    for index in ipairs(bases) do claim_from(index, false) end
  end
end
stopped_short = stopped_short or room <= 0 or joins_left <= 0 or (next_due ~= nil and next_due <= now())
if want > 0 and not stopped_short then
  local worked = {}
  for _, batch in ipairs(successes) do worked[batch[1]] = true end
  for _, batch in ipairs(holds) do worked[batch[1]] = true end
  for _, outcome in ipairs(others) do worked[outcome.base] = true end
  for base in pairs(worked) do
    if heard(base, 'drained') then publish(base .. 'drained', '') end
  end
end
local due_in = next_due and math.min(math.max(next_due - now(), 0), 3600000) or -1
return {claims, due_in, microseconds or 0, stopped_short and 1 or 0, notes}
