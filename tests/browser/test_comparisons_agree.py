"""The text, the Markdown, the page and the page without JavaScript say the same of a comparison."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import html
import re

import pytest
from built_windows import at_length, load_of, made, steady, with_lengths
from chromium import chromium, page, show  # noqa: F401
from msgspec.structs import replace

from lt_modprof.profiles.schema import Clock
from lt_modprof.regression.diff import compare
from lt_modprof.reporters import markdown, text
from lt_modprof.reporters.html import diff_html

MARKERS = {"slower": "", "faster": "Faster: ", "unclear": "Unclear: "}
STEP_MARKS = {"slower": "!", "faster": "!", "unclear": "?", "same": ""}


def on_cpu(pace=1.0, waits_ms=0.0, **factors):
    times = {name: (f * pace, b * pace) for name, (f, b) in at_length(100, **factors).items()}
    return made([times] * 3, "cpu", loads=[load_of(waits_ms)] * 3)


def unsteady(**factors):
    """One of its steps has a slower head, which may be noise."""
    return made([at_length(100, head=head, **factors) for head in (1, 1, 1.9)])


def with_step_of(profile, wall_ms, spread_ms):
    clock = Clock(steps=30, wall_ms=wall_ms, wall_spread_ms=spread_ms, batch_elements=800.0)
    return replace(profile, clock=clock)


# Before, after, the verdict, how it is headed, and the kinds of change that are named.
CASES = {
    "same": (steady, steady, "not slower", "No significant slowdown.", []),
    "slower and faster": (steady, lambda: steady(head=2, attn=0.5), "slower", "", ["slower", "faster"]),
    "unclear": (steady, unsteady, "inconclusive", "Inconclusive.", ["unclear"]),
    "a clear gain": (
        steady,
        lambda: unsteady(mlp=0.3),
        "not slower",
        "No significant",
        ["faster", "unclear"],
    ),
    "a gain in a step that may be slower": (
        lambda: with_step_of(steady(), 70, 20),
        lambda: with_step_of(steady(mlp=0.3), 90, 20),
        "inconclusive",
        "Inconclusive.",
        ["unclear", "faster"],
    ),
    "a small gain": (
        steady,
        lambda: unsteady(embed=0.1),
        "inconclusive",
        "Inconclusive.",
        ["unclear", "faster"],
    ),
    "other sizes": (
        steady,
        lambda: with_lengths(200, 200, 200),
        "inconclusive",
        "Inconclusive.",
        ["unclear"],
    ),
    "a busy CPU": (on_cpu, lambda: on_cpu(1.3, 25), "inconclusive", "Inconclusive. The machine was busy", []),
}


def in_one_line(words):
    return " ".join(words.split())


def step_rows(report):
    """Before, after and the mark, from a table of text or Markdown."""
    lines = report.replace("|", " ").replace("`", "").splitlines()
    lines.append("")
    start = next(at for at, line in enumerate(lines) if line.split()[:2] == ["step", "before"])
    found = [
        re.search(r"([\d.]+) +([\d.]+) +\S+ *([!?]?) *$", line)
        for line in lines[start : lines.index("", start)]
    ]
    return [(float(row[1]), float(row[2]), row[3]) for row in found if row]


@pytest.mark.parametrize("case", CASES)
def test_every_renderer_gives_the_same_verdict_and_figures(show, case):
    *sides, verdict, heading, kinds = CASES[case]
    before, after = (side() for side in sides)
    diff = compare(before, after)
    as_text, as_markdown, as_page = (
        text.diff_report(diff),
        markdown.diff_markdown(diff, 10),
        diff_html(before, after),
    )
    assert diff.verdict == verdict
    assert as_text.startswith(heading)
    assert as_markdown.startswith(f"### Comparison: {verdict}\n")
    (without_scripts,) = re.findall(r"<noscript>.*<pre>(.*)</pre></noscript>", as_page, re.DOTALL)
    assert html.unescape(without_scripts) == as_text

    page = show(as_page)
    for more in page.locator(".advice summary").all():
        more.click()
        page.locator(".advice details li").first.wait_for()
    opening = page.locator(".advice .opening").all_inner_texts()
    changes = page.locator(".advice li").evaluate_all(
        "all => all.map(e => [e.querySelector('.verdict').classList[1], e.querySelector('p').textContent])"
    )
    assert list(dict.fromkeys(kind for kind, _ in changes)) == kinds
    said = list(opening)
    for kind in kinds:
        sentences = [MARKERS[kind] + sentence.removesuffix(".") for each, sentence in changes if each == kind]
        said += sentences if kind == "slower" else sentences[:3]
    assert in_one_line(as_text.partition("\n\n")[0].replace("* ", "")) == " ".join(said)
    plain_markdown = in_one_line(as_markdown.replace("`", ""))
    assert [sentence for sentence in said if sentence.replace("`", "") not in plain_markdown] == []

    rows = page.locator(".step tbody tr").evaluate_all(
        """all => all.map(row => ({
          figures: [1, 2].map(at => Number(row.cells[at].textContent)),
          outcome: row.querySelector(".verdict").classList[1],
          bars: [...row.querySelectorAll(".meter i")].map(bar => bar.getBoundingClientRect().width),
        }))"""
    )
    assert rows and step_rows(as_text) == step_rows(as_markdown)
    for row, (old, new, mark) in zip(rows, step_rows(as_text), strict=True):
        assert (row["figures"], STEP_MARKS[row["outcome"]]) == (pytest.approx([old, new], abs=0.051), mark)
        assert row["bars"][1] / row["bars"][0] == pytest.approx(new / old, rel=0.01)

    def is_red(colour):
        red, green, blue = map(int, re.findall(r"\d+", colour))
        return red > 1.5 * max(green, blue)

    for item, (kind, _) in zip(page.locator(".advice li").all(), changes, strict=True):
        colours = item.locator(".advice-head > *").evaluate_all(
            "all => all.map(e => getComputedStyle(e).color)"
        )
        assert any(map(is_red, colours)) == (kind == "slower")


@pytest.mark.parametrize("head", [1, 2])
def test_markdown_does_not_fold_away_what_else_differs(head):
    before, after = (
        replace(profile, run=replace(profile.run, precision=precision))
        for profile, precision in ((steady(), "bf16"), (steady(head=head), "32"))
    )
    shown, _, folded = markdown.diff_markdown(compare(before, after), 10).partition("<details>")
    assert "The precision differs: bf16 before, 32 after." in shown
    assert "differs" not in folded
