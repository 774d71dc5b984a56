// The top of the page: where the run and the step go, and what to do about it.

const FINDINGS_SHOWN = 3;

/** `scale` is the time that fills the whole width, so that several bars can be compared. */
function stepBar(bar, scale = bar.total_ms) {
  const parts = bar.segments.filter((part) => part.ms > 0);
  const describe = (part) => `${part.label} ${ms(part.ms)}`;
  const segments = parts.map((part) =>
    h(
      "div",
      {
        class: `segment ${part.key}`,
        title: `${describe(part)}. ${part.hint}.`,
        style: { flexGrow: 100 * part.share },
      },
      h("span", {}, part.label),
    ),
  );
  const style = { width: percentOf(bar.total_ms, scale) };
  return h(
    "div",
    { class: "bar", role: "img", "aria-label": parts.map(describe).join(", "), style },
    segments,
  );
}

function legendEntry(store, part) {
  const content = [
    h("span", { class: "name" }, swatch(part.key), part.label),
    h("span", { class: "value" }, ms(part.ms)),
    h("span", { class: "muted" }, percent(part.share)),
  ];
  const attributes = { class: part.ms ? "entry" : "entry empty", title: part.hint, "data-part": part.key };
  if (!(part.key in store.view.phase_work)) return h("div", attributes, content);
  const onclick = () => {
    store.set({ phase: part.key });
    store.showDetails();
  };
  return h("button", { ...attributes, title: `${part.hint}. Show its operators.`, onclick }, content);
}

function budgetCard({ view: { budget } }) {
  const describe = (part) => `${part.label} ${part.duration}`;
  const segments = budget.parts.map((part) =>
    h(
      "div",
      { class: `segment run-${part.kind}`, title: describe(part), style: { flexGrow: 100 * part.share } },
      h("span", {}, part.label),
    ),
  );
  const entries = budget.parts.map((part) =>
    h(
      "div",
      { class: "entry" },
      h("span", { class: "name", title: part.label }, swatch(`run-${part.kind}`), part.label),
      h("span", {}, h("strong", {}, part.duration), " ", h("span", { class: "muted" }, percent(part.share))),
    ),
  );
  return card(
    "budget",
    "Where the run goes",
    h("span", { class: "muted" }, h("strong", {}, budget.duration), " of wall time"),
    h("div", { class: "bar", role: "img", "aria-label": budget.parts.map(describe).join(", ") }, segments),
    h("div", { class: "legend" }, entries),
  );
}

function stepCard(store) {
  const body = h("div");
  store.watch(["measure"], () => {
    const { bar, device, remarks, wall_ms } = store.measure;
    put(
      body,
      store.view.bound && h("p", { class: "bound" }, store.view.bound),
      h(
        "p",
        { class: "headline" },
        h("strong", {}, ms(wall_ms)),
        ` a profiled step, as the ${device} spends it`,
      ),
      stepBar(bar),
      h(
        "div",
        { class: "legend" },
        bar.segments.map((part) => legendEntry(store, part)),
      ),
      remarks.length && h("p", { class: "remark" }, remarks.join(" ")),
    );
  });
  return card("step", "Where the step goes", null, body);
}

function stepChangeCard({ view }) {
  const sides = [...view.measures].reverse();
  const scale = Math.max(...sides.map((side) => side.bar.total_ms));
  const bars = sides.map((side) => [
    h("span", { class: "muted" }, side.label),
    h("div", {}, stepBar(side.bar, scale)),
    h("strong", {}, ms(side.wall_ms)),
  ]);
  const rows = view.step_changes.map(({ label, before_ms, after_ms, change, tone }) => [
    [swatch(label.split(" ")[0]), label],
    time(before_ms),
    time(after_ms),
    signedTime(change[0]),
    signedPercent(change[1]),
    verdict(tone),
  ]);
  const columns = [
    ["Per step, ms"],
    ...["Before", "After", "Change", "%"].map((title) => [title, "number"]),
    ["Verdict"],
  ];
  const title = `The step, as the ${sides[0].device} spends it`;
  const remark =
    "Bars are means of the profiled steps. " +
    "Wall and data wait are from unprofiled steps if both sides have them.";
  const pair = h("div", { class: "bar-pair" }, bars);
  return card("step", title, null, pair, scroller("Changes of the step", table(columns, rows)), h("p", { class: "remark" }, remark));
}

function adviceTitle(kind, { is_caveat, verb, cost_ms }) {
  if (kind === "diff") return `${signedTime(cost_ms)} ms`;
  if (is_caveat) return "Caution";
  if (cost_ms === null) return "Note";
  return `${capitalised(verb)} ${ms(cost_ms)}`;
}

function adviceItem(store, advice) {
  const { code, message, module } = advice;
  const link = store.knows(module) && moduleLink(store, module);
  return h(
    "li",
    {},
    h(
      "div",
      { class: "advice-head" },
      h("strong", {}, adviceTitle(store.view.kind, advice)),
      code && h("span", { class: "tag" }, code),
      link,
    ),
    h("p", {}, message),
  );
}

/** With nothing to fix, the costliest modules are where to look. */
function noAdvice(store) {
  const { costliest, measures } = store.view;
  if (!costliest.length) return h("p", { class: "calm" }, "No known problem was found.");
  const rows = costliest.map(([name, cost]) => [
    moduleLink(store, name),
    h(
      "span",
      { class: "meter" },
      h("i", { class: "other", style: { width: percentOf(cost, costliest[0][1]) } }),
    ),
    h("strong", { class: "number" }, ms(cost)),
  ]);
  return [
    h("p", { class: "calm" }, `No known problem was found. The most ${measures[0].device} self time is in:`),
    h("div", { class: "costliest" }, rows),
  ];
}

function adviceCard(store) {
  const { advice, kind } = store.view;
  const list = (entries) =>
    h(
      "ol",
      {},
      entries.map((entry) => adviceItem(store, entry)),
    );
  const rest = advice.slice(FINDINGS_SHOWN);
  // A comparison of large models can hold thousands, so the rest is built when it is asked for.
  const more = h("details", {}, h("summary", {}, `${count(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(list(rest)), { once: true });
  const content = advice.length
    ? [list(advice.slice(0, FINDINGS_SHOWN)), rest.length && more]
    : kind !== "diff" && noAdvice(store);
  const opening = store.view.verdict && h("p", { class: "calm" }, store.view.verdict);
  return card("advice", kind === "diff" ? "What changed" : "What to do", null, opening, content);
}
