// The tab's pickers around the shared page. It is served after the page's scripts, in the same scope.

const POLL_SECONDS = 3;
const NEWEST = "newest";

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

/** A labelled <select> that keeps its choice when its options change. */
function picker(label, onchange) {
  const select = h("select", { "aria-label": label, onchange });
  let listed = "";
  return {
    select,
    element: h("label", {}, h("span", { class: "muted" }, label), select),
    offer(options) {
      const listing = JSON.stringify(options.map(({ id, label }) => [id, label]));
      if (listing === listed) return; // rebuilding would close an open list
      listed = listing;
      const before = select.value;
      put(
        select,
        options.map(({ id, label }) => h("option", { value: id }, label)),
      );
      if (options.some(({ id }) => id === before)) select.value = before;
    },
  };
}

export function render() {
  const main = h("main");
  const status = h("span", { class: "muted status", role: "status" });
  const download = h("a", { class: "link", download: "" }, "Download trace");
  const [run, shown, baseRun, base, trace] = ["Run", "Window", "Compare with", "Its window", "Trace"].map(
    (label) => picker(label, update),
  );
  const pickers = [run, shown, baseRun, base].map((each) => each.element);
  const toolbar = h("div", { class: "toolbar", hidden: "" }, pickers, status, trace.element, download);
  const states = {};
  let runs = [];
  let revision = "";
  let wanted = "";
  let isPolling = false;

  function chosenWindow(runPicker, windowPicker, newestFirst) {
    const found = runs.find(({ id }) => id === runPicker.select.value);
    if (!found) return {};
    const newest = found.windows.at(-1);
    const follow = { id: NEWEST, label: `Newest (${newest.label})` };
    windowPicker.offer(newestFirst ? [follow, ...[...found.windows].reverse()] : found.windows);
    return {
      ...(found.windows.find(({ id }) => id === windowPicker.select.value) ?? newest),
      revision: found.revision,
    };
  }

  function offerDownload({ id, traces }) {
    trace.offer(traces);
    trace.element.hidden = traces.length < 2;
    download.textContent = traces.length ? "Download trace" : "Trace not kept";
    download.className = traces.length ? "link" : "muted";
    if (traces.length) download.href = address("trace", { window: id, trace: trace.select.value });
    else download.removeAttribute("href");
  }

  async function update() {
    toolbar.hidden = !runs.length;
    if (!runs.length) {
      wanted = "";
      return put(main, emptyState());
    }
    run.offer(runs);
    baseRun.offer([{ id: "", label: "Nothing" }, ...runs]);
    const after = chosenWindow(run, shown, true);
    const before = chosenWindow(baseRun, base, false);
    base.element.hidden = !before.id;
    offerDownload(after);

    const request = [before.id, before.revision, after.id, after.revision].join();
    if (request === wanted) return;
    wanted = request;
    put(status, "Loading…");
    const reply = await (before.id
      ? ask("diff", { before: before.id, after: after.id })
      : ask("report", { window: after.id }));
    if (request !== wanted) return; // the reader has moved on
    put(status);
    if (reply.unreachable) wanted = "";
    if (reply.view) {
      states[reply.view.kind] = mount(main, reply.view, states[reply.view.kind]);
    } else {
      const title = before.id ? "These windows cannot be compared" : "This window cannot be shown";
      put(
        main,
        message(title, h("p", { role: "alert" }, reply.error), h("p", {}, "Choose another window above.")),
      );
    }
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
    }
  }

  document.documentElement.lang = "en";
  document.head.append(h("style", {}, STYLE));
  document.body.append(toolbar, put(main, h("p", { class: "muted" }, "Looking for profiles…")));
  poll();
}
