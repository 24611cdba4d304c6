-- needs: ready held lines
-- keys: bw:lines bw:line-states bw:line-groups
-- Gives lines credit and a new deadline. Input: base, wakes ({line's name, count, delay} each). Returns nothing.
-- Credit never falls here, so a repeat changes nothing.
local base, wakes = unpack(input)

call('DEL', KEYS[1]) -- A delete first, so that this works at maxmemory.
for index, wake in ipairs(wakes) do
  local line = open_line(base, wake[1])
  line.credit, line.deadline = math.max(line.credit, wake[2]), now() + wake[3]
  -- Lines that become due together keep the order of their wakes.
  line.due = math.min(line.due or now(), now() - 1 + index / 1024)
end
save_lines(base, {})
