-- needs: ready held lines
-- keys: bw:lines bw:line-states bw:line-groups
-- Gives lines credit and a new deadline. Input: base, and the names, counts and delays of the lines.
-- Returns nothing. Credit never falls here, so a repeat changes nothing.
local base, names, counts, delays = unpack(input)

write_even_if_full()
for index, state in ipairs(line_states(base, names)) do
  local line = open_line(base, names[index], state)
  line.credit, line.deadline = math.max(line.credit, counts[index]), now() + delays[index]
  -- Lines that become due together keep the order of their wakes.
  line.due = math.min(line.due or now(), now() - 1 + index / 1024)
end
save_lines(base, {})
