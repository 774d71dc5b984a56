// Puts the page together.

function pageHeader(store) {
  const { view } = store;
  const canSwitch = view.kind === "report" && view.measures.length > 1;
  const devices = view.measures.map(({ key, label }) => [key, `${label} time`]);
  const lines = [...view.subtitles, view.memory_peak].filter(Boolean);
  return h(
    "header",
    { class: "masthead" },
    h("h1", {}, view.title),
    h("p", { class: "muted" }, lines.join("  ·  ")),
    canSwitch && toggle(store, "measure", "Device", devices),
  );
}

/** Focus the control that has taken the place of `old`. */
function handOverFocus(old, element) {
  const key = old.closest("[data-focus]")?.dataset.focus;
  const heir = element.querySelector(`[data-focus="${key}"]`);
  (heir?.querySelector(".frame") ?? heir)?.focus({ preventScroll: true });
  if (heir instanceof HTMLInputElement) {
    heir.value = old.value;
    heir.setSelectionRange(old.selectionStart, old.selectionEnd);
  }
}

/** Draw a view, and return the reader's choices, which a later `mount` can start from. */
function mount(element, view, earlier) {
  const store = createStore(view, earlier);
  const hasModules = view.folded.length > 0;
  const icicle = hasModules ? icicleCard(store) : null;
  const tree = hasModules ? treeCard(store) : null;
  const ranges = view.ranges.length && rangeCard(store);
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const { scrollX, scrollY } = window;
  put(
    element,
    pageHeader(store),
    view.budget && budgetCard(store),
    view.notes.length &&
      h(
        "ul",
        { class: "notes" },
        view.notes.map((note) => h("li", {}, note)),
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
  return store.state;
}
