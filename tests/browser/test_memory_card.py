"""The page's memory card, in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest
from builder import training_trace
from chromium import MODEL, chromium, page, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect

from lt_modprof.profiles.schema import CheckpointOption, MemoryPart, MemoryPeak
from lt_modprof.reporters.html import diff_html, report_html

MIB, MARKUP = 1 << 20, '<img src=x onerror="alert(1)">'


@pytest.fixture
def bare(tmp_path):
    return training_trace([MODEL] * 3).load(tmp_path)


def with_memory(profile, saved_mib):
    """Only `layers.0.fc` holds any."""
    rows = tuple(
        replace(row, saved_bytes=saved_mib * MIB * holds, parameter_bytes=MIB * holds)
        for row in profile.modules
        for holds in ["layers.0.fc".startswith(row.name)]
    )
    parts = (MemoryPart("activations", saved_mib * MIB), MemoryPart("parameters", MIB))
    option = CheckpointOption((MARKUP,), "Layer", 2, 2 * MIB, 1.5)
    peak = MemoryPeak(
        bytes=(saved_mib + 1) * MIB, module="", phase="forward", parts=parts, checkpointing=(option,)
    )
    return replace(profile, modules=rows, memory_peak=peak)


def test_the_report(show, bare):
    expect(show(report_html(bare, "a file")).locator(".memory")).to_have_count(0)
    page = show(report_html(with_memory(bare, 3), "a file"))
    card = page.locator(".memory")
    expect(page.locator(".masthead")).to_contain_text("Peak GPU memory: 4.0 MiB")
    expect(card).to_contain_text("kept for backward3.0 MiB75")
    expect(card).to_contain_text(f"Checkpoint {MARKUP} (2 modules): the peak falls by about 2.0 MiB (50%)")
    expect(card).to_contain_text("layers.N.fc3.0 MiB1.0 MiB4.0 MiB")
    expect(page.locator("img")).to_have_count(0)
    card.get_by_role("button", name="layers.N.fc").click()
    expect(page.locator(".details")).to_contain_text("For backward3.0 MiB")


def test_the_comparison(show, bare):
    card = show(diff_html(with_memory(bare, 3), with_memory(bare, 8))).locator(".memory")
    expect(card).to_contain_text("(all)peak4.0 MiB9.0 MiB+5.0 MiB")
    expect(card).to_contain_text("layers.N.fcfor backward3.0 MiB8.0 MiB+5.0 MiB")
