// Building elements. Strings only ever become text nodes, so no name from a trace is read as markup.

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

function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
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
  return h("button", { class: "link", onclick: () => store.choose(name, { show: true }) }, text);
}
