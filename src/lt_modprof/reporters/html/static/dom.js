// Building elements. Strings only ever become text nodes, so no name from a trace is read as markup.

const WRAPPING = new Set(["p", "li", "h1", "h2", "td", "code", "button"]);
const WORD_START = /(?<=[._/:,])(?=[A-Za-z])|(?<=[a-z])(?=[A-Z])/;
// In letters.
const SHORT_NAME = 10;
const LONG_NAME = 16;
const LONGEST_END = 18;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value);
  }
  return put(element, children);
}

/** Replace an element's content. Nested arrays are flattened, and absent children left out. */
function put(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** A long name offers to break where its words end, so that a narrow line need not break inside one. */
function withBreaks(text) {
  const inWords = (token) => (token.length < LONG_NAME ? [token] : token.split(WORD_START));
  const pieces = [""];
  for (const token of text.split(/(\s+)/)) {
    const [first, ...others] = inWords(token);
    pieces[pieces.length - 1] += first;
    pieces.push(...others);
  }
  return pieces.map((piece, index) => [index && document.createElement("wbr"), piece]);
}

function h(tag, attributes = {}, ...children) {
  const breakable = (child) => (typeof child === "string" && WRAPPING.has(tag) ? withBreaks(child) : child);
  return fill(document.createElement(tag), attributes, children.flat(Infinity).map(breakable));
}

/** A name on one line. Without room it loses its middle, since both its ends may tell it from others. */
function oneLineName(name) {
  const letters = [...name];
  const kept = letters.length > SHORT_NAME ? Math.min(Math.ceil(letters.length / 2), LONGEST_END) : 0;
  const [start, end] = [letters.slice(0, letters.length - kept), letters.slice(letters.length - kept)];
  const ending = kept && h("span", { class: "end" }, h("bdi", { dir: "ltr" }, end.join("")));
  return h("span", { class: "one-line" }, h("span", { class: "start" }, start.join("")), ending);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function card(name, title, controls, ...content) {
  const header = h("header", {}, h("h2", {}, title), h("div", { class: "controls" }, controls));
  return h("section", { class: `card ${name}`, "aria-label": title }, header, content);
}

/** A row of buttons that sets `store.state[field]`. `options` holds [value, label, hint]. */
function toggle(store, field, label, options) {
  const buttons = options.map(([value, text, title]) =>
    h(
      "button",
      { title, "data-focus": `${field}-${value}`, onclick: () => store.set({ [field]: value }) },
      text,
    ),
  );
  store.watch([field], () =>
    buttons.forEach((button, index) =>
      button.setAttribute("aria-pressed", options[index][0] === store.state[field]),
    ),
  );
  return h("div", { class: "toggle", role: "group", "aria-label": label }, buttons);
}

/** `columns` holds [title, class]; the class "number" aligns a column to the right. */
function table(columns, rows) {
  const head = columns.map(([title, kind]) => h("th", { class: kind, scope: "col" }, title));
  const body = rows.map((cells) =>
    h(
      "tr",
      {},
      cells.map((cell, at) => h("td", { class: columns[at][1] }, cell)),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

function percentOf(part, whole) {
  return `${whole > 0 ? Math.min((100 * part) / whole, 100) : 0}%`;
}

function swatch(key) {
  return h("span", { class: `swatch ${key}`, "aria-hidden": true });
}

function moduleLink(store, name, text = name || "(root)") {
  if (!store.knows(name)) return text;
  return h("button", { class: "link", onclick: () => store.goTo(name) }, text);
}
