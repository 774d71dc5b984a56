// How near each module comes to what the GPU can do. Both axes are logarithmic.

const ROOFLINE = { width: 560, height: 320, left: 78, right: 24, top: 14, bottom: 42 };

/** Whole decades around the values, and where a value lies between `from` and `to`. */
function logScale(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values)) - 0.05);
  const high = Math.ceil(Math.log10(Math.max(...values)) + 0.05);
  const every = Math.ceil((high - low) / 8);
  const ticks = [];
  for (let power = low; power <= high; power += every) ticks.push(10 ** power);
  const at = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  return { at, ticks, least: 10 ** low, most: 10 ** high };
}

function rooflineChart(store, points) {
  const { roofs, bytes_per_second: bandwidth } = store.view.roofline;
  const { width, height, left, right, top, bottom } = ROOFLINE;
  const peaks = Object.entries(roofs);
  const ridges = peaks.map(([, peak]) => peak / bandwidth);
  const x = logScale([...points.map((point) => point.flops_per_byte), ...ridges], left, width - right);
  const rates = [...points.map((point) => point.flops_per_second), ...peaks.map(([, peak]) => peak)];
  const y = logScale(rates, height - bottom, top);
  const text = (content, across, down, anchor) => svg("text", { x: across, y: down, "text-anchor": anchor }, content);
  const grid = (path) => svg("path", { class: "grid", d: path });
  const roofLines = peaks.map(([dtype, peak]) => {
    const start = Math.max(x.least, y.least / bandwidth);
    const path = `M${x.at(start)},${y.at(start * bandwidth)}L${x.at(peak / bandwidth)},${y.at(peak)}H${width - right}`;
    return [svg("path", { class: "roof", d: path }), text(`${dtype} peak`, width - right, y.at(peak) - 4, "end")];
  });
  const longest = Math.max(...points.map((point) => point.ms));
  const dots = points.map((point) =>
    svg(
      "circle",
      {
        cx: x.at(point.flops_per_byte),
        cy: y.at(point.flops_per_second),
        r: 3 + 8 * Math.sqrt(point.ms / longest),
        onclick: () => store.goTo(point.name),
      },
      svg("title", {}, `${point.name || "(root)"}: ${flops(point.flops_per_second)}/s in ${ms(point.ms)}`),
    ),
  );
  store.watch(["module"], () =>
    dots.forEach((dot, index) => dot.classList.toggle("chosen", points[index].name === store.state.module)),
  );
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline of the modules in the table" },
    x.ticks.map((tick) => [
      grid(`M${x.at(tick)},${top}V${height - bottom}`),
      text(String(Number(tick.toPrecision(1))), x.at(tick), height - bottom + 15, "middle"),
    ]),
    y.ticks.map((tick) => [
      grid(`M${left},${y.at(tick)}H${width - right}`),
      text(`${flops(tick).replace(".0", "")}/s`, left - 5, y.at(tick) + 4, "end"),
    ]),
    text("FLOPs for each byte moved", (left + width) / 2, height - 5, "middle"),
    roofLines,
    dots,
  );
}

function rooflineCard(store) {
  const { points, roofs, remarks } = store.view.roofline;
  const plotted = points.filter((point) => point.flops_per_second);
  const rows = points.map((point) => [
    moduleLink(store, point.name),
    point.dtype,
    time(point.ms),
    point.flops_per_second ? `${flops(point.flops_per_second)}/s` : UNMEASURED,
    `~${bytes(point.moved_bytes)}`,
    point.bound ?? UNMEASURED,
    percent(point.share_of_peak) || UNMEASURED,
  ]);
  const columns = [["Module"], ["dtype"], ["ms", "number"], ["Rate", "number"], ["Moved", "number"], ["Bound"], ["Of peak", "number strong"]];
  const reading =
    "Each module's own operators with a known formula. A larger dot took longer." +
    (Object.keys(roofs).length ? " Under the slope, memory bounds a module. Under the flat part, compute does." : "");
  return card(
    "roofline",
    "Efficiency",
    null,
    points.length && h("div", { class: "beside" }, plotted.length && rooflineChart(store, plotted), scroller("Efficiency by module", table(columns, rows))),
    h("p", { class: "remark" }, [...remarks, points.length ? reading : ""].join(" ")),
  );
}
