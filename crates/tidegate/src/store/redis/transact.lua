#!lua
-- Applies a batch of transactions in order. It is a Lua port of `algorithm` that only admits and charges:
-- Rust computes each verdict from the states that this script returns.
--
-- The shebang makes Redis reject the call before it runs, on a replica or when it is out of memory.
--
-- KEYS     Each counter once, then each sliding log's corrections. `sliding_log.lua` describes logs. Slots
--          are a sorted set of tickets by expiry. Any other counter is a string of (time, used, extra, the
--          key's expiry), followed for a bucket by its reservations of (ticket, time, level). All are doubles.
-- ARGV[1]  The time, or -1 to use the server's; the expiry margin; the number of parameter sets.
--          Each parameter set: 1 algorithm, 2 opcode, 3 capacity, 4 period, 5 count, 6 cost, 7 a time or
--          duration (for an overrun, the maximum usage), 8 whether there is a ticket, 9 the debt or refund,
--          10 the start of a fixed window's first period.
--          Each operation: key index, parameter set, the transaction's repeat count (0 except on its last
--          operation), and then its ticket, or the key index of a log's corrections.
--
-- Returns the time and the number of transactions that passed, then each operation's state: after the
-- operation for an edit, and before it otherwise. A log's state is (newest time, used, a time, the usage up
-- to that time, which must expire for the cost to fit). The state of slots is (0, used, the expiry at which
-- the cost fits, the last expiry).

-- `script.rs` replaces these names with numbers, in this order. The opcodes from OVERRUN on are edits.
-- luacheck: read globals BUCKET INTERVAL WINDOW COUNTER LOG SLOTS
-- luacheck: read globals CHARGE LOOK RUNNING REMEMBERED STOPPED OVERRUN REFUND RENEW START RESET
-- It also replaces these two, with a number and with the text of `sliding_log.lua`.
-- luacheck: read globals MAX_SKEW_MS SLIDING_LOG_MODULE
local INITIAL_STATE = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local call, encode, decode, program = redis.call, struct.pack, struct.unpack, ARGV[1]

local now, margin, param_set_count, cursor = decode('<ddH', program)
if now < 0 then
  local time = call('TIME')
  local microseconds = time[2] + 0
  now = time[1] * 1000 + (microseconds - microseconds % 1000) / 1000
end

local param_sets, is_simple, has_log = {}, true, false
for index = 1, param_set_count do
  local params = { decode('<BBdddddddd', program, cursor) }
  param_sets[index], cursor = params, params[11]
  if params[1] > COUNTER or params[2] > LOOK or params[8] > 0 then
    if params[1] == LOG then has_log = true else is_simple = false end
  end
end

-- The string value of each key. It is false for a list, a set or a missing key.
local values

-- For each changed string, its new time to live, or true to keep the old one. A key with no value
-- is deleted.
local writes = {}
local states, state_count = { INITIAL_STATE }, 1

