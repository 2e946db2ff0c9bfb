-- Runs a batch, and returns a reply for each operation.

local batch = cjson.decode(ARGV[5])
local first = batch[1][1]

-- The session also turns away a batch that was held up on a connection that the worker has given up on.
if first ~= 'join' and (redis.call('HGET', SESSIONS, worker) ~= session or first == 'beat' and not lease_is_good()) then
  return redis.error_reply('FORGOTTEN this worker must join again')
end

local replies = {}
for index, words in ipairs(batch) do
  replies[index] = operations[words[1]](unpack(words, 2)) or 1
end

for _, counter in ipairs(all_touched and redis.call('HKEYS', LINES) or {}) do
  touched[counter] = true
end
for counter in pairs(touched) do
  call_next(counter)
end
return replies
