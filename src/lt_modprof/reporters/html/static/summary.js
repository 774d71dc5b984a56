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

function budgetCard({ view: { budget, job_state } }) {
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
      h("span", { class: "name", title: part.label }, swatch(`run-${part.kind}`), oneLineName(part.label)),
      h("span", {}, h("strong", {}, part.duration), " ", h("span", { class: "muted" }, percent(part.share))),
    ),
  );
  return card(
    "budget",
    "Where the run goes",
    [
      job_state && h("span", { class: "job" }, job_state),
      h("span", { class: "muted" }, h("strong", {}, budget.duration), " of wall time", budget.part && `, in the ${budget.part}`),
    ],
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

/** The bars are drawn from the figures beside them. The recorded steps would show what those allow for. */
function stepChangeCard({ view }) {
  const scale = Math.max(...view.step_changes.flatMap((line) => [line.before_ms, line.after_ms]));
  const bar = (kind, value) => h("span", { class: "meter" }, h("i", { class: kind, style: { width: percentOf(value, scale) } }));
  const rows = view.step_changes.map(({ label, before_ms, after_ms, change, tone }) => [
    label,
    time(before_ms),
    time(after_ms),
    signedTime(change[0]),
    signedPercent(change[1]),
    verdict(tone),
    h("div", { class: "bar-pair", "aria-hidden": true }, bar("before", before_ms), bar(tone, after_ms)),
  ]);
  const columns = [
    ["Per step, ms"],
    ...["Before", "After", "Change", "%"].map((title) => [title, "number"]),
    ["Verdict"],
    ["Before, and below it after", "wide"],
  ];
  const title = `The step, as the ${view.measures[0].device} spends it`;
  const remark =
    "Means of the profiled steps. Wall, data wait and preparation are from unprofiled steps if both sides have them.";
  return card("step", title, null, scroller("Changes of the step", table(columns, rows)), h("p", { class: "remark" }, remark));
}

function adviceTitle({ outcome, is_caveat, verb, cost_ms }) {
  if (outcome) return `${signedTime(cost_ms)} ms a step`;
  if (is_caveat) return "Caution";
  if (cost_ms === null) return "Note";
  return `${capitalised(verb)} ${ms(cost_ms)} a step`;
}

function adviceItem(store, advice) {
  const { code, message, module, outcome } = advice;
  const link = store.knows(module) && moduleLink(store, module);
  return h(
    "li",
    {},
    h(
      "div",
      { class: "advice-head" },
      outcome && verdict(outcome),
      h("strong", { class: outcome && "figure" }, adviceTitle(advice)),
      code && h("span", { class: "tag" }, code),
      link,
    ),
    h("p", {}, message, outcome && "."),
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
  // Many slowdowns must not hide that something is faster, nor the other way round.
  const other = advice.find((entry) => entry.outcome !== advice[0].outcome);
  const first = advice.slice(0, FINDINGS_SHOWN);
  if (other && !first.includes(other)) first[FINDINGS_SHOWN - 1] = other;
  const rest = advice.filter((entry) => !first.includes(entry));
  // A comparison of large models can hold thousands, so the rest is built when it is asked for.
  const more = h("details", {}, h("summary", {}, `${count(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(list(rest)), { once: true });
  const content = advice.length
    ? [list(first), rest.length && more]
    : kind !== "diff" && noAdvice(store);
  const opening = store.view.verdict && h("p", { class: "opening" }, store.view.verdict);
  return card("advice", kind === "diff" ? "What changed" : "What to do", null, opening, content);
}
