"""The page's address, its scopes, its ranks and narrow screens, in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest
from builder import training_trace
from chromium import MODEL, chromium, folder_html, names, page, row, save_window, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect
from recorded import recorded_profile

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.profiles.schema import BudgetRow, Clock, Part
from lt_modprof.reporters.html import diff_html, report_html


@pytest.fixture
def profile(tmp_path):
    return training_trace([MODEL] * 3).load(tmp_path)


@pytest.fixture
def run_command(show, tmp_path):
    def run(*arguments):
        assert main([*map(str, arguments), "--format", "html", "-o", str(tmp_path / "out.html")]) == 0
        return show((tmp_path / "out.html").read_text(encoding="utf-8"))

    return run


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def frame(page, label):
    return page.locator(".canvas").get_by_role("treeitem", name=label).first


def test_a_link_and_back_return_to_the_same_view(show, profile):
    page = show(report_html(profile, "a file"))
    title = page.locator(".details h2")
    button(page, "Each instance").click()
    frame(page, "layers (Layer)").click()
    row(page, "layers.1.fc").click()
    button(page, "CPU time").click()
    page.get_by_role("searchbox").press_sequentially("1.f&")
    page.keyboard.press("Backspace")
    page.reload()
    expect(title).to_have_text("layers.1.fc")
    expect(page.locator(".trail strong")).to_have_text("layers")
    expect(page.locator(".headline")).to_contain_text("CPU")
    assert names(page) == ["layers.1.fc"]

    page.go_back()  # the whole search is one step
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.go_back()
    expect(page.locator(".headline")).to_contain_text("GPU")
    page.go_back()
    expect(title).to_have_text("layers")
    page.go_forward()
    expect(title).to_have_text("layers.1.fc")


def test_an_edited_address_breaks_nothing(show, profile):
    page = show(report_html(profile, "a file"))
    fields = ["rank", "measure", "grouping", "scope", "module", "phase", "zoom", "sort"]
    page.goto(f"{page.url}#" + "&".join(f"{field}=constructor" for field in fields) + "&search=&%=%")
    page.reload()
    expect(page.locator(".details h2")).to_have_text("layers.N.fc")
    assert len(names(page)) == 6


def test_it_opens_on_the_module_and_names_its_files(run_command, tmp_path):
    old, new = (save_window(tmp_path / name, 1) for name in ("old", "new"))
    page = run_command("report", tmp_path / "new", "--module", "layers.1.*")
    expect(page.locator(".details h2")).to_have_text("layers.1.fc")
    expect(page.locator(".sources")).to_have_text(f"{tmp_path / 'new'}: {new.parent.name}/{new.name}")
    sources = run_command("diff", old, tmp_path / "new").locator(".sources > *")
    expect(sources).to_contain_text([f"Before: {old}", f"After: {tmp_path / 'new'}"])


def test_a_verdict_is_for_the_figure_beside_it(show, tmp_path):
    before, after = (
        training_trace([{"block": own, "block.fc": child}] * 3).load(tmp_path)
        for own, child in [((4, 4), (5, 5)), ((1, 1), (12, 13))]
    )
    page = show(diff_html(before, after))
    expect(row(page, "block")).to_contain_text("+50%△ slower inside")
    button(page, "Self").click()
    expect(row(page, "block")).to_contain_text("−75%▼ faster")  # noqa: RUF001
    row(page, "block").click()
    expect(page.locator(".details dd")).to_contain_text(["slower inside", "faster"])


def test_a_parents_details_have_one_scope(show, profile):
    page = show(report_html(profile, "a file"))
    row(page, "layers").click()
    expect(page.locator(".details dl")).to_contain_text("Kernels4")
    button(page, "Self").click()
    expect(page.locator(".details dl")).to_contain_text("Parameters, with children1Kernels0")


def test_backward_says_when_it_holds_recompute(show):
    page = show(report_html(profile := recorded_profile("mi300_resnet_ckpt"), "a file"))
    expect(page.locator("[data-part=backward] .name")).to_have_text("Backward + recompute")
    expect(show(diff_html(profile, profile)).locator(".step table")).to_contain_text("backward + recompute")


def test_the_trend_tells_profiled_from_unprofiled_steps(run_command, tmp_path):
    for epoch in range(2):
        saved = save_window(tmp_path / "run", epoch)
        replace(load(saved), clock=Clock(steps=9, wall_ms=20)).save(saved)
    captions = run_command("report", tmp_path / "run").locator(".trend figcaption")
    expect(captions).to_contain_text(["Unprofiled step20.00 → 20.00", "Profiled step26.00 → 26.00"])


def test_the_slow_rank_is_marked_and_can_be_chosen(run_command, tmp_path):
    for rank in range(2):
        model = MODEL | {"head": (4 + 8 * rank, 6)}
        save_window(tmp_path / "run", 0, model, rank, world_size=2, communication=12 - 11 * rank)
    page = run_command("report", tmp_path / "run")
    expect(page.locator(".ranks tbody td:first-child")).to_have_text(["0", "1 ▲ slowest"])
    waiting, slow = (bar.bounding_box()["width"] for bar in page.locator(".ranks .bar").all())
    assert waiting / slow == pytest.approx(26 / 34, abs=0.01)
    row(page, "head").click()
    expect(row(page, "head")).to_contain_text("14.00")
    page.get_by_label("Rank", exact=True).select_option(label="Rank 1 (slowest)")
    expect(row(page, "head")).to_contain_text("18.00")
    page.reload()
    expect(page.locator(".details h2")).to_have_text("head")
    expect(row(page, "head")).to_contain_text("18.00")
    page.go_back()
    expect(row(page, "head")).to_contain_text("14.00")


def test_traces_without_modules(show, profile):
    def bare(factor):
        rows = [
            replace(each, module=None, cuda_ms=each.cuda_ms * (factor if each.phase == "backward" else 1))
            for each in profile.operators
        ]
        return replace(profile, modules=(), operators=tuple(rows))

    changes = show(diff_html(bare(1), bare(2))).locator(".details tbody tr")
    expect(changes.first).to_have_text("MmBackward0backward16.0032.00+16.00")
    page = show(report_html(bare(1), "a file"))
    page.locator("[data-part=forward]").click()
    button(page, "Back to the whole step").click()
    expect(page.locator(".details h2")).to_have_text("Operators of the step")


def test_instances_are_found_remembered_and_shown(show, profile):
    page = show(report_html(profile, "a file"))
    page.get_by_role("searchbox").fill("layers.1")
    assert names(page) == ["layers.N", "layers.N.fc"]
    page.get_by_role("searchbox").fill("")
    button(page, "Each instance").click()
    row(page, "layers.1.fc").click()
    button(page, "Folded").click()
    button(page, "Each instance").click()
    expect(page.locator(".details h2")).to_have_text("layers.1.fc")

    frame(page, "layers.1 (Layer)").click()
    row(page, "layers.0.fc").click()
    expect(page.locator(".trail strong")).to_have_text("layers")
    row(page, "head").click()
    expect(frame(page, "head (Layer)")).to_have_attribute("aria-selected", "true")


def test_kernel_names_show_where_they_differ(show, profile):
    kernels = tuple(
        Part(f"void elementwise<{'x' * 400}, {word}, {'y' * 400}>", 1, 1) for word in ("Add", "Mul")
    )
    page = show(
        report_html(
            replace(profile, operators=tuple(replace(each, kernels=kernels) for each in profile.operators)),
            "",
        )
    )
    shown = page.locator(".details code", has_text="void elementwise").all_inner_texts()
    assert ["Add" in shown[0], "Mul" in shown[1], max(map(len, shown)) < 120] == [True] * 3


@pytest.mark.parametrize("width", [700, 390])
def test_a_narrow_screen_cuts_nothing_off(show, page, tmp_path, width):
    budget = (
        BudgetRow(kind="train", name="", seconds=9),
        BudgetRow(kind="callback", name="Averaging", seconds=3),
    )
    profile = replace(recorded_profile("h100_vgg13"), budget=budget)
    for rank in range(2):
        for epoch in range(2):
            save_window(tmp_path / "run", epoch, MODEL, rank, world_size=2)
    page.set_viewport_size({"width": width, "height": 800})
    for html in (
        report_html(profile, "a file"),
        diff_html(profile, profile),
        folder_html(tmp_path / "run"),
    ):
        show(html)
        assert page.locator("html").evaluate("e => e.scrollWidth === e.clientWidth")
        # Wide tables scroll inside their card. Nothing else may stick out of one.
        sticking_out = page.locator(".card").evaluate_all(
            "cards => cards.filter(c => c.scrollWidth > c.clientWidth).map(c => c.className)"
        )
        assert sticking_out == []
        cut = page.locator(".entry, .number, figcaption").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
        )
        assert cut == []
        grid, main_figure = (
            page.locator(each).bounding_box() for each in (".grid[role]", ".head [aria-sort]")
        )
        assert main_figure["x"] + main_figure["width"] <= grid["x"] + grid["width"]
        page.locator(".rows .row").last.locator(".name").click()
        expect(page.locator(".details h2")).to_be_in_viewport()


@pytest.mark.parametrize("width", [1400, 420])
def test_a_link_scrolls_to_its_module(show, page, tmp_path, width):
    profile = training_trace([{f"part{n}": (60 - n, 1) for n in range(50)}]).load(tmp_path)
    page.set_viewport_size({"width": width, "height": 500})
    address = show(report_html(profile, "a file")).url
    assert page.evaluate("scrollY") == 0
    row(page, "part0").click()  # though it was chosen already
    for link, name in ((page.url, "part0"), (f"{address}#module=part45", "part45")):
        page.goto("about:blank")
        page.goto(link)
        expect(page.locator(".details h2")).to_have_text(name)
        expect(row(page, name) if width > 420 else page.locator(".details h2")).to_be_in_viewport()


def test_a_link_keeps_its_module_after_a_switch_of_rank(run_command, tmp_path):
    for rank in range(2):  # the costliest module is not the same on both
        save_window(tmp_path / "run", 0, MODEL | {"head": (4 + 6 * rank, 6)}, rank, world_size=2)
    page = run_command("report", tmp_path / "run")
    expect(page.locator(".details h2")).to_have_text("layers.N.fc")
    page.get_by_label("Rank", exact=True).select_option("1")
    page.reload()
    expect(page.locator(".masthead")).to_contain_text("rank 1")
    expect(page.locator(".details h2")).to_have_text("layers.N.fc")


def test_the_search_box_and_the_table_agree_after_back_and_a_link(show, profile):
    page = show(report_html(profile, "a file"))
    search = page.get_by_role("searchbox")
    search.press_sequentially("head")
    page.evaluate("history.back()")  # with the focus still in the box
    expect(search).to_have_value("")
    assert len(names(page)) == 6
    search.fill("head")
    button(page.locator(".costliest"), "embed").click()
    expect(search).to_have_value("")
    expect(row(page, "embed")).to_have_attribute("aria-selected", "true")
