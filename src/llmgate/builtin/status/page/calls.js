// The list of recent calls, and its search.
const FILTERS = ["caller", "model", "backend", "outcome"];
const AIMING_MILLISECONDS = 1500;
const STORE_AWAY = "The workers' store is away, so these are only one worker's calls since then.";
let pointerMoved = -Infinity;

const isSearch = (place) => FILTERS.some((name) => place.has(name));
const callLink = (id) => `#${new URLSearchParams({ call: id })}`;
const startTime = (call) => make("time", "", clock(call.started));

const CALL_COLUMNS = [
  ["Time", (call) => make("a", { href: callLink(call.id) }, startTime(call)), "plain"],
  ["Outcome", outcomeBadge, "plain"],
  ["Caller", (call) => whole(call.caller)],
  ["Model", (call) => whole(call.requested_model)],
  ["Backend", (call) => whole(call.backend)],
  ["Waited", (call) => Boolean(call.waited_for) && whole(duration(call.waited))],
  ["First token", (call) => call.first_event != null && whole(duration(call.first_event))],
  ["Tokens", (call) => whole(tokens(call.usage))],
  ["What happened", (call) => call.summary, "plain"],
];

// What to say in place of calls that could not be had.
function callsProblem(error) {
  if (!(error instanceof ApiError) || [0, 401].includes(error.status)) throw error;
  if (error.code === "route_not_found")
    return faint("The calls plugin is disabled, so the gateway keeps no calls to show.");
  return make("p", "bad", error.message);
}

async function fetchCalls(place, limit) {
  const filters = FILTERS.filter((name) => place.get(name)).map((name) => [name, place.get(name)]);
  try {
    const { data, store_away: away } = await ask(`/admin/calls?${new URLSearchParams([...filters, ["limit", limit]])}`);
    if (data.length) return [away && make("p", "bad", STORE_AWAY), table(CALL_COLUMNS, data)];
    return faint(filters.length ? "No recent call matches this search." : "No call has come yet.");
  } catch (error) {
    return callsProblem(error);
  }
}

// Rows hold still while the reader scrolls or points among them, or a click would open the wrong call.
function drawCalls(list) {
  if (!$("calls").hasChildNodes() || performance.now() - pointerMoved > AIMING_MILLISECONDS) draw("calls", list);
}

function resetCalls(place) {
  for (const name of FILTERS) $("search").elements[name].value = place.get(name) ?? "";
  drawNow("calls");
}

$("calls").onpointermove = $("calls").onscroll = () => (pointerMoved = performance.now());
$("calls").onclick = ({ target }) => {
  if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr")?.querySelector("a")?.click();
};
$("search").elements.outcome.onchange = () => $("search").requestSubmit();
$("search").onsubmit = (event) => {
  event.preventDefault();
  go(
    new URLSearchParams(
      [...new FormData($("search"))].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value),
    ),
  );
};
