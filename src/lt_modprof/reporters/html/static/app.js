// Puts the page together.

function sourceLine({ side, run, files }) {
  const name = [side && `${side}: `, h("code", {}, run)];
  if (files.length < 2) return h("p", {}, name, files.length && [": ", h("code", {}, files[0])]);
  const list = files.map((file) => h("div", {}, h("code", {}, file)));
  return h("details", {}, h("summary", {}, name, `: ${count(files.length)} files`), list);
}

function rankPicker(store, ranks) {
  const isSlow = (rank) => store.view.ranks.some((line) => line.is_slow && String(line.rank) === rank);
  const options = ranks.map((rank) => h("option", { value: rank }, `Rank ${rank}${isSlow(rank) ? " (slowest)" : ""}`));
  const select = h(
    "select",
    { "aria-label": "Rank", "data-focus": "rank", onchange: () => store.set({ rank: select.value || null }) },
    h("option", { value: "" }, "Mean of all ranks"),
    options,
  );
  select.value = store.state.rank ?? "";
  return select;
}

function pageHeader(store, ranks) {
  const { view } = store;
  const canSwitch = view.kind === "report" && view.measures.length > 1;
  const devices = view.measures.map(({ key, label }) => [key, `${label} time`]);
  const lines = [...view.subtitles, view.memory_peak, !view.budget && view.job_state].filter(Boolean);
  return h(
    "header",
    { class: "masthead" },
    h("h1", {}, view.title),
    h("p", { class: "muted" }, lines.join("  ·  ")),
    ranks.length && rankPicker(store, ranks),
    canSwitch && toggle(store, "measure", "Device", devices),
    h("div", { class: "sources muted" }, view.sources.map(sourceLine)),
  );
}

/** Focus the control that has taken the place of `old`. */
function handOverFocus(old, element) {
  const key = old.closest("[data-focus]")?.dataset.focus;
  const heir = element.querySelector(`[data-focus="${key}"]`);
  (heir?.querySelector(".frame") ?? heir)?.focus({ preventScroll: true });
  // The state lacks the spaces that were typed last. After Back, though, it is another search.
  if (heir instanceof HTMLInputElement && heir.value === old.value.trim()) {
    heir.value = old.value;
    heir.setSelectionRange(old.selectionStart, old.selectionEnd);
  }
}

const mounted = new WeakMap(); // each element's store

/** Draws a view. `onChoice` gets the reader's choices whenever they change, and whether Back should stop there.
 * `isFromAddress` says that a link or Back has led here. */
function mount(element, whole, { choices, onChoice, isFromAddress = false }) {
  const ranks = Object.keys(whole.by_rank);
  const rank = ranks.includes(choices.rank) ? choices.rank : null;
  const view = rank === null ? whole : whole.by_rank[rank];
  const earlier = mounted.get(element);
  const store = createStore(view, { ...choices, rank }, earlier, onChoice);
  mounted.set(element, store);
  store.watch(["rank"], (changed) => {
    if (changed.length) mount(element, whole, { choices: store.choices, onChoice });
  });
  const hasModules = view.folded.length > 0;
  const icicle = hasModules ? icicleCard(store) : null;
  const tree = hasModules ? treeCard(store) : null;
  const ranges = view.ranges.length && rangeCard(store);
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const { scrollX, scrollY } = window;
  put(
    element,
    pageHeader(store, ranks),
    view.budget && budgetCard(store),
    view.notes.length &&
      h(
        "ul",
        { class: "notes" },
        view.notes.map((note) => h("li", {}, note, " ")),
      ),
    h(
      "div",
      { class: "pair first" },
      view.kind === "diff" ? stepChangeCard(store) : stepCard(store),
      adviceCard(store),
    ),
    icicle?.element,
    !hasModules && ranges,
    (hasModules || view.kind === "report") &&
      h("div", { class: tree ? "pair second" : null }, tree?.element, detailsCard(store)),
    view.operator_changes.length && operatorChangeCard(store),
    view.kernel_kinds.length &&
      h("div", { class: view.idle.length ? "pair even" : null }, view.idle.length && idleCard(store), kernelKindCard(store)),
    view.roofline && rooflineCard(store),
    hasModules && ranges,
    view.memory && memoryCard(store),
    view.callbacks.length && callbackCard(store),
    view.loaders.length && loaderCard(store),
    view.ranks.length && rankCard(store),
    view.trend && trendCard(store),
  );
  icicle?.fit();
  tree?.settle();
  // A new window of a running job must not move the reader.
  if (earlier) window.scrollTo(scrollX, scrollY);
  if (focused) handOverFocus(focused, element);
  const isAnotherModule = store.state.module !== earlier?.state.module;
  if (isFromAddress && choices.module === store.state.module && isAnotherModule) store.scrollToDetails();
}
