// Signing in, choosing the view from the address's fragment, and keeping it fresh.
const VIEWS = ["overview", "call", "account"];
const POLL_SECONDS = { overview: 1, call: 1, account: 15 };
const SEARCH_POLL_SECONDS = 5; // A search may read every call that is kept.
const HIDDEN_POLL_SECONDS = 30;
const RETRY_SECONDS = 2;

let operator = true; // Until the gateway refuses the reader its status.
let callSettled = false;
let lastData = null;
let round = 0;
let timer;

const currentPlace = () => new URLSearchParams(location.hash.slice(1));
const viewOf = (place) => (!operator || place.has("account") ? "account" : place.get("call") ? "call" : "overview");

function go(place) {
  if (`${place}` === `${currentPlace()}`) enter();
  else location.hash = place;
}

function showView(view) {
  for (const name of VIEWS) $(name).hidden = name !== view;
  for (const element of document.querySelectorAll(".for-operators")) element.hidden = !(view && operator);
  for (const name of ["overview", "account"]) $(`to-${name}`).ariaCurrent = name === view ? "page" : null;
}

function drawReader({ name, team, role }) {
  drawNow("reader", [name, team && `team ${team}`, role !== "user" && role].filter(Boolean).join(" \u00b7 "));
}

// Each loader asks for what its view needs, and returns the function that draws it.
async function loadAccount(place) {
  const account = await ask("/v1/account");
  return () => {
    drawReader(account.caller);
    drawAccount(account, place.has("call"));
  };
}

async function loadOverview(place, status) {
  const list = await fetchCalls(place, status.recent_calls);
  return () => {
    draw("whose", status.shares_state ? "These and the next four cards count only one worker's calls." : "");
    drawBackends(status);
    drawTraffic(status);
    drawCalls(list);
    drawPlugins(status);
    draw(
      "about",
      `llmgate ${status.version}. The backends, the queue and the charts are as worker ${status.worker} sees them.`,
    );
  };
}

async function loadCall(place) {
  if (callSettled) return () => {};
  const { parts, running } = await fetchCall(place.get("call"));
  return () => {
    draw("call", parts);
    callSettled = !running && !$("call").classList.contains("held");
  };
}

async function load(place) {
  const status =
    operator &&
    (await ask("/admin/status").catch((error) => {
      if (error.status !== 403) throw error;
      operator = false;
      $("sign-in").hidden = Boolean(storedKey());
    }));
  const loader = { overview: loadOverview, call: loadCall, account: loadAccount }[viewOf(place)];
  const drawView = await loader(place, status);
  return () => {
    if (status) {
      drawReader(status.caller);
      drawCapture(status);
    }
    drawView();
  };
}

function showProblem(message) {
  document.body.classList.toggle("stale", Boolean(message));
  drawNow("problem", message && message + (lastData ? ` What you see is from ${clock(lastData)}.` : ""));
}

function askForKey() {
  drawNow("login-problem", storedKey() && "The gateway does not know this key.");
  forgetKey();
  lastData = null;
  showView(null);
  showProblem("");
  drawNow("capturing");
  $("who").hidden = true;
  actions.showLogin();
}

async function refresh() {
  clearTimeout(timer);
  const [place, ownRound] = [currentPlace(), ++round];
  let seconds = RETRY_SECONDS;
  try {
    const drawAll = await load(place);
    if (ownRound !== round) return; // The reader has moved on meanwhile.
    drawAll();
    showView(viewOf(place));
    showProblem("");
    lastData = Date.now() / 1000;
    seconds = isSearch(place) ? SEARCH_POLL_SECONDS : POLL_SECONDS[viewOf(place)];
  } catch (error) {
    if (ownRound !== round) return;
    if (error.status === 401) return askForKey();
    showProblem(error.message);
    if (!(error instanceof ApiError)) reportError(error);
  }
  timer = setTimeout(refresh, 1000 * (document.hidden ? HIDDEN_POLL_SECONDS : seconds));
}

function enter() {
  const place = currentPlace();
  callSettled = false;
  $("call-id").value = place.get("call") ?? "";
  for (const id of ["call", "account"]) drawNow(id);
  resetCalls(place);
  if (isSearch(place)) $("search").scrollIntoView({ block: "nearest" });
  else if (viewOf(place) !== "overview") scrollTo(0, 0);
  refresh();
}

actions.showLogin = () => {
  $("login").hidden = false;
  $("key").focus();
};
// The page is reloaded whenever the key changes, so that nothing stays in it from the key before.
actions.signOut = () => {
  forgetKey();
  location.reload();
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!key) return drawNow("login-problem", "Enter a key. Spaces alone are not one.");
  if (/[^ -~]/.test(key))
    return drawNow("login-problem", "A key has only ASCII letters, digits and punctuation. Copy it again.");
  storeKey(key);
  location.reload();
};
document.onclick = ({ target }) => {
  const element = target.closest("[data-action]");
  if (element) actions[element.dataset.action](element);
};
document.onvisibilitychange = () => !document.hidden && lastData && refresh();
window.onhashchange = enter;
$("sign-out").hidden = !storedKey();
enter();
