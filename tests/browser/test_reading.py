"""Long names, contrast, and the views of a model with many small modules."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest
from builder import training_trace
from built_windows import steady
from chromium import chromium, folder_html, names, page, pick, row, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect
from simulated import RESUMED_RUN

from lt_modprof.cli import main
from lt_modprof.profiles.schema import Finding
from lt_modprof.reporters import text
from lt_modprof.reporters.html import diff_html, report_html

LONG = "multimodal_backbone.vision_tower.cross_attention_adapter.low_rank_projection_"

# The letters of an element that no ancestor cuts off.
VISIBLE_TEXT = """element => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  let seen = "";
  for (let node; (node = walker.nextNode()); )
    for (let at = 0; at < node.length; at++) {
      range.setStart(node, at); range.setEnd(node, at + 1);
      const box = range.getBoundingClientRect();
      let isShown = true;
      for (let above = node.parentElement; above !== document.body; above = above.parentElement) {
        const edge = above.getBoundingClientRect();
        if (getComputedStyle(above).overflowX === "hidden")
          isShown &&= box.left >= edge.left - 1 && box.right <= edge.right + 1;
      }
      if (isShown) seen += node.data[at];
    }
  return seen;
}"""
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), found = [];
  for (let node; (node = walker.nextNode()); )
    for (const word of node.data.matchAll(/[A-Z]?[a-z]+/g)) {
      const range = new Range();
      range.setStart(node, word.index); range.setEnd(node, word.index + word[0].length);
      const boxes = [...range.getClientRects()].filter(box => box.width);
      if (new Set(boxes.map(box => Math.round(box.top))).size > 1) found.push(word[0]);
    }
  return found;
}"""
# By WCAG's formula: 4.5 for text, and 3 for a mark's fill or else its edge.
FAINT = """([marks, texts]) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(layers) {
    for (const colour of layers) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const linear = [...pen.getImageData(0, 0, 1, 1).data].map(x => x / 255)
      .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  }
  const behind = e => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : ["white"];
  function contrast(colour, layers) {
    const [a, b] = [luminance([...layers, colour]), luminance(layers)];
    return (Math.max(a, b) + 0.05) / (Math.min(a, b) + 0.05);
  }
  function ofMark(e) {
    const style = getComputedStyle(e), colours = [style.backgroundColor];
    if (style.outlineStyle !== "none") colours.push(style.outlineColor);
    if (style.borderTopStyle !== "none") colours.push(style.borderTopColor);
    return Math.max(...colours.map(colour => contrast(colour, behind(e.parentElement))));
  }
  const all = selector => [...document.querySelectorAll(selector)];
  const faint = [
    ...all(marks).filter(e => ofMark(e) < 3),
    ...all(texts).filter(e => contrast(getComputedStyle(e).color, behind(e)) < 4.5),
  ];
  return [all(marks).length, [...new Set(faint.map(e => `${e.tagName} ${e.getAttribute("class")}`))]];
}"""


def test_long_names_keep_their_ends_and_break_between_words(show, page, tmp_path):
    profile = training_trace([{LONG + "query": (4, 4), LONG + "value": (3, 3)}]).load(tmp_path)
    finding = Finding(code="host-sync", module=LONG + "query", cost_ms=2, message=f"See {LONG}query.")
    page.set_viewport_size({"width": 420, "height": 800})
    for findings in ((), (finding,)):
        show(report_html(replace(profile, findings=findings), "a file"))
        page.get_by_role("button", name="Self", exact=True).click()
        assert page.evaluate(BROKEN_WORDS) == []
    for ending in ("query", "value"):
        for place in (
            row(page, LONG + ending).locator(".name"),
            page.locator(".frame div", has_text=ending).first,
        ):
            seen = place.evaluate(VISIBLE_TEXT)
            assert seen.endswith(ending) and len(seen) < len(place.text_content())
    assert row(page, LONG + "query").locator(".name").evaluate(VISIBLE_TEXT).startswith("multimodal")
    expect(page.locator(".advice-head strong")).to_have_text("Saves 2.00 ms a step")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_marks_stand_out_from_what_they_lie_on(show, page, scheme):
    marks = ".segment, .swatch, .meter i, .dot, .frame foreignObject, select, input"
    for html in (
        folder_html(RESUMED_RUN),
        diff_html(steady(), steady(head=2, attn=0.5)),
    ):
        show(html).evaluate("scheme => document.documentElement.dataset.theme = scheme", scheme)
        count, faint = page.evaluate(FAINT, [marks, ".verdict, .segment span, .muted, .link, .chart span"])
        assert (count > 20, faint) == (True, [])


