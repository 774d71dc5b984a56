// The tab's pickers around the shared page. It is served after the page's scripts, in the same scope.

const POLL_SECONDS = 3;
const FOLLOWING = ""; // the newest window, or the other run's that matches it
const PICKED = ["run", "window", "base", "base_window"]; // the address's keys beside the page's own

function address(route, query) {
  // Relative to this script, so that --path_prefix needs no handling.
  return new URL(`${route}?${new URLSearchParams(query)}`, import.meta.url);
}

async function ask(route, query) {
  try {
    return await (await fetch(address(route, query))).json();
  } catch {
    return { error: "TensorBoard does not answer.", unreachable: true };
  }
}

/** TensorBoard keeps the frames of the other tabs alive, and only hides them. */
function isOnScreen() {
  return !document.hidden && window.frameElement?.checkVisibility?.({ visibilityProperty: true }) !== false;
}

function message(title, ...content) {
  return h("section", { class: "card message" }, h("h1", {}, title), content);
}

function emptyState() {
  const code = "from lt_modprof import ModuleProfiler\n\ntrainer = Trainer(callbacks=[ModuleProfiler()])";
  return message(
    "No module profiles yet",
    h("p", {}, "Add the callback to your Lightning trainer, or wrap any other loop in lt_modprof.profile():"),
    h("pre", {}, code),
    h("p", {}, "Profiles are saved in the logger's run folder, which must be inside TensorBoard's --logdir."),
    h("p", {}, "The first one appears here by itself, a few steps into training."),
  );
}

/** A labelled <select>. `options` holds [value, label, whether it cannot be read]. */
function picker(label, onPick) {
  const select = h("select", { "aria-label": label, onchange: () => onPick(select.value) });
  const option = ([value, text]) => h("option", { value }, text);
  let listed = "";
  return {
    select,
    element: h("label", {}, h("span", { class: "muted" }, label), select),
    offer(options, chosen = select.value) {
      // Rebuilding would close an open list.
      if (listed !== (listed = JSON.stringify(options))) {
        const apart = options.filter((each) => each[2]).map(option);
        const group = apart.length && h("optgroup", { label: "Cannot be read" }, apart);
        put(select, options.filter((each) => !each[2]).map(option), group);
      }
      if (select.value !== chosen && options.some(([value]) => value === chosen)) select.value = chosen;
    },
  };
}

const isReadable = (window) => !window.problem;
const hasReadable = (run) => run.windows.some(isReadable);
const windowOptions = (run) => run.windows.map(({ id, label, problem }) => [id, label, Boolean(problem)]).reverse();

/** Those that pass, or all if none does. */
function preferring(items, test) {
  return items.some(test) ? items.filter(test) : items;
}

/** In another run, the window nearest in step. In the same run, its first. */
function matchingWindow(run, shown) {
  const windows = preferring(preferring(run.windows, isReadable), (each) => !each.is_capture);
  if (run.windows.includes(shown)) return windows[0];
  const distance = ({ step }) => (step === null || shown.step === null ? Infinity : Math.abs(step - shown.step));
  return windows.reduce((best, each) => (distance(each) <= distance(best) ? each : best));
}

/** A link names a window by its own folder, which stays the same whatever its run comes to include. */
function findNamed(runs, folder, name) {
  const isNamed = (window) => window.folder === folder && (name === FOLLOWING || window.name === name);
  const run = runs.find((each) => each.windows.some(isNamed)) ?? runs.find((each) => each.name === folder);
  return [run, name === FOLLOWING ? undefined : run?.windows.find(isNamed)];
}

function unreadableList(runs) {
  const lines = runs.flatMap((run) => run.windows.filter((each) => each.problem).map((each) => h("p", {}, each.problem)));
  return lines.length && [h("summary", {}, `${count(lines.length)} unreadable`), lines];
}

/** TensorBoard's own address, unless a frame of another origin is in the way. */
function hostAddress() {
  try {
    return window.parent.location.href && addressOf(window.parent, "modprof.");
  } catch {
    return addressOf(window);
  }
}

