-- Histories. An entry's score is when it was added, in microseconds, and no two are the same.
--
--   history:NAME               sorted set   "SCORE ENTRY"; expires
--   history:NAME:sizes         hash         group -> its bytes; expires
--   history:NAME:group:GROUP   list         "SCORE BYTES" for each of its entries, oldest first; expires

local PAGE_ENTRIES, PAGE_BYTES = 200, 1048576

local function history_sizes(key)
  local sizes, flat = {}, redis.call('HGETALL', key .. ':sizes')
  for index = 1, #flat, 2 do
    sizes[flat[index]] = tonumber(flat[index + 1])
  end
  return sizes
end

-- Drops a group's oldest entry if it was added before that time, and returns its size.
local function drop_oldest(key, group, before)
  local score, size = string.match(redis.call('LINDEX', key .. ':group:' .. group, 0) or '', '(%d+) (%d+)')
  if not score then
    redis.call('HDEL', key .. ':sizes', group) -- Redis has evicted the list.
  elseif tonumber(score) < before then
    redis.call('LPOP', key .. ':group:' .. group)
    redis.call('ZREMRANGEBYSCORE', key, score, score)
    add(key .. ':sizes', group, -size)
    return tonumber(size)
  end
end

local function trim_history(key, most_bytes)
  local sizes, total = history_sizes(key), 0
  for _, size in pairs(sizes) do
    total = total + size
  end
  while total > most_bytes do
    local largest = next(sizes)
    for group, size in pairs(sizes) do
      largest = size > sizes[largest] and group or largest
    end
    local dropped = drop_oldest(key, largest, math.huge) or sizes[largest]
    sizes[largest], total = sizes[largest] - dropped, total - dropped
  end
end

function operations.append(name, entries, most_bytes, milliseconds)
  local key = prefix .. 'history:' .. name
  local last = math.max(microseconds, tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or 0)
  for index, pair in ipairs(entries) do
    local group, entry, score = pair[1], pair[2], string.format('%.0f', last + index)
    redis.call('ZADD', key, score, score .. ' ' .. entry)
    redis.call('RPUSH', key .. ':group:' .. group, score .. ' ' .. #entry)
    add(key .. ':sizes', group, #entry)
  end
  trim_history(key, most_bytes)
  for _, group in ipairs(redis.call('HKEYS', key .. ':sizes')) do
    redis.call('PEXPIRE', key .. ':group:' .. group, milliseconds)
  end
  redis.call('PEXPIRE', key .. ':sizes', milliseconds)
  redis.call('PEXPIRE', key, milliseconds)
end

-- Returns where the next page starts, or '' at the end, and then the entries of this page that contain the text.
function operations.page(name, start, text, milliseconds)
  local key, oldest = prefix .. 'history:' .. name, microseconds - milliseconds * 1000
  local found, bytes, dropped = { start }, 0, 0
  for _, group in ipairs(start == '+inf' and redis.call('HKEYS', key .. ':sizes') or {}) do
    while dropped < 5 * PAGE_ENTRIES and drop_oldest(key, group, oldest) do
      dropped = dropped + 1
    end
  end
  for _ = 1, PAGE_ENTRIES / 10 do -- In small steps, since an entry may be large.
    local members = redis.call('ZREVRANGEBYSCORE', key, found[1], string.format('%.0f', oldest), 'LIMIT', 0, 10)
    found[1] = ''
    for _, member in ipairs(members) do
      local space = string.find(member, ' ', 1, true)
      found[1], bytes = '(' .. string.sub(member, 1, space - 1), bytes + #member
      if string.find(member, text, space + 1, true) then
        found[#found + 1] = string.sub(member, space + 1)
      end
    end
    if found[1] == '' or bytes > PAGE_BYTES then
      break
    end
  end
  return found
end

function operations.clear(name)
  local key = prefix .. 'history:' .. name
  for _, group in ipairs(redis.call('HKEYS', key .. ':sizes')) do
    redis.call('DEL', key .. ':group:' .. group)
  end
  redis.call('UNLINK', key, key .. ':sizes')
end
