-- What commits together with a job's ending. model/effects.py has the rules.
-- `effects` is one flat list for the whole script. Those of one ending are a group's key (or false) and the size at
-- which it is complete, the writes (see writes.lua), the jobs, and then false. A job is its base, id, data, priority,
-- lifo, due (or false), and its other fields after their count.

-- By base. The jobs of all the endings in a script are added together, before its claim.
local following = {}

-- Applies the effects that start at `at`. Returns whether they happened.
local function apply_effects(at)
  if effects[at] and call('HLEN', effects[at]) + 1 >= effects[at + 1] then return false end
  at = check_expected(effects, at + 2)
  if not at then return false end
  at = run_commands(effects, at)
  while effects[at] do
    local base, id, data, priority, lifo, due, count = unpack(effects, at, at + 6)
    local shared = {unpack(effects, at + 7, at + 6 + count)}
    local run = {ids = {id}, datas = {data}, fields = shared, priority = priority, lifo = lifo, due = due}
    add_to_group(following, base, run)
    at = at + 7 + count
  end
  return true
end

local function add_following_jobs()
  for base, runs in pairs(following) do
    call('INCRBY', base .. 'id', #runs)
    add_runs(base, runs, false, {})
  end
end
