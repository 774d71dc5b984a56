// The model as an icicle, with forward and backward side by side. d3-flame-graph lays out and draws the
// frames. Zooming gives it a new root, so that a module's two passes stay in view together.

const NARROWEST_FRAME = 3; // px; narrower siblings are drawn as one frame, which bounds the number of elements
const TALL_ROW = 38;
const LOW_ROW = 24;
const MOST_TALL_ROWS = 8;
const LETTER_WIDTH = 5.8;

/** Only where the folding happens: everything below is repeated as often. */
function repeats(node) {
  return node.instances > (node.up.instances ?? 1) ? ` ×${node.instances}` : "";
}

/** The frames below `top`, in the nested form that the library takes. */
function icicleFrames(store, top, width) {
  const area = (node, phase) => node.times[store.state.measure]?.area[phase] ?? 0;
  const least = (area(top, ALL) * NARROWEST_FRAME) / width;
  let rows = 1;

  function frame(node, phase, name, row) {
    rows = Math.max(rows, row + 1);
    const children = [];
    const small = { name: "", node, phase, value: 0, merged: 0, members: [] };
    for (const child of store.isCutAt(node) ? [] : node.children) {
      const value = area(child, phase);
      if (value >= least && value > 0) {
        children.push(frame(child, phase, child.leaf + repeats(child), row + 1));
      } else if (value > 0) {
        small.value += value;
        small.merged += 1;
        small.members.push(child);
      }
    }
    if (small.value >= least && small.merged) {
      rows = Math.max(rows, row + 2);
      children.push({ ...small, name: `${count(small.merged)} smaller modules` });
    }
    return { name, node, phase, value: area(node, phase), children };
  }

  const passes = [FORWARD, RECOMPUTE, BACKWARD]
    .filter((phase) => area(top, phase) > 0)
    .map((phase) => frame(top, phase, PHASES[phase][0].toUpperCase() + PHASES[phase].slice(1), 1));
  return [{ name: top.label, node: top, phase: ALL, value: area(top, ALL), children: passes }, rows];
}

/** The second line of a frame: the longest form that fits, since half a number misleads. */
function frameNote({ node, phase, value, merged }, depth, room) {
  const tone = !merged && node.change?.tones[phase];
  let forms = [ms(value), time(value)];
  if (tone && tone !== "same") {
    const change = ["added", "removed", "moved"].includes(tone) ? tone : signedPercent(node.change.areas[phase][1]);
    forms = [`${TONES[tone][0]} ${change} · ${ms(value)}`, `${TONES[tone][0]} ${change}`, TONES[tone][0]];
  } else if (!merged && depth !== 1 && !node.leaf.startsWith(node.type)) {
    forms.unshift(`${ms(value)} · ${node.type}`);
  }
  return forms.find((text) => text.length * LETTER_WIDTH + 10 <= room) ?? "";
}

function frameDescription(store, { name, node, phase, value, merged }) {
  const pass = PHASES[phase] ?? "all passes";
  if (merged) return `${name} in ${node.label}: ${pass} ${ms(value)}. The table below lists them.`;
  const own = node.times[store.state.measure]?.own[phase];
  const { device, busy_ms } = store.measure;
  const share = `${percent(value / busy_ms)} of ${device} time`;
  const change =
    node.change && `; ${signedTime(node.change.areas[phase][0])} ms, ${TONES[node.change.tones[phase]][1]}`;
  const title = node.type ? `${node.label} (${node.type})` : node.label;
  return `${title}: ${pass} ${ms(value)}, ${share}; self ${ms(own)}${change ?? ""}`;
}

/** The frame that an arrow key leads to. */
function neighbour(cell, key, cells) {
  if (key === "ArrowUp") return cell.parent;
  if (key === "ArrowDown") return cell.children?.[0];
  const row = cells.filter((each) => each.depth === cell.depth).sort((a, b) => a.x0 - b.x0);
  const at = row.indexOf(cell);
  return { ArrowLeft: row[at - 1], ArrowRight: row[at + 1], Home: row[0], End: row.at(-1) }[key];
}

