-- Lines that every worker reads as they come. The latest are kept in a list, for a worker that starts later.
--
--   hints        list   affinity's hints, as JSON: keys, backend, stamp; expires
--   broadcasts   list   the scheduler's messages, as JSON that begins with its kind and version; expires

function operations.feed(name, lines, kept, seconds)
  redis.call('PUBLISH', channels .. name, worker .. '\n' .. table.concat(lines, '\n'))
  redis.call('RPUSH', prefix .. name, unpack(lines))
  redis.call('LTRIM', prefix .. name, -kept, -1)
  redis.call('EXPIRE', prefix .. name, seconds)
end

function operations.recent(name)
  return redis.call('LRANGE', prefix .. name, 0, -1)
end

