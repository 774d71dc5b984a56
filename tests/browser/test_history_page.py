"""The page of a history, with JavaScript turned off."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

from built_runs import noisy_window, printed, save_run
from chromium import chromium, watch  # noqa: F401
from playwright.sync_api import expect

NAME = "<img src=x onerror=alert(1)>"


def test_each_change_in_a_chart_links_to_its_comparison(chromium, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    for run in range(14):
        window = noisy_window(
            run, head=1.5 if run >= 4 else 1, attn=0.6 if run >= 9 else 1, run={"gpu": NAME}
        )
        save_run(tmp_path / "runs" / f"{NAME}{run}", run, window)
    html = printed(capsys, "history", tmp_path / "runs", "--format", "html")
    assert "<script" not in html and str(tmp_path) not in html
    (path := tmp_path / "history.html").write_text(html, encoding="utf-8")
    with chromium.new_context(java_script_enabled=False, viewport={"width": 1000, "height": 500}) as context:
        page = context.new_page()
        problems = watch(page)
        page.goto(path.as_uri())
        expect(page.locator("#verdict li")).to_have_count(2)
        expect(page.locator("h2").first).to_contain_text(NAME)
        expect(page.locator("img")).to_have_count(0)
        chart = page.locator("figure").filter(has=page.locator("figcaption", has_text="layers.N.attn"))
        dots = [dot.bounding_box() for dot in chart.locator(".run").all()]
        mark = chart.locator("a.faster circle")
        assert len(dots) == 14 and dots[9]["y"] > dots[8]["y"] + 20
        assert dots[8]["x"] < mark.bounding_box()["x"] < dots[9]["x"]
        expect(page.locator("#change-2")).not_to_be_in_viewport()
        chart.locator("a.faster").click()
        expect(page.locator("#change-2")).to_be_in_viewport()
        expect(page.locator("#change-2 tr").nth(1)).to_contain_text("layers.N.attn")
    assert not problems