@pytest.fixture(scope="module")
def many_small(tmp_path_factory):
    """One large module, and 150 small ones of two types that cannot be folded."""
    model = {f"towers.{'ab'[n % 2]}.{('norm', 'gate')[n < 50]}{n}": (0.1, 0.1) for n in range(150)}
    folder = tmp_path_factory.mktemp("small")
    profile = training_trace([model | {"head": (30, 60)}]).load(folder)
    types = {"norm": "Norm", "gate": "Gate", "head": "Linear"}
    modules = [
        replace(each, type=types.get(each.name.split(".")[-1][:4], "Tower")) for each in profile.modules
    ]
    replace(profile, modules=tuple(modules)).save(folder / "small.modprof.json.gz")
    return str(folder / "small.modprof.json.gz")


def times_on(page):
    return dict(zip(names(page), map(float, page.locator(".rows .strong").all_inner_texts()), strict=True))


def times_in(report):
    table = report.partition("share\n")[2].partition("\nremainder")[0]
    rows = [line.split() for line in table.splitlines() if line.endswith("%")]
    return {cells[0]: float(cells[-2]) for cells in rows if float(cells[-2])}


@pytest.mark.parametrize(
    ("flags", "choice", "expected"),
    [
        (["--by-type"], "By type", {"Linear": 90, "Norm": 20, "Gate": 10}),
        (["--depth", "1"], "To depth 1", {"head": 90, "towers": 30}),
        (["--depth", "2"], "To depth 2", {"head": 90, "towers.a": 15, "towers.b": 15}),
    ],
)
def test_small_modules_are_summed_alike_in_the_page_and_the_text(
    show, many_small, capsys, flags, choice, expected
):
    def report(*more):
        assert main(["report", many_small, *more]) == 0
        return capsys.readouterr().out

    def check(page):
        assert {name: ms for name, ms in times_on(page).items() if ms} == expected
        expect(page.get_by_label("Rows").locator(":checked")).to_have_text(choice)

    assert "--by-type or --depth N" in " ".join(report().split())
    assert times_in(report(*flags)) == expected
    assert "more)" not in report(*flags, "--format", "markdown")
    check(show(report(*flags, "--format", "html")))
    page = show(report("--format", "html"))
    pick(page, "Rows", choice)
    check(page)
    name, ms = list(expected.items())[1]
    row(page, name).click()
    page.reload()
    check(page)
    expect(page.locator(".details h2")).to_have_text(name)
    expect(page.locator(".details tr", has_text="MmBackward0")).to_contain_text(f"{ms / 2:.2f}")
    page.locator(".costliest").get_by_role("button").last.click()  # a link leads out of the sums
    expect(page.get_by_label("Rows")).to_have_value("")


def test_a_module_outside_the_model_does_not_push_its_children_deeper(show, tmp_path):
    profile = training_trace([{"body.a": (1, 2), "body.b": (2, 2), "teacher.fc": (5, 0)}]).load(tmp_path)
    modules = [replace(each, parent=None) if each.name == "teacher" else each for each in profile.modules]
    profile = replace(profile, modules=tuple(modules))
    assert times_in(text.report(profile, grouping=1)) == {"body": 7, "teacher.fc": 5}
    page = show(report_html(profile, "a file", "body.a", grouping=1))
    assert {name: ms for name, ms in times_on(page).items() if ms} == {"body": 7, "teacher.fc": 5}
    expect(page.locator(".details h2")).to_have_text("body")
