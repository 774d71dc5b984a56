"""The Modules tab in a real TensorBoard."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import gzip
import shutil
import sys
from types import SimpleNamespace

import fsspec
import pytest
from builder import training_trace
from chromium import FIREFOX, MODEL, chromium, names, open_tab, page, pick, row, save_window  # noqa: F401
from lightning.pytorch.loggers import TensorBoardLogger
from msgspec.structs import replace
from playwright.sync_api import expect
from tensorboard_server import tensorboard, wait_for
from training import fit, loader, scalars
from werkzeug.test import Client

from lt_modprof import load
from lt_modprof.profiles.schema import Clock
from lt_modprof.reporters.tensorboard import catalog
from lt_modprof.reporters.tensorboard.loader import ModulesTabLoader

ROUTES = "data/plugin/lt_modprof"
DAMAGED = gzip.compress(b'{"schema_version": 1, "device": 7}')
SLOWER = MODEL | {"head": (4, 12)}


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tab") / "logs"
    save_window(folder / "<b>first", 0, keep_trace=False)
    save_window(folder / "<b>first", 1, gpu=False)
    save_window(folder / "second", 2)
    save_window(folder / "second", 3, keep_trace=False).write_bytes(DAMAGED)
    for rank in range(2):
        save_window(folder / "second", 4, SLOWER, rank, world_size=2)
    return folder


@pytest.fixture(scope="module")
def server(logdir):
    with tensorboard(logdir, "--path_prefix", "/behind/a/proxy") as running:
        yield running


def test_the_tab_picks_compares_and_downloads(page, server, logdir):
    tab = open_tab(page, server)
    expect(page.get_by_role("tab", name="Modules")).to_be_visible()
    expect(tab.locator(".masthead")).to_contain_text("epoch 4")
    expect(tab.get_by_label("Run", exact=True).locator("option")).to_have_text(["second", "<b>first"])
    expect(tab.locator(".ranks tbody tr")).to_have_count(2)
    expect(tab.locator(".trend")).to_contain_text("10.00 → 16.00 ms")
    expect(tab.locator(".frame.pass div")).to_have_text(["Forward", "Backward"])

    pick(tab, "Trace", "rank 1")
    with page.expect_download() as download:
        tab.get_by_role("link", name="Download trace").click()
    (original,) = logdir.glob("second/epoch0004*rank1/*.pt.trace.json")
    assert download.value.suggested_filename == original.name
    if not FIREFOX:  # which saves it where Playwright does not look
        assert download.value.path().read_bytes() == original.read_bytes()

    pick(tab, "Compare with", "<b>first")
    expect(tab.get_by_label("Its window").locator("option").first).to_have_text("Matching (epoch 1, step 15)")
    expect(tab.get_by_role("alert")).to_have_text("cannot compare CPU time with CUDA time")
    pick(tab, "Its window", "epoch 0, step 5")
    expect(row(tab, "head")).to_contain_text("▲ slower")
    expect(tab.locator(".sources > *")).to_contain_text(["Before: <b>first", "After: second"])
    pick(tab, "Compare with", "Nothing")
    pick(tab, "Run", "<b>first")
    pick(tab, "Window", "epoch 0, step 5")
    expect(tab.locator(".masthead")).to_contain_text("epoch 0")
    expect(tab.get_by_text("No trace is stored for this window")).to_be_visible()
    expect(tab.locator(".headline")).to_contain_text(
        "GPU"
    )  # though this run's newest window has only CPU time


def test_the_tabs_address_holds_what_it_shows(page, server):
    tab = open_tab(page, server)
    pick(tab, "Run", "<b>first")
    expect(tab.locator(".headline")).to_contain_text("CPU")
    pick(tab, "Window", "epoch 0, step 5")
    expect(tab.locator(".headline")).to_contain_text("GPU")
    pick(tab, "Compare with", "second")
    expect(tab.locator(".sources")).to_contain_text("epoch0002")  # the nearest in step, of three
    row(tab, "embed").click()
    link = page.url
    assert link.startswith(f"{server.url}/")

    page.go_back()
    page.go_back()
    expect(tab.get_by_label("Compare with")).to_have_value("")
    expect(tab.locator(".masthead")).to_contain_text("epoch 0")
    page.go_back()
    expect(tab.locator(".masthead")).to_contain_text("epoch 1")

    page.goto("about:blank")
    page.goto(link)
    expect(tab.locator(".details h2")).to_have_text("embed")
    expect(tab.locator(".sources > *")).to_contain_text(["Before: second", "After: <b>first: epoch0000"])
    page.goto("about:blank")
    page.goto(link.replace("first", "third"))
    expect(tab.get_by_role("alert")).to_have_text('The log folder has no "<b>third".')


def test_the_tab_survives_a_damaged_profile_and_follows_tensorboards_theme(page, server):
    tab = open_tab(page, server)
    expect(tab.locator(".trend .remark")).to_contain_text("could not be read: epoch 3, step 35")
    pick(tab, "Window", "epoch 3, step 35")
    expect(tab.get_by_role("alert")).to_contain_text("damaged profile")
    pick(tab, "Window", "epoch 2, step 25")
    expect(tab.locator(".masthead")).to_contain_text("epoch 2")

    expect(tab.locator("html")).to_have_attribute("data-theme", "light")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark", exact=True).click()
    expect(tab.locator("html")).to_have_attribute("data-theme", "dark")


@pytest.mark.parametrize("route", ["trace", "report", "../../../../secret", "index.js/../../../../secret"])
def test_a_request_cannot_name_a_path(server, logdir, route):
    outside = save_window(logdir.parent / "outside", 0, {"secret": (1, 1)})
    for path in (str(outside), f"../{outside.relative_to(logdir.parent)}"):
        status, body = server.fetch(f"{ROUTES}/{route}", window=path, trace=path)
        assert (status, b"secret" in body) == (404, False)


def test_an_empty_tab_says_what_to_do_and_then_follows_training(page, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with tensorboard(tmp_path) as server:
        tab = open_tab(page, server)
        expect(tab.locator(".message")).to_contain_text("callbacks=[ModuleProfiler()]")
        save_window(tmp_path / "run", 0)
        tab.get_by_role("searchbox").fill("head")
        save_window(tmp_path / "run", 1, SLOWER)
        expect(row(tab, "head")).to_contain_text("16.00")
        assert names(tab) == ["head"]
        expect(tab.get_by_role("searchbox")).to_be_focused()
        page.keyboard.type("less")
        expect(tab.get_by_role("searchbox")).to_have_value("headless")

        page.reload()  # the address names the window, though that is the newest
        expect(tab.locator(".masthead")).to_contain_text("epoch 1")
        save_window(tmp_path / "run", 2)
        expect(tab.get_by_label("Window", exact=True)).to_contain_text("epoch 2")
        expect(tab.get_by_label("Window", exact=True).locator(":checked")).to_have_text("epoch 1, step 15")
        expect(tab.locator(".masthead")).to_contain_text("epoch 1")
        tab.get_by_label("Follow the newest").check()
        expect(tab.locator(".masthead")).to_contain_text("epoch 2")
        page.close()  # or it would report the server's end


class Routes:
    """The plugin's routes without a server around them."""

    def __init__(self, logdir="", logdir_spec=""):
        flags = SimpleNamespace(logdir=str(logdir), logdir_spec=logdir_spec)
        self._apps = (
            ModulesTabLoader().load(SimpleNamespace(logdir=str(logdir), flags=flags)).get_plugin_apps()
        )

    def get(self, route, **query):
        return Client(self._apps[f"/{route}"]).get(query_string=query, buffered=True)

    def windows(self):
        return [window for run in self.get("runs").json["runs"] for window in run["windows"]]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_links_do_not_lead_out_of_the_log_folder(tmp_path, scheme):
    logs = tmp_path / "logs"
    outside = save_window(tmp_path / "logs-private", 0)
    inside = save_window(logs / "run", 1)
    (logs / "run" / outside.parent.name).mkdir()
    for file in outside.parent.iterdir():
        (logs / "run" / outside.parent.name / file.name).symlink_to(file)
    routes = Routes(f"{scheme}{logs}")
    (window,) = routes.windows()
    assert window["label"] == "epoch 1, step 15"
    query = {"window": window["id"], "trace": window["traces"][0]["id"]}
    assert routes.get("trace", **query).status_code == routes.get("report", **query).status_code == 200

    for file in list(inside.parent.iterdir()):  # and not when they appear after the folder was listed
        file.unlink()
        file.symlink_to(outside)
    assert routes.get("trace", **query).status_code == routes.get("report", **query).status_code == 404


