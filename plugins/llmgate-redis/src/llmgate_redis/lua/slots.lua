-- Slots, and the line of workers that wait for them.
--
--   lines   hash   counter -> JSON: its limit, and the places in order, each a worker and the slots that it needs

local LINES = prefix .. 'lines'

local function read_line(counter)
  local text = redis.call('HGET', LINES, counter)
  return text and cjson.decode(text) or { places = {} }
end

local function write_line(counter, line)
  if #line.places > 0 then
    redis.call('HSET', LINES, counter, cjson.encode(line))
  else
    redis.call('HDEL', LINES, counter)
  end
end

local function free_slots(counter, limit)
  return redis.call('EXISTS', REBUILDING) == 1 and 0 or limit - number_at(HELD, counter)
end

-- This worker's position if it has one, and how many slots those before it need.
local function find_place(line)
  local ahead = 0
  for position, place in ipairs(line.places) do
    if place.worker == worker then
      return position, ahead
    end
    ahead = ahead + place.needs
  end
  return nil, ahead
end

local function step_out(line)
  local position = find_place(line)
  if position then
    table.remove(line.places, position)
  end
end

-- Wakes as many from the front as there is room for. One that no longer listens loses its place.
local function call_next(counter)
  local line = read_line(counter)
  if #line.places == 0 then
    return
  end
  local free, staying = free_slots(counter, line.limit), {}
  for _, place in ipairs(line.places) do
    local needs = math.min(place.needs, line.limit)
    if redis.call('HEXISTS', SESSIONS, place.worker) == 1
      and (needs > free or redis.call('PUBLISH', channels .. 'wake:' .. place.worker, counter) > 0) then
      free = free - needs
      table.insert(staying, place)
    end
  end
  if #staying < #line.places then
    write_line(counter, { limit = line.limit, places = staying })
  end
end

function operations.take(counter, limit, wanted)
  local line = read_line(counter)
  local position, ahead = find_place(line)
  local granted = math.max(math.min(wanted, free_slots(counter, limit) - ahead), 0)
  add_held(worker, counter, granted)
  if granted > 0 and not position then
    return granted
  elseif granted > 0 then
    table.remove(line.places, position)
  elseif position then
    line.places[position].needs = math.min(line.places[position].needs, wanted)
  else
    table.insert(line.places, { worker = worker, needs = 1 })
  end
  line.limit, touched[counter] = limit, true
  write_line(counter, line)
  return granted
end

function operations.wait_first(counter, limit, needs)
  local line = read_line(counter)
  step_out(line)
  table.insert(line.places, 1, { worker = worker, needs = needs })
  line.limit, touched[counter] = limit, true
  write_line(counter, line)
end

function operations.give_up(counter)
  local line = read_line(counter)
  step_out(line)
  touched[counter] = true
  write_line(counter, line)
end

