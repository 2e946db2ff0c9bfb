-- The scheduler's messages. Workers act on them as they come; these are for one that starts later.
--
--   broadcasts   list   JSON, which begins with its kind and version; expires

local BROADCASTS, BROADCASTS_KEPT_SECONDS = prefix .. 'broadcasts', 3600

function operations.broadcast(messages, kept)
  redis.call('PUBLISH', channels .. 'broadcast', worker .. '\n' .. table.concat(messages, '\n'))
  redis.call('RPUSH', BROADCASTS, unpack(messages))
  redis.call('LTRIM', BROADCASTS, -kept, -1)
  redis.call('EXPIRE', BROADCASTS, BROADCASTS_KEPT_SECONDS)
end

function operations.recent_broadcasts()
  return redis.call('LRANGE', BROADCASTS, 0, -1)
end

