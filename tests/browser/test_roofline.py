"""The roofline, in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

from chromium import chromium, page, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect
from recorded import trace_path

from lt_modprof import load
from lt_modprof.reporters.html import report_html


def test_modules_lie_under_their_roof_and_can_be_chosen(show):
    profile = load(trace_path("h100_vgg13"))
    page = show(report_html(profile, "a file"))
    dots = page.locator(".roofline circle")
    expect(dots).to_have_count(12)  # two of the 13 products are equal, and folded
    expect(page.locator(".roofline svg")).to_contain_text("tf32 peak")
    top = min(roof.bounding_box()["y"] for roof in page.locator(".roofline .roof").all())
    assert all(dot.bounding_box()["y"] > top for dot in dots.all())
    slow, quick = (dots.filter(has_text=f"{name}:").bounding_box() for name in ("Conv2d_1", "Conv2d_7"))
    assert slow["x"] < quick["x"] and slow["y"] > quick["y"] and slow["width"] > quick["width"]
    dots.filter(has_text="Conv2d_0:").click()
    expect(page.locator(".roofline circle.chosen")).to_contain_text("Conv2d_0")
    expect(page.locator(".details")).to_contain_text("177.6 GFLOP")

    page = show(report_html(replace(profile, run=replace(profile.run, gpu="Another")), "a file"))
    expect(page.locator(".roofline circle")).to_have_count(12)
    expect(page.locator(".roofline .roof")).to_have_count(0)
