-- needs: ready
-- needs on demand: orders held debounce
-- needs: adding
-- keys: id wait paused meta-paused priority delayed
-- Stores jobs of one queue, in order. An id that exists changes nothing.
-- Input: base, receipt (or false), how many of the ids are not from the counter, the highest that is (or false),
--   and runs (see adding.lua).
-- Returns 1 if the queue had no counter and else 0, then each deduplicated id and the id that holds its key.
local base, receipt, unnumbered, highest, runs = unpack(input)

-- Every job raises the counter once, as in Bull, and a numbered job did so when it took its id.
-- First, because at maxmemory Redis refuses a script only at its first write.
local counter = call('INCRBY', base .. 'id', unnumbered)
local reply = {counter == unnumbered and 1 or 0}
-- A failover may have lost that step, and the id must not be given out again.
if highest and counter < tonumber(highest) then call('SET', base .. 'id', highest) end

-- A job that is deleted as it finishes cannot stop its own repeat after a lost reply. A receipt can.
local repeated = receipt and not call('SET', base .. 'bw:sent:' .. receipt, '1', 'NX', 'PX', 30000)

add_runs(base, runs, repeated, reply)
return reply
