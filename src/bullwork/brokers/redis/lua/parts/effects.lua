-- What commits together with a job's ending. model/effects.py has the rules.
-- Effects are {writes (see writes.lua), jobs ({base, run of one job} each), and optionally a group's key and the size
-- at which it is complete}.

-- By base. The jobs of all the endings in a script are added together, before its claim.
local following = {}

-- Returns whether they happened.
local function apply_effects(effects)
  local writes, jobs, join, size = unpack(effects)
  if join and call('HLEN', join) + 1 >= size then return false end
  for _, write in ipairs(writes) do
    if not is_expected(write) then return false end
  end
  for _, write in ipairs(writes) do apply_write(write) end
  for _, job in ipairs(jobs) do add_to_group(following, job[1], job[2]) end
  return true
end

local function add_following_jobs()
  for base, runs in pairs(following) do
    call('INCRBY', base .. 'id', #runs)
    add_runs(base, runs, false, {})
  end
end
