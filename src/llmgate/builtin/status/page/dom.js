// Builds elements, and updates the page in place.
// Callers and backends choose most of the names here, so they only ever become text nodes.
const $ = (id) => document.getElementById(id);
const SVG_TAGS = ["svg", "rect", "title"];
const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

// `attributes` may be just the class.
function make(tag, attributes, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value !== "") element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const faint = (...children) => make("p", "faint", children);
const badge = (tone, text) => make("span", `badge ${tone}`, text);
const card = (title, ...children) => make("section", "card wide", make("h2", "", title), children);
const pairs = (entries, className = "") =>
  make(
    "dl",
    className,
    entries.map(([name, value]) => [make("dt", "", name), make("dd", "", value)]),
  );

// A button runs the function that `actions` has under its name.
const actions = {};
const button = (text, action, value = "") => make("button", { type: "button", "data-action": action, value }, text);

// A column is a heading and a function of a row. On a narrow screen a cell has its heading as a label, unless "plain".
function table(columns, rows) {
  const cells = (row) =>
    columns.map(([label, cell, className = ""]) => make("td", { "data-label": label, class: className }, cell(row)));
  return make(
    "table",
    "",
    make(
      "thead",
      "",
      make(
        "tr",
        "",
        columns.map(([label]) => make("th", "", label)),
      ),
    ),
    make(
      "tbody",
      "",
      rows.map((row) => make("tr", "", cells(row))),
    ),
  );
}

// A part of a bar. `start` and `size` are shares of its width.
const span = (className, start, size) =>
  make("rect", { class: className, x: `${start * 100}%`, width: `${size * 100}%`, height: "100%", rx: 2 });
const bar = (...spans) => make("svg", { class: "bar", "aria-hidden": true }, spans);
const gauge = (share, tone) => bar(span("track", 0, 1), share > 0 && span(tone, 0, Math.min(Math.max(share, 0.01), 1)));

// Changes only what differs, so that focus, scrolling and open details survive.
function patch(parent, wanted) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old.nodeType !== Node.TEXT_NODE) patchElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(old, node) {
  if (old.dataset.own && node.dataset.own) return;
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue;
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  patch(old, [...node.childNodes]);
}

// A part waits while the reader has selected text in it, or has tabbed to one of its links.
function draw(id, ...children) {
  const part = $(id);
  const selection = getSelection();
  const held =
    (!selection.isCollapsed && selection.containsNode(part, true)) || part.querySelector("a:focus-visible") !== null;
  part.classList.toggle("held", held && part.hasChildNodes());
  if (!part.classList.contains("held")) patch(part, [...make("div", "", children).childNodes]);
}

// For a change that the reader asked for, or must not miss.
function drawNow(id, ...children) {
  patch($(id), [...make("div", "", children).childNodes]);
}
