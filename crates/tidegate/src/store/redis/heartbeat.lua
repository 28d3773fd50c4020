#!lua
-- Records a node's heartbeat. Returns the number of live nodes, and how many have a different database.
--
-- KEYS[1]  A sorted set of nodes, scored by the second of their last heartbeat. A member is the node's id,
--          followed by a space and the database id if the node has a database.
-- ARGV[1]  This node's id.
-- ARGV[2]  The seconds without a heartbeat after which a node is removed.
-- ARGV[3]  This node's database id, or 0.

local second = redis.call('TIME')[1]
local suffix = ARGV[3] == '0' and '' or ' ' .. ARGV[3]
redis.call('ZREM', KEYS[1], ARGV[1])
redis.call('ZADD', KEYS[1], second, ARGV[1] .. suffix)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', second - ARGV[2])
-- After the clock steps back, a stopped node would otherwise count until the clock catches up.
redis.call('ZREMRANGEBYSCORE', KEYS[1], second + ARGV[2], '+inf')
redis.call('EXPIRE', KEYS[1], ARGV[2])
local nodes, mismatched_count = redis.call('ZRANGE', KEYS[1], 0, -1), 0
for _, node in ipairs(nodes) do
  if node:sub(#ARGV[1] + 1) ~= suffix then
    mismatched_count = mismatched_count + 1
  end
end
return { #nodes, mismatched_count }
