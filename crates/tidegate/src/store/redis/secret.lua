#!lua
-- Returns the secret with which a store's nodes encrypt hold ids.
--
-- KEYS[1]  The secret's key.
-- ARGV[1]  The secret to store if there is none.
-- ARGV[2]  The key's new time to live, in seconds.

local stored = redis.call('SET', KEYS[1], ARGV[1], 'NX', 'GET')
redis.call('EXPIRE', KEYS[1], ARGV[2])
return stored or ARGV[1]
