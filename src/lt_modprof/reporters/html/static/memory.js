// What the peak consists of, who holds the memory, and what to checkpoint. In a comparison, what changed.

function memoryCard(store) {
  const { peak, parts, advice, columns, rows, remark } = store.view.memory;
  const partRows = parts.map(([name, size, share]) => [
    name,
    size,
    percent(share),
    h("span", { class: "meter" }, h("i", { class: "other", style: { width: percentOf(share, 1) } })),
  ]);
  const partColumns = [["At the peak"], ["Size", "number strong"], ["Share", "number"], ["", "wide"]];
  const heads = columns.map((title) => [capitalised(title), "number"]);
  const moduleRows = rows.map(([name, cells]) => [name === null ? "(all)" : moduleLink(store, name), ...cells]);
  return card(
    "memory",
    "Memory",
    null,
    peak && h("p", {}, peak),
    parts.length && scroller("Parts of the peak", table(partColumns, partRows)),
    advice.map((sentence) => h("p", {}, sentence)),
    rows.length && [
      scroller("Memory by module", table([["Module"], ...heads], moduleRows)),
      h("p", { class: "remark" }, remark),
    ],
  );
}
