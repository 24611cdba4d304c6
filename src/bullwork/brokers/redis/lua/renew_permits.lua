-- Extends all of one holder's permits, without finding them. Input: key, lease. Returns nothing.
-- For as long as the key lasts, permits.lua keeps each of the holder's permits that had not lapsed at the time in it.
local key, lease = unpack(input)

write_even_if_full()
call('SET', key, digits(now()), 'NX')
if call('PTTL', key) < lease then call('PEXPIRE', key, lease) end
