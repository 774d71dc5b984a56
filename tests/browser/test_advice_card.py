"""What heads each finding on the page, in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

from builder import training_trace
from chromium import MODEL, chromium, page, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect

from lt_modprof.profiles.schema import Finding
from lt_modprof.reporters.html import report_html


def test_only_a_finding_with_a_gain_promises_one(tmp_path, page, show):
    findings = (
        Finding(code="host-sync", cost_ms=2.5, message="It waits."),
        Finding(code="outside-model", cost_ms=0.0, message="Setup took 9 s."),
        Finding(code="cold-step", cost_ms=0.0, message="The first step is slow."),
    )
    profile = replace(training_trace([MODEL] * 3).load(tmp_path), findings=findings)
    show(report_html(profile, "trace.json"))
    expect(page.locator(".advice-head strong")).to_have_text(["Saves 2.50 ms a step", "Note", "Caution"])
