-- Who owns an active job.
--
-- The lock is the lease. The field `bw:by` outlives it: it holds the token of the latest claim, followed by
-- the stall count at that claim. Any recovery, ours or Bull's, raises that count, so a job that matches
-- and has no lock was never handed to anyone else: its owner was only cut off, and may carry on.
-- After an outcome other than success the field is "-" and the token.

local function claimed_by(base, id)
  local job = fields(base .. id, 'bw:by', 'stalledCounter', 'finishedOn')
  local token, stalls = string.match(job[1] or '', '^([^-][^#]*)#?(.*)$')
  return not job[3] and stalls == (job[2] or '') and token or nil
end

local function owns(base, id, token, lock)
  if lock then return lock == token end
  return claimed_by(base, id) == token and call('LPOS', base .. 'active', id, 'RANK', -1) ~= false
end

-- `bw:revoke` holds the job's `retriedOn` as it was at the revoke. So a revoke ends if Bull retries or removes the job.
local function is_revoked(base, id)
  if call('SISMEMBER', base .. 'bw:revoking', id) == 0 then return false end
  local job = fields(base .. id, 'bw:revoke', 'retriedOn')
  return job[1] == (job[2] or '0')
end

local function locks_of(base, ids)
  local keys = {}
  for index, id in ipairs(ids) do keys[index] = base .. id .. ':lock' end
  return call('MGET', unpack(keys)), keys
end
