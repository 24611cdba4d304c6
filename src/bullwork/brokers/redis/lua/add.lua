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
-- This must be the first write, so that Redis refuses the whole script at maxmemory.
local counter = call('INCRBY', base .. 'id', unnumbered)
local reply = {counter == unnumbered and 1 or 0}
-- A failover may have lost the raise that gave out a numbered id, and that id must not be given out again.
if highest and counter < tonumber(highest) then call('SET', base .. 'id', highest) end

-- After a lost reply this script runs again, and normally finds that its jobs exist. A job that is deleted as it
-- finishes may be gone by then, so such a call leaves a receipt.
local repeated = receipt and not call('SET', base .. 'bw:sent:' .. receipt, '1', 'NX', 'PX', 30000)

add_runs(base, runs, repeated, reply)
return reply
