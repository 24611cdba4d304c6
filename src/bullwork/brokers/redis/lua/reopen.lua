-- needs: ready held lines
-- keys: bw:lines bw:line-states bw:line-groups
-- Makes a slice of one group's lines due. Input: base, cursor, group, rule. Returns the next cursor, or "0".
-- The rule is recorded with the last slice, so a caller that dies halfway leaves the work for the next to see.
local base, cursor, group, rule = unpack(input)

write_even_if_full()
local scan = call('ZSCAN', base .. 'bw:lines', cursor, 'COUNT', 500)
for index = 1, #scan[2], 2 do
  local name = scan[2][index]
  if group_of(name) == group then
    local line = open_line(base, name, line_states(base, {name})[1])
    line.deadline = math.min(line.deadline, now())
  end
end
save_lines(base, {})
if scan[1] == '0' then change_group(base, group, 0, rule, true) end
return scan[1]
