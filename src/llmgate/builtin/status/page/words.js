// How numbers, times and states are written.
const number = (value) => value.toLocaleString();
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "under 1%" : `${Math.round(share * 100)}%`);
const sentence = (text) => text && text[0].toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
const total = (rows, name) => rows.reduce((sum, row) => sum + row[name], 0);

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)}\u00a0ms`;
  return seconds < 100 ? `${seconds.toFixed(1)}\u00a0s` : `${(seconds / 60).toFixed(1)}\u00a0min`;
}

// With the date, unless it is today.
function clock(unixTime) {
  const date = new Date(unixTime * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

// An amount of money is a decimal string. One with no currency is a count.
function amount(value, currency) {
  if (!currency) return number(Number(value));
  return `${Number(value).toLocaleString(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 6 })} ${currency}`;
}

const whole = (text) => text && make("span", "whole", text);

const WAITS = {
  slot: "a free slot",
  rate: "a backend's rate limit",
  prefill: "other prompts to be read",
  memory: "free KV memory",
  "warm conversations": "cached conversations to go first",
};
const waitReason = (reason) => WAITS[reason] ?? reason;

const OUTCOMES = {
  ok: { tone: "good", word: "answered" },
  failed: { tone: "bad", word: "failed" },
  cancelled: { tone: "warn", word: "cancelled" },
  running: { tone: "busy", word: "running" },
};

function outcomeBadge(call) {
  const { tone, word } = OUTCOMES[call.outcome];
  return badge(tone, call.outcome === "failed" ? `${word} ${call.status}` : word);
}

function tokens(usage) {
  if (!usage?.prompt_tokens && !usage?.completion_tokens) return "";
  return `${usage.estimated ? "~" : ""}${number(usage.prompt_tokens)} in, ${number(usage.completion_tokens)} out`;
}
