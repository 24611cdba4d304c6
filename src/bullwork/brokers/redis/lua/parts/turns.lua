-- For exchange.lua: letting jobs out of lines.

-- How many more lines and members this script may look at, for all the queues together.
local looks_left = 2000
-- By base and id, the line of each job that this script has let out.
local let_out_of = {}

-- Adds to `ids` the jobs that a due line lets out, until there are `want`.
local function take_turns(base, name, line, ids, want, lease)
  local turns, before = base .. 'bw:line-keys:' .. name, #ids
  want = math.min(want, before + math.max(line.credit, 1))
  repeat
    local part = has_parts(turns) and call('ZPOPMIN', turns)[1]
    local key, count = base .. 'bw:line:' .. name .. (part or ''), part and 1 or want - #ids
    local members = count == 1 and call('ZPOPMIN', key) or call('ZPOPMIN', key, count)
    local taken = #ids
    for index = 1, #members, 2 do
      local id = members[index]
      if is_held(base, id, name, members[index + 1], call('ZSCORE', base .. 'delayed', id)) then
        ids[#ids + 1], let_out_of[base][id] = id, line
      end
    end
    looks_left = looks_left - math.max(#members / 2, 1)
    line.has_jobs = #members == 2 * count and call('EXISTS', key) == 1
    if part and line.has_jobs then
      -- A member that has expired, or that Node has removed, costs its key no turn.
      call('ZADD', turns, digits(#ids > taken and next_place() or -OWED), part)
    elseif part then
      line.has_jobs = holds_jobs(base, name)
    end
  until #ids == want or not line.has_jobs or looks_left <= 0
  if #ids > before then
    line.credit, line.deadline, line.due = math.max(line.credit - (#ids - before), 0), now() + lease, nil
  end
end

-- Moves up to `want` jobs from the due lines to the front of `wait`, and deletes the due lines that are empty.
local function let_out(base, want, lease)
  local ids, seen = {}, 0
  let_out_of[base] = {}
  while #ids < want and looks_left > 0 do
    local names = call('ZRANGEBYSCORE', base .. 'bw:lines', '-inf', now(), 'LIMIT', seen, want + seen)
    for index, state in ipairs(line_states(base, names)) do
      if #ids == want or looks_left <= 0 then break end
      take_turns(base, names[index], open_line(base, names[index], state), ids, want, lease)
    end
    if #names < want + seen then break end
    seen = seen + #names
  end
  save_lines(base, {})
  if #ids > 0 then
    call('ZREM', base .. 'delayed', unpack(ids))
    make_stored_ready(base, ids, true)
  end
end

-- For a job that is being claimed, and was held: ends its turn, and returns 1 if its line is now empty and else 0.
local function end_turn(base, id, held)
  local line = let_out_of[base] and let_out_of[base][id]
  if line then
    call('HDEL', base .. id, 'bw:held')
    return line.has_jobs and 0 or 1
  end
  -- An earlier script let it out, or it was run early and is still a member.
  return holds_jobs(base, leave_line(base, id, held)) and 0 or 1
end
