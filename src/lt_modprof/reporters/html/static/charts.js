// Line charts of a time over the run's windows. They start at zero, so that noise does not look like change.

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

function lineChart({ windows, current }, values) {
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
    h("div", { class: "plot" }, line, dots),
    h("div", { class: "x" }, h("span", {}, windows[0]), h("span", {}, windows.at(-1))),
  );
}
