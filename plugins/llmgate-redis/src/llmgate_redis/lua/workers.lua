-- The files in this folder are joined into one script. This one comes first: who is alive, and what each holds.
--
--   workers      sorted set   worker -> when its lease ends
--   sessions     hash         worker -> the number of its connection
--   held         hash         counter -> what all workers hold
--   held:WORKER  hash         counter -> what one holds
--   rebuilding   string       how many workers are expected back; expires

local prefix, channels, worker, session = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local WORKERS, SESSIONS, HELD = prefix .. 'workers', prefix .. 'sessions', prefix .. 'held'
local REBUILDING, REBUILD_MILLISECONDS = prefix .. 'rebuilding', 2000

local clock = redis.call('TIME')
local microseconds = clock[1] * 1000000 + clock[2]
local now = math.floor(microseconds / 1000)

local operations = {}
local touched, all_touched = {}, false -- Counters that may have room for a worker that waits.

local function number_at(key, field)
  return tonumber(redis.call('HGET', key, field)) or 0
end

local function add(key, field, change)
  if redis.call('HINCRBY', key, field, change) <= 0 then
    redis.call('HDEL', key, field)
  end
end

local function add_held(holder, counter, change)
  if change ~= 0 then
    add(HELD .. ':' .. holder, counter, change)
    add(HELD, counter, change)
  end
end

local function free_all(holder)
  for _, counter in ipairs(redis.call('HKEYS', HELD .. ':' .. holder)) do
    add_held(holder, counter, -number_at(HELD .. ':' .. holder, counter))
  end
  all_touched = true
end

local function remove_worker(holder)
  free_all(holder)
  redis.call('ZREM', WORKERS, holder)
  redis.call('HDEL', SESSIONS, holder)
end

local function has_lease()
  return (tonumber(redis.call('ZSCORE', WORKERS, worker)) or 0) > now
end

local function renew(lease)
  redis.call('ZADD', WORKERS, now + lease, worker)
  for _, dead in ipairs(redis.call('ZRANGEBYSCORE', WORKERS, '-inf', now)) do
    remove_worker(dead)
  end
  return redis.call('ZCARD', WORKERS)
end

-- The rest of the batch says what the worker holds.
function operations.join(lease, expected)
  local remembered = has_lease()
  redis.call('HSET', SESSIONS, worker, session) -- Only a script's first write fails if Redis is out of memory.
  free_all(worker)
  local present = renew(lease)
  -- If this worker was forgotten, so perhaps were others, whose calls still run.
  if not remembered and present < expected then
    redis.call('SET', REBUILDING, expected, 'PX', REBUILD_MILLISECONDS, 'NX')
  end
  if present >= (tonumber(redis.call('GET', REBUILDING)) or math.huge) then
    redis.call('DEL', REBUILDING)
  end
  return { present, now }
end

-- Renews the lease. The empty message shows the worker that its subscription is alive.
function operations.beat(lease)
  redis.call('PUBLISH', channels .. 'wake:' .. worker, '')
  return { renew(lease), now }
end

function operations.leave()
  remove_worker(worker)
end

function operations.hold(counter, amount)
  add_held(worker, counter, amount - number_at(HELD .. ':' .. worker, counter))
  touched[counter] = true
end

function operations.ping() end

