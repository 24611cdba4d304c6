-- keys: id wait paused meta-paused priority delayed
-- Writes to the ledger and stores jobs: all of it, or nothing if a write's `expect` fails.
-- Input: effects and job_kinds (see effects.lua).
-- Returns 1 if it stored them and else 0, and then 1 if one of the queues had no counter and else 0.
local effects, job_kinds = unpack(input)

-- needs: ready
-- needs on demand: orders
-- needs: adding writes effects

if not apply_effects(1) then return {0, 0} end
local has_new_queue = false
for base in pairs(following) do has_new_queue = has_new_queue or call('EXISTS', base .. 'id') == 0 end
add_following_jobs()
return {1, has_new_queue and 1 or 0}
