// What the chosen module, or phase of the step, consists of.

function factList(facts) {
  const known = facts.filter(([, text]) => text);
  return h(
    "dl",
    {},
    known.map(([name, text, title]) => h("div", { title }, h("dt", {}, name), h("dd", {}, text))),
  );
}

/** Figures that a module has for itself are summed over its children if the scope has those. */
function moduleFacts(node, withChildren) {
  const given = (value, format) => value != null && format(value);
  const members = [node];
  if (withChildren) for (const each of members) members.push(...each.children);
  const sum = (read) => {
    const values = members.map(read).filter((value) => value != null);
    return values.length ? values.reduce((a, b) => a + b) : null;
  };
  const counted = sum((each) => each.flops);
  const countedSeconds = sum((each) => each.flops_per_second && each.flops / each.flops_per_second);
  // Some figures exist in one scope only.
  const always = (name) => (node.children.length && !withChildren ? `${name}, with children` : name);
  return factList([
    ["Calls", given(node.calls, count)],
    ["Fused", given(sum((each) => each.fused_ms), (value) => `~${ms(value)}`), FUSED_HINT],
    [always("Parameters"), given(node.parameters, compactFormat.format)],
    ["Kernels", given(sum((each) => each.kernels), count)],
    ["GPU idle", given(sum((each) => each.gpu_idle_ms), ms), "The GPU had nothing to do while the host was in this module"],
    [always("For backward"), given(node.saved_bytes, bytes), "Kept from forward until backward"],
    [always("Weights"), given(node.parameter_bytes, bytes), "Its parameters on this rank"],
    [always("Gradients"), given(node.gradient_bytes, bytes), "On this rank"],
    [always("Optimizer state"), given(node.optimizer_bytes, bytes), "On this rank"],
    [always("Allocated"), given(node.allocated_bytes, bytes), "During forward, children included"],
    [always("Still held"), given(node.held_bytes, bytes), "Allocated during forward and alive when it returned"],
    ["Counted", counted && flops(counted), "Matrix products, convolutions and attention"],
    ["Rate", countedSeconds && `${flops(counted / countedSeconds)}/s`],
    [withChildren ? "Slowest rank, self" : "Slowest rank", given(node.slowest_rank, (rank) => `${rank} (${ms(node.slowest_rank_ms)})`)],
  ]);
}

/** `lines` holds [title, split]. */
function passTable(corner, lines) {
  const passes = [FORWARD, ...[BACKWARD, RECOMPUTE].filter((phase) => lines.some(([, split]) => split?.[phase]))];
  const titles = [...passes.map((phase) => [swatch(PHASES[phase]), PHASES[phase]]), "together"];
  const rows = lines.map(([title, split]) => [
    title,
    ...[...passes, ALL].map((phase) => time(split?.[phase])),
  ]);
  return table([[corner], ...titles.map((title) => [title, "number"])], rows);
}

function workTables(store, work) {
  const { texts } = store.view;
  const { device } = store.measure;
  const onGpu = device === "GPU";
  const [shown, leftOut, restMs] = work.cuts?.[store.state.measure] ?? [];
  const lines = work.operators
    .map(([indexes, calls, cpu, cuda]) => [
      onGpu ? cuda : cpu,
      calls,
      ...indexes.map((index) => texts[index]),
    ])
    .sort((a, b) => b[0] - a[0])
    .slice(0, shown);
  const rows = lines.map(([cost, calls, name, phase, explanation, shapes, source, fuses]) => [
    [
      h(
        "div",
        { class: "operator" },
        h("code", {}, name),
        h("span", { class: "phase" }, swatch(phase), phase),
      ),
      explanation && h("div", { class: "aside" }, explanation),
      shapes && h("div", { class: "aside" }, "shapes ", h("code", {}, shapes)),
      source && h("div", { class: "aside" }, "at ", h("code", {}, source)),
      fuses && h("div", { class: "aside", title: FUSED_HINT }, "fuses ", h("code", {}, fuses)),
    ],
    count(calls),
    (fuses && cost ? "~" : "") + time(cost),
  ]);
  if (leftOut) rows.push([h("span", { class: "muted" }, `${count(leftOut)} more`), "", time(restMs)]);
  const parts = (title, unit, entries) =>
    entries?.length > 0 &&
    table(
      [[title], ["Calls", "number"], [unit, "number"]],
      entries.map(([name, calls, cost, shortened]) => [
        h("code", { title: texts[name] }, texts[shortened]),
        count(calls),
        time(cost),
      ]),
    );
  return [
    table([["Operator"], ["Calls", "number"], [`${device} ms`, "number strong"]], rows),
    parts("Costliest kernels", "GPU ms", work.kernels),
    !onGpu && parts("Costliest inner operators", "CPU ms", work.inner),
  ];
}

