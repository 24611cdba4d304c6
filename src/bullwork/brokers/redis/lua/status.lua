-- needs: finished ending held states indexes
-- keys: wait paused meta-paused priority active delayed bw:retry completed failed bw:revoked bw:dropped bw:fair
-- Input: bases. Returns for each of the first: the counts of pending, delayed, retry, started, completed, failed,
-- revoked and dropped jobs, whether the queue is paused, and since when its oldest ready job has been ready, or 0.

local function size(key)
  return call(is_set(key) and 'SCARD' or 'ZCARD', key)
end

local function status_of(base)
  -- People mostly retry, promote and remove the jobs that Bull's tools list first. Sweeps check the other entries.
  drop_stale_entries(base, 'bw:retry', call('ZRANGE', base .. 'bw:retry', 0, 24))
  for _, name in ipairs({'bw:revoked', 'bw:dropped'}) do
    drop_stale_entries(base, name, call('ZREVRANGE', base .. name, 0, 24))
  end

  -- A Bull worker that promotes a retry does not know our index, so look at the overdue ones.
  local retries = call('ZCOUNT', base .. 'bw:retry', '(' .. digits(now()), '+inf')
  local overdue = call('ZRANGEBYSCORE', base .. 'bw:retry', '-inf', now(), 'LIMIT', 0, 1000)
  work = work + COMMAND * (30 + 2 * #overdue)
  for _, id in ipairs(overdue) do
    if awaits_retry(base, id) then retries = retries + 1 end
  end

  -- The oldest job is the next to run, or the first without a priority, or the last if LIFO jobs have overtaken it.
  local candidates, oldest = call('ZRANGE', base .. 'bw:fair', 0, 0), nil
  for _, list in ipairs({base .. 'wait', base .. 'paused'}) do
    for _, index in ipairs({-1, -1 - call('ZCARD', base .. 'priority'), 0}) do
      candidates[#candidates + 1] = call('LINDEX', list, index) or nil
    end
  end
  for _, id in ipairs(candidates) do
    local job = fields(base .. id, 'bw:due', 'timestamp', 'opts', 'retriedOn')
    local delay = tonumber(string.match(job[3] or '', '"delay":(%d+)[^}]*}$')) or 0
    local since = tonumber(job[1]) or (tonumber(job[2]) and job[2] + delay)
    if since then oldest = math.min(math.max(since, tonumber(job[4]) or 0), oldest or now()) end
  end

  return {
    call('LLEN', base .. 'wait') + call('LLEN', base .. 'paused') + call('ZCARD', base .. 'bw:fair'),
    call('ZCARD', base .. 'delayed'), retries,
    call('LLEN', base .. 'active'), size(base .. 'completed'), size(base .. 'failed'),
    call('ZCARD', base .. 'bw:revoked'), call('ZCARD', base .. 'bw:dropped'),
    call('EXISTS', base .. 'meta-paused'), oldest or 0,
  }
end

local statuses = {}
for index, base in ipairs(input[1]) do
  statuses[index] = status_of(base)
  if work >= MOST_BYTES then break end
end
return statuses