def test_linked_runs_are_listed_once(tmp_path):
    save_window(tmp_path / "elsewhere", 0)
    save_window(tmp_path / "logs/version_0", 1)
    for name, target in (("linked", "elsewhere"), ("latest", "logs/version_0"), ("version_0/loop", "logs")):
        (tmp_path / "logs" / name).symlink_to(tmp_path / target)
    routes = Routes(tmp_path / "logs")
    assert [run["name"] for run in routes.get("runs").json["runs"]] == ["version_0", "linked"]
    assert "view" in routes.get("report", window=routes.windows()[1]["id"]).json


def test_each_trace_of_a_folder_is_listed_under_its_own_name(tmp_path):
    good = training_trace([MODEL]).save(tmp_path / "run/trace.json")
    (tmp_path / "run/worker.9000000000000000000.pt.trace.json").write_text(good.read_text()[:300])
    (tmp_path / "run/config.json").write_text("{}")
    routes = Routes(tmp_path)
    answers = {each["label"]: routes.get("report", window=each["id"]).json for each in routes.windows()}
    assert answers.pop("trace.json")["view"]["sources"][0]["files"] == ["run/trace.json"]
    assert ["cut off" in answer["error"] for answer in answers.values()] == [True]


def test_traces_of_one_name_in_ranks_folders_are_told_apart(tmp_path):
    for rank in range(2):
        training_trace([MODEL]).save(tmp_path / f"run/rank{rank}/trace.json")
    *singles, both = Routes(tmp_path).windows()
    files = ["rank0/trace.json", "rank1/trace.json"]
    assert sorted(each["name"] for each in singles) == [each["label"] for each in both["traces"]] == files


