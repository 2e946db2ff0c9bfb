-- Affinity's hints. Workers keep them in memory; these are for one that starts later.
--
--   hints   list   JSON: keys, backend, stamp; expires

local HINTS, HINTS_KEPT_SECONDS = prefix .. 'hints', 86400

function operations.hints(hints, kept)
  redis.call('PUBLISH', channels .. 'hints', worker .. '\n' .. table.concat(hints, '\n'))
  redis.call('RPUSH', HINTS, unpack(hints))
  redis.call('LTRIM', HINTS, -kept, -1)
  redis.call('EXPIRE', HINTS, HINTS_KEPT_SECONDS)
end

function operations.recent_hints()
  return redis.call('LRANGE', HINTS, 0, -1)
end

