-- What commits together with a job's ending. model/effects.py has the rules.
-- `effects` is one flat list for the whole script. Those of one ending are a group's key (or false) and the size at
-- which it is complete, the writes (see writes.lua), the jobs, and then false. A job is the index of its kind, and
-- its id, data and marker. Each of `job_kinds` is a run (see adding.lua) to copy, which also has its base.

-- Runs, by base. The jobs of all the endings in a script are added together, before its claim.
local following, last_run = {}, {}

local function follow_with(kind, id, data, marker)
  if last_run.fields ~= kind.fields then
    last_run = {}
    for name, value in pairs(kind) do last_run[name] = value end
    last_run.ids, last_run.datas, last_run.markers = {}, {}, {}
    add_to_group(following, kind.base, last_run)
  end
  local at = #last_run.ids + 1
  last_run.ids[at], last_run.datas[at], last_run.markers[at] = id, data, marker
end

-- Applies the effects that start at `at`. Returns whether they happened.
local function apply_effects(at)
  if effects[at] and call('HLEN', effects[at]) + 1 >= effects[at + 1] then return false end
  at = check_expected(effects, at + 2)
  if not at then return false end
  at = run_commands(effects, at)
  while effects[at] do
    follow_with(job_kinds[effects[at]], unpack(effects, at + 1, at + 3))
    at = at + 4
  end
  return true
end

local function add_following_jobs()
  for base, runs in pairs(following) do
    local count = 0
    for _, run in ipairs(runs) do count = count + #run.ids end
    call('INCRBY', base .. 'id', count)
    add_runs(base, runs, false, {})
  end
end
