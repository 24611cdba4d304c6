-- needs: ready finished ending held states briefs
-- keys: wait paused meta-paused
-- The jobs that follow a place in the ready list, in the order they will run.
-- A list's positions shift, so a place is named by the jobs around it: its anchors, each {id, mark, 1 if it was read
-- or else 0}. The first that has not moved says where the place is now. If all have, then workers have taken them, and
-- every job ahead of them too, so the walk goes on from the front.
-- Input: base, {position, anchors} or false, limit. Returns the next such place or false, and what brief_reader gives.
local base, after, limit = unpack(input)
local key = ready_list(base)
local ANCHORS_EACH_SIDE = 3

-- Changes when the job is started, ended, replayed or deleted, so one that has come back is not taken for an anchor.
local function mark_of(id)
  local times = fields(base .. id, 'timestamp', 'processedOn', 'finishedOn', 'retriedOn')
  return string.sub(redis.sha1hex(cjson.encode(times)), 1, 6)
end

local function find(position, anchors)
  for index, anchor in ipairs(anchors) do
    local id, mark, was_read = unpack(anchor)
    if mark_of(id) == mark then
      if index == 1 and call('LINDEX', key, -position) == id then return position end
      local from_left = call('LPOS', key, id, 'RANK', -1)
      if from_left then return call('LLEN', key) - 1 - from_left + was_read end
    end
  end
  return 0
end

local first = after and find(unpack(after)) or 0
local ids, briefs, taken = reversed(call('LRANGE', key, -(first + limit + ANCHORS_EACH_SIDE), -first - 1)), {}, 0
local read = brief_reader(base, 'pending', briefs)
while taken < math.min(#ids, limit) and work < MOST_BYTES do
  taken = taken + 1
  read(ids[taken])
end
if taken == #ids then return {false, briefs} end

local anchors = {}
for index = taken, math.max(taken - ANCHORS_EACH_SIDE + 1, 1), -1 do
  anchors[#anchors + 1] = {ids[index], mark_of(ids[index]), 1}
end
for index = taken + 1, math.min(taken + ANCHORS_EACH_SIDE, #ids) do
  anchors[#anchors + 1] = {ids[index], mark_of(ids[index]), 0}
end
return {{first + taken, anchors}, briefs}