function icicleCard(store) {
  const { view, state } = store;
  const help =
    "Width is time; the gap under a module is its self time. " +
    "Click to zoom in, or use the arrows, Enter and Escape.";
  const canvas = h("div", { class: "canvas", "data-focus": "icicle" });
  const trail = h("nav", { class: "trail", "aria-label": "Zoom" });
  const readout = h("p", { class: "readout" }, help);
  const topNode = () => (state.zoom !== null && store.tree.byName.get(state.zoom)) || store.tree.root;
  let frames = d3.select(null);
  let width = 0;

  function focusFrame(isWanted) {
    const element = frames.filter(isWanted).node() ?? frames.node();
    frames.attr("tabindex", -1);
    element?.setAttribute("tabindex", 0);
    element?.focus({ preventScroll: true });
  }

  function zoomOut() {
    const left = topNode();
    if (!left.up) return;
    store.set({ zoom: left.up.name });
    focusFrame((cell) => cell.data.node === left);
  }

  function activate({ data: { node, phase }, depth }) {
    if (depth === 0 && node.up) return zoomOut();
    store.choose(node.name, node.children.length && !store.isCutAt(node) ? { zoom: node.name } : {});
    focusFrame((cell) => cell.data.node === node && cell.data.phase === phase);
  }

  function onKey(event, cell) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" || event.key === " ") activate(cell);
    else if (event.key === "Escape" || event.key === "Backspace") zoomOut();
    else if (/^(Arrow|Home|End)/.test(event.key)) {
      const next = neighbour(cell, event.key, frames.data()) ?? cell;
      focusFrame((each) => each === next);
    } else return;
    event.preventDefault();
  }

  function mark() {
    const query = state.search.toLowerCase();
    const path = new Set(store.chosen ? [...ancestors(store.chosen), store.chosen] : []);
    const isChosen = ({ data }) => (data.merged ? data.members.some((each) => path.has(each)) : data.node === store.chosen);
    frames
      .attr("aria-selected", isChosen)
      .classed("dimmed", ({ data, depth }) => query && depth > 1 && !matchesSearch(data.node, query));
  }

  function decorate() {
    const tell = (_, cell) => put(readout, frameDescription(store, cell.data));
    const look = ({ node, phase, merged }) =>
      merged ? "merged" : node.change ? `tone ${node.change.tones[phase]}` : (PHASES[phase] ?? "whole");
    frames
      .attr("class", ({ data, depth }) => `frame ${look(data)}${depth === 1 ? " pass" : ""}`)
      .attr("role", "treeitem")
      .attr("aria-level", (cell) => cell.depth + 1)
      .attr("aria-label", (cell) => frameDescription(store, cell.data))
      .attr("tabindex", (cell) => (cell.depth ? -1 : 0))
      // Deeper colour where the time is the module's own, which is where it can be saved.
      .style(
        "--own",
        ({ data }) => (data.node.times[state.measure]?.own[data.phase] ?? 0) / (data.value || 1),
      )
      .on("click", (_, cell) => activate(cell))
      .on("keydown", onKey)
      .on("mouseover focus", tell)
      .on("mouseout blur", () => put(readout, help));
    // The library sets widths and labels one animation frame later, which flickers.
    const room = (cell) => (cell.x1 - cell.x0) * width;
    frames.select("rect").attr("width", room).attr("rx", 4);
    frames
      .select("div")
      .interrupt() // or the library would then put plain text in place of ours
      .each((cell, index, labels) => put(labels[index], oneLineName(cell.data.name)))
      .attr("data-note", (cell) => frameNote(cell.data, cell.depth, room(cell)));
  }

  function draw() {
    const top = topNode();
    const crumbs = ancestors(top).map((node) => [
      h("button", { class: "link", onclick: () => zoomTo(node) }, node.leaf),
      h("span", { "aria-hidden": true }, "›"),
    ]);
    put(trail, top.up && [crumbs, h("strong", {}, top.leaf)]);
    if (!width) return;
    const [root, rows] = icicleFrames(store, top, width);
    const rowHeight = rows > MOST_TALL_ROWS ? LOW_ROW : TALL_ROW;
    canvas.classList.toggle("low", rowHeight === LOW_ROW);
    const chart = d3.flamegraph().inverted(true).transitionDuration(0).width(width);
    chart.cellHeight(rowHeight).height(rows * rowHeight);
    chart.setLabelHandler((cell) => frameDescription(store, cell.data));
    const picture = d3.select(put(canvas)).datum(root).call(chart).select("svg");
    picture.attr("role", "tree").attr("aria-label", "Icicle of module times");
    frames = picture.selectAll("g");
    decorate();
    mark();
  }

  function zoomTo(node) {
    store.set({ zoom: node.name });
    focusFrame((cell) => !cell.depth);
  }

  function fit() {
    // A hidden tab has no width, and gets its picture when it is shown.
    if (!canvas.clientWidth || canvas.clientWidth === width) return;
    const hadFocus = canvas.contains(document.activeElement);
    width = canvas.clientWidth;
    draw();
    if (hadFocus) focusFrame((cell) => !cell.depth);
  }

  store.watch(["measure", "grouping", "zoom", "depth"], draw);
  store.watch(["module", "phase", "search"], mark);
  // Drawing changes the height, which an observer must not do while it is being notified.
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(canvas);

  const controls = [
    view.kind === "diff" &&
      toggle(store, "measure", "Widths", view.measures.map(({ key, label }) => [key, label]).reverse()),
    view.instances &&
      toggle(store, "grouping", "Numbered siblings", [
        ["folded", "Folded", "Equal numbered siblings are summed into one module"],
        ["instances", "Each instance"],
      ]),
  ];
  const key = view.kind === "diff" && h("p", { class: "key" }, Object.keys(TONES).map(verdict));
  const element = card("icicle", "The model", [trail, controls], canvas, h("footer", {}, readout, key));
  return { element, fit };
}
