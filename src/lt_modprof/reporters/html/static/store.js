// What the reader has chosen, and the module tree that those choices select.

// Positions in the `Split` of view.py.
const FORWARD = 0;
const BACKWARD = 1;
const RECOMPUTE = 2;
const ALL = 3;
const PHASES = ["forward", "backward", "recompute"];

function linkTree(nodes) {
  for (const node of nodes) {
    node.children = [];
    node.up = nodes[node.parent] ?? null;
    node.depth = node.up ? node.up.depth + 1 : 0;
    // For sums to a depth: the whole model is at 0 also where modules outside it share the tree.
    node.level = node.up && node.up.name !== null ? node.up.level + 1 : 0;
    node.up?.children.push(node);
  }
  return { nodes, root: nodes[0], byName: new Map(nodes.map((node) => [node.name, node])) };
}

function ancestors(node) {
  const found = [];
  for (let above = node.up; above; above = above.up) found.unshift(above);
  return found;
}

function isWithin(node, top) {
  return node === top || ancestors(node).includes(top);
}

/** What the address holds. A value equal to its default is left out, so that it follows the view. */
function defaultChoices(view) {
  const first = { rank: null, measure: view.measures[0].key, grouping: "folded", scope: "total", depth: view.first_depth };
  return { ...first, module: view.first_choice, phase: null, zoom: null, search: "", sort: null };
}

