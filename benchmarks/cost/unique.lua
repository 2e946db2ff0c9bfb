-- wrk script. Arguments: a file that holds a body with one @@ in it, and the API key. Every prompt differs.
local before, after, headers
local count = 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  before, after = file:read("*a"):match("^(.-)@@(.*)$")
  file:close()
  headers = { ["Content-Type"] = "application/json", ["Authorization"] = "Bearer " .. args[2] }
  count = os.time() * 1000000
end

function request()
  count = count + 1
  return wrk.format("POST", nil, headers, before .. string.format("%.0f", count) .. after)
end

function done(summary)
  local errors = summary.errors
  io.write(string.format("RESULT %d %d %d\n", summary.requests, summary.duration, errors.status + errors.read + errors.write))
end
