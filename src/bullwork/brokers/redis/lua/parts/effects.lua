-- What commits together with a job's ending. model/effects.py has the rules.
-- Effects are {expects, commands (both as in writes.lua), jobs (base, run of one job, ...), and optionally a group's
-- key and the size at which it is complete}.

-- By base. The jobs of all the endings in a script are added together, before its claim.
local following = {}

-- Returns whether they happened.
local function apply_effects(effects)
  local expects, commands, jobs, join, size = unpack(effects)
  if join and call('HLEN', join) + 1 >= size or not is_expected(expects) then return false end
  run_commands(commands)
  for index = 1, #jobs, 2 do add_to_group(following, jobs[index], jobs[index + 1]) end
  return true
end

local function add_following_jobs()
  for base, runs in pairs(following) do
    call('INCRBY', base .. 'id', #runs)
    add_runs(base, runs, false, {})
  end
end
