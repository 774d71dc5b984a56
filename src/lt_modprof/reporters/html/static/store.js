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
  const first = { rank: null, measure: view.measures[0].key, grouping: "folded", scope: "total" };
  return { ...first, module: view.first_choice, phase: null, zoom: null, search: "", sort: null };
}

/** `choices` are texts, and come from an address that anyone can edit. `earlier` is the store that this one replaces. */
function createStore(view, choices, earlier, onChoice) {
  const trees = { folded: linkTree(view.folded) };
  if (view.instances) trees.instances = linkTree(view.instances);
  for (const node of [...view.folded, ...(view.instances ?? [])])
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
  if (state.scope !== "own") state.scope = "total";
  if (!view.measures.some((each) => each.key === state.measure)) state.measure = view.measures[0].key;
  if (!Object.hasOwn(trees, state.grouping)) state.grouping = "folded";

  /** The tree to show a module in: the present one if it can. */
  const groupingOf = (name) =>
    [state.grouping, ...Object.keys(trees)].find((key) => trees[key].byName.has(name));

  /** The same module in the other tree: an instance's group, or the instance that was chosen last, or else the first. */
  function counterpart(name, grouping) {
    if (trees[grouping].byName.has(name)) return name;
    if (grouping === "folded") return trees.instances?.byName.get(name)?.group;
    if (lastInstance?.group === name) return lastInstance.name;
    return trees.instances.nodes.find((node) => node.group === name)?.name;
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
    knows: (name) => name !== null && groupingOf(name) !== undefined,
    /** Draw now, and again whenever one of these fields changes. */
    watch(fields, draw) {
      watchers.push([fields, draw]);
      draw([]);
    },
    get choices() {
      const fields = Object.keys(defaults).filter((field) => (state[field] ?? defaults[field]) !== defaults[field]);
      return Object.fromEntries(fields.map((field) => [field, state[field]]));
    },
    /** `isPassing` is for a change on the way to another, as with arrow keys, which Back should skip. */
    set(changes, isPassing = false) {
      if (state.grouping === "instances") lastInstance = store.chosen ?? lastInstance;
      if (changes.grouping && changes.grouping !== state.grouping) {
        const follow = (name) => counterpart(name, changes.grouping);
        changes = { module: follow(state.module), zoom: null, ...changes };
      }
      const changed = Object.keys(changes).filter((field) => state[field] !== changes[field]);
      Object.assign(state, changes);
      if (changed.length) {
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
      store.set({ grouping, module: name, phase: null, zoom: top?.up ? top.name : null, ...more }, isPassing);
      if (show) store.showDetails();
    },
    showDetails() {},
  };

  if (groupingOf(state.module)) {
    state.grouping = groupingOf(state.module);
  } else if (store.knows(view.first_choice)) {
    Object.assign(state, { module: view.first_choice, grouping: groupingOf(view.first_choice) });
  }
  if (!Object.hasOwn(view.phase_work, state.phase)) state.phase = null;
  return store;
}
