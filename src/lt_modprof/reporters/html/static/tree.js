// The module table. Only the rows in view exist as elements, so its cost does not grow with the model.

const ROW_HEIGHT = 28;
const ROWS_IN_VIEW = 20;
const SPARE_ROWS = 8;
const OPEN_AT_FIRST = 40; // rows; levels are opened from the top for as long as they fit
const byName = new Intl.Collator("en", { numeric: true }).compare;

function levelsOpenAtFirst(nodes) {
  const sizes = [];
  for (const node of nodes) sizes[node.depth] = (sizes[node.depth] ?? 0) + 1;
  let rows = 0;
  return Math.max(sizes.filter((size) => (rows += size) <= OPEN_AT_FIRST).length - 1, 1);
}

function whatRowsHold({ state }) {
  if (state.grouping === "types") return "without child modules, summed over each type";
  if (state.depth) return `with child modules at depth ${state.depth}, and without them above it`;
  return `${state.scope === "own" ? "without" : "with"} child modules`;
}

/** Sums many small modules into few rows. */
function summingPicker(store) {
  const { state } = store;
  const depths = Array.from({ length: store.depths }, (_, index) => String(index + 1));
  const options = [["", "Each module"], ["types", "By type"], ...depths.map((depth) => [depth, `To depth ${depth}`])];
  const onchange = () => {
    const grouping = state.grouping === "types" ? "folded" : state.grouping;
    store.set(select.value === "types" ? { grouping: "types", depth: "" } : { grouping, depth: select.value });
  };
  const select = h(
    "select",
    { "aria-label": "Rows", "data-focus": "rows", onchange },
    options.map(([value, text]) => h("option", { value }, text)),
  );
  store.watch(["grouping", "depth"], () => {
    // A depth beyond the model's cuts nothing off.
    select.value = state.grouping === "types" ? "types" : depths.includes(state.depth) ? state.depth : "";
  });
  return select;
}

