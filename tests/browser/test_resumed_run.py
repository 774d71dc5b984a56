"""The run that users have, in the tab and as a file: epochs on two (simulated) GPUs, with a resume."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import json
import re
import shlex
import shutil
import time

import pytest
from builder import training_trace
from chromium import MODEL, chromium, open_tab, page, pick, row, save_window, show  # noqa: F401
from msgspec.structs import replace
from playwright.sync_api import expect
from simulated import RESUMED_RUN
from tensorboard_server import tensorboard, wait_for

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.integrations.closing_words import tensorboard_command
from lt_modprof.profiles.job_facts import Stall
from lt_modprof.reporters.html import diff_html, report_html

BEFORE_THE_CRASH = "epoch 2, step 59 (batch 45)"
WINDOWS = [
    "epoch 4, step 99 (batch 93), resumed",
    "epoch 4, step 87 (batch 85), resumed, on demand",
    "epoch 3, step 79 (batch 65), resumed",
    "epoch 2, step 59 (batch 45), resumed",
    BEFORE_THE_CRASH,
    "epoch 1, step 39 (batch 25)",
    "epoch 0, step 19 (batch 5)",
]


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    """With what else collects in a log folder, all of it newer than the run."""
    logs = shutil.copytree(RESUMED_RUN, tmp_path_factory.mktemp("resumed") / "logs")
    future = time.time_ns() + 10**18
    (newest,) = logs.glob("version_1/modprof/*93-rank0/*.modprof.json.gz")
    worker = newest.name.partition(".")[0]
    for folder, name in (
        ("version_1/modprof/epoch0005-step000105-rank0", worker),
        ("cut/step000005-rank0", "a_1"),
    ):
        future += 1
        (logs / folder).mkdir(parents=True)
        (logs / folder / f"{name}.{future}.modprof.json.gz").write_bytes(newest.read_bytes()[:900])
    training_trace([MODEL]).save(logs / f"version_1/modprof/other.{future}.pt.trace.json")
    (newest.parent / "trace_notes.json").write_text("{}")
    save_window(logs / "older", 0)
    return logs


@pytest.fixture(scope="module")
def server(logdir):
    """As the command that is printed starts it, with another logger's curves outside the folder."""
    command = tensorboard_command(f"{logdir}/version_1/modprof", [f"{logdir.parent}/curves", str(logdir)])
    _, flag, folder = shlex.split(command)
    assert flag == "--logdir"
    with tensorboard(folder) as running:
        yield running


def options(tab, picker, where=""):
    return tab.get_by_label(picker, exact=True).locator(f"{where} > option")


def test_the_tab_lands_on_the_newest_good_window_of_one_run(page, server):
    tab = open_tab(page, server)
    expect(tab.locator(".masthead")).to_contain_text("epoch 4, from step 93")
    run = tab.get_by_label("Run", exact=True).locator(":checked")
    expect(run).to_have_text("version_0/modprof → version_1")
    expect(options(tab, "Window", ":scope")).to_have_text(WINDOWS)
    expect(options(tab, "Window", "optgroup")).to_contain_text(["epoch 5"])
    expect(options(tab, "Run", "optgroup")).to_have_text(["cut"])
    tab.get_by_text("2 unreadable").click()
    expect(tab.locator(".unreadable p")).to_contain_text(["cut off", "cut off"])

    expect(tab.locator(".sources")).to_contain_text("version_1/modprof")
    expect(tab.locator(".budget header")).to_contain_text("in the 60 steps since the resume")
    expect(tab.locator(".toolbar .job")).to_have_text("The job finished at step 100.")
    expect(tab.locator(".advice li").first).to_contain_text("straggler")
    pick(tab, "Window", BEFORE_THE_CRASH)
    expect(tab.locator(".sources")).to_contain_text("version_0/modprof")
    expect(tab.locator(".budget header")).not_to_contain_text("resume")
    expect(tab.locator(".advice")).not_to_contain_text("straggler")  # there was none yet

    # Both parts have a window of this name.
    page.reload()
    expect(tab.locator(".sources")).to_contain_text("version_0/modprof")
    pick(tab, "Window", WINDOWS[3])
    expect(tab.locator(".sources")).to_contain_text("version_1/modprof")
    page.reload()
    expect(tab.get_by_label("Window", exact=True).locator(":checked")).to_have_text(WINDOWS[3])


