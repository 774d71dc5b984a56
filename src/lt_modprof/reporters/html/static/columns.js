// The columns of the module table. `value` sorts a column, and `cell` draws it.

function matchesSearch(node, query) {
  return node.words.includes(query);
}

function numberColumn(key, title, value, format, width = 72) {
  return { key, title, value, width, kind: "number", cell: (node) => format(value(node)) };
}

function shareCell(split, whole, longest) {
  if (!split) return UNMEASURED;
  const parts = [FORWARD, RECOMPUTE, BACKWARD].map((phase) =>
    h("i", { class: PHASES[phase], style: { width: percentOf(split[phase], longest) } }),
  );
  return [h("span", { class: "meter" }, parts), h("span", { class: "share" }, percent(split[ALL] / whole))];
}

function summedNodes({ tree, state }) {
  return tree.nodes.filter((node) => node.name !== null && (!state.depth || node.level <= Number(state.depth)));
}

function reportColumns(store) {
  const { measure, scope } = store.state;
  const nodes = store.isSummed ? summedNodes(store) : store.tree.nodes;
  // Unlike totals, areas count a module that several others call only once.
  const split = (node) => node.times[measure]?.[store.isCutAt(node) ? "area" : store.scopeOf(node)];
  const mainTitle = store.state.depth ? "Time" : scope === "own" || store.isSummed ? "Self" : "Total";
  const phase = (index, title, width) =>
    numberColumn(`phase${index}`, title, (n) => split(n)?.[index], time, width);
  // The step is a mean over all ranks, and a module's time only over those that have it.
  const whole = (node) => store.measure.busy_ms / (store.isCutAt(node) ? 1 : (node.rank_share ?? 1));
  const longest = nodes.reduce((most, node) => Math.max(most, split(node)?.[ALL] ?? 0), 0);
  const series = (node) => store.trends.get(node.name)?.[store.scopeOf(node)];
  const estimate = (value) => (value ? `~${time(value)}` : "");
  return [
    numberColumn("calls", "Calls", (node) => node.calls, count, 54),
    phase(FORWARD, "Forward"),
    nodes.some((node) => split(node)?.[BACKWARD]) && phase(BACKWARD, "Backward", 80),
    nodes.some((node) => split(node)?.[RECOMPUTE]) && phase(RECOMPUTE, "Recompute", 88),
    { ...phase(ALL, mainTitle, 66), key: "main", kind: "number strong" },
    store.measure === store.view.measures[0] &&
      nodes.some((node) => node.fused_ms) &&
      numberColumn("fused", mainTitle === "Self" ? "Fused" : "Self fused", (node) => node.fused_ms, estimate, 84),
    { title: "Share", width: 132, kind: "bar-cell", cell: (node) => shareCell(split(node), whole(node), longest) },
    nodes.some((node) => node.saved_bytes) &&
      numberColumn("saved", "Memory", (node) => node.saved_bytes, bytes, 80),
    // The trend is on the profile's device only.
    store.view.trend?.device === store.measure.device && store.state.grouping !== "types" && {
      title: "Trend",
      width: 64,
      cell: (node) => series(node) && sparkline(series(node)),
    },
  ];
}

function diffColumns({ state: { scope } }) {
  const side = (key, title) => numberColumn(key, title, (node) => node.times[key]?.[scope][ALL], time);
  return [
    side("before", "Before"),
    side("after", "After"),
    {
      ...numberColumn("main", "Change", (node) => node.change[scope][0], signedTime, 80),
      kind: "number strong",
    },
    numberColumn("percent", "%", (node) => (node.times.after ? node.change[scope][1] : null), signedPercent),
    { title: "Verdict", isFirstOnPhone: true, width: 124, cell: (node) => verdict(scope === "own" ? node.change.own_tone : node.change.tones[ALL]) },
  ];
}

const isPhone = () => matchMedia("(max-width: 599px)").matches;

function moduleColumns(store) {
  const name = { key: "name", title: "Module", value: (node) => node.label };
  const others = (store.view.kind === "diff" ? diffColumns(store) : reportColumns(store)).filter(Boolean);
  // There the table scrolls sideways, so what it is sorted by comes first.
  const first = others.filter((column) => isPhone() && (column.key === "main" || column.isFirstOnPhone));
  return [name, ...new Set([...first, ...others])];
}
