-- keys: wait paused meta-paused priority active delayed stalled limiter:index bw:retry
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- keys: bw:lines bw:line-states bw:line-groups bw:fair bw:orders
-- Stores outcomes, then claims up to `want` jobs, from earlier queues first.
-- Input: token, lease, want, bases, successes, holds, others, limiter (see limiter.lua) or false, promise (see finish),
-- effects and job_kinds (see effects.lua), checks_backlog, and for an early claim {its worker's key, its number, whether
-- it is a copy}.
--   successes: for each queue {base, ids, tokens, values, follow-ups}; successes that are stored together. A follow-up
--     is the index at which its effects start, `true` if it has none, or `false` for a job without a follow-up.
--   holds: for each queue {base, ids, tokens, names, terms} (see holds.lua).
--   others: base, id, token, fields (for HSET), then either `ending` (see finish) and that index as `effects`,
--     or delay, retry, front.
-- Returns claims ({queue's index, ids, jobs, turns} each), the milliseconds until a delayed job or a line is due or -1,
-- the time of the claim in microseconds, `more`, and notes.
--   more: 1 if it stopped short, -1 if `checks_backlog` is set and it took the very last jobs, and otherwise 0.
--   notes: each is {"groups", base, the queue's `bw:line-groups`}, or {"refused", "revoked" or "owed", base, id, token}
--     for an outcome (see Exchange).
-- Returns nothing for an early claim that is not to run.
local token, lease, want, bases, successes, holds, others, limiter, promise, effects, job_kinds,
  checks_backlog, early = unpack(input)

-- Lets an early claim (see early_claim.py) run only once. The key notes the latest that ran, and how it was sent.
if early then
  local key, number, is_copy = unpack(early)
  local latest, sent_as = string.match(call('GET', key) or '', '^(%d+) (%a+)$')
  latest = tonumber(latest)
  -- Without the key, the worker may be dead, or may have stopped waiting for this copy.
  if is_copy and not latest then return end
  if latest and latest > number then return end
  -- Only a direct claim may be repeated, which the worker does if the reply is lost.
  if latest == number and (is_copy or sent_as == 'copy') then return end
  write_even_if_full()
  call('SET', key, digits(number) .. (is_copy and ' copy' or ' direct'), 'PX', 60000)
end

local claims, notes, next_due, stopped_short, has_fair_jobs, took_last_jobs = {}, {}, nil, false, false, false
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

-- Returns those of the indexes whose queues may have a key with one of these names. One EXISTS checks a block of queues.
local BLOCK = 32
local function may_have(indexes, ...)
  local names, found = {...}, {}
  for first = 1, #indexes, BLOCK do
    local last, keys, count = math.min(first + BLOCK - 1, #indexes), {}, 0
    for _, name in ipairs(names) do
      for at = first, last do
        count = count + 1
        keys[count] = bases[indexes[at]] .. name
      end
    end
    if call('EXISTS', unpack(keys)) > 0 then
      for at = first, last do found[#found + 1] = indexes[at] end
    end
  end
  return found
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
  -- tracking.py watches the same keys, to tell which queues a claim can leave out.
  local all, has_lines = {}, false
  for index = 1, #bases do all[index] = index end
  local unusual = may_have(all, 'delayed', 'bw:lines', 'bw:fair', 'bw:orders')
  if #unusual > 0 then
    local ordered = may_have(unusual, 'bw:orders')
    for _, index in ipairs(ordered) do stopped_short = on_demand().check_orders(bases[index]) or stopped_short end
    if #ordered > 0 then demanded.unblock_jobs() end
    for _, index in ipairs(unusual) do note_due(promote_due(bases[index])) end
    has_fair_jobs = #may_have(unusual, 'bw:fair') > 0
    has_lines = #bases == 1 or #may_have(unusual, 'bw:lines') > 0
  end
  local worth_a_look = all
  if #bases > 1 then
    worth_a_look = (has_lines or has_fair_jobs) and may_have(all, 'wait', 'bw:lines', 'bw:fair') or may_have(all, 'wait')
  end
  for _, index in ipairs(worth_a_look) do
    if has_lines then claim_with_lines(index) else claim_from(index, false) end
  end
  if checks_backlog and want == 0 and #bases <= BLOCK then
    took_last_jobs = #may_have(all, 'wait', 'bw:lines', 'bw:fair') == 0
  end
end
stopped_short = stopped_short or room <= 0 or joins_left <= 0 or (next_due ~= nil and next_due <= now())
if want > 0 and not stopped_short then
  local worked = {}
  for _, batch in ipairs(successes) do worked[batch[1]] = true end
  for _, batch in ipairs(holds) do worked[batch[1]] = true end
  for _, outcome in ipairs(others) do worked[outcome.base] = true end
  for base in pairs(worked) do
    if has_listeners(base, 'drained') then publish(base .. 'drained', '') end
  end
end
local due_in = next_due and math.min(math.max(next_due - now(), 0), 3600000) or -1
return {claims, due_in, microseconds or 0, stopped_short and 1 or took_last_jobs and -1 or 0, notes}
