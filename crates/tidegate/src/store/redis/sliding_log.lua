-- The sliding log, for `transact.lua`, which includes this file as the body of a function.
--
-- A log is a list of hits: (time, running total before, running total after). Usage is the difference
-- of two totals, so a refund has to change every total on one side of its hit. Where both sides are
-- long, it changes two blocks of hits and records the rest in the log's corrections.
--
-- Corrections are a string of (time, step), in order of time, under a second key. A hit's stored totals
-- are too low by the sum of the steps before its time. The first live hits and the newest hit never
-- need correcting. So a node that does not read corrections finds the same usage, or a higher one if
-- more than half a block of hits has expired since a node that does read them used the log.
--
-- `key` is the list's name, and `slot` is the index of its corrections in KEYS, `values` and `writes`.

-- luacheck: read globals MAX_SKEW_MS BLOCK_SIZE LOOK REFUND
local call, encode, decode, now, margin, values, writes = ...

local function read_hit(key, index)
  return decode('<ddd', call('LINDEX', key, index))
end

-- Returns the index and fields of the first hit from `start` on that satisfies `predicate`, which all
-- later hits must satisfy too; or else of the last hit. The probes move outwards from `start`.
local function search_hits(key, start, predicate)
  local low, high, probe = start, call('LLEN', key) - 1, start
  while low < high do
    if predicate(read_hit(key, probe)) then high = probe else low = probe + 1 end
    probe = math.min(math.floor((low + high) / 2), 2 * low - start)
  end
  return low, read_hit(key, low)
end

-- Returns a function from a hit's time to its correction, and the position of the next step.
local function make_correction_reader(corrections)
  local position, sum = 1, 0
  return function(time)
    while position < #corrections and decode('<d', corrections, position) < time do
      sum = sum + decode('<d', corrections, position + 8)
      position = position + 16
    end
    while position > 1 and decode('<d', corrections, position - 16) >= time do
      position = position - 16
      sum = sum - decode('<d', corrections, position + 8)
    end
    return sum, position
  end
end

-- Returns the index, the time and the stored totals of the first hit whose true total reaches `target`,
-- and its correction.
local function search_total(key, slot, first, target)
  local get_correction = make_correction_reader(values[slot] or '')
  local index, time, before, after = search_hits(key, first, function(time, _, after)
    return after + get_correction(time) >= target
  end)
  return index, time, before, after, (get_correction(time))
end

-- Returns the position of the first step at or after `time`.
local function find_step(corrections, time)
  local low, high = 0, #corrections / 16
  while low < high do
    local middle = math.floor((low + high) / 2)
    if decode('<d', corrections, middle * 16 + 1) < time then low = middle + 1 else high = middle end
  end
  return low * 16 + 1
end

local function add_step(corrections, time, step)
  local position = find_step(corrections, time)
  local rest = position
  if position < #corrections and decode('<d', corrections, position) == time then
    step, rest = step + decode('<d', corrections, position + 8), position + 16
  end
  return corrections:sub(1, position - 1) .. (step ~= 0 and encode('<dd', time, step) or '') .. corrections:sub(rest)
end

