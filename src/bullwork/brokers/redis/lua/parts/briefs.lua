-- Reading as much of a job as a search needs.

-- Adds an id, a task, data and an error's text to the flat list `briefs`. The last three are false if there is no such
-- job in the state `wanted`. Only `failed` and `delayed`, and our indexes of them, hold jobs of several states.
local function brief_reader(base, wanted, briefs)
  local index = base .. ((wanted == 'failure' or wanted == 'revoked') and 'bw:revoked' or 'bw:retry')
  local is_mixed = wanted ~= 'success' and wanted ~= 'pending' and wanted ~= 'started' and call('EXISTS', index) == 1

  local function is_wanted(id)
    if wanted == 'failure' then return not is_marked(base, 'bw:revoked', id) end
    if wanted == 'scheduled' then return not awaits_retry(base, id) end
    return state_of(base, id) == wanted
  end

  return function(id)
    local key, at = base .. id, #briefs
    local job = (not is_mixed or is_wanted(id)) and fields(key, 'name', 'data', 'failedReason') or {}
    local exists, error = job[2] or (#job > 0 and is_job(key)), job[3] or ''
    if job[3] then
      -- The error's type is in `bw:end` or `bw:attempts` if we stored it, and at the start of a stack if Node did.
      local ours = fields(key, 'bw:end', 'bw:attempts', 'bw:ended', 'finishedOn')
      local is_ours = ours[1] and ours[3] == ours[4]
      local types = is_ours and (string.match(ours[1], '^{"type":"[^"]*') or ours[1])
        or (ours[2] or '') .. (fields(key, 'stacktrace')[1] or '') .. ' Error TooManyRedeliveries'
      error = types .. ' ' .. error
    end
    briefs[at + 1], briefs[at + 2] = id, exists and (job[1] or '__default__')
    briefs[at + 3], briefs[at + 4] = exists and (job[2] or '{}'), exists and error
    work = work + #(job[2] or '') + #error
  end
end
