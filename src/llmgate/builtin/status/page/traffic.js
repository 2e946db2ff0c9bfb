// The queue, and the figures and charts of the last 15 minutes.
const PERIOD = 10;
const FEWEST_PERIODS = 12;
const MOST_CALLERS_NAMED = 5;

const figure = (value, words) => make("div", "figure", value, " ", make("small", "", words));

function queue({ queue: byCaller, queue_by_model: byModel, now, shares_state: shared }) {
  const waiting = shared ? "waiting at this worker" : "waiting";
  if (!byModel.length) return [figure("0", waiting), !shared && faint("No call is waiting for a backend.")];
  const model = ({ model, calls, waits_for, oldest }) => [
    make("div", "", make("b", "", model || "Any model"), `: ${count(calls, "call")}`),
    make(
      "div",
      "faint",
      waits_for.length > 0 && `For ${waits_for.map(waitReason).join(" or ")}. `,
      `The oldest came ${duration(now - oldest)} ago.`,
    ),
  ];
  const callers = Object.entries(byCaller).sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0]));
  const named = callers.slice(0, MOST_CALLERS_NAMED).map(([name, calls]) => `${name} (${calls})`);
  const others = callers.length > named.length && ` and ${count(callers.length - named.length, "other")}`;
  return [
    figure(number(total(byModel, "calls")), waiting),
    byModel.map(model),
    faint("From ", named.join(", "), others),
  ];
}

// One column for each period, up to now. `layers` gives its classes and values, from the tallest to the shortest.
function chart({ history, now }, top, scale, layers, describe) {
  const end = now - (now % PERIOD) + PERIOD;
  const start = Math.min(history[0].start, end - FEWEST_PERIODS * PERIOD);
  const width = (100 * PERIOD) / (end - start);
  const column = (period) =>
    layers(period)
      .filter(([, value]) => value > 0)
      .map(([className, value]) => {
        const height = Math.max((100 * value) / top, 5);
        const x = ((period.start - start) / PERIOD) * width;
        const place = { x: `${x}%`, y: `${100 - height}%`, width: `${width * 0.85}%`, height: `${height}%` };
        return make(
          "rect",
          { class: className, ...place },
          make("title", "", `${clock(period.start)}: ${describe(period)}`),
        );
      });
  return [
    make(
      "svg",
      { class: "chart", role: "img", "aria-label": `A column for each 10 seconds, ${scale}` },
      history.map(column),
    ),
    make("div", "title faint small", make("span", "", `Since ${clock(start)}`), make("span", "", scale)),
  ];
}

const highest = (history, name) => Math.max(...history.map((period) => period[name] ?? 0));

function traffic(status) {
  const { calls, failed, failed_by_caller: byCaller, cancelled } = status.last_15_minutes;
  if (!calls) return [figure("0", "ended"), faint("No call has ended in this time.")];
  const top = highest(status.history, "calls");
  const layers = (period) => [
    ["", period.calls],
    ["warn", period.failed + period.cancelled],
    ["bad", period.failed],
  ];
  const link = (outcome, value) =>
    make("a", { class: OUTCOMES[outcome].tone, href: `#outcome=${outcome}` }, `${number(value)} ${outcome}`);
  return [
    figure(number(calls), "ended"),
    faint(
      failed ? link("failed", failed) : "None failed",
      byCaller > 0 && ` (${count(byCaller, "caller error")})`,
      cancelled > 0 && [", ", link("cancelled", cancelled)],
    ),
    chart(
      status,
      top,
      `0 to ${number(top)} in 10 s`,
      layers,
      (period) => `${count(period.calls, "call")}, ${period.failed} failed`,
    ),
  ];
}

function latency(status) {
  const { first_token_p50: median, first_token_p95: slow } = status.last_15_minutes;
  if (median === null) return faint("No call was answered in this time.");
  const top = highest(status.history, "first_token_p95");
  const layers = (period) => [
    ["soft", period.first_token_p95],
    ["", period.first_token_p50],
  ];
  const describe = (period) =>
    `median ${duration(period.first_token_p50)}, 95% within ${duration(period.first_token_p95)}`;
  return [
    figure(duration(median), "median"),
    faint(make("span", "swatch"), `95% within ${duration(slow)}`),
    chart(status, top, `0 to ${duration(top)}`, layers, describe),
  ];
}

function reuse(status) {
  const share = (period) => period.cached_tokens / period.prompt_tokens;
  const all = status.last_15_minutes;
  if (!all.prompt_tokens) return faint("No backend has counted tokens in this time.");
  const layers = (period) =>
    period.prompt_tokens
      ? [
          ["track", 1],
          ["", share(period)],
        ]
      : [];
  return [
    figure(percent(share(all)), "reused"),
    faint(`of ${count(all.prompt_tokens, "prompt token")}`),
    chart(status, 1, "0 to 100%", layers, (period) => percent(share(period))),
  ];
}

function drawTraffic(status) {
  for (const [id, part] of Object.entries({ queue, traffic, latency, reuse })) draw(id, part(status));
}