local function save_corrections(slot, corrections, period)
  if corrections == '' then
    if values[slot] then values[slot], writes[slot] = false, true end
  else
    local lifetime = math.max(decode('<d', corrections, #corrections - 15) + period - now, 0)
    values[slot], writes[slot] = corrections, string.format('%.0f', lifetime + margin)
  end
end

-- Adds `get_amount(time)` to the totals of `count` hits from index `start`. Returns the last hit's time.
local function add_to_totals(key, start, count, get_amount)
  local time, before, after
  for offset, hit in ipairs(count > 0 and call('LRANGE', key, start, start + count - 1) or {}) do
    time, before, after = decode('<ddd', hit)
    local amount = get_amount(time)
    if amount ~= 0 then call('LSET', key, start + offset - 1, encode('<ddd', time, before + amount, after + amount)) end
  end
  return time
end

-- Writes the corrections of the first block of live hits into the list, with `refund` added to them.
-- Returns the corrections that remain.
local function correct_first_block(key, corrections, first, refund)
  local get_correction = make_correction_reader(corrections)
  local last_time = add_to_totals(key, first, BLOCK_SIZE, function(time) return get_correction(time) + refund end)
  local sum, position = get_correction(last_time + 1)
  return add_step(corrections:sub(position), last_time, sum + refund)
end

-- Makes the newest hit and the first live hits exact, if hits have expired or been removed.
local function correct_both_ends(key, slot, first, period)
  local corrections = values[slot]
  local time, before, after = read_hit(key, -1)
  if find_step(corrections, time) < #corrections then
    local sum, position = make_correction_reader(corrections)(time)
    call('LSET', key, -1, encode('<ddd', time, before + sum, after + sum))
    corrections = add_step(corrections:sub(1, position - 1), time - 1, -sum)
  end
  local probe = call('LINDEX', key, first + BLOCK_SIZE / 2)
  if corrections ~= '' and (not probe or decode('<d', corrections) < decode('<d', probe)) then
    corrections = correct_first_block(key, corrections, first, 0)
  end
  if corrections ~= values[slot] then save_corrections(slot, corrections, period) end
end

-- Moves every hit back by `step` milliseconds. Appending before trimming preserves the key's expiry.
local function rebase_hits(key, slot, step)
  local hits, get_correction = call('LRANGE', key, 0, -1), make_correction_reader(values[slot] or '')
  for index, hit in ipairs(hits) do
    local time, before, after = decode('<ddd', hit)
    local correction = get_correction(time)
    hits[index] = encode('<ddd', math.max(time - step, 0), before + correction, after + correction)
  end
  for start = 1, #hits, 1000 do call('RPUSH', key, unpack(hits, start, math.min(start + 999, #hits))) end
  call('LTRIM', key, #hits, -1)
  save_corrections(slot, '')
end

-- Returns the newest hit's time and totals, and the index and total at which the live hits start.
local function open_log(key, slot, period, can_rebase)
  local newest = call('LINDEX', key, -1)
  if not newest then
    save_corrections(slot, '')
    return 0, 0, 0, 0, 0
  end
  if values[slot] == nil then values[slot] = call('MGET', KEYS[slot])[1] end
  local at, before, total = decode('<ddd', newest)
  if can_rebase and at > now + MAX_SKEW_MS then
    rebase_hits(key, slot, at - now)
    at, before, total = read_hit(key, -1)
  end
  local expired_until = (at > now and at or now) - period
  if at <= expired_until then
    save_corrections(slot, '')
    return at, before, total, -1, total
  end
  local first, first_time, base = 0, read_hit(key, 0)
  if first_time <= expired_until then
    local _
    first, _, base = search_hits(key, 1, function(time) return time > expired_until end)
  end
  if values[slot] then
    correct_both_ends(key, slot, first, period)
    base = select(2, read_hit(key, first))
    at, before, total = read_hit(key, -1)
  end
  return at, before, total, first, base
end

-- Adds `refund` to the totals of the live hits before `index`, with two blocks of writes at most.
local function add_to_earlier_totals(key, slot, period, first, index, time, refund)
  local function get_refund() return refund end
  if index - first <= 2 * BLOCK_SIZE then return add_to_totals(key, first, index - first, get_refund) end
  local corrections = correct_first_block(key, values[slot] or '', first, refund)
  -- Reusing a step that is less than a block earlier keeps the steps half a block apart at least.
  local step_time = decode('<d', corrections, find_step(corrections, time) - 16)
  if step_time < read_hit(key, index - BLOCK_SIZE) then step_time = read_hit(key, index - BLOCK_SIZE / 2) end
  add_to_totals(key, index - BLOCK_SIZE, BLOCK_SIZE, function(hit_time) return hit_time > step_time and refund or 0 end)
  save_corrections(slot, add_step(corrections, step_time, -refund), period)
end

-- Refunds up to `amount` from the hit at `charged_at`, if that is live.
local function refund_hit(key, slot, period, first, amount, charged_at)
  local index, time, before, after = search_hits(key, first, function(time) return time >= charged_at end)
  if time ~= charged_at then return end
  local refund, later_count = math.min(amount, after - before), call('LLEN', key) - 1 - index
  if later_count <= BLOCK_SIZE then
    add_to_totals(key, index + 1, later_count, function() return -refund end)
    after = after - refund
  else
    add_to_earlier_totals(key, slot, period, first, index, time, refund)
    before = before + refund
  end
  local hit = encode('<ddd', time, before, after)
  call('LSET', key, index, hit)
  if before == after then call('LREM', key, later_count <= index and -1 or 1, hit) end
end

-- Removes the newest usage, down to a running total of `target`.
local function truncate_usage(key, slot, first, base, target)
  if target <= base then return call('DEL', key) end
  local index, time, before, _, correction = search_total(key, slot, first, target)
  call('LSET', key, index, encode('<ddd', time, before, target - correction))
  call('LTRIM', key, 0, index)
end

-- Applies an operation with `params` that adds `amount`, and returns the state for the reply. The
-- last five parameters are the results of `open_log`.
local function update_log(key, slot, params, is_edit, amount, at, before, total, first, base)
  local opcode, capacity, period, cost = params[2], params[3], params[4], params[6]
  local time, used = at > now and at or now, total - base
  local expiring_at, expiring_total = at, total
  if is_edit and opcode == REFUND and params[9] > 0 and used > 0 then
    if params[7] > time then
      truncate_usage(key, slot, first, base, total - params[9])
    else
      refund_hit(key, slot, period, first, params[9], params[7])
    end
    at, before, total, first, base = open_log(key, slot, period, false)
    expiring_at, expiring_total = at, total
  elseif opcode <= LOOK then
    local target = total + amount + cost - capacity
    if target > base and target <= total then
      local _, hit_time, _, after, correction = search_total(key, slot, first, target)
      expiring_at, expiring_total = hit_time, after + correction
    end
  end
  if amount > 0 then
    if used > 0 and at == time then
      call('LSET', key, -1, encode('<ddd', time, before, total + amount))
    else
      call('RPUSH', key, encode('<ddd', time, total, total + amount))
    end
    if first ~= 0 then call('LTRIM', key, first, -1) end
    call('PEXPIRE', key, string.format('%.0f', time - now + period + margin))
    if is_edit then return encode('<dddd', time, used + amount, time, used + amount) end
  end
  return encode('<dddd', at, total - base, expiring_at, expiring_total - base)
end

return open_log, update_log
