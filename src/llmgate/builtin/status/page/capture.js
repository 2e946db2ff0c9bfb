// Capture, for admins: the notice, the form, and a call's prompt and answer.
const patterns = (text) =>
  text
    .split(",")
    .map((pattern) => pattern.trim())
    .filter(Boolean);

function drawCapture({ caller, plugins: { capture } }) {
  const admin = caller.role === "admin";
  $("capture").hidden = !(admin && capture);
  if (!capture?.active) return drawNow("capturing");
  const scope = `from ${capture.callers.join(", ") || "any caller"} to ${capture.models.join(", ") || "any model"}`;
  const words = `${capture.by} is capturing the prompts and answers of calls ${scope}, until ${clock(capture.until)}.`;
  drawNow("capturing", make("span", "", words), admin && button("Stop", "stopCapture"));
}

async function changeCapture(done, ...request) {
  try {
    await ask(...request);
    drawNow("capture-result", done);
  } catch (error) {
    drawNow("capture-result", make("span", "bad", error.message));
  }
  refresh();
}

// The drawing of a call leaves this part alone, so what the reader has opened stays open.
const capturedPart = (id) =>
  make(
    "div",
    { "data-own": true },
    make("h3", "", "Prompt and answer"),
    button("Show what was captured", "showCaptured", id),
  );

// A request is shown as it came: parsing and indenting it would change its numbers.
function capturedTexts({ request, answer, reply, cut }) {
  const text = (label, content) => [make("div", "faint", label), make("pre", "", content)];
  return [
    cut && make("p", "warn", "It was too long to be captured whole."),
    text("Request", request),
    answer.map((part) =>
      text(`Answer: ${[part.kind.replaceAll("_", " "), part.name].filter(Boolean).join(" ")}`, part.text),
    ),
    reply && make("details", "", make("summary", "", "The reply as it was sent"), make("pre", "", reply)),
  ];
}

actions.showCaptured = async (element) => {
  const texts = await ask(`/admin/capture/calls/${encodeURIComponent(element.value)}`).then(capturedTexts, (error) =>
    make("p", "bad", error.message),
  );
  element.replaceWith(make("div", "", texts));
};
actions.stopCapture = () => changeCapture("Capture has stopped.", "/admin/capture", "DELETE");
actions.deleteCaptured = () => {
  if (confirm("Delete every captured prompt and answer?"))
    changeCapture("All that was captured is deleted.", "/admin/capture/calls", "DELETE");
};

$("start-capture").onsubmit = (event) => {
  event.preventDefault();
  const { callers, models, minutes } = event.target.elements;
  changeCapture("", "/admin/capture", "POST", {
    callers: patterns(callers.value),
    models: patterns(models.value),
    seconds: minutes.value * 60,
  });
};
