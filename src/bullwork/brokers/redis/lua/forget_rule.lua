-- keys: bw:key-rules bw:orders
-- Forgets a key rule, and has the next claims look at every order key. Input: base, rule. Returns nothing.
local base, rule = unpack(input)

call('SREM', base .. 'bw:key-rules', rule)
call('ZUNIONSTORE', base .. 'bw:orders', 1, base .. 'bw:orders', 'WEIGHTS', 0)
publish(base .. 'delayed', digits(now()))
