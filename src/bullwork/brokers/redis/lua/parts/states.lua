-- Reading jobs. Bull stores no state: it follows from where the id is.

-- An entry of `bw:retry` counts only while the job is delayed until that very time.
local function awaits_retry(base, id)
  local score = call('ZSCORE', base .. 'delayed', id)
  return score and math.floor(score / 4096) == tonumber(call('ZSCORE', base .. 'bw:retry', id))
end

-- Searches a list only when nothing cheaper tells.
local function state_of(base, id)
  if is_member(base .. 'completed', id) then return 'success' end
  if is_member(base .. 'failed', id) then
    return is_marked(base, 'bw:revoked', id) and 'revoked' or 'failure'
  end
  if call('ZSCORE', base .. 'delayed', id) then return awaits_retry(base, id) and 'retry' or 'scheduled' end
  if not fields(base .. id, 'processedOn')[1] then return 'pending' end
  local place = call('LPOS', base .. 'active', id)
  work = work + PASS * (place or call('LLEN', base .. 'active'))
  return place and 'started' or 'pending'
end

-- As HGETALL, less the fields that append.lua describes, which can be far larger than all the others.
local function without_history(key)
  if call('HEXISTS', key, 'bw:entries') == 0 then return call('HGETALL', key) end
  local hash = {}
  for _, name in ipairs(call('HKEYS', key)) do
    work = work + LIFT
    if not string.find(name, '^bw:[ek]:') then
      hash[#hash + 1] = name
      hash[#hash + 1] = call('HGET', key, name)
    end
  end
  return hash
end

-- False, or {id, state, hash, due time (0 if it is unknown) or false, whether it is a dead letter}.
local function read_job(base, id)
  if not is_job(base .. id) then return false end
  local hash = without_history(base .. id)
  for _, part in ipairs(hash) do work = work + #part end
  local state = state_of(base, id)
  local score = (state == 'scheduled' or state == 'retry') and call('ZSCORE', base .. 'delayed', id)
  local due = score and digits(expected_start(base, id, score) or math.floor(score / 4096))
  return {id, state, hash, due, state == 'failure' and not is_marked(base, 'bw:dropped', id)}
end
