-- Memos. Values are in base64.
--
--   memos      hash     key -> "VERSION VALUE KEY" for each permanent memo, with "-" as a removed one's value
--   memo:KEY   string   a memo that expires

local MEMOS, REMOVALS_KEPT_MICROSECONDS = prefix .. 'memos', 30 * 86400 * 1000000

local function version_of(entry)
  return entry and tonumber(string.match(entry, '^%d+')) or -1
end

local function store_and_publish(key, version, value)
  local entry = string.format('%.0f %s %s', version, value, key)
  redis.call('HSET', MEMOS, key, entry)
  redis.call('PUBLISH', channels .. 'memos', entry)
  return entry
end

-- Stores or removes a permanent memo.
function operations.stand(key, value)
  redis.call('DEL', prefix .. 'memo:' .. key)
  return store_and_publish(key, math.max(microseconds, version_of(redis.call('HGET', MEMOS, key)) + 1), value)
end

-- Takes those of a worker's permanent memos that are later than ours, and returns them all.
function operations.merge(memos)
  for _, memo in ipairs(memos) do
    local key, version, value = unpack(memo)
    if tonumber(version) > version_of(redis.call('HGET', MEMOS, key)) then
      store_and_publish(key, tonumber(version), value)
    end
  end
  local entries = redis.call('HVALS', MEMOS)
  for _, entry in ipairs(entries) do
    local removed = string.match(entry, '^%d+ %- (.*)')
    if removed and version_of(entry) < microseconds - REMOVALS_KEPT_MICROSECONDS then
      redis.call('HDEL', MEMOS, removed)
    end
  end
  return entries
end

function operations.remember(key, value, ends)
  redis.call('SET', prefix .. 'memo:' .. key, value, 'PXAT', ends)
end

function operations.recall(key)
  return { redis.call('GET', prefix .. 'memo:' .. key) or nil }
end

