"""The report, the comparison and the notebook view in a real browser."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest
from builder import TraceBuilder, module_tree, training_trace
from chromium import MODEL, chromium, names, page, row, save_window, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect
from recorded import recorded_profile

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.profiles.schema import Finding, LoaderRange, Part
from lt_modprof.reporters.html import diff_html, report_html


@pytest.fixture
def profile(tmp_path):
    return training_trace([MODEL] * 3, data_wait=4).load(tmp_path)


@pytest.fixture
def report(show):
    return lambda profile: show(report_html(profile, "a file"))


def frame(page, label):
    return page.locator(".canvas").get_by_role("treeitem", name=label)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def cells(page, name):
    return row(page, name).get_by_role("gridcell").all_inner_texts()[1:]


def test_the_first_screen_has_the_step_the_findings_and_the_model(report, profile):
    findings = [
        Finding(code="host-sync", module="layers.1.fc", cost_ms=n, message=f"Do {n}.") for n in range(5)
    ]
    page = report(replace(profile, findings=tuple(findings)))
    for section in (".step", ".advice", ".icicle"):
        expect(page.locator(section)).to_be_in_viewport(ratio=1)
    expect(page.locator("[data-part=data]")).to_have_text("Data4.00 ms13.3%")
    bar, backward = (page.locator(part).bounding_box()["width"] for part in (".bar", ".segment.backward"))
    assert backward / bar == pytest.approx(16 / 30, abs=0.01)
    expect(page.locator(".advice p")).to_have_text(["Do 0.", "Do 1.", "Do 2."])
    page.get_by_text("2 more").click()
    expect(page.get_by_text("Do 4.")).to_be_visible()

    button(page, "layers.1.fc").first.click()
    expect(page.locator(".details h2")).to_have_text("layers.1.fc")
    expect(button(page, "Each instance")).to_have_attribute("aria-pressed", "true")


def test_fused_time_is_marked_as_an_estimate(report, profile):
    modules = tuple(replace(each, fused_ms=1.5) if each.name == "head" else each for each in profile.modules)
    operators = tuple(
        replace(each, fuses=("head", "layers.1.fc")) if each.module == "head" else each
        for each in profile.operators
    )
    page = report(replace(profile, modules=modules, operators=operators))
    assert "~1.50" in cells(page, "head")
    row(page, "head").click()
    details = page.locator(".details")
    expect(details).to_contain_text("Fused~1.50 ms")
    expect(details.get_by_role("row", name="fuses head, layers.N.fc").first).to_contain_text("~6.00")
    expect(page.get_by_text("is an estimate")).to_be_visible()


def test_the_icicle_is_to_scale_and_zooms_into_both_passes(report, profile):
    page = report(profile)

    def share(label):
        return (
            float(frame(page, label).get_attribute("width")) / page.locator(".canvas").bounding_box()["width"]
        )

    assert share("head (Layer): forward") == pytest.approx(4 / 26, abs=0.001)
    assert share("head (Layer): backward") == pytest.approx(6 / 26, abs=0.001)
    expect(page.locator(".frame.pass div")).to_have_text(["Forward", "Backward"])
    frame(page, "layers (Layer): forward").click()
    assert share("layers.N.fc (Layer): forward") == pytest.approx(5 / 14, abs=0.001)
    assert share("layers.N.fc (Layer): backward") == pytest.approx(9 / 14, abs=0.001)
    expect(frame(page, "head")).to_have_count(0)
    page.locator(".trail").get_by_role("button", name="(root)").click()
    expect(frame(page, "head")).to_have_count(2)


def test_the_table_sorts_searches_and_switches(report, profile):
    page = report(profile)
    assert names(page) == ["(root)", "layers", "layers.N", "layers.N.fc", "head", "embed"]
    assert cells(page, "layers.N.fc") == ["2", "5.00", "9.00", "14.00", "53.8%"]
    button(page, "Module").click()
    assert names(page) == ["(root)", "embed", "head", "layers", "layers.N", "layers.N.fc"]
    row(page, "layers").locator(".twisty").click()
    assert names(page) == ["(root)", "embed", "head", "layers"]

    button(page, "Self").click()
    button(page, "Each instance").click()
    expect(page.locator(".details h2")).to_have_text("layers.0.fc")
    page.locator(".head").get_by_role("button", name="Backward").click()
    assert names(page)[:4] == ["head", "layers.1.fc", "layers.0.fc", "embed"]
    assert cells(page, "layers")[3] == "0"
    page.get_by_role("searchbox").fill("FC")
    assert names(page) == ["layers.1.fc", "layers.0.fc"]
    expect(page.locator(".frame.dimmed div", has_text="head")).to_have_count(2)
    page.get_by_role("searchbox").fill("(nothing")
    expect(page.get_by_role("status")).to_contain_text("0 matches")


def test_gpu_and_cpu_time_keep_their_own_names(report, tmp_path):
    trace = TraceBuilder()
    trace.step(0, 10)
    trace.module("", 0, 2)
    trace.op("aten::mm", 0, 2, kernel=(2, 9))
    trace.describe(module_tree([]))
    page = report(trace.load(tmp_path))
    assert cells(page, "(root)")[-2] == "7.00"
    expect(page.locator(".details table").nth(1)).to_contain_text("GPU ms")
    expect(page.locator("[data-part=data]")).to_have_text("Datanot measured")
    button(page, "CPU time").click()
    assert cells(page, "(root)")[-2] == "2.00"
    expect(page.locator(".details table").nth(1)).to_contain_text("CPU ms")
    expect(page.locator(".headline")).to_contain_text("CPU")

    page = report(training_trace([MODEL], gpu=False).load(tmp_path))
    assert "GPU" not in page.locator("main").inner_text()


def test_everything_works_by_keyboard(report, profile):
    page = report(profile)
    title = page.locator(".details h2")
    button(page, "Each instance").focus()
    press(page, "Tab", "ArrowDown", "ArrowRight", "ArrowDown", "ArrowRight")
    expect(page.locator(".readout")).to_contain_text("layers (Layer): backward 9.00 ms")
    press(page, "Enter")
    expect(title).to_have_text("layers")
    expect(page.locator(".trail strong")).to_have_text("layers")
    press(page, "Escape")
    expect(page.locator(".trail")).to_be_empty()
    expect(frame(page, "layers (Layer): forward")).to_be_focused()

    press(page, "Tab", "Tab", "Tab", "Tab", "Tab")
    expect(page.get_by_role("treegrid")).to_be_focused()
    press(page, "ArrowLeft")
    assert names(page) == ["(root)", "layers", "head", "embed"]
    press(page, "ArrowRight", "ArrowRight")
    expect(title).to_have_text("layers.N")
    press(page, "End", "ArrowUp")
    expect(title).to_have_text("head")
    active = page.get_by_role("treegrid").get_attribute("aria-activedescendant")
    assert row(page, "head").get_attribute("id") == active
    press(page, "Enter")
    expect(page.locator(".details")).to_be_focused()


def test_it_follows_the_systems_theme(report, profile):
    page = report(profile)
    expect(page.locator(".step")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".step")).to_have_css("background-color", "rgb(29, 33, 42)")


def test_a_folder_adds_ranks_and_trends(show, tmp_path):
    for epoch in range(3):
        for rank in range(2):
            model = MODEL | {"head": (4 + epoch + 8 * rank, 6)}
            save_window(tmp_path / "run", epoch, model, rank, world_size=2, communication=9 - 8 * rank)
    assert main(["report", str(tmp_path / "run"), "--format", "html", "-o", str(tmp_path / "out.html")]) == 0
    page = show((tmp_path / "out.html").read_text(encoding="utf-8"))
    expect(page.locator(".ranks tbody td:nth-child(4)")).to_have_text(["9.00", "1.00"])
    expect(page.locator(".ranks tbody td:last-child")).to_have_text(["", "head +4.00 ms"])
    page.locator(".ranks").get_by_role("button", name="head").click()
    series = "epoch 0, step 5: 14.00 ms; epoch 1, step 15: 15.00 ms; epoch 2, step 25: 16.00 ms"
    expect(page.locator(".details .chart")).to_have_attribute("aria-label", series)
    expect(page.locator(".trend figcaption").nth(1)).to_have_text("head14.00 → 16.00 ms")


def test_loader_ranges_and_the_operators_of_a_phase(report, profile):
    many = [
        replace(profile.operators[0], module=None, phase="optimizer", name=f"op{n}", cuda_ms=n)
        for n in range(15)
    ]
    ranges = (LoaderRange(loader=0, name="decode", calls=16, ms=7),)
    page = report(replace(profile, loader_ranges=ranges, operators=tuple(many)))
    expect(page.locator(".loaders td")).to_have_text(["decode", "loader 0 workers", "16", "7.00", ""])
    page.locator("[data-part=optimizer]").click()
    expect(page.locator(".operator code")).to_contain_text([f"op{n} " for n in range(14, 2, -1)])
    expect(page.locator(".details tr", has_text="3 more")).to_have_text("3 more3.00")


def test_a_recorded_trace_shows_kernels_shapes_memory_and_source(report):
    page = report(recorded_profile("h100_vgg13"))
    details = page.locator(".details")
    expect(details.locator("h2")).to_have_text("Conv2d_1")
    for text in ("aten::conv2d", "implicit_gemm", "[64,64,3,3]", "vgg.py(65)", "Still held6.1 GiB"):
        expect(details).to_contain_text(text)


def test_recompute_is_a_pass_of_its_own(report):
    page = report(recorded_profile("mi300_resnet_ckpt"))
    expect(page.locator(".frame.pass div")).to_have_text(["Forward", "Recompute", "Backward"])
    expect(page.locator(".step .remark")).to_contain_text("4.05 ms of communication is hidden")


def test_a_trace_without_modules_shows_operators_and_how_to_get_modules(report, show, profile):
    operators = tuple(replace(each, module=None) for each in profile.operators)
    bare = replace(profile, modules=(), operators=operators)
    page = report(bare)
    expect(page.locator(".notes")).to_contain_text("no module ranges")
    expect(page.locator(".details")).to_contain_text("aten::mm")
    expect(show(diff_html(bare, bare)).locator(".advice")).to_contain_text("No significant slowdown.")


def test_the_comparison_marks_changes_in_words_and_colour(show, tmp_path):
    before = training_trace([MODEL | {"old": (1, 1)}] * 3).load(tmp_path)
    changed = {"head": (4, 12), "layers.0.fc": (1, 2), "layers.1.fc": (1, 2), "new": (2, 2)}
    page = show(diff_html(before, training_trace([MODEL | changed] * 3).load(tmp_path)))
    assert cells(page, "head") == ["10.00", "16.00", "+6.00", "+60%", "▲ slower"]
    verdicts = {name: cells(page, name)[-1] for name in ("layers.N.fc", "layers", "new", "old", "embed")}
    assert [text.split(" ", 1)[1] for text in verdicts.values()] == [
        "faster",
        "faster inside",
        "added",
        "removed",
        "significant",
    ]
    expect(page.locator(".advice")).to_contain_text("head backward is up 100%")
    expect(page.locator(".details")).to_contain_text("MmBackward0")
    slower = frame(page, "head (Layer): backward")
    expect(slower.locator("div")).to_have_attribute("data-note", "▲ +100% · 12.00 ms")
    shown = (slower, frame(page, "head (Layer): forward"), frame(page, "layers.N.fc (Layer): backward"))
    assert len({each.locator("rect").evaluate("e => getComputedStyle(e).fill") for each in shown}) == 3
    expect(frame(page, "old (Layer)")).to_have_count(0)
    page.locator(".icicle").get_by_role("button", name="Before").click()
    expect(frame(page, "old (Layer)")).to_have_count(2)


HOSTILE = "</script><!--<img src=x onerror=alert(1)>\"'&amp;{{7*7}}"


@pytest.mark.parametrize("place", ["report", "diff", "notebook"])
def test_names_stay_text(show, tmp_path, place):
    profile = training_trace([{HOSTILE: (9, 9), "__proto__": (1, 1), "constructor": (1, 1)}]).load(tmp_path)
    texts = {"name": HOSTILE, "shapes": HOSTILE, "source": HOSTILE, "kernels": (Part(HOSTILE, 1, 1),)}
    profile = replace(
        profile,
        modules=tuple(replace(each, type=HOSTILE) for each in profile.modules),
        operators=tuple(replace(each, **texts) for each in profile.operators),
        findings=(Finding(code=HOSTILE, module=HOSTILE, cost_ms=1, message=HOSTILE),),
        loader_ranges=(LoaderRange(loader=0, name=HOSTILE, calls=1, ms=1),),
    )
    html = {
        "report": report_html(profile, "a file"),
        "diff": diff_html(profile, profile),
        "notebook": f"<meta charset=utf-8>{profile._repr_html_()}",
    }
    outer = show(html[place])
    page = outer.frame_locator("iframe") if place == "notebook" else outer
    expect(page.locator("h1")).to_contain_text(HOSTILE)
    expect(page.locator(".frame div", has_text=HOSTILE)).to_have_count(2)
    assert set(names(page)) == {"(root)", HOSTILE, "__proto__", "constructor"}
    row(page, HOSTILE).click()
    expect(page.locator(".details h2")).to_have_text(HOSTILE)
    assert page.locator("img").count() == outer.locator("img").count() == 0


def test_notebook_outputs_leave_each_other_and_the_notebook_alone(show, profile, tmp_path):
    other = training_trace([{"only": (1, 2)}]).load(tmp_path)
    outputs = profile._repr_html_() + other._repr_html_()
    page = show(f"<meta charset=utf-8><body data-jp-theme-light=false><h1 class=card>Notes</h1>{outputs}")
    first, second = (page.locator("iframe").nth(index).content_frame for index in (0, 1))
    first.get_by_role("searchbox").fill("head")
    assert (names(first), names(second)) == (["head"], ["(root)", "only"])
    expect(first.locator("html")).to_have_attribute("data-theme", "dark")
    expect(page.locator("h1")).to_have_css("padding-left", "0px")
    assert page.evaluate("[typeof mount, typeof d3]") == ["undefined", "undefined"]
    assert "layers.N.fc" in page.locator("details pre").first.text_content()


def test_without_javascript_it_is_the_text_report(chromium, profile):
    with chromium.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(report_html(profile, "a file"))
        assert "layers.N.fc" in page.locator("pre").inner_text()


def test_ten_thousand_modules_need_few_elements(report, tmp_path):
    model = {f"block{block}.part{part}": (0.01, 0.02) for block in range(2) for part in range(5000)}
    profile = load(training_trace([model], gpu=False).save(tmp_path / "large.json"))
    page = report(profile)

    def elements():
        return page.locator("main *").count()

    assert elements() < 2000
    expect(frame(page, "5,000 smaller modules")).to_have_count(4)
    button(page, "Self").click()
    expect(page.get_by_role("treegrid")).to_have_attribute("aria-rowcount", "10004")
    button(page, "Module").click()
    page.get_by_role("treegrid").press("End")
    expect(row(page, "block1.part4999")).to_be_in_viewport()
    assert elements() < 2000
    page.get_by_role("searchbox").fill("0.part4321")
    assert names(page) == ["block0.part4321"]


def test_the_page_says_what_bounds_the_step_and_what_a_fix_saves(report):
    page = report(recorded_profile("h100_vgg13"))
    expect(page.locator(".bound")).to_contain_text("The step is bound by the GPU")
    expect(page.locator(".advice-head").last).to_have_text("Saves up to 68.48 ms a stepchannels-last")
    expect(page.locator(".kernel-kinds tr", has_text="layout")).to_contain_text("68.48")

    page = report(recorded_profile("h100_bert"))
    expect(page.locator(".idle-time tbody tr").first).to_contain_text("small launches")
    name = page.locator(".idle-time").get_by_role("button").first
    name.click()
    expect(page.locator(".details h2")).to_have_text(name.inner_text())
