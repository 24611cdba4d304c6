-- needs: finished ending held states briefs
-- keys: active delayed bw:retry completed failed bw:revoked bw:fair
-- The jobs that follow a place in one of a queue's sorted sets. The job that was at that place may have left.
-- Input: base, state, the set's name, whether to go from the highest score, {score, id} or false, limit.
-- Returns false if Bull keeps a plain set there. Otherwise the next {score, id} or false, and what brief_reader gives.
local base, wanted, name, is_falling, after, limit = unpack(input)
local key = base .. name
if is_set(key) then return false end

-- As Redis orders members of one score. Lua's own comparison goes by the server's locale.
local function sorts_before(one, other)
  for at = 1, math.min(#one, #other) do
    local difference = string.byte(one, at) - string.byte(other, at)
    if difference ~= 0 then return difference < 0 end
  end
  return #one < #other
end

-- How many members have been passed. Very many can share a score, so those are searched by halves.
local function passed(score, id)
  local low, high = call('ZCOUNT', key, '-inf', '(' .. score), call('ZCOUNT', key, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local member = call('ZRANGE', key, middle, middle)[1]
    if sorts_before(member, id) or (member == id and not is_falling) then low = middle + 1 else high = middle end
  end
  return is_falling and call('ZCARD', key) - low or low
end

local first = after and passed(unpack(after)) or 0
local ids, briefs = call(is_falling and 'ZREVRANGE' or 'ZRANGE', key, first, first + limit), {}
local read = brief_reader(base, wanted, briefs)
for index, id in ipairs(ids) do
  if index > limit or work >= MOST_BYTES then
    return {{call('ZSCORE', key, ids[index - 1]), ids[index - 1]}, briefs}
  end
  read(id)
end
return {false, briefs}