export function render() {
  const main = h("main");
  const status = h("span", { class: "muted status", role: "status" });
  const download = h("a", { class: "link", download: "" }, "Download trace");
  const link = hostAddress();
  const pick = (changes) => {
    Object.assign(picked, changes);
    update(true);
  };
  const pickWindow = (runKey, windowKey, id) => {
    const { folder, name } = runs.flatMap((each) => each.windows).find((each) => each.id === id);
    pick({ [runKey]: folder, [windowKey]: name });
  };
  const run = picker("Run", (name) => pick({ run: name, window: FOLLOWING, base_window: FOLLOWING }));
  const shown = picker("Window", (id) => pickWindow("run", "window", id));
  const follow = h("input", {
    type: "checkbox",
    onchange: () => pick({ run: named.run ?? picked.run, window: follow.checked ? FOLLOWING : named.window }),
  });
  const baseRun = picker("Compare with", (name) => pick({ base: name, base_window: FOLLOWING }));
  const base = picker("Its window", (id) => (id ? pickWindow("base", "base_window", id) : pick({ base_window: FOLLOWING })));
  const trace = picker("Trace", () => offerDownload());
  const jobLine = h("span", { class: "job", hidden: "" });
  const unreadable = h("details", { class: "unreadable muted" });
  const history = h("a", { class: "link", href: address("history", {}), target: "_blank", title: "Of all runs" }, "History");
  const toolbar = h(
    "div",
    { class: "toolbar", hidden: "" },
    [run.element, shown.element, h("label", {}, follow, "Follow the newest"), baseRun.element, base.element],
    [h("span", { class: "news" }, status, jobLine), unreadable, history, h("span", { class: "trace" }, download, trace.select)],
  );
  const picked = {};
  let choices = {};
  let named = {}; // what is shown, by name: a link must not follow a running job
  let shownWindow = null;
  let job = {}; // what the shown run is doing, and the window that this was asked for
  let isFromAddress = false;
  let runs = [];
  let revision = "";
  let wanted = "";
  let isPolling = false;

  function takeAddress(given) {
    for (const key of PICKED) picked[key] = given[key] ?? "";
    choices = Object.fromEntries(Object.entries(given).filter(([key]) => !PICKED.includes(key)));
    isFromAddress = true;
    wanted = "";
  }

  function writeAddress(isStep) {
    if (isOnScreen()) link.write({ ...named, ...choices }, isStep);
  }

  function onChoice(latest, isStep) {
    choices = latest;
    offerDownload();
    writeAddress(isStep);
  }

  /** Of the rank that the page shows. For the mean of all ranks, the reader chooses one. */
  function offerDownload() {
    const { id, traces } = shownWindow;
    const rank = main.querySelector('[data-focus="rank"]') && choices.rank;
    const isOfRank = rank && traces.every((each) => each.rank !== null);
    const offered = isOfRank ? traces.filter((each) => String(each.rank) === rank) : traces;
    trace.offer(offered.map((each) => [each.id, each.label]));
    trace.select.hidden = offered.length < 2;
    download.textContent = offered.length ? "Download trace" : `No trace is stored for ${isOfRank ? `rank ${rank}` : "this window"}`;
    download.className = offered.length ? "link" : "muted";
    if (offered.length) download.href = address("trace", { window: id, trace: trace.select.value });
    else download.removeAttribute("href");
  }

  async function askForJob(window) {
    const reply = await ask("job", { window });
    if (job.window !== window) return;
    job = { ...reply, window };
    jobLine.hidden = !job.text;
    jobLine.className = `job ${job.state}`;
    jobLine.title = job.text ?? "";
    put(jobLine, job.text);
  }

  function showProblem(title, problem) {
    put(main, message(title, h("p", { role: "alert" }, problem), h("p", {}, "Choose another above.")));
  }

  function showMissing(name, missing) {
    wanted = "";
    missing.select.selectedIndex = -1;
    download.hidden = trace.select.hidden = true;
    showProblem("This link leads nowhere", `The log folder has no "${name}".`);
  }

  async function update(isStep = false) {
    toolbar.hidden = !runs.length;
    if (!runs.length) {
      wanted = "";
      return put(main, emptyState());
    }
    const listed = runs.map((each) => [each.name, each.label, !hasReadable(each)]);
    const landing = preferring(runs, hasReadable)[0].name;
    const [ours, pinned] = findNamed(runs, picked.run || landing, picked.window);
    const [theirs, pinnedBase] = picked.base ? findNamed(runs, picked.base, picked.base_window) : [];
    run.offer(listed, ours?.name);
    baseRun.offer([["", "Nothing"], ...listed], theirs?.name ?? "");
    base.element.hidden = !theirs;
    history.hidden = runs.filter(hasReadable).length < 2;
    follow.checked = picked.window === FOLLOWING;
    if (!ours) return showMissing(picked.run, run);
    const newest = preferring(ours.windows, isReadable).at(-1);
    const after = follow.checked ? newest : pinned;
    shown.offer(windowOptions(ours), after?.id);
    if (!after) return showMissing(picked.window, shown);
    if (picked.base && !theirs) return showMissing(picked.base, baseRun);
    const matching = theirs && matchingWindow(theirs, after);
    const before = picked.base_window === FOLLOWING ? matching : pinnedBase;
    if (theirs) {
      const usual = [FOLLOWING, `${theirs === ours ? "First" : "Matching"} (${matching.label})`];
      base.offer([usual, ...windowOptions(theirs)], pinnedBase?.id ?? FOLLOWING);
      if (!before) return showMissing(picked.base_window, base);
    }
    shownWindow = after;
    download.hidden = false;
    offerDownload();
    named = { run: after.folder, window: after.name, ...(before && { base: before.folder, base_window: before.name }) };
    writeAddress(isStep);
    if (job.window !== newest.id) {
      job = { window: newest.id };
      await askForJob(newest.id);
      return update();
    }

    // What the job has said since is about its latest steps, and not about an earlier window's.
    const jobRevision = after === newest && !before ? job.revision : undefined;
    const request = [before?.id, theirs?.revision, after.id, ours.revision, jobRevision].join();
    if (request === wanted) return;
    wanted = request;
    put(status, "Loading…");
    const reply = await (before
      ? ask("diff", { before: before.id, after: after.id })
      : ask("report", { window: after.id, with_job: jobRevision ?? "" }));
    if (request !== wanted) return; // the reader has moved on
    put(status);
    if (reply.unreachable) wanted = "";
    if (reply.view) {
      picked.run ||= ours.name; // other jobs' windows must not take the reader away from it
      mount(main, reply.view, { choices, onChoice, isFromAddress });
      isFromAddress = false;
      return offerDownload();
    }
    // The list now knows of the failure, and may lead to another window.
    if (!reply.unreachable) await refresh();
    if (request === wanted || reply.unreachable)
      showProblem(before ? "These windows cannot be compared" : "This window cannot be shown", reply.error);
  }

  async function refresh() {
    const known = job.revision;
    const [reply] = await Promise.all([ask("runs", { known: revision }), job.window && askForJob(job.window)]);
    if (reply.error) {
      revision = "";
      if (runs.length) put(status, reply.error);
      else put(main, message("The log folder cannot be read", h("p", { role: "alert" }, reply.error)));
    } else if (reply.runs || !wanted || job.revision !== known) {
      if (!revision) put(status);
      ({ revision, runs = runs } = reply);
      put(unreadable, unreadableList(runs));
      unreadable.hidden = !unreadable.firstChild;
      update();
    } else {
      writeAddress(false); // TensorBoard drops our keys while another tab is shown
    }
  }

  async function poll() {
    setTimeout(poll, POLL_SECONDS * 1000);
    if (isPolling || (revision && !isOnScreen())) return;
    isPolling = true;
    await refresh();
    isPolling = false;
  }

  takeAddress(link.read());
  link.watch((given) => {
    if (!given.run) return; // another tab's address
    takeAddress(given);
    update();
  });
  document.documentElement.lang = "en";
  document.head.append(h("style", {}, STYLE));
  document.body.append(toolbar, put(main, h("p", { class: "muted" }, "Looking for profiles…")));
  poll();
}
