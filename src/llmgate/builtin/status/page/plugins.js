// The plugin chain, and whatever plain data each plugin reports.
const CLOSED_AT_FIRST = ["affinity", "slots", "calls", "capture"];
const isTable = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

function plain(value) {
  if (value === null || typeof value !== "object") return String(value ?? "");
  if (!Object.keys(value).length) return make("span", "faint", "none");
  if (isTable(value)) return pairs(Object.entries(value).map(([name, item]) => [name, plain(item)]));
  if (!value.every(isTable)) return make("span", "", value.flatMap((item) => [", ", plain(item)]).slice(1));
  const heads = [...new Set(value.flatMap(Object.keys))];
  return table(
    heads.map((head) => [head, (row) => plain(row[head])]),
    value,
  );
}

function pluginReport([name, report]) {
  const details = make("details", { "data-key": name }, make("summary", "", name), plain(report));
  details.open = !CLOSED_AT_FIRST.includes(name);
  return details;
}

function drawPlugins({ chain, plugins }) {
  draw("chain", pairs(Object.entries(chain).map(([hook, names]) => [hook, names.join(" \u203a ") || "none"])));
  draw("plugins", Object.entries(plugins).map(pluginReport));
}
