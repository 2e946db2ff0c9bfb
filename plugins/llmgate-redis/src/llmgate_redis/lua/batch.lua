-- Runs a batch, and returns a reply for each operation.

local batch = cjson.decode(ARGV[5])
local first = batch[1][1]

-- Checking the session also rejects a late batch from a connection that the worker has abandoned.
if first ~= 'join' and (redis.call('HGET', SESSIONS, worker) ~= session or first == 'beat' and not has_lease()) then
  return redis.error_reply('FORGOTTEN this worker must join again')
end

local replies = {}
for index, command in ipairs(batch) do
  replies[index] = operations[command[1]](unpack(command, 2)) or 1
end

for _, counter in ipairs(all_touched and redis.call('HKEYS', QUEUES) or {}) do
  touched[counter] = true
end
for counter in pairs(touched) do
  wake_waiters(counter)
end
return replies
