// One call, or all that share a client's request id: how it ended, its timeline and its figures.
const STEP_TONES = { failed: "bad", cancelled: "faint" };

function stepBar(step, length) {
  const start = Math.min(step.at / length, 0.99);
  const size = Math.max(step.seconds / length, 0.01);
  const tone = step.kind === "wait" ? "warn" : (STEP_TONES[step.outcome] ?? "");
  const beforeAnswer = !tone && step.first_event != null && span("soft", start, step.first_event / length);
  return bar(span("track", 0, 1), span(tone, start, size), beforeAnswer);
}

function timelineStep(step, length) {
  const lasts = step.kind === "wait" || step.kind === "attempt";
  return make(
    "li",
    "",
    make("span", "faint", `+${duration(step.at)}`),
    make(
      "div",
      "",
      make("div", step.outcome === "failed" ? "bad" : "", step.text),
      step.details.map((detail) => make("div", "faint", detail)),
      step.error_text && [
        make("div", "faint", step.kind === "end" ? "The client was told:" : "The error:"),
        make("pre", "error", step.error_text),
      ],
    ),
    lasts && stepBar(step, length),
  );
}

function facts(call) {
  const { usage, cost } = call;
  const code = (text) => text && make("code", "", text);
  const rows = [
    ["Caller", call.caller && call.caller + (call.team ? `, of the team ${call.team}` : "")],
    [
      "Model",
      call.requested_model + (call.model && call.model !== call.requested_model ? `, served as ${call.model}` : ""),
    ],
    ["Backend", call.backend],
    ["Route", call.path + (call.stream ? ", streamed" : "")],
    [
      "Took",
      duration(call.duration) + (call.first_event == null ? "" : `, first token after ${duration(call.first_event)}`),
    ],
    ["Status", call.outcome !== "running" && [call.status, call.code].filter(Boolean).join(" ")],
    ["Tokens", tokens(usage)],
    ["Cost", cost && amount(cost.amount, cost.currency)],
    ["Client's id", code(call.client_request_id)],
    ["Gateway's id", make("a", { href: callLink(call.id) }, code(call.id))],
    ["Trace id", code(call.trace_id)],
  ];
  return pairs(
    rows.filter(([, value]) => value),
    "facts",
  );
}

function callCard(call, textsShown) {
  const length = Math.max(call.duration, ...call.timeline.map((step) => step.at + step.seconds), 0.001);
  const failed = call.timeline.some((step) => step.outcome === "failed");
  return make(
    "section",
    { class: "card wide", "data-key": call.id },
    make(
      "div",
      "title",
      make("h2", "", `Call at ${clock(call.started)} `, outcomeBadge(call)),
      navigator.clipboard && button("Copy link", "copyLink", call.id),
    ),
    make("p", "summary", call.summary),
    facts(call),
    make("h3", "", "Timeline"),
    make(
      "ol",
      "timeline",
      call.timeline.map((step) => timelineStep(step, length)),
    ),
    failed && !textsShown && faint("Only an admin can read the text of an error."),
    call.captured && textsShown && capturedPart(call.id),
  );
}

// Returns what to draw, and whether it may still change. What has ended is not asked for again, so it stays on the
// page after the gateway has dropped it.
async function fetchCall(id) {
  try {
    const { data, texts_shown: textsShown } = await ask(`/admin/calls?${new URLSearchParams({ id })}`);
    const several = data.length > 1 && make("p", "wide", `${data.length} calls have this id. The newest is first.`);
    return {
      parts: [several, data.map((call) => callCard(call, textsShown))],
      running: data.some((call) => call.outcome === "running"),
    };
  } catch (error) {
    return { parts: card(["No call to show for ", make("code", "", id)], callsProblem(error)), running: false };
  }
}

actions.copyLink = async (element) => {
  await navigator.clipboard.writeText(new URL(callLink(element.value), location.href));
  element.textContent = "Copied";
};

$("look-up").onsubmit = (event) => {
  event.preventDefault();
  const id = $("call-id").value.trim();
  if (id) go(new URLSearchParams({ call: id }));
};
