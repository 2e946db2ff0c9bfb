// Each backend: its state, how full it is, and its recent outages.
const STATES = {
  ready: { tone: "good" },
  cold: { tone: "faint", meaning: "It is not running, and starts when a call needs it." },
  loading: { tone: "warn", meaning: "It is starting, and gets no calls yet." },
  draining: { tone: "warn", meaning: "It finishes its calls, and gets no new ones." },
  "backed off": { tone: "warn", meaning: "It refused or failed calls, so others are tried first." },
  silent: { tone: "warn", meaning: "It is frozen or very busy." },
  down: { tone: "bad", meaning: "It gets no calls until it answers again." },
};
const FULL_MEMORY = 0.95;
const MOST_SLOTS_DRAWN = 16;
const MOST_MODELS_NAMED = 5;
const OUTAGE_SECONDS = 3600;

const slotsFull = (use) => Boolean(use.slots) && use.in_flight >= use.slots;
const memoryFull = (backend) => Boolean(backend.kv_tokens) && backend.tokens_in_use >= backend.kv_tokens * FULL_MEMORY;

function slotBar({ in_flight, slots }, tone) {
  if (slots > MOST_SLOTS_DRAWN) return gauge(in_flight / slots, tone);
  const gap = 0.01;
  const step = (1 + gap) / slots;
  return bar(
    Array.from({ length: slots }, (_, index) => span(index < in_flight ? tone : "track", index * step, step - gap)),
  );
}

function slotUse(use) {
  const name = use.model && `${use.model}: `;
  if (!use.slots) return make("div", "use", name, `${count(use.in_flight, "call")} running, with no slot limit`);
  const tone = slotsFull(use) ? "warn" : "";
  return make(
    "div",
    "use",
    slotBar(use, tone),
    name,
    `${use.in_flight} of ${count(use.slots, "slot")}`,
    tone && make("b", tone, ", full"),
  );
}

function memoryUse(backend) {
  const share = backend.tokens_in_use / backend.kv_tokens;
  const words = `KV memory: ${percent(share)} of ${count(backend.kv_tokens, "token")}`;
  return make("div", "use", gauge(share, memoryFull(backend) ? "warn" : ""), words);
}

function outages(backend, now) {
  const ended = backend.outages.filter((outage) => outage.ended > now - OUTAGE_SECONDS);
  if (!ended.length) return null;
  const line = ({ state, began, ended, note }) =>
    make("p", "small", `${clock(began)}: ${state} for ${duration(ended - began)}. ${sentence(note)}`);
  const [last] = ended;
  const summary = `Was ${last.state} until ${clock(last.ended)}${ended.length > 1 ? `, and ${count(ended.length - 1, "time")} before` : ""}`;
  return make("details", "", make("summary", "warn", summary), ended.map(line));
}

function modelNames(models) {
  const more = models.length - MOST_MODELS_NAMED;
  return models.slice(0, MOST_MODELS_NAMED).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function backendTile(backend, now) {
  const { tone, meaning } = STATES[backend.state];
  const full = memoryFull(backend) || (backend.slot_use.length > 0 && backend.slot_use.every(slotsFull));
  const since = backend.outages[0]?.ended === null && `Since ${clock(backend.outages[0].began)}. `;
  const marks = [
    full && [badge("warn", "full"), " "],
    (!full || backend.state !== "ready") && badge(tone, backend.state),
  ];
  return make(
    "div",
    { class: backend.state === "down" ? "tile failing" : "tile", "data-key": backend.name },
    make("div", "title", make("b", "", backend.name), make("span", "", marks)),
    backend.kv_tokens ? memoryUse(backend) : null,
    backend.slot_use.length ? backend.slot_use.map(slotUse) : make("div", "use", "No model is loaded."),
    make("p", tone, since, meaning),
    make("p", "bad", sentence(backend.note)),
    make("div", "", outages(backend, now)),
    make("div", "faint small", modelNames(backend.models)),
    make("div", "faint small", [backend.kind, backend.url].filter(Boolean).join(" \u00b7 ")),
  );
}

function drawBackends({ backends, now }) {
  draw(
    "backends",
    backends.length ? backends.map((backend) => backendTile(backend, now)) : faint("There are no backends."),
  );
}
