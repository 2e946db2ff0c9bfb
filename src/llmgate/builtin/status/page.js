"use strict";
// Callers and backends choose most of the names here, so they only ever become text nodes.
const SOURCE = location.origin + location.pathname.replace(/\/status\/*$/, "/admin/status");
const PERIOD = 10;
const $ = (id) => document.getElementById(id);
const drawn = new Map();
const opened = new Map();
let key = sessionStorage.getItem(SOURCE) ?? "";
let timer;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Leaves a part alone if its data has not changed, so that a selection in it survives.
function draw(id, data, render) {
  const signature = JSON.stringify(data);
  if (drawn.get(id) !== signature) $(id).replaceChildren(...[render(data)].flat());
  drawn.set(id, signature);
}

const faint = (text) => make("div", "faint", text);
const total = (rows, name) => rows.reduce((sum, row) => sum + row[name], 0);
const time = (seconds) => (seconds == null ? "" : seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const pairs = (entries) => make("dl", "", ...entries.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));

function table(heads, rows) {
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  return make("div", "scroll", make("table", "", row("th", heads), ...rows.map((cells) => row("td", cells))));
}

function bar(used, slots) {
  const cells = Math.min(slots, 32);
  const filled = Math.ceil((used / slots) * cells);
  return make("div", "bar", ...Array.from({ length: cells }, (_, index) => make("i", index < filled ? "used" : "")));
}

function backend(b) {
  const limited = b.slots && !b.on_demand;
  const use = limited ? `${b.in_flight} of ${b.slots} slots` : `${b.in_flight} in flight`;
  const memory = b.kv_tokens && `${b.tokens_in_use.toLocaleString()} of ${b.kv_tokens.toLocaleString()} tokens in use`;
  const models = b.models.slice(0, 5).map((name) => (b.loaded.includes(name) ? `${name} (loaded)` : name));
  if (b.models.length > 5) models.push(`${b.models.length - 5} more`);
  return make(
    "div", "backend",
    make("div", "title", make("b", "", b.name), make("span", b.state.replace(" ", "-"), b.state)),
    b.kv_tokens ? bar(b.tokens_in_use, b.kv_tokens) : bar(b.in_flight, limited ? b.slots : Math.max(b.in_flight, 1)),
    [use, memory, models.join(", ")].filter(Boolean).join(" \u00b7 "),
    faint([b.kind, b.url].filter(Boolean).join(" \u00b7 ")),
    make("div", "down", b.note),
  );
}

function queue(byCaller) {
  const entries = Object.entries(byCaller).sort((a, b) => b[1] - a[1]);
  return [make("div", "figure", `${total(entries, 1)} waiting`), pairs(entries)];
}

// A period with no calls breaks the line.
function chart(periods, top, ...series) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const first = periods[0].start;
  const span = Math.max(periods.at(-1).start - first, PERIOD);
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  for (const value of series) {
    const path = document.createElementNS(svg.namespaceURI, "path");
    const steps = periods.map((period, index) => {
      const joined = index && period.start - periods[index - 1].start <= PERIOD;
      return `${joined ? "L" : "M"}${((period.start - first) / span) * 100} ${100 - (value(period) / top) * 100}h0`;
    });
    path.setAttribute("d", steps.join(""));
    svg.append(path);
  }
  const clock = (period) => make("span", "", new Date(period.start * 1000).toLocaleTimeString());
  return [svg, make("div", "title faint", clock(periods[0]), clock(periods.at(-1)))];
}

function reuse(history) {
  const periods = history.filter((period) => period.prompt_tokens);
  if (!periods.length) return faint("No backend has reported usage in the last 15 minutes.");
  const share = total(periods, "cached_tokens") / total(periods, "prompt_tokens");
  return [
    make("div", "figure", `${Math.round(share * 100)}%`),
    faint(`of ${total(periods, "prompt_tokens").toLocaleString()}; the scale is 0 to 100%`),
    ...chart(periods, 1, (period) => period.cached_tokens / period.prompt_tokens),
  ];
}

function latency(history) {
  const periods = history.filter((period) => period.first_token_p50 != null);
  if (!periods.length) return faint("No answers in the last 15 minutes.");
  const last = periods.at(-1);
  const top = Math.max(...periods.map((period) => period.first_token_p95), 0.001);
  return [
    make("div", "figure", time(last.first_token_p50)),
    make("div", "faint", "median; ", make("span", "cold", `p95 ${time(last.first_token_p95)}`), `; the scale is 0 to ${time(top)}`),
    ...chart(periods, top, (period) => period.first_token_p50, (period) => period.first_token_p95),
  ];
}

function calls(list) {
  if (!list.length) return faint("None yet.");
  return table(
    ["Time", "Caller", "Model", "Status", "Backend", "Queued", "First token", "Tokens (cached)", "Why there"],
    list.map((call) => [
      new Date(call.started * 1000).toLocaleTimeString(), call.caller ?? "", call.requested_model,
      make("span", call.outcome, call.status), call.backend ?? "",
      time(call.waited) + (call.waited_for && ` (${call.waited_for})`), time(call.first_event),
      `${call.usage.estimated ? "~" : ""}${call.usage.prompt_tokens} (${call.usage.cached_tokens}) + ${call.usage.completion_tokens}`,
      make("span", "", call.why, make("div", "failed", call.error ?? "")),
    ]),
  );
}

const isTable = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

// Whatever plain data a plugin reports.
function plain(value) {
  if (value === null || typeof value !== "object") return String(value ?? "");
  if (!Object.keys(value).length) return make("span", "faint", "none");
  if (isTable(value)) return pairs(Object.entries(value).map(([name, item]) => [name, plain(item)]));
  if (!value.every(isTable)) return make("span", "", ...value.flatMap((item) => [", ", plain(item)]).slice(1));
  const heads = [...new Set(value.flatMap(Object.keys))];
  return table(heads, value.map((row) => heads.map((head) => plain(row[head]))));
}

function plugins(reports) {
  return Object.entries(reports).map(([name, report]) => {
    const details = make("details", "", make("summary", "", name), plain(report));
    details.open = opened.get(name) ?? !["affinity", "slots"].includes(name);
    details.ontoggle = () => opened.set(name, details.open);
    return details;
  });
}

function show(data) {
  $("about").textContent = `${data.version} \u00b7 worker ${data.worker}`;
  draw("backends", data.backends, (list) => (list.length ? list.map(backend) : faint("None.")));
  draw("queue", data.queue, queue);
  draw("reuse", data.history, reuse);
  draw("latency", data.history, latency);
  draw("calls", data.calls, calls);
  draw("chain", data.chain, (chain) => pairs(Object.entries(chain).map(([hook, names]) => [hook, names.join(" \u203a ") || "none"])));
  draw("plugins", data.plugins, plugins);
}

async function refresh() {
  let problem = "";
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const reply = await fetch(SOURCE, { headers, signal: AbortSignal.timeout(10000) });
    const data = await reply.json();
    const refused = reply.status === 401 || reply.status === 403;
    $("login").hidden = !refused;
    if (reply.ok || refused) document.querySelector("main").hidden = refused;
    if (reply.ok) show(data);
    else if (key || reply.status !== 401) problem = data.error.message;
    $("problem").textContent = problem;
    if (refused) return;
  } catch {
    $("problem").textContent = "The gateway does not answer. This is the last that it said.";
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.replace(/[^ -~]/g, "").trim();
  sessionStorage.setItem(SOURCE, key);
  refresh();
};
refresh();
