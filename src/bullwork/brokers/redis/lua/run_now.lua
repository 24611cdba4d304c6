-- needs: ready
-- keys: wait paused meta-paused priority delayed bw:retry
-- Moves delayed jobs to the front. Input: base, ids (the last to run foremost).
-- Returns how many were delayed, and how many of the first ids it has dealt with.
local base, ids = input[1], as_many_as_fit(input[1], input[2])

local delayed = {}
for _, id in ipairs(ids) do
  if not fields(base .. id, 'bw:blocked')[1] and call('ZREM', base .. 'delayed', id) == 1 and is_job(base .. id) then
    delayed[#delayed + 1] = id
    -- A claim reads `bw:due` only for a job with a count of attempts.
    call('HSETNX', base .. id, 'attemptsMade', '0')
    call('HSET', base .. id, 'bw:due', digits(now()))
  end
end
if #delayed > 0 then promote(base, reversed(delayed), true) end
return {#delayed, #ids}
