// The sections that appear only when their data was recorded: loader ranges, ranks and the trend.

function scroller(label, content) {
  return h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);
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
      String(rank.rank),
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
      [`The step on the ${store.measure.device}`, "wide"],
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
    panel("Whole step", trend.wall_ms),
    trend.featured.map((name) => panel(moduleLink(store, name), store.trends.get(name).own)),
  ];
  const remark =
    `The step's length, and the modules with the most self time in ${trend.device} ms. ` +
    "Choose any module for its own trend.";
  return card(
    "trend",
    "Over the run",
    null,
    h("div", { class: "panels" }, panels),
    h("p", { class: "remark" }, remark),
  );
}
