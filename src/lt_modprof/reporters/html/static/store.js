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

/** `earlier` is the state of the view that this one replaces. Modules are kept by name, so it still applies. */
function createStore(view, earlier = {}) {
  const trees = { folded: linkTree(view.folded) };
  if (view.instances) trees.instances = linkTree(view.instances);
  const watchers = [];
  const state = {
    grouping: "folded",
    scope: "total",
    search: "",
    sort: null,
    opened: new Map(),
    scrollTop: 0,
    zoom: null,
    module: undefined,
    phase: null,
    ...earlier,
  };
  if (!view.measures.some((each) => each.key === state.measure)) state.measure = view.measures[0].key;
  if (!trees[state.grouping]) state.grouping = "folded";

  /** The tree to show a module in: the present one if it can. */
  const groupingOf = (name) =>
    [state.grouping, ...Object.keys(trees)].find((key) => trees[key].byName.has(name));

  /** The same module in the other tree: an instance's group, or a group's first instance. */
  function counterpart(name, grouping) {
    if (trees[grouping].byName.has(name)) return name;
    if (grouping === "folded") return trees.instances?.byName.get(name)?.group;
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
    set(changes) {
      if (changes.grouping && changes.grouping !== state.grouping) {
        const follow = (name) => counterpart(name, changes.grouping);
        changes = { module: follow(state.module), zoom: null, ...changes };
      }
      const changed = Object.keys(changes).filter((field) => state[field] !== changes[field]);
      Object.assign(state, changes);
      for (const [fields, draw] of watchers)
        if (fields.some((field) => changed.includes(field))) draw(changed);
    },
    choose(name, { show = false, ...more } = {}) {
      store.set({ grouping: groupingOf(name), module: name, phase: null, ...more });
      if (show) store.showDetails();
    },
    showDetails() {},
  };

  if (groupingOf(state.module)) {
    state.grouping = groupingOf(state.module);
  } else if (store.knows(view.first_choice)) {
    Object.assign(state, { module: view.first_choice, grouping: groupingOf(view.first_choice) });
  }
  if (!(state.phase in view.phase_work)) state.phase = null;
  return store;
}
