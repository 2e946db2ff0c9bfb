-- Quotas. One with no window is a counter like a backend's slots.
--
--   quota:KEY   hash   count, ends, and each worker's part of the count; expires when the window ends

local function read_window(name, ends_if_new)
  local found = redis.call('HMGET', prefix .. name, 'count', worker, 'ends')
  if (tonumber(found[3]) or 0) > now then
    return { tonumber(found[1]), tonumber(found[2]) or 0, tonumber(found[3]) }
  end
  return { 0, 0, ends_if_new, new = true }
end

local function add_to_window(name, window, change)
  local key, count, own, ends = prefix .. name, unpack(window)
  if window.new then
    redis.call('DEL', key)
  end
  redis.call('HSET', key, 'count', count + change, worker, own + change, 'ends', ends)
  if window.new then
    redis.call('PEXPIREAT', key, ends)
  end
end

-- Adds every amount or none. Returns each quota as it was before, from which the worker can tell which.
function operations.reserve(quotas)
  local before, fits = {}, true
  for index, quota in ipairs(quotas) do
    local name, amount, limit, milliseconds = unpack(quota)
    before[index] = milliseconds > 0 and read_window(name, now + milliseconds) or { number_at(HELD, name) }
    fits = fits and before[index][1] + amount <= limit
  end
  for index, quota in ipairs(fits and quotas or {}) do
    local name, amount, _, milliseconds = unpack(quota)
    if milliseconds > 0 then
      add_to_window(name, before[index], amount)
    else
      add_held(worker, name, amount)
    end
  end
  return before
end

-- Sets this worker's part of a window.
function operations.count(name, own, ends)
  if ends > now then
    local window = read_window(name, ends)
    add_to_window(name, window, own - window[2])
  end
end

