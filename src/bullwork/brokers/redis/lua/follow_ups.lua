-- needs: finished ending held states
-- keys: active delayed bw:retry completed failed bw:revoked bw:dropped bw:follow-ups
-- Clears follow-ups, then lists the overdue ones.
-- Input: base, ended ({id, state} each), age, limit. Returns read_job of each that is listed: fewer than
-- `limit` if they are large.
local base, ended, age, limit = unpack(input)
local list = base .. 'bw:follow-ups'

for _, job in ipairs(ended) do
  if state_of(base, job[1]) == job[2] then call('ZREM', list, job[1]) end
end
local jobs = {}
if limit > 0 then
  for _, id in ipairs(call('ZRANGEBYSCORE', list, '-inf', now() - age, 'LIMIT', 0, limit)) do
    local job = read_job(base, id)
    if job and (job[2] == 'success' or job[2] == 'failure' or job[2] == 'revoked') then
      jobs[#jobs + 1] = job
    else
      call('ZREM', list, id)
    end
    if work >= MOST_BYTES then break end
  end
end
return jobs
