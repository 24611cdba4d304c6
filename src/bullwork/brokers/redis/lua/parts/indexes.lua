-- Bull knows nothing of our indexes, so what it moves or removes lingers in them until it is found here.

local function heal(base, name, ids)
  work = work + 3 * COMMAND * #ids
  for _, id in ipairs(ids) do
    local current
    if name == 'bw:retry' then current = awaits_retry(base, id) else current = is_marked(base, name, id) end
    if not current then redis.pcall('ZREM', base .. name, id) end
  end
end
