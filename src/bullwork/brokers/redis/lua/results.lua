-- needs: finished
-- keys: completed failed
-- Input: base, ids. Returns, in one flat list, a name and a value for each of the first ids, and for at least one.
-- An unfinished job has no value. Both are false for a job that get.lua must read: one that is missing, has failed,
-- may be deleted as it finishes, or is not stored as bullwork stores its own.
local base, ids = unpack(input)

if is_set(base .. 'completed') then
  local nothing = {}
  for index = 1, 2 * #ids do nothing[index] = false end
  return nothing
end

local reply, completed = {}, call('ZMSCORE', base .. 'completed', unpack(ids))
for index, id in ipairs(ids) do
  local name, value, opts
  if completed[index] then
    name, value = unpack(fields(base .. id, 'name', 'returnvalue'))
    name = value and value ~= '' and value ~= 'undefined' and name
    work = work + #(value or '')
  else
    name, opts = unpack(fields(base .. id, 'name', 'opts'))
    name = opts and not string.find(opts, 'removeOn', 1, true) and not call('ZSCORE', base .. 'failed', id) and name
    work = work + #(opts or '')
  end
  reply[2 * index - 1], reply[2 * index] = name or false, name and value or false
  if work >= MOST_BYTES then break end
end
return reply
