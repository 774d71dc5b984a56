"""The run's budget, the user's ranges and the callbacks on the page, in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest
from builder import training_trace
from chromium import MODEL, chromium, page, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.schema import BudgetRow, CallbackRow, RangeRow
from lt_modprof.reporters.html import report_html

MARKUP = '<img src=x onerror="alert(1)">'


@pytest.fixture
def profile(tmp_path):
    budget = [("train", "", 50), ("validation", "", 30), ("callback", MARKUP, 15), ("start_up", "setup", 5)]
    ranges = [("scores", "layers.0.fc", 1, 3), ("scores", "layers.1.fc", 1, 5), (MARKUP, None, 9, 1)]
    return with_findings(
        replace(
            training_trace([MODEL] * 3, framework="lightning").load(tmp_path),
            budget=tuple(BudgetRow(kind=kind, name=name, seconds=s) for kind, name, s in budget),
            budget_steps=1000,
            ranges=tuple(
                RangeRow(name=name, module=module, calls=1, cpu_ms=cpu, cuda_ms=gpu, backward_cuda_ms=gpu / 2)
                for name, module, cpu, gpu in ranges
            ),
            callbacks=(CallbackRow(kind="callback", name=MARKUP, calls=2, cpu_ms=3, cuda_ms=1),),
        )
    )


def test_the_budget_leads_the_page_to_scale(show, profile):
    page = show(report_html(profile, "a file"))
    budget, step = (page.locator(card).bounding_box() for card in (".budget", ".step"))
    assert budget["y"] + budget["height"] <= step["y"]
    expect(page.locator(".budget .entry .name")).to_have_text(
        ["training steps", "validation", MARKUP, "setup"]
    )
    bar, part = (
        page.locator(f".budget {each}").bounding_box() for each in (".bar", ".segment.run-validation")
    )
    assert part["width"] / bar["width"] == pytest.approx(0.3, abs=0.01)
    expect(page.locator(".advice")).to_contain_text("check_val_every_n_epoch")
    expect(page.locator("img")).to_have_count(0)


def test_ranges_and_callbacks_follow_the_chosen_device(show, profile):
    page = show(report_html(profile, "a file"))
    names = page.locator(".ranges tbody td:first-child")
    expect(names).to_have_text(["scores", MARKUP])
    cells = page.locator(".ranges tbody tr").first.locator("td").all_inner_texts()
    assert cells[:6] == ["scores", "layers.N.fc", "2", "8.00", "2.00", "4.00"]
    expect(page.locator(".callbacks tbody td").first).to_have_text(MARKUP)
    page.get_by_role("button", name="CPU time").click()
    expect(names).to_have_text([MARKUP, "scores"])
    page.locator(".ranges").get_by_role("button", name="layers.N.fc").click()
    expect(page.locator(".details h2")).to_have_text("layers.N.fc")


def test_without_modules_ranges_come_before_operators(show, profile):
    ranges = tuple(replace(row, module=None) for row in profile.ranges)
    page = show(report_html(replace(profile, modules=(), operators=(), ranges=ranges), "a file"))
    assert page.locator(".ranges").bounding_box()["y"] < page.locator(".details").bounding_box()["y"]


def test_another_stage_is_named_and_has_no_backward(show, tmp_path):
    tested = training_trace([{"head": (4, 0)}] * 3, stage="test").load(tmp_path)
    tested = replace(tested, budget=(BudgetRow(kind="train", name="", seconds=5),))
    page = show(report_html(tested, "a file"))
    expect(page.locator("header").first).to_contain_text("test loop")
    expect(page.locator(".budget .entry .name")).to_have_text(["test steps"])
    expect(page.locator(".step")).not_to_contain_text("Backward")
    expect(page.locator(".head").get_by_role("button", name="Forward")).to_have_count(1)
    expect(page.locator(".head").get_by_role("button", name="Backward")).to_have_count(0)
    expect(page.locator(".step")).not_to_contain_text("Optimizer")