function modulesOfTypeLink(store, { type }) {
  const onclick = () => store.set({ grouping: "folded", scope: "own", search: type });
  return h("p", { class: "remark" }, h("button", { class: "link", onclick }, "Search for these modules"));
}

function moduleDetails(store, node) {
  const { view, state, measure } = store;
  const times = node.times[state.measure];
  const nested = node.children.length > 0;
  const lines = nested
    ? [
        ["With children", times?.total],
        ["Self", times?.own],
      ]
    : [["Self", times?.own]];
  const shownScope = store.scopeOf(node);
  const work = view.work[shownScope === "own" ? node.own_work : node.total_work];
  const series = store.trends.get(node.name)?.[shownScope];
  const scope = nested ? (shownScope === "own" ? ", without children" : ", with children") : "";
  return [
    passTable(`${measure.device} ms`, lines),
    state.grouping === "types" && node.name !== null && modulesOfTypeLink(store, node),
    h("h3", {}, `What it runs${scope}`),
    moduleFacts(node, nested && shownScope === "total"),
    work ? workTables(store, work) : h("p", { class: "muted" }, "No operators were recorded."),
    series && [h("h3", {}, `Trend in ${view.trend.device} ms${scope}`), lineChart(view.trend, series)],
  ];
}

function changeDetails(store, node) {
  const { change, times } = node;
  const sides = (scope, suffix) =>
    ["Before", "After"].map((side) => [side + suffix, times[side.toLowerCase()]?.[scope]]);
  const lines = node.children.length
    ? [...sides("total", ", with children"), ...sides("own", ", self")]
    : sides("own", "");
  const delta = ([by, share], tone) => [`${signedTime(by)} ms ${signedPercent(share)} `, verdict(tone)];
  const nested = node.children.length > 0;
  return [
    factList([
      ["With children", nested && delta(change.total, change.tones[ALL])],
      ["Self", delta(change.own, change.own_tone)],
    ]),
    passTable(`${store.measure.device} ms`, lines),
    change.operators.length && [
      h("h3", {}, "Its own operators that changed most"),
      operatorChanges(change.operators),
      store.view.operator_remark && h("p", { class: "remark" }, store.view.operator_remark),
    ],
  ];
}

function operatorChanges(changes) {
  const rows = changes.map(([name, phase, before, after, [by]]) => [
    h("div", { class: "operator" }, h("code", {}, name), h("span", { class: "phase" }, swatch(phase), phase)),
    time(before),
    time(after),
    signedTime(by),
  ]);
  return table([["Operator"], ["Before", "number"], ["After", "number"], ["Change", "number strong"]], rows);
}

function operatorChangeCard({ view, measure }) {
  const remark = h("p", { class: "remark" }, `${measure.device} ms a step, by size of change. Operators are not tested against noise.`);
  return card("details", "Operators that changed most", null, operatorChanges(view.operator_changes), remark);
}

function detailsCard(store) {
  const { view, state } = store;
  const element = h("section", {
    class: "card details",
    "aria-label": "Details",
    tabindex: 0,
    "data-focus": "details",
  });
  store.watch(["module", "phase", "measure", "grouping", "scope", "depth"], () => {
    const node = store.chosen;
    if (node) {
      const kind = [
        node.type !== node.label && node.type,
        node.instances > 1 && `${node.instances} instances, summed`,
        node.compiled && "compiled",
      ];
      const header = h(
        "header",
        {},
        h("h2", {}, node.label),
        h("span", { class: "muted" }, kind.filter(Boolean).join(" · ")),
      );
      put(element, header, view.kind === "diff" ? changeDetails(store, node) : moduleDetails(store, node));
    } else {
      const work = view.work[view.phase_work[state.phase ?? "step"]];
      const header = h(
        "header",
        {},
        h("h2", {}, state.phase ? `Operators: ${state.phase}` : "Operators of the step"),
        state.phase &&
          h("button", { class: "link", onclick: () => store.set({ phase: null }) }, store.tree.root ? "Back to the module" : "Back to the whole step"),
      );
      put(
        element,
        header,
        work ? workTables(store, work) : h("p", { class: "muted" }, "No operators were recorded."),
      );
    }
    element.scrollTop = 0;
  });
  store.hasDetailsBeside = () => element.previousElementSibling?.offsetTop === element.offsetTop;
  store.scrollToDetails = () => {
    element.scrollIntoView({ block: store.hasDetailsBeside() ? "nearest" : "start" });
    // On a low screen the card does not fit, and the chosen row may be in the part that is left out.
    const row = store.hasDetailsBeside() && element.previousElementSibling.querySelector('[aria-selected="true"]');
    if (row) row.scrollIntoView({ block: "nearest" });
  };
  store.showDetails = () => {
    store.scrollToDetails();
    element.focus({ preventScroll: true });
  };
  return element;
}