-- Functions are created in every call, which costs more than one decision's arithmetic, so most are conditional.
local run, open_log, update_log, add_reservation, remove_reservation, run_timer, run_slots
if has_log then
  -- `unpack` returns fewer than 8,000 values. Only corrections can lie beyond that, and `open_log` reads those.
  values = call('MGET', unpack(KEYS, 1, math.min(#KEYS, 7990)))
  open_log, update_log = SLIDING_LOG_MODULE(call, encode, decode, now, margin, values, writes)
else
  values = #KEYS > 0 and call('MGET', unpack(KEYS)) or {}
end
if not is_simple then
  -- Returns the amount drained from `at` to `time`. An interval bucket passes its period as `step`,
  -- and its last refill as `time`.
  local function get_drained(at, time, rate, step)
    return at < time and (step and math.ceil((time - at) / step) or time - at) * rate or 0
  end

  function add_reservation(queue, entry, time, rate, step)
    local first = 1
    while first < #queue do
      local _, at, level = decode('<ddd', queue, first)
      if level > get_drained(at, time, rate, step) then break end
      first = first + 24
    end
    return queue:sub(first) .. (#queue - first + 1 < 24 * 1024 and entry or '')
  end

  -- Removes a charge's reservation. Returns the other reservations, and the undrained part of `amount`.
  function remove_reservation(queue, ticket, charged_at, charged, amount, time, rate, step)
    local position = ticket and queue:find(ticket, 1, true)
    while position and position % 24 ~= 1 do position = queue:find(ticket, position + 1, true) end
    local level = position and decode('<d', queue, position + 16) or 0
    local undrained = (level > charged and level or charged) - get_drained(charged_at, time, rate, step)
    local refunded = undrained < 0 and 0 or undrained < amount and undrained or amount
    if #queue == (position and 24 or 0) then return nil, refunded end
    local retained = {}
    for offset = 1, #queue, 24 do
      local id, at, other_level = decode('<ddd', queue, offset)
      if position and offset > position or not position and at >= charged_at then
        other_level = other_level - refunded
      end
      if offset ~= position and other_level > get_drained(at, time, rate, step) then
        retained[#retained + 1] = encode('<ddd', id, at, other_level)
      end
    end
    return table.concat(retained), refunded
  end

  -- Redis may format a large number with an exponent. The holds of one call share times, so they are cached.
  local texts = {}
  local function format_integer(number)
    texts[number] = texts[number] or string.format('%.0f', number)
    return texts[number]
  end

  function run_timer(max_passes, index, params, repeats)
    local state_index, value, opcode, period = state_count, values[index] or INITIAL_STATE, params[2], params[4]
    local time, used, ends_at = now, 0, 0
    if value ~= INITIAL_STATE and opcode ~= RESET then
      time, used, ends_at = decode('<ddd', value)
      if time < now then
        time = now
      elseif time > now + MAX_SKEW_MS then
        time, ends_at = now, math.max(ends_at - (time - now), 0)
        value = encode('<dddd', time, used, ends_at, 0)
        values[index], writes[index] = value, writes[index] or true
      end
      if ends_at + period <= time then used, ends_at = 0, 0 end
    end
    if opcode == RUNNING and time >= ends_at or opcode == REMEMBERED and used == 0
      or opcode == STOPPED and time < ends_at then
      max_passes = 0
    end
    local passed = repeats == 0 and run(max_passes) or (repeats < max_passes and repeats or max_passes)
    if passed > 0 and opcode == RESET then
      value, values[index], writes[index] = INITIAL_STATE, false, true
    elseif passed > 0 and opcode == START then
      ends_at = time + params[7]
      value = encode('<dddd', time, used + 1, ends_at, 0)
      values[index], writes[index] = value, format_integer(ends_at + period + margin - now)
    end
    states[state_index] = value
    return passed
  end

  -- Removes expired slots and counts the rest. The member `time` has the negated time of the last hold or
  -- renewal as its score, so a node that does not know of it removes it as an expired slot.
  local function count_slots(key)
    local oldest = call('ZRANGE', key, '0', '0', 'WITHSCORES')
    if not oldest[1] then return 0 end
    local used = call('ZCARD', key)
    if oldest[1] == 'time' then
      used = used - 1
      local step = -oldest[2] - now
      if step > MAX_SKEW_MS then
        local slots = call('ZRANGE', key, '1', '-1', 'WITHSCORES')
        for index = 1, #slots, 2 do
          call('ZADD', key, format_integer(math.max(slots[index + 1] - step, 1)), slots[index])
        end
        call('ZADD', key, format_integer(-now), 'time')
      end
    end
    if used > 0 then used = used - call('ZREMRANGEBYSCORE', key, '0', format_integer(now)) end
    if used == 0 then call('DEL', key) end
    return used
  end

  function run_slots(max_passes, index, params, repeats, ticket)
    local state_index, key, opcode, capacity, cost = state_count, KEYS[index], params[2], params[3], params[6]
    local is_release = opcode == OVERRUN or opcode == REFUND
    local used = not is_release and count_slots(key)
    if opcode == CHARGE and used + cost > capacity then max_passes = 0 end
    local passed = repeats == 0 and run(max_passes) or (repeats < max_passes and repeats or max_passes)
    local expiry, is_acquire = now + params[7], passed > 0 and opcode == CHARGE and cost > 0 and ticket
    if passed > 0 and opcode == RESET then
      call('DEL', key)
      used = 0
    elseif passed > 0 and ticket then
      if opcode == RENEW then call('ZADD', key, 'XX', format_integer(expiry), ticket, format_integer(-now), 'time') end
      if is_release then call('ZREM', key, ticket) end
    end
    used = used or count_slots(key)
    local last = used > 0 and call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2] + 0 or 0
    local rank = cost - capacity - 1
    local fits_at = rank < 0 and used + rank >= 0 and call('ZRANGE', key, rank, rank, 'WITHSCORES')[2] + 0 or last
    states[state_index] = used > 0 and encode('<dddd', 0, used, fits_at, last) or INITIAL_STATE
    if is_acquire then call('ZADD', key, format_integer(expiry), ticket, format_integer(-now), 'time') end
    if is_acquire or opcode == RENEW then
      call('PEXPIRE', key, format_integer(math.max(last, expiry) - now + margin))
    end
    return passed
  end
end

-- Applies the rest of a transaction, which the preceding operations allow `max_passes` times, and returns how
-- many times it passed. Each operation reads before the recursive call, and writes after it.
function run(max_passes)
  local index, params, repeats
  index, params, repeats, cursor = decode('<HHH', program, cursor)
  params, state_count = param_sets[params], state_count + 1
  local algorithm, opcode, capacity, period, cost = params[1], params[2], params[3], params[4], params[6]
  local ticket
  if params[8] > 0 then ticket, cursor = decode('c8', program, cursor) end
  if algorithm > LOG then
    return (algorithm == SLOTS and run_slots or run_timer)(max_passes, index, params, repeats, ticket)
  end
  local state_index, value, queue = state_count, values[index] or INITIAL_STATE, nil
  if #value > 32 then value, queue = value:sub(1, 32), value:sub(33) end

  local at, used, extra, expires = decode('<dddd', value)
  local corrections_slot, before, total, first, base
  if algorithm == LOG then
    corrections_slot, cursor = decode('<H', program, cursor)
    at, before, total, first, base = open_log(KEYS[index], corrections_slot, period, opcode <= LOOK)
    used = total - base
  end
  local time = now
  if at > now then
    -- After a step back of the clock, the counter is rebased as in `algorithm/rebase.rs`.
    if at > now + MAX_SKEW_MS and opcode ~= OVERRUN and opcode ~= REFUND and algorithm ~= LOG then
      if algorithm == WINDOW and at - now >= period then
        local window_start = params[10]
        extra = math.min(extra, now < window_start and window_start or now - (now - window_start) % period + period)
      elseif algorithm == COUNTER and at - now > at % period then
        local weighted = extra * (period - at % period)
        local remainder = math.fmod(weighted, period)
        used = used + (weighted - remainder) / period + math.min(remainder, 1)
        used, extra = math.min(used, (2 ^ 53 - math.fmod(2 ^ 53, period)) / period), 0
      end
      at, queue = now, nil
      value = encode('<dddd', at, used, extra, expires)
      values[index], writes[index] = value, writes[index] or true
    end
    time = at
  end
  local available, remaining_ms
  if algorithm == BUCKET then
    used = used - (time - at) * extra
    if used < 0 then used = 0 end
    available = capacity * period - used
    available = (available - available % period) / period
  elseif algorithm == COUNTER then
    remaining_ms = period - time % period
    local since = time - at + remaining_ms
    if since > 2 * period then used, extra = 0, 0 elseif since > period then used, extra = 0, used end
    available = (capacity - used) * period - extra * remaining_ms
    available = (available - available % period) / period
  else
    if algorithm == WINDOW and time >= extra then
      local window_start = params[10]
      used, extra = 0, time < window_start and window_start or time - (time - window_start) % period + period
    elseif algorithm == INTERVAL then
      remaining_ms = period - (time - at) % period
      used = used - (time - at + remaining_ms - period) / period * extra
      if used <= 0 then used, remaining_ms = 0, period end
    end
    available = capacity - used
  end

  if opcode == CHARGE then
    if cost > available then
      max_passes = 0
    elseif cost > 0 and cost * max_passes > available then
      max_passes = (available - available % cost) / cost
    end
  end
  local passed = repeats == 0 and run(max_passes) or (repeats < max_passes and repeats or max_passes)
  local amount, is_edit = 0, false
  if opcode == CHARGE then
    amount = passed * cost
  elseif opcode >= OVERRUN and passed > 0 then
    is_edit = true
    if opcode == OVERRUN then
      -- The debt is capped to keep the arithmetic exact, and the usage within the maximum in
      -- `params`.
      local max_used = algorithm == LOG and 2 ^ 32 - 1 or 2 ^ 53
      if algorithm == INTERVAL or algorithm == COUNTER then
        max_used = (max_used - math.fmod(max_used, period)) / period
      end
      max_used = math.min(max_used, algorithm == BUCKET and params[7] * period or params[7])
      available = math.max(max_used - used, 0)
      amount = math.min(params[9],
        algorithm == BUCKET and (available - math.fmod(available, period)) / period or available)
    end
  end

  if is_edit and opcode == RESET then
    call('DEL', KEYS[index])
    value, values[index], writes[index] = INITIAL_STATE, false, nil
    if corrections_slot then values[corrections_slot], writes[corrections_slot] = false, true end
  elseif algorithm == LOG then
    value = update_log(KEYS[index], corrections_slot, params, is_edit, amount, at, before, total, first, base)
  elseif amount > 0 or (is_edit and opcode <= REFUND and values[index]) then
    local lifetime
    if algorithm <= INTERVAL and (is_edit or ticket) then
      local scale, rate, since, step = period, extra > params[5] and extra or params[5], time, nil
      if algorithm == INTERVAL then scale, since, step = 1, time + remaining_ms - period, period end
      if is_edit then
        local refunded = opcode == REFUND and params[9] * scale or 0
        queue, refunded = remove_reservation(queue or '', ticket, params[7], cost * scale, refunded, since, rate, step)
        used = used > refunded and used - refunded or 0
      elseif used > 0 then
        local entry = encode('<c8dd', ticket, time, used + amount * scale)
        queue = queue and add_reservation(queue, entry, since, params[5], step) or entry
      end
    elseif opcode == REFUND then
      local charged_at, window_start = params[7], params[10]
      local windows = algorithm == COUNTER and math.max(time - charged_at, 0) + remaining_ms
      local ends_at = charged_at < window_start and window_start
        or charged_at - (charged_at - window_start) % period + period
      if windows and windows <= period or not windows and (charged_at > time or ends_at == extra) then
        used = math.max(used - params[9], 0)
      elseif windows and windows <= 2 * period then
        extra = math.max(extra - params[9], 0)
      end
    end
    if amount > 0 and algorithm == BUCKET then
      used, extra = used + amount * period, params[5]
      lifetime = used / extra + 1
    elseif amount > 0 and algorithm == INTERVAL then
      used, extra = used + amount, params[5]
      lifetime = remaining_ms + (math.ceil(used / extra) - 1) * period
    elseif amount > 0 then
      used, lifetime = used + amount, algorithm == WINDOW and extra - time or remaining_ms + period
    end
    -- Setting an expiry is the most expensive part, so the margin lets many charges share one.
    if lifetime and time + lifetime >= expires then
      -- Each charge extends a bucket's lifetime, so its margin is proportional to the lifetime.
      expires = time + lifetime + margin + (algorithm == BUCKET and lifetime / 4 or 0)
      writes[index] = string.format('%.0f', expires - now)
    elseif not writes[index] then
      writes[index] = true
    end
    local state = encode('<dddd', algorithm == INTERVAL and time + remaining_ms - period or time, used, extra, expires)
    values[index] = queue and state .. queue or state
    if is_edit then value = state end
  end
  states[state_index] = value
  return passed
end

local passed, length = 0, #program
while cursor <= length do
  passed = passed + run(65535)
end

local deleted_keys
for index = 1, #KEYS do
  local time_to_live, value = writes[index], values[index]
  if time_to_live and not value then
    deleted_keys = deleted_keys or {}
    deleted_keys[#deleted_keys + 1] = KEYS[index]
  elseif time_to_live == true then
    call('SET', KEYS[index], value, 'KEEPTTL')
  elseif time_to_live then
    call('SET', KEYS[index], value, 'PX', time_to_live)
  end
end
if deleted_keys then call('DEL', unpack(deleted_keys)) end

states[1] = encode('<dd', now, passed)
return table.concat(states)
