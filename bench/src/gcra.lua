-- The minimum work of an exact shared limiter per decision: one GCRA step on Redis's clock.
--
-- KEYS[1]  When the key's bucket will be full again, in microseconds.
-- ARGV     The refill time of one unit and of the full bucket, in microseconds.
-- Returns the remaining units, or -1 for a refusal.

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local full_at = math.max(tonumber(redis.call('GET', KEYS[1])) or now, now) + ARGV[1]
local headroom = now + ARGV[2] - full_at
if headroom < 0 then return -1 end
redis.call('SET', KEYS[1], full_at, 'PX', math.ceil((full_at - now) / 1000))
return headroom / ARGV[1]
