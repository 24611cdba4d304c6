-- For exchange.lua: taking turns between fair keys. brokers/contracts/keys.py has the rules, and ready.lua the layout.

-- Merges `fair` (ids and scores) with the first jobs of `wait`, which it takes off that list.
-- Returns the first `count` ids, and how many of them are from `fair`.
local function merge_with_plain(base, fair, count)
  local plain, chosen, taken = reversed(call('LRANGE', base .. 'wait', -count, -1)), {}, 0
  local plain_round = tonumber(call('GET', base .. 'bw:plain-round')) or 0
  local job, plain_rank, has_had_turn
  while #chosen < count and fair[2 * taken + 1] do
    local id, score = plain[#chosen - taken + 1], tonumber(fair[2 * taken + 2])
    if id and id ~= job then
      local priority, fair_key = priority_of(base, id)
      job, plain_rank, has_had_turn = id, rank_of(priority), fair_key or fields(base .. id, 'bw:held')[1]
    end
    local rank, round = math.floor(score / ROUNDS), score % ROUNDS
    local is_plain = id and (plain_rank < rank or (plain_rank == rank and has_had_turn))
    if id and not is_plain and plain_rank == rank and not (round < plain_round and plain_round <= round + 2) then
      is_plain, plain_round = true, round + 2
    end
    chosen[#chosen + 1] = is_plain and id or fair[2 * taken + 1]
    if not is_plain then taken = taken + 1 end
  end
  if #chosen > taken then call('RPOP', base .. 'wait', #chosen - taken) end
  call('SET', base .. 'bw:plain-round', digits(plain_round))
  return chosen, taken
end

-- Puts at the front of `wait` the jobs that a claim of `count` must take.
local function put_fair_jobs_in_front(base, count)
  local pool, index = base .. 'bw:fair', base .. 'bw:fair-keys'
  local fair = call('ZRANGE', pool, 0, math.min(count, 1000) - 1, 'WITHSCORES')
  if #fair == 0 or call('EXISTS', base .. 'meta-paused') == 1 then return end
  write_even_if_full()
  local chosen, taken = {}, #fair / 2
  if call('EXISTS', base .. 'wait') == 1 then
    chosen, taken = merge_with_plain(base, fair, math.min(count, 1000))
  else
    for at = 1, taken do chosen[at] = fair[2 * at - 1] end
  end
  call('RPUSH', base .. 'wait', unpack(reversed(chosen)))
  if taken == 0 then return end
  for at = 1, taken do
    local rank = math.floor(fair[2 * at] / ROUNDS)
    if rank >= LAST_RANK then break end
    call('ZADD', base .. 'priority', rank, fair[2 * at - 1])
  end
  call('ZREMRANGEBYRANK', pool, 0, taken - 1)
  if call('EXISTS', pool) == 0 then return call('UNLINK', index, base .. 'bw:plain-round') end
  -- A key whose last round has come needs no entry: its next job goes after the lowest round anyway.
  local idle = math.min(call('ZCOUNT', index, '-inf', fair[2 * taken]), 2 * taken)
  if idle > 0 then call('ZREMRANGEBYRANK', index, 0, idle - 1) end
  -- The claim may want more than one script moves.
  if #chosen == 1000 then stopped_short = true end
end