def test_a_damaged_profile_gives_way_to_its_trace(tmp_path):
    save_window(tmp_path, 0).write_bytes(DAMAGED)
    routes = Routes(tmp_path)
    view = routes.get("report", window=routes.windows()[0]["id"]).json["view"]
    assert "saved profile is damaged" in " ".join(view["notes"])
    assert view["sources"][0]["files"][0].endswith(".pt.trace.json")


def test_the_tab_opens_on_training_though_validation_came_last(tmp_path):
    save_window(tmp_path / "run", 0)
    later = save_window(tmp_path / "run", 1).parent
    later.rename(later.with_name(f"validate-{later.name}"))
    assert [run["name"] for run in Routes(tmp_path).get("runs").json["runs"]] == ["run", "run/validate"]


def test_long_run_names_are_told_apart(tmp_path):
    for rate in (1, 3):
        save_window(tmp_path / f"{'sweep_' * 20}lr={rate}e-4{'_seed' * 20}", 0)
    labels = sorted(run["label"] for run in Routes(tmp_path).get("runs").json["runs"])
    assert ["lr=1e" in labels[0], "lr=3e" in labels[1], len(labels[0]) <= 48] == [True] * 3


def test_a_second_fit_is_another_run_and_steps_are_the_loggers(tmp_path, capsys):
    for batches in (20, 12):
        logger = TensorBoardLogger(tmp_path / "logs")
        options = {"logger": logger, "max_epochs": 2, "accumulate_grad_batches": 2}
        profiler, _ = fit(
            tmp_path, data=loader(batches), dirpath=tmp_path / "logs/lightning_logs/both", trainer=options
        )
    assert (
        capsys.readouterr()
        .out.splitlines()[-1]
        .endswith(f"--logdir {tmp_path}/logs/lightning_logs  # the Modules tab")
    )
    routes = Routes(tmp_path / "logs/lightning_logs")
    second, first = routes.get("runs").json["runs"]
    assert (first["name"], second["name"]) == ("both", "both (fit 2)")
    steps = [step for step, _ in scalars(logger.log_dir)["modprof/step/wall_ms"]]
    assert [each["label"].split()[3] for each in second["windows"]] == list(map(str, steps))
    view = routes.get("report", window=second["windows"][-1]["id"]).json["view"]
    assert view["trend"]["windows"] == [each["label"] for each in second["windows"]]
    assert view["subtitles"][0].endswith(f"logged at step {profiler.last_profile.logged_step}")


def test_a_log_folder_that_is_itself_a_link_is_served(tmp_path):
    save_window(tmp_path / "real" / "run", 0)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert len(Routes(tmp_path / "link").windows()) == 1


def test_a_rewritten_profile_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_MIN_SECONDS_BETWEEN_SCANS", 0)
    saved = save_window(tmp_path, 0)
    routes = Routes(tmp_path)
    (window,) = routes.windows()
    known = routes.get("runs").json["revision"]
    assert routes.get("runs", known=known).json == {"revision": known}
    assert "unprofiled" not in routes.get("report", window=window["id"]).data.decode()
    replace(load(saved), clock=Clock(steps=9, wall_ms=20)).save(saved)
    assert "Median of 9 unprofiled" in routes.get("report", window=window["id"]).data.decode()
    wait_for(lambda: "runs" in routes.get("runs", known=known).json, seconds=20)


def test_a_log_folder_can_be_a_url(tmp_path):
    saved = save_window(tmp_path / "run", 0)
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "run"), "/tab-logs/run", recursive=True)
    try:
        routes = Routes("memory://tab-logs")
        (window,) = routes.windows()
        assert routes.get("report", window=window["id"]).json["view"]["first_choice"] == "layers.N.fc"
        trace = routes.get("trace", window=window["id"], trace=window["traces"][0]["id"])
        assert trace.data == next(saved.parent.glob("*.pt.trace.json")).read_bytes()
    finally:
        memory.rm("/tab-logs", recursive=True)


def test_named_log_folders_and_traces_from_other_tools(tmp_path):
    save_window(tmp_path / "a" / "run", 0)
    (tmp_path / "b").mkdir()
    shutil.copy(next(tmp_path.glob("a/run/*/*.pt.trace.json")), tmp_path / "b" / "worker.2000.pt.trace.json")
    routes = Routes(logdir_spec=f"ours:{tmp_path / 'a'},theirs:{tmp_path / 'b'}")
    assert [run["label"] for run in routes.get("runs").json["runs"]] == ["ours/run", "theirs"]
    assert routes.get("report", window=routes.windows()[1]["id"]).json["view"]["title"] == "Net"


def test_a_log_folder_that_cannot_be_listed_is_an_answer():
    assert "no-such-scheme" in Routes("no-such-scheme://logs").get("runs").json["error"]


def test_a_broken_tab_does_not_stop_tensorboard(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "lt_modprof.reporters.tensorboard.plugin", None)
    assert ModulesTabLoader().load(SimpleNamespace()) is None
    assert "could not be loaded" in caplog.text
