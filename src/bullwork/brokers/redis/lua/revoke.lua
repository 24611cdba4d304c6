-- needs: ready orders finished ending held states
-- keys: wait paused priority active delayed bw:retry limiter:index repeat meta-paused bw:fair bw:orders
-- keys: completed failed bw:revoked bw:dropped bw:follow-ups bw:revoking bw:promises
-- Ends a waiting job as revoked, or marks a started one. Input: base, id, ending and promise (see finish), and the
-- state that it must be in or false. Returns the state it had, or false.
local base, id, ending, promise, only_in = unpack(input)

-- Redis searches a list from one end, so this guesses the nearer by comparing the job with the one in the middle.
-- A wrong guess only takes longer.
local function is_in_right_half(list)
  local middle = call('LINDEX', list, math.floor(call('LLEN', list) / 2))
  if not middle then return false end
  local function place(job)
    return rank_of((priority_of(base, job))), tonumber(fields(base .. job, 'timestamp')[1]) or 0
  end
  local rank, added = place(id)
  local middle_rank, middle_added = place(middle)
  if rank ~= middle_rank then return rank < middle_rank end
  if added ~= middle_added then return added < middle_added end
  return #id < #middle or (#id == #middle and id < middle)
end

local function leave_list(list)
  return call('LREM', list, is_in_right_half(list) and -1 or 1, id)
end

if not is_job(base .. id) then return false end
local state = state_of(base, id)
if state == 'success' or state == 'failure' or state == 'revoked' then return state end
-- A job that a Bull worker has only just taken still reads as pending.
if only_in == 'pending' and state == 'pending' and call('LPOS', base .. 'active', id) then return 'started' end
if only_in and state ~= only_in then return state end
local removed = call('ZREM', base .. 'delayed', id) + call('ZREM', base .. 'bw:retry', id)
if state == 'pending' then
  removed = leave_rounds(base, id)
  if removed == 0 then removed = leave_list(base .. 'wait') + leave_list(base .. 'paused') end
end
-- A claim looks for a revoke, or for an ending that Bull undid, only on a job with a count of attempts.
call('HSETNX', base .. id, 'attemptsMade', '0')
-- Also a job that a Bull worker has taken and not yet locked.
if state == 'started' or (removed == 0 and call('LPOS', base .. 'active', id)) then
  call('SADD', base .. 'bw:revoking', id)
  call('HSET', base .. id, 'bw:revoke', fields(base .. id, 'retriedOn')[1] or '0')
  return 'started'
end
call('ZREM', base .. 'priority', id)
leave_limited(base, id)
leave_line(base, id, fields(base .. id, 'bw:held')[1])
end_schedule(base, id)
ending.follow_up = has_follow_up(base, id)
leave_order(base, id)
finish(base, id, ending, promise)
unblock_jobs()
return state