function treeCard(store) {
  const { state } = store;
  const head = h("div", { class: "row head", role: "row", "aria-rowindex": 1 });
  const body = h("div", { class: "rows", role: "rowgroup" });
  const status = h("p", { class: "remark", role: "status" });
  const grid = h(
    "div",
    { class: "grid", role: "treegrid", tabindex: 0, "aria-label": "Modules", "data-focus": "grid" },
    head,
    body,
  );
  let columns = [];
  let rows = [];
  let openLevels = 0;

  // Ranked by self time, or searched, a tree would bury what was asked for under its ancestors.
  const isFlat = () => state.scope === "own" || state.search !== "" || store.isSummed;
  const isOpen = (node) => state.opened.get(node.name) ?? node.depth < openLevels;
  // `state.sort` is a column's key, with a minus in front if it descends.
  function sorting() {
    const key = state.sort?.replace(/^-/, "");
    const isKnown = columns.some((column) => column.key && column.key === key);
    return isKnown ? { key, descending: key !== state.sort } : { key: "main", descending: true };
  }

  function sorted(nodes) {
    const { key, descending } = sorting();
    const { value } = columns.find((column) => column.key === key);
    const direction = descending ? -1 : 1;
    const compare = key === "name" ? byName : (a, b) => a - b;
    return [...nodes].sort((left, right) => {
      const [a, b] = [value(left), value(right)];
      return a == null || b == null ? (a == null) - (b == null) : direction * compare(a, b);
    });
  }

  function listRows() {
    const query = state.search.toLowerCase();
    if (isFlat())
      return sorted((store.isSummed ? summedNodes(store) : store.tree.nodes).filter((node) => node.name !== null && matchesSearch(node, query)));
    const found = [];
    const visit = (node) => {
      found.push(node);
      if (isOpen(node)) sorted(node.children).forEach(visit);
    };
    visit(store.tree.root);
    return found;
  }

  function setOpen(node, open) {
    state.opened.set(node.name, open);
    arrange();
  }

  function nameCell(node) {
    const flat = isFlat();
    const onclick = (event) => {
      event.stopPropagation();
      setOpen(node, !isOpen(node));
    };
    const twisty = node.children.length ? { class: "twisty", onclick } : { class: "twisty none" };
    return [
      !flat &&
        h("span", {
          ...twisty,
          "aria-hidden": true,
          style: { marginLeft: `${Math.min(node.depth, 12) * 12}px` },
        }),
      h("span", { class: "name" }, oneLineName(flat ? node.label : node.leaf)),
      node.instances > 1 && h("span", { class: "tag" }, `×${node.instances}`),
      h(
        "span",
        { class: "type" },
        node.leaf.startsWith(node.type) ? "" : node.type,
        node.compiled && " [compiled]",
      ),
    ];
  }

  function rowElement(node, index) {
    const cells = columns.map(({ cell, kind }) =>
      h(
        "div",
        { role: "gridcell", class: cell ? kind : "module", title: cell ? null : node.label },
        (cell ?? nameCell)(node),
      ),
    );
    const attributes = {
      class: "row",
      role: "row",
      id: `module-row-${index}`,
      "aria-rowindex": index + 2,
      "aria-level": isFlat() ? 1 : node.depth + 1,
      "aria-expanded": !isFlat() && node.children.length ? isOpen(node) : null,
      "aria-selected": node === store.chosen,
      style: { top: `${index * ROW_HEIGHT}px` },
      onclick: () => store.choose(node.name, { show: !store.hasDetailsBeside() }),
    };
    return h("div", attributes, cells);
  }

  function paint() {
    const first = Math.max(Math.floor(grid.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const shown = rows.slice(first, first + ROWS_IN_VIEW + 2 * SPARE_ROWS);
    put(
      body,
      shown.map((node, offset) => rowElement(node, first + offset)),
    );
    const at = shown.indexOf(store.chosen);
    if (at < 0) grid.removeAttribute("aria-activedescendant");
    else grid.setAttribute("aria-activedescendant", `module-row-${first + at}`);
  }

  function arrange() {
    rows = listRows();
    body.style.height = `${rows.length * ROW_HEIGHT}px`;
    grid.setAttribute("aria-rowcount", rows.length + 1);
    const unit = `${store.measure.device} ms a step, ${whatRowsHold(store)}.`;
    const found = state.search && `${count(rows.length)} ${rows.length === 1 ? "match" : "matches"}. `;
    const memory =
      columns.some(({ key }) => key === "saved") && " Memory is what is kept for backward, with children.";
    put(status, found, unit, memory);
    paint();
  }

  function headCell({ key, title, kind }) {
    const now = sorting();
    const descending = key === now.key ? !now.descending : key !== "name";
    const onclick = () => {
      store.set({ sort: (descending ? "-" : "") + key });
      head.querySelector("[aria-sort] button").focus();
    };
    const order = key === now.key ? (now.descending ? "descending" : "ascending") : null;
    const content = key ? h("button", { onclick, "data-focus": `sort-${key}` }, title) : title;
    return h("div", { role: "columnheader", class: kind, "aria-sort": order }, content);
  }

  function rebuild() {
    columns = moduleColumns(store);
    openLevels = levelsOpenAtFirst(store.tree.nodes);
    const widths = columns.slice(1).map(({ width }) => width);
    grid.style.setProperty("--columns", `minmax(0, 1fr) ${widths.map((width) => `${width}px`).join(" ")}`);
    const nameWidth = !isPhone() ? 190 : store.view.kind === "diff" ? 155 : 270;
    grid.style.setProperty("--least-width", `${widths.reduce((sum, width) => sum + width, nameWidth)}px`);
    put(head, columns.map(headCell));
    grid.scrollTop = 0;
    arrange();
  }

  function reveal() {
    const node = store.chosen;
    const closed = node && !isFlat() ? ancestors(node).filter((above) => !isOpen(above)) : [];
    for (const above of closed) state.opened.set(above.name, true);
    if (closed.length) arrange();
    const top = rows.indexOf(node) * ROW_HEIGHT;
    const room = grid.clientHeight - head.offsetHeight - ROW_HEIGHT;
    if (top >= 0) grid.scrollTop = Math.max(Math.min(grid.scrollTop, top), top - room);
    paint();
  }

  function onKey(event) {
    if (event.target !== grid || event.altKey || event.ctrlKey || event.metaKey || !rows.length) return;
    const at = rows.indexOf(store.chosen);
    const node = rows[at];
    const folds = node?.children.length && !isFlat();
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: ROWS_IN_VIEW,
      PageUp: -ROWS_IN_VIEW,
      End: Infinity,
      Home: -Infinity,
    };
    const move = (by) => store.choose(rows[Math.max(Math.min(at + by, rows.length - 1), 0)].name, { isPassing: true });
    if (event.key in steps) move(steps[event.key]);
    else if (event.key === "ArrowRight" && folds) isOpen(node) ? move(1) : setOpen(node, true);
    else if (event.key === "ArrowLeft" && folds && isOpen(node)) setOpen(node, false);
    else if (event.key === "ArrowLeft" && node?.up && !isFlat()) store.choose(node.up.name);
    else if (event.key === "Enter") store.showDetails();
    else return;
    event.preventDefault();
    // The table scrolls to its row, but may itself lie partly outside the screen.
    if (event.key !== "Enter") body.querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
  }

  grid.style.maxHeight = `${(ROWS_IN_VIEW + 1) * ROW_HEIGHT + 4}px`;
  grid.addEventListener("keydown", onKey);
  grid.addEventListener("scroll", () => {
    state.scrollTop = grid.scrollTop;
    paint();
  });
  store.watch(["measure", "grouping", "scope", "search", "sort", "depth"], rebuild);
  store.watch(["module", "phase", "grouping", "depth"], (changed) => changed.length && reveal());

  const search = h("input", {
    type: "search",
    placeholder: "Search names and types",
    "aria-label": "Search modules",
    "data-focus": "search",
    autocomplete: "off",
    oninput: () => store.set({ search: search.value.trim() }, true),
  });
  store.watch(["search"], () => {
    if (search.value.trim() !== state.search) search.value = state.search;
  });
  const scope = toggle(store, "scope", "Time", [
    ["total", "Total", "With child modules, as a tree"],
    ["own", "Self", "Without child modules, as a ranking"],
  ]);
  store.watch(["grouping", "depth"], () => (scope.hidden = store.isSummed));
  const summing = store.view.kind === "report" && summingPicker(store);
  const settle = () => {
    grid.scrollTop = state.scrollTop;
    reveal();
  };
  return { element: card("tree", "Modules", [search, summing, scope], grid, status), settle };
}
