// Line charts of a time over the run's windows. They start at zero, so that noise does not look like change.

const MOST_TICKS = 7;
const LARGE_CHANGE = 0.1;

function plot(values) {
  const highest = Math.max(...values.map((value) => value ?? 0)) || 1;
  const points = values.map((value, index) =>
    value == null ? null : [(100 * index) / (values.length - 1), 100 - (100 * value) / highest],
  );
  // A window without the module breaks the line.
  const path = points
    .map((point, index) => (point ? `${points[index - 1] ? "L" : "M"}${point}` : ""))
    .join("");
  const line = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
    svg("path", { d: path }),
  );
  return { points, line, highest };
}

function sparkline(values) {
  const measured = values.filter((value) => value != null);
  const label = `from ${ms(measured[0])} to ${ms(measured.at(-1))}`;
  return h("span", { class: "spark", role: "img", "aria-label": label, title: label }, plot(values).line);
}

/** Where the line moves most from one window to the next, if that is much. It is not tested against noise. */
function largestChange({ windows }, values) {
  const measured = [...values.keys()].filter((index) => values[index] != null);
  const changes = measured.slice(1).map((index, at) => [index, values[index] - values[measured[at]]]);
  const [index, by] = changes.reduce((most, each) => (Math.abs(each[1]) > Math.abs(most[1]) ? each : most), [0, 0]);
  const isLarge = Math.abs(by) > LARGE_CHANGE * (values[index] - by);
  return isLarge && h("p", { class: "change" }, `Largest change: ${signedTime(by)} ms at ${windows[index]}`);
}

function axisOf({ ticks, unit }, across) {
  const widest = Math.max(...ticks.map((tick) => count(tick).length));
  const every = Math.ceil((ticks.length - 1) / ((widest > 4 ? MOST_TICKS / 2 : MOST_TICKS) - 1));
  const last = ticks.length - 1;
  const shown = [...ticks.keys()].filter((index) => index === last || (index % every === 0 && last - index > every / 2));
  const labels = shown.map((index) => h("span", { style: across(index) }, count(ticks[index])));
  return [h("div", { class: "unit" }, unit), h("div", { class: "x" }, labels)];
}

function lineChart(trend, values) {
  const { windows, current, resumed_at } = trend;
  const across = (index) => ({ left: percentOf(index, values.length - 1) });
  const resumes = resumed_at.map((index, at) =>
    h("span", { class: index > values.length / 2 ? "resume late" : "resume", title: "Resumed", style: across(index - 0.5) }, !at && "resumed"),
  );
  const { points, line, highest } = plot(values);
  const describe = (index) => `${windows[index]}: ${ms(values[index])}`;
  const dots = points.map(
    (point, index) =>
      point &&
      h("i", {
        class: index === current ? "dot current" : "dot",
        title: describe(index),
        style: { left: `${point[0]}%`, top: `${point[1]}%` },
      }),
  );
  return h(
    "div",
    { class: "chart", role: "img", "aria-label": values.map((_, index) => describe(index)).join("; ") },
    h("div", { class: "y" }, h("span", {}, time(highest)), h("span", {}, "0")),
    h("div", { class: "plot" }, resumes, line, dots),
    axisOf(trend, across),
    largestChange(trend, values),
  );
}