def test_a_link_shows_its_module_and_its_ranks_trace(page, server, logdir):
    link = "&modprof.run=version_1%2Fmodprof&modprof.window=epoch0004-step000093&modprof.module=net.0"
    page.set_viewport_size({"width": 1400, "height": 600})
    tab = open_tab(page, server, link)
    expect(row(tab, "net.0")).to_be_in_viewport()
    expect(tab.get_by_label("Follow the newest")).not_to_be_checked()
    assert tab.locator(".toolbar").bounding_box()["height"] < 50  # one line
    pick(tab, "Rank", "Rank 1 (slowest)")
    expect(tab.locator(".masthead")).to_contain_text("rank 1")
    expect(tab.locator(".advice li").first).to_contain_text("Rank 1 holds the others up")
    expect(tab.get_by_label("Trace", exact=True)).to_be_hidden()
    address = tab.get_by_role("link", name="Download trace").get_attribute("href")
    (original,) = logdir.glob("version_1/modprof/*93-rank1/*.pt.trace.json.gz")
    assert server.fetch(address.removeprefix(f"{server.url}/") + "&")[1] == original.read_bytes()
    pick(tab, "Window", WINDOWS[1])
    expect(tab.locator(".masthead")).to_contain_text("on demand")
    expect(tab.get_by_text("No trace is stored for rank 1")).to_be_visible()


def test_the_tab_tells_of_a_hang_and_leads_to_the_history(page, server, logdir):
    tab = open_tab(page, server)
    expect(tab.locator(".toolbar .job")).to_contain_text("finished")
    (path,) = logdir.glob("version_1/modprof/.job-*.status")
    original = path.read_text()
    status = json.loads(original)
    status |= {"state": "stalled", "updated_at": time.time(), "interval_s": 600}
    status["ranks"] = [rank | {"state": "stalled"} for rank in status["ranks"]]
    status["stalls"] = [{"step": 100, "seconds": 90, "message": "Rank 1 is in <net.2>."}]
    try:
        path.write_text(json.dumps(status))
        said = "The job is stalled at step 100. No progress for 90.0 s. Rank 1 is in <net.2>."
        expect(tab.locator(".toolbar .job")).to_have_text(said)
        assert tab.locator(".news").evaluate("e => e.scrollWidth <= e.clientWidth")
    finally:
        path.write_text(original)

    page.goto(tab.get_by_role("link", name="History").get_attribute("href"))
    expect(page.locator("h1")).to_have_text("History")
    expect(page.locator("main")).to_contain_text("version_1")


def test_the_same_command_serves_the_stock_profilers_tab(server):
    wanted = {f"version_1/modprof/epoch0004-step000093-rank{rank}" for rank in range(2)}
    wait_for(lambda: wanted <= set(server.json("data/plugin/pytorch_profiler/runs")["runs"]))


def test_the_page_shows_since_when_and_fits_its_first_screen(show, tmp_path):
    assert main(["report", str(RESUMED_RUN), "--format", "html", "-o", str(tmp_path / "out.html")]) == 0
    page = show((tmp_path / "out.html").read_text(encoding="utf-8"))
    for section in (".budget", ".step", ".advice", ".icicle"):
        expect(page.locator(section)).to_be_in_viewport(ratio=1)
    expect(page.locator(".budget header")).to_contain_text("The job finished at step 100.")
    expect(page.locator(".notes")).not_to_contain_text("2 runs")
    chart = page.locator(".trend figure", has_text="net.N")
    expect(chart.locator(".unit, .x span")).to_have_text(["epoch", "0", "1", "2", "2", "3", "4"])
    expect(chart.locator(".change")).to_have_text(f"Largest change: +30.00 ms at {WINDOWS[3]}")
    dots = [dot.bounding_box()["x"] for dot in chart.locator(".dot").all()]
    assert dots[2] < chart.locator(".resume").bounding_box()["x"] < dots[3]
    expect(page.locator(".trend .remark")).to_contain_text(re.compile("leaves out 1 window .* on demand"))


def test_a_page_tells_of_a_hang_that_is_over(show):
    profile = load(RESUMED_RUN)
    stall = Stall(step=70, seconds=90, is_over=True, rank=1, message="")
    page = show(report_html(replace(profile, job=replace(profile.job, stalls=(stall,))), "a file"))
    expect(page.locator(".notes")).to_contain_text("stood still for 90.0 s at step 70, waiting for rank 1.")
    expect(page.locator(".icicle")).to_be_in_viewport(ratio=1)


def test_a_comparison_says_whose_operators_it_lists(show):
    """Only one rank is slower, so its operator grows twice as much as the module's mean."""
    page = show(diff_html(load(RESUMED_RUN / "version_0"), load(RESUMED_RUN / "version_1")))
    expect(page.locator(".details")).to_contain_text(re.compile(r"\+30\.00 ms.*\+60\.00.*slowest rank"))
