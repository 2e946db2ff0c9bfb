-- Slots, and the queue of workers that wait for them.
--
--   lines   hash   counter -> JSON: its limit, and the places in order, each a worker and the slots that it needs

local QUEUES = prefix .. 'lines'

local function read_queue(counter)
  local text = redis.call('HGET', QUEUES, counter)
  return text and cjson.decode(text) or { places = {} }
end

local function write_queue(counter, queue)
  if #queue.places > 0 then
    redis.call('HSET', QUEUES, counter, cjson.encode(queue))
  else
    redis.call('HDEL', QUEUES, counter)
  end
end

local function free_slots(counter, limit)
  return redis.call('EXISTS', REBUILDING) == 1 and 0 or limit - number_at(HELD, counter)
end

-- This worker's position if it has one, and how many slots those before it need.
local function find_place(queue)
  local ahead = 0
  for position, place in ipairs(queue.places) do
    if place.worker == worker then
      return position, ahead
    end
    ahead = ahead + place.needs
  end
  return nil, ahead
end

local function leave_queue(queue)
  local position = find_place(queue)
  if position then
    table.remove(queue.places, position)
  end
end

-- Wakes as many from the front as there is room for. One that no longer listens loses its place.
local function wake_waiters(counter)
  local queue = read_queue(counter)
  if #queue.places == 0 then
    return
  end
  local free, staying = free_slots(counter, queue.limit), {}
  for _, place in ipairs(queue.places) do
    local needs = math.min(place.needs, queue.limit)
    if redis.call('HEXISTS', SESSIONS, place.worker) == 1
      and (needs > free or redis.call('PUBLISH', channels .. 'wake:' .. place.worker, counter) > 0) then
      free = free - needs
      table.insert(staying, place)
    end
  end
  if #staying < #queue.places then
    write_queue(counter, { limit = queue.limit, places = staying })
  end
end

function operations.take(counter, limit, wanted)
  local queue = read_queue(counter)
  local position, ahead = find_place(queue)
  local granted = math.max(math.min(wanted, free_slots(counter, limit) - ahead), 0)
  add_held(worker, counter, granted)
  if granted > 0 and not position then
    return granted
  elseif granted > 0 then
    table.remove(queue.places, position)
  elseif position then
    queue.places[position].needs = math.min(queue.places[position].needs, wanted)
  else
    table.insert(queue.places, { worker = worker, needs = 1 })
  end
  queue.limit, touched[counter] = limit, true
  write_queue(counter, queue)
  return granted
end

function operations.wait_first(counter, limit, needs)
  local queue = read_queue(counter)
  leave_queue(queue)
  table.insert(queue.places, 1, { worker = worker, needs = needs })
  queue.limit, touched[counter] = limit, true
  write_queue(counter, queue)
end

function operations.give_up(counter)
  local queue = read_queue(counter)
  leave_queue(queue)
  touched[counter] = true
  write_queue(counter, queue)
end

