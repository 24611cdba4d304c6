-- Bull knows nothing of our indexes, so a job that it moves or removes stays in them until this finds it.

local function drop_stale_entries(base, name, ids)
  work = work + 3 * COMMAND * #ids
  for _, id in ipairs(ids) do
    local current
    if name == 'bw:retry' then current = awaits_retry(base, id) else current = is_marked(base, name, id) end
    if not current then redis.pcall('ZREM', base .. name, id) end
  end
end