/** `choices` are texts, and come from an address that anyone can edit. `earlier` is the store that this one replaces. */
function createStore(view, choices, earlier, onChoice) {
  const trees = { folded: linkTree(view.folded) };
  if (view.instances) trees.instances = linkTree(view.instances);
  if (view.types.length) trees.types = linkTree(view.types);
  for (const node of Object.values(trees).flatMap((tree) => tree.nodes))
    node.words = `${node.label}\n${node.type}`.toLowerCase();
  // A search for an instance finds the row that it is folded into, and the other way round.
  for (const node of view.instances?.filter((each) => each.group) ?? []) {
    const group = trees.folded.byName.get(node.group);
    group.words += `\n${node.label.toLowerCase()}`;
    node.words += `\n${group.label.toLowerCase()}`;
  }
  const watchers = [];
  const defaults = defaultChoices(view);
  const given = Object.keys(defaults).map((field) => [field, choices[field] ?? defaults[field]]);
  const state = { ...Object.fromEntries(given), opened: earlier?.state.opened ?? new Map(), scrollTop: earlier?.state.scrollTop ?? 0 };
  let lastInstance = null;
  let lastChanged = "";
  // The default module differs by rank and by window, so one that the reader has settled on is always named.
  let isModuleNamed = choices.module != null;
  if (state.scope !== "own") state.scope = "total";
  if (!view.measures.some((each) => each.key === state.measure)) state.measure = view.measures[0].key;
  if (!Object.hasOwn(trees, state.grouping)) state.grouping = "folded";
  if (!/^[1-9]\d*$/.test(state.depth) || view.kind === "diff") state.depth = "";

  /** The tree to show a module in: the present one if it can. */
  const groupingOf = (name) =>
    [state.grouping, ...Object.keys(trees)].find((key) => trees[key].byName.has(name));

  /** An instance's group, or the instance that was chosen last or else the first, a module's type, or a type's costliest module. */
  function counterpart(name, grouping) {
    const { nodes, byName } = trees[grouping];
    const from = groupingOf(name);
    if (byName.has(name) || !from) return name;
    const node = trees[from].byName.get(name);
    if (from === "types" || grouping === "types") {
      const cost = (each) => each.times[state.measure]?.own[ALL] ?? 0;
      const alike = nodes.filter((each) => each.name !== null && each.type === node.type);
      return alike.reduce((best, each) => (cost(each) > cost(best) ? each : best), alike[0])?.name ?? null;
    }
    if (grouping === "folded") return node.group;
    if (lastInstance?.group === name) return lastInstance.name;
    return nodes.find((each) => each.group === name)?.name;
  }

  /** The module that holds this one in a tree that is cut at `depth`. */
  function holder(name, grouping, depth) {
    const node = trees[grouping].byName.get(name);
    const above = node && depth ? ancestors(node) : [];
    return above.find((each) => each.level === Number(depth))?.name ?? name;
  }

  const store = {
    view,
    state,
    trends: new Map(view.trend?.modules.map(([name, own, total]) => [name, { own, total: total ?? own }])),
    get tree() {
      return trees[state.grouping];
    },
    get measure() {
      return view.measures.find((each) => each.key === state.measure);
    },
    get chosen() {
      return state.phase ? undefined : store.tree.byName.get(state.module);
    },
    /** Whether modules are summed by type or to a depth, so that each time is in one row only. */
    get isSummed() {
      return state.grouping === "types" || state.depth !== "";
    },
    get depths() {
      return trees.folded.nodes.reduce((most, node) => Math.max(most, node.level), 0);
    },
    isCutAt: (node) => state.depth !== "" && node.level === Number(state.depth),
    /** Which of its times stands for a node. */
    scopeOf: (node) => (store.isSummed ? (store.isCutAt(node) ? "total" : "own") : state.scope),
    knows: (name) => name !== null && groupingOf(name) !== undefined,
    /** Draw now, and again whenever one of these fields changes. */
    watch(fields, draw) {
      watchers.push([fields, draw]);
      draw([]);
    },
    get choices() {
      const fields = Object.keys(defaults).filter((field) => (state[field] ?? defaults[field]) !== defaults[field]);
      if (isModuleNamed && state.module !== null) fields.push("module");
      return Object.fromEntries(fields.map((field) => [field, state[field]]));
    },
    /** `isPassing` is for a change on the way to another, as with arrow keys, which Back should skip. */
    set(changes, isPassing = false) {
      if (state.grouping === "instances") lastInstance = store.chosen ?? lastInstance;
      if (changes.grouping && changes.grouping !== state.grouping) {
        const follow = (name) => counterpart(name, changes.grouping);
        changes = { module: follow(state.module), zoom: null, ...changes };
      }
      if (changes.depth) {
        const { module, grouping, depth } = { ...state, ...changes };
        changes = { ...changes, module: holder(module, grouping, depth), zoom: null };
      }
      const changed = Object.keys(changes).filter((field) => state[field] !== changes[field]);
      const namesModule = !isModuleNamed && ("module" in changes || "rank" in changes);
      isModuleNamed ||= namesModule;
      Object.assign(state, changes);
      if (changed.length || namesModule) {
        const change = isPassing ? changed.join() : "";
        onChoice(store.choices, !isPassing || change !== lastChanged);
        lastChanged = change;
      }
      for (const [fields, draw] of watchers)
        if (fields.some((field) => changed.includes(field))) draw(changed);
    },
    choose(name, { show = false, isPassing = false, ...more } = {}) {
      const grouping = groupingOf(name);
      const node = trees[grouping].byName.get(name);
      // The icicle zooms out as far as it must to show it.
      let top = grouping === state.grouping && state.zoom !== null ? store.tree.byName.get(state.zoom) : null;
      while (top && !isWithin(node, top)) top = top.up;
      if (grouping === "types" || holder(name, grouping, state.depth) !== name) more.depth = "";
      store.set({ grouping, module: name, phase: null, zoom: top?.up ? top.name : null, ...more }, isPassing);
      if (show) store.showDetails();
    },
    /** For a link from elsewhere on the page, whose module a search must not hide. */
    goTo(name) {
      const isHidden = !matchesSearch(trees[groupingOf(name)].byName.get(name), state.search.toLowerCase());
      store.choose(name, { show: true, ...(isHidden && { search: "" }) });
    },
    showDetails() {},
  };

  if (!store.knows(state.module)) state.module = view.first_choice;
  if (store.knows(state.module)) {
    if (choices.grouping === state.grouping && choices.module == null) state.module = counterpart(state.module, state.grouping);
    state.grouping = groupingOf(state.module);
    if (state.grouping === "types") state.depth = "";
    state.module = holder(state.module, state.grouping, state.depth);
  }
  if (!Object.hasOwn(view.phase_work, state.phase)) state.phase = null;
  return store;
}
