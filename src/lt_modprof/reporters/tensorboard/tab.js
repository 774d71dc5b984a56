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

/** A labelled <select>. `options` holds [value, label]. */
function picker(label, onPick) {
  const select = h("select", { "aria-label": label, onchange: () => onPick(select.value) });
  let listed = "";
  return {
    select,
    element: h("label", {}, h("span", { class: "muted" }, label), select),
    offer(options, chosen = select.value) {
      // Rebuilding would close an open list.
      if (listed !== (listed = JSON.stringify(options)))
        put(select, options.map(([value, text]) => h("option", { value }, text)));
      if (select.value !== chosen && options.some(([value]) => value === chosen)) select.value = chosen;
    },
  };
}

/** In another run, the window nearest in step. In the same run, its first. */
function matchingWindow(windows, shown) {
  if (windows.includes(shown)) return windows[0];
  const distance = ({ step }) => (step === null || shown.step === null ? Infinity : Math.abs(step - shown.step));
  return windows.reduce((best, each) => (distance(each) <= distance(best) ? each : best));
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
  const run = picker("Run", (name) => pick({ run: name, window: FOLLOWING, base_window: FOLLOWING }));
  const shown = picker("Window", (name) => pick({ window: name }));
  const baseRun = picker("Compare with", (name) => pick({ base: name, base_window: FOLLOWING }));
  const base = picker("Its window", (name) => pick({ base_window: name }));
  const trace = picker("Trace", () => update());
  const pickers = [run, shown, baseRun, base].map((each) => each.element);
  const toolbar = h("div", { class: "toolbar", hidden: "" }, pickers, status, trace.element, download);
  const picked = {};
  let choices = {};
  let named = {}; // what is shown, by name: a link must not follow a running job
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
    writeAddress(isStep);
  }

  /** Undefined if the address names a window that is not there. */
  function chosenWindow(key, windowPicker, windows, usual, title) {
    if (isFromAddress && picked[key] === usual.name) picked[key] = FOLLOWING;
    const listed = windows.map(({ name, label }) => [name, label]).reverse();
    windowPicker.offer([[FOLLOWING, `${title} (${usual.label})`], ...listed], picked[key]);
    return picked[key] === FOLLOWING ? usual : windows.find(({ name }) => name === picked[key]);
  }

  function offerDownload({ id, traces }) {
    trace.offer(traces.map((each) => [each.id, each.label]));
    trace.element.hidden = traces.length < 2;
    download.textContent = traces.length ? "Download trace" : "No trace is stored for this window";
    download.className = traces.length ? "link" : "muted";
    if (traces.length) download.href = address("trace", { window: id, trace: trace.select.value });
    else download.removeAttribute("href");
  }

  function showProblem(title, problem) {
    put(main, message(title, h("p", { role: "alert" }, problem), h("p", {}, "Choose another above.")));
  }

  function showMissing(name, missing) {
    wanted = "";
    missing.select.selectedIndex = -1;
    showProblem("This link leads nowhere", `The log folder has no "${name}".`);
  }

  async function update(isStep = false) {
    toolbar.hidden = !runs.length;
    if (!runs.length) {
      wanted = "";
      return put(main, emptyState());
    }
    picked.run ||= runs[0].name;
    const listed = runs.map(({ name, label }) => [name, label]);
    run.offer(listed, picked.run);
    baseRun.offer([["", "Nothing"], ...listed], picked.base);
    const [ours, theirs] = [picked.run, picked.base].map((name) => runs.find((each) => each.name === name));
    base.element.hidden = !theirs;
    if (!ours) return showMissing(picked.run, run);
    const after = chosenWindow("window", shown, ours.windows, ours.windows.at(-1), "Newest");
    if (!after) return showMissing(picked.window, shown);
    if (picked.base && !theirs) return showMissing(picked.base, baseRun);
    const title = theirs === ours ? "First" : "Matching";
    const before = theirs && chosenWindow("base_window", base, theirs.windows, matchingWindow(theirs.windows, after), title);
    if (theirs && !before) return showMissing(picked.base_window, base);
    isFromAddress = false;
    offerDownload(after);
    named = { run: ours.name, window: after.name, ...(before && { base: theirs.name, base_window: before.name }) };
    writeAddress(isStep);

    const request = [before?.id, theirs?.revision, after.id, ours.revision].join();
    if (request === wanted) return;
    wanted = request;
    put(status, "Loading…");
    const reply = await (before
      ? ask("diff", { before: before.id, after: after.id })
      : ask("report", { window: after.id }));
    if (request !== wanted) return; // the reader has moved on
    put(status);
    if (reply.unreachable) wanted = "";
    if (reply.view) mount(main, reply.view, { choices, onChoice });
    else showProblem(before ? "These windows cannot be compared" : "This window cannot be shown", reply.error);
  }

  async function poll() {
    setTimeout(poll, POLL_SECONDS * 1000);
    if (isPolling || (revision && !isOnScreen())) return;
    isPolling = true;
    const reply = await ask("runs", { known: revision });
    isPolling = false;
    if (reply.error) {
      revision = "";
      if (runs.length) put(status, reply.error);
      else put(main, message("The log folder cannot be read", h("p", { role: "alert" }, reply.error)));
    } else if (reply.runs || !wanted) {
      if (!revision) put(status);
      ({ revision, runs = runs } = reply);
      update();
    } else {
      writeAddress(false); // TensorBoard drops our keys while another tab is shown
    }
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
