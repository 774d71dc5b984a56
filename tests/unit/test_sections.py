"""Sections hold all that a report says, and the text and the page say the same."""

import html
import re

import pytest
from builder import training_trace
from msgspec.structs import replace

from lt_modprof import diff
from lt_modprof.profiles.schema import BudgetRow, Finding
from lt_modprof.reporters import text
from lt_modprof.reporters.html import diff_html
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.sections.blocks import Caption, Paragraph, Table
from lt_modprof.reporters.sections.diff_report import report_on_changes
from lt_modprof.reporters.sections.operator_reports import report_on_modules, report_on_operators
from lt_modprof.reporters.sections.profile_report import profile_report
from lt_modprof.reporters.sections.run_budget import RunBudget

MODEL = {"embed": (1, 2), "layers.0.fc": (2, 4), "layers.1.fc": (2, 4), "head": (4, 6)}


@pytest.fixture
def profile(tmp_path):
    return training_trace([MODEL] * 3).load(tmp_path)


def words_of(report):
    """A renderer that knows only the kinds of blocks."""
    pieces = []
    for section in report:
        assert section
        for block in section:
            if isinstance(block, Paragraph):
                pieces += [block.marker, block.text]
            elif isinstance(block, Caption):
                pieces.append(block.text)
            elif isinstance(block, RunBudget):
                pieces += block.phrases()
            else:
                assert isinstance(block, Table)
                assert {len(row) for row in block.rows} == {len(block.columns)}
                pieces += [cell for row in (block.columns, *block.rows) for cell in row]
    return " ".join(pieces).split()


def without_rules(drawn):
    return [word for word in drawn.split() if word.strip("-")]


def test_the_text_has_no_word_that_is_not_in_the_sections(profile, tmp_path):
    rows = BudgetRow(kind="train", name="", seconds=9), BudgetRow(kind="validation", name="", seconds=3)
    finding = Finding(code="host-sync", cost_ms=2, message="It waits.")
    profile = replace(profile, budget=rows, findings=(finding,))
    changes = diff(profile, training_trace([MODEL | {"head": (4, 12)}] * 3).load(tmp_path))
    for drawn, sections in [
        (text.report(profile), profile_report(profile, 10)),
        (text.module_report(profile, "layers.*", 10), report_on_modules(profile, "layers.*", 10)),
        (text.operator_report(profile, "*", 10), report_on_operators(profile, "*", 10)),
        (text.diff_report(changes), report_on_changes(changes, 10)),
    ]:
        assert without_rules(drawn) == words_of(sections)
        assert isinstance(hash(sections), int)  # frozen all the way down


def test_a_finding_without_a_gain_promises_none_on_the_page_either(profile):
    fact = Finding(code="outside-model", cost_ms=0.0, message="Setup took 9 s.")
    profile = replace(profile, findings=(fact,))
    assert "* outside-model: Setup took 9 s." in text.report(profile)
    (advice,) = report_view(profile).advice
    assert (advice.cost_ms, advice.is_caveat) == (None, False)


def test_work_without_a_launch_is_told_alike(profile):
    profile = replace(profile, totals=replace(profile.totals, no_launch_cuda_ms=1.25))
    sentence = "Not counted: 1.250 ms a step with no launch in the trace."
    assert sentence in text.report(profile)
    assert sentence in report_view(profile).measures[0].remarks


def test_an_inconclusive_comparison_says_so_without_javascript(profile):
    lossy = replace(profile, totals=replace(profile.totals, partial_steps=3.0))
    verdict = str(diff(profile, lossy)).splitlines()[0]
    assert verdict.startswith("Inconclusive.")
    (fallback,) = re.findall(r"<noscript>.*<pre>(.*)</pre>", diff_html(profile, lossy), re.DOTALL)
    assert html.unescape(fallback).startswith(verdict)
