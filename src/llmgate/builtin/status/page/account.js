// The reader's own usage, and what they have left.
const LOW_SHARE = 0.1;

function allowanceTile({ name, team, limit, used, left, currency, resets }) {
  const share = Number(limit) > 0 ? Number(left) / Number(limit) : null;
  const tone = Number(left) <= 0 ? "bad" : share !== null && share < LOW_SHARE ? "warn" : "";
  return make(
    "div",
    "tile",
    make("b", "", name[0].toUpperCase() + name.slice(1)),
    make("div", tone, figure(amount(left, currency), "left")),
    limit !== null && [
      gauge(1 - share, tone),
      make("div", "", `${amount(used, currency)} of ${amount(limit, currency)} used`),
    ],
    faint(team && `Shared by the team ${team}. `, resets && `Resets at ${clock(resets)}.`),
  );
}

// For a gateway with no ledger.
function usageOfCalls(calls) {
  const byModel = Map.groupBy(calls, (call) => call.requested_model);
  return [...byModel].map(([model, own]) => {
    const usages = own.map((call) => call.usage);
    return {
      model,
      calls: own.length,
      prompt_tokens: total(usages, "prompt_tokens"),
      completion_tokens: total(usages, "completion_tokens"),
    };
  });
}

const USAGE_COLUMNS = [
  ["Model", (row) => row.model],
  ["Calls", (row) => number(row.calls)],
  ["Tokens in", (row) => number(row.prompt_tokens)],
  ["Tokens out", (row) => number(row.completion_tokens)],
];

function usagePart({ usage, calls }) {
  if (usage.length) {
    const cost = ["Cost", (row) => row.cost != null && whole(amount(row.cost, row.currency))];
    return table([["Period", (row) => row.period, "plain"], ...USAGE_COLUMNS, cost], usage);
  }
  if (!calls.length) return faint("Nothing is recorded yet.");
  return [
    faint(`These sums cover only the ${count(calls.length, "call")} listed below.`),
    table(USAGE_COLUMNS, usageOfCalls(calls)),
  ];
}

function ownCalls(calls) {
  const cost = ["Cost", (call) => call.cost && whole(amount(call.cost.amount, call.cost.currency))];
  const columns = [
    ["Time", startTime, "plain"],
    ["Outcome", outcomeBadge, "plain"],
    ["Model", (call) => whole(call.requested_model)],
    ["Tokens", (call) => whole(tokens(call.usage))],
    ...(calls.some((call) => call.cost) ? [cost] : []),
    ["Request id", (call) => make("code", "whole", call.client_request_id || call.id)],
    ["What happened", (call) => call.summary, "plain"],
  ];
  return calls.length ? table(columns, calls) : faint("None is recorded.");
}

function drawAccount(account, wantedCall) {
  const { allowances, calls, missing, models } = account;
  const unlimited = !missing.length && faint("No limit or budget applies to you.");
  draw(
    "account",
    wantedCall &&
      make("p", "wide warn", "Looking up a call needs an admin's or a viewer's key. Your own calls are below."),
    missing.length > 0 &&
      make("p", "wide bad", `This is incomplete, because these plugins could not answer: ${missing.join(", ")}.`),
    card("What you have left", allowances.length ? make("div", "tiles", allowances.map(allowanceTile)) : unlimited),
    card("What you have used", usagePart(account)),
    card("Your recent calls", ownCalls(calls)),
    card("Models that you may use", models.length ? make("p", "", models.join(", ")) : faint("None.")),
  );
}
