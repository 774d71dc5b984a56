// The sections that appear only when their data was recorded: ranges, callbacks, loaders, ranks and the trend.

function scroller(label, content) {
  return h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);
}

/** A card whose table has a time for each device, and is sorted by the chosen one. */
function timesCard(store, { name, title, lines, columns, cells, remark }) {
  const { measures } = store.view;
  const body = h("div");
  store.watch(["measure"], () => {
    const { key, busy_ms } = store.measure;
    const rows = [...lines]
      .sort((a, b) => b.ms[key] - a.ms[key])
      .map((line) => [
        h("code", {}, line.name),
        cells(line)[0],
        count(line.calls),
        ...measures.map((each) => time(line.ms[each.key])),
        ...cells(line).slice(1),
        percent(line.ms[key] / busy_ms),
        h("span", { class: "meter" }, h("i", { class: "other", style: { width: percentOf(line.ms[key], busy_ms) } })),
      ]);
    const heads = [
      ...columns.slice(0, 2),
      ["Calls", "number"],
      ...measures.map((each) => [`${each.device} ms`, each.key === key ? "number strong" : "number"]),
      ...columns.slice(2),
      ["Share", "number"],
      ["", "wide"],
    ];
    put(body, scroller(`${title} by time`, table(heads, rows)));
  });
  return card(name, title, null, body, h("p", { class: "remark" }, remark));
}

function rangeCard(store) {
  const hasBackward = store.view.ranges.some((line) => Object.values(line.backward_ms).some(Boolean));
  return timesCard(store, {
    name: "ranges",
    title: "Your ranges",
    lines: store.view.ranges,
    columns: [["record_function"], [store.view.folded.length ? "Module" : ""], ...(hasBackward ? [["In backward", "number"]] : [])],
    cells: (line) => [
      line.module !== null && moduleLink(store, line.module),
      ...(hasBackward ? [time(line.backward_ms[store.state.measure])] : []),
    ],
    remark: "A range holds all that ran in it, and the backward of that. Ranges can nest, so they do not add up.",
  });
}

function callbackCard(store) {
  const onGpu = store.view.measures.length > 1;
  return timesCard(store, {
    name: "callbacks",
    title: "Callbacks and loggers",
    lines: store.view.callbacks,
    columns: [["Class"], ["Kind"], ...(onGpu ? [["GPU idle", "number"]] : [])],
    cells: (line) => [line.kind, ...(onGpu ? [time(line.gpu_idle_ms)] : [])],
    remark:
      "Parts of the step's Other. Modules that they call keep their own rows." +
      (onGpu ? " CPU time leaves out waits for the GPU." : ""),
  });
}

function shareCard(store, { name, title, lines, columns, remark }) {
  const rows = lines.map((line) => [
    line.module === null ? line.name : moduleLink(store, line.module),
    line.detail,
    time(line.ms),
    percent(line.share),
    h("span", { class: "meter" }, h("i", { class: "other", style: { width: percentOf(line.share, 1) } })),
  ]);
  const heads = [...columns, ["ms", "number strong"], ["Share", "number"], ["", "wide"]];
  return card(name, title, null, scroller(title, table(heads, rows)), h("p", { class: "remark" }, remark));
}

function idleCard(store) {
  return shareCard(store, {
    name: "idle-time",
    title: "Why the GPU idles",
    lines: store.view.idle,
    columns: [["The host is in"], ["Cause"]],
    remark: "Shares of the profiled step. Recording slows the host, so unprofiled steps can idle less.",
  });
}

function kernelKindCard(store) {
  return shareCard(store, {
    name: "kernel-kinds",
    title: "Kernels by kind",
    lines: store.view.kernel_kinds,
    columns: [["Kind"], ["Calls", "number"]],
    remark: "Shares of all kernel time. A kernel's kind is told from its name and its operator's.",
  });
}

function loaderCard({ view: { loaders } }) {
  const longest = Math.max(...loaders.map((range) => range[3]));
  const rows = loaders.map(([where, name, calls, cost]) => [
    h("code", {}, name),
    where,
    count(calls),
    time(cost),
    h("span", { class: "meter" }, h("i", { class: "data", style: { width: percentOf(cost, longest) } })),
  ]);
  const columns = [["Range"], ["Where"], ["Calls", "number"], ["ms a batch", "number strong"], ["", "wide"]];
  const remark = h(
    "p",
    { class: "remark" },
    "Ranges can nest. Workers run beside training, so their time is not part of the step.",
  );
  return card("loaders", "Data loading", null, scroller("Loader ranges", table(columns, rows)), remark);
}

function rankCard(store) {
  const { ranks } = store.view;
  const body = h("div");
  store.watch(["measure"], () => {
    const bar = (rank) => rank.bars[store.state.measure];
    const scale = Math.max(...ranks.map((rank) => bar(rank).total_ms));
    const rows = ranks.map((rank) => [
      [String(rank.rank), " ", rank.is_slow && h("span", { class: "verdict slower" }, "▲ slowest")],
      stepBar(bar(rank), scale),
      time(rank.wall_ms),
      time(rank.exposed_communication_ms),
      time(rank.data_wait_ms),
      rank.slow_module !== null && [
        moduleLink(store, rank.slow_module),
        ` ${signedTime(rank.slow_module_extra_ms)} ms`,
      ],
    ]);
    const columns = [
      ["Rank"],
      [`${store.measure.device} time without communication`, "wide"],
      ["Step, ms", "number strong"],
      ["Exposed communication", "number"],
      ["Data wait", "number"],
      ["Furthest above the mean"],
    ];
    put(body, scroller("Rank times", table(columns, rows)));
  });
  const remark = h(
    "p",
    { class: "remark" },
    "Ranks wait for each other in communication, so the slowest rank has the least of it.",
  );
  return card("ranks", "Ranks", null, body, remark);
}

function trendCard(store) {
  const { trend } = store.view;
  const panel = (title, values) => {
    const measured = values.filter((value) => value != null);
    const span = h("span", { class: "muted" }, `${time(measured[0])} → ${ms(measured.at(-1))}`);
    return h("figure", {}, h("figcaption", {}, h("strong", {}, title), span), lineChart(trend, values));
  };
  const panels = [
    trend.unprofiled_ms.some(Boolean) && panel("Unprofiled step", trend.unprofiled_ms),
    panel("Profiled step", trend.wall_ms),
    trend.featured.map((name) => panel(moduleLink(store, name), store.trends.get(name).own)),
  ];
  const remark =
    `The step's length, and the modules with the most self time in profiled steps, in ${trend.device} ms. ` +
    "Choose any module for its own trend.";
  return card(
    "trend",
    "Over the run",
    null,
    h("div", { class: "panels" }, panels),
    h("p", { class: "remark" }, [remark, ...trend.notes].join(" ")),
  );
}
