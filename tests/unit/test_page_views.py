"""What Python hands to the page."""

import subprocess
import sys

import pytest
from builder import TraceBuilder, module_tree, training_trace
from chromium import MODEL, save_window
from msgspec.structs import replace

from lt_modprof import load
from lt_modprof.analysis.profile_reader import load_path
from lt_modprof.profiles.schema import Breakdown, ProfileData, Totals
from lt_modprof.profiles.upgrade import upgrade
from lt_modprof.reporters.html import report_html
from lt_modprof.reporters.html.diff_view import diff_view
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.sections.step_bar import step_bar
from lt_modprof.reporters.sections.trend import MAX_WINDOWS, point_of, trend
from lt_modprof.storage import layout

PHASES = ("forward", "backward", "optimizer", "communication", "data", "other")


def breakdown(**times):
    return Breakdown(total_ms=sum(times.values()), **{f"{name}_ms": times.get(name, 0) for name in PHASES})


def bar_of(totals, device):
    """Of a stored profile that has only sums."""
    return step_bar(upgrade(ProfileData(device="cuda", steps=1, totals=totals)).totals, device)


def parts(totals, device):
    return {segment.key: segment.ms for segment in bar_of(totals, device).segments}


def by_name(nodes):
    return {node.name: node for node in nodes}


def test_the_gpu_bar_counts_starving_as_data_and_only_exposed_communication():
    totals = Totals(
        wall_ms=44,
        data_wait_ms=9,
        communication_ms=8,
        exposed_communication_ms=3,
        cpu=breakdown(forward=2, other=42),
        cuda=breakdown(forward=10, backward=20, communication=8, data=1),
        gpu_idle=breakdown(data=6, forward=4),
    )
    assert parts(totals, "cuda") == {
        "data": 6,
        "copy": 1,
        "forward": 10,
        "backward": 20,
        "optimizer": 0,
        "communication": 3,
        "other": 0,
        "idle": 4,
    }
    assert parts(totals, "cpu")["forward"] == 2
    assert "idle" not in parts(totals, "cpu")


def test_communication_on_the_host_is_not_counted_again_as_idle():
    totals = Totals(
        wall_ms=20,
        communication_ms=12,
        exposed_communication_ms=9,
        cpu=breakdown(communication=9, other=11),
        cuda=breakdown(forward=10),
        gpu_idle=breakdown(communication=7, other=3),
    )
    bar = parts(totals, "cuda")
    assert (bar["communication"], bar["idle"], bar["data"]) == (7, 3, None)
    assert bar_of(totals, "cuda").total_ms == 20


def test_the_icicle_nests_although_a_shared_module_is_called_from_elsewhere(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 10)
    trace.module("", 0, 10)
    trace.module("encoder", 0, 3)
    trace.module("encoder.embed", 0, 2)
    trace.module("decoder", 3, 10)
    trace.module("encoder.embed", 4, 9)
    trace.op("aten::embedding", 4, 9)
    trace.describe(module_tree(["encoder.embed", "decoder"]))
    nodes = by_name(report_view(trace.load(tmp_path)).folded)
    areas = {name: node.times["cpu"].area.all for name, node in nodes.items()}
    assert areas == {"": 10, "encoder": 8, "encoder.embed": 7, "decoder": 2}
    assert nodes["decoder"].times["cpu"].total.all == 7


def test_a_folded_module_sums_the_operators_of_its_instances(tmp_path):
    view = report_view(training_trace([MODEL]).load(tmp_path))

    def operators(place):
        return {view.texts[line.texts[1]]: (line.calls, line.cuda_ms) for line in view.work[place].operators}

    folded, instances = by_name(view.folded), by_name(view.instances)
    assert operators(folded["layers.N.fc"].own_work) == {"forward": (2, 5), "backward": (2, 9)}
    assert operators(instances["layers.0.fc"].own_work) == {"forward": (1, 2), "backward": (1, 4)}
    assert operators(folded[""].total_work) == {"forward": (4, 10), "backward": (4, 16)}
    assert folded["layers"].own_work is None


def test_only_the_phase_that_changed_is_coloured(tmp_path):
    before = training_trace([MODEL] * 3).load(tmp_path)
    after = training_trace([MODEL | {"head": (4, 12)}] * 3).load(tmp_path)
    tones = {node.name: node.change.tones for node in diff_view(before, after).folded}
    assert tones["head"] == ("same", "slower", "same", "slower")
    assert tones[""] == ("same", "holds-slower", "same", "holds-slower")
    assert tones["embed"] == ("same",) * 4
    assert by_name(diff_view(after, before).folded)["head"].change.tones[1] == "faster"


def test_a_group_points_to_its_one_slower_instance(tmp_path):
    model = {f"layers.{index}": (2, 4) for index in range(48)}
    before = training_trace([model] * 3).load(tmp_path)
    view = diff_view(before, training_trace([model | {"layers.7": (2, 10)}] * 3).load(tmp_path))
    assert by_name(view.instances)["layers.7"].change.tones[1] == "slower"
    assert by_name(view.folded)["layers.N"].change.tones[:2] == ("same", "holds-slower")


def test_the_trend_skips_what_it_cannot_use_and_says_so(tmp_path):
    run = tmp_path / "run"
    save_window(tmp_path / "another run", 0)
    save_window(run, 1, {"head": (1, 1)}, keep_trace=False)
    save_window(run, 2).write_bytes(b"\x1f\x8b cut off")
    save_window(run, 3, gpu=False)
    save_window(run, 4).unlink()  # only its trace is left
    save_window(run, 5)
    windows = layout.find_windows(str(tmp_path))
    found, notes = trend(load(tmp_path), windows[-1], windows)
    assert found.windows == ["epoch 1, step 15", "epoch 5, step 55"]
    series = {name: own for name, own, _ in found.modules}
    assert (series["head"], series["layers.N.fc"], series["layers.0.fc"]) == ([2, 10], [None, 14], [None, 6])
    assert not notes
    assert found.notes == [
        "The trend leaves out 1 window that could not be read: epoch 2, step 25.",
        "The trend leaves out 1 window timed on another device: epoch 3, step 35.",
    ]


@pytest.mark.parametrize(("ranks", "most"), [(1, MAX_WINDOWS), (64, 4)])
def test_the_trend_reads_few_of_a_long_runs_windows(tmp_path, ranks, most):
    profile = training_trace([MODEL]).load(tmp_path)
    recordings = (layout.Recording("run", "host", 0, None, "saved"),) * ranks
    windows = [layout.StoredWindow("run", f"step{step:06d}", recordings) for step in range(5000)]
    read = []

    def point(window):
        read.append(window)
        return point_of(profile)

    found, _ = trend(profile, windows[-1], windows, point)
    assert len(read) == most - 1
    assert (found.windows[0], found.windows[-1]) == ("step 0", "step 4999")
    assert found.notes == [f"The trend shows {most} of the run's 5,000 windows, evenly spread."]


def test_a_window_added_after_loading_does_not_take_the_profiles_place(tmp_path):
    save_window(tmp_path, 0)
    save_window(tmp_path, 1)
    profile, choice = load_path(str(tmp_path))
    save_window(tmp_path, 2)
    assert '"current":1,' in report_html(profile, str(tmp_path), window=choice.window)


def test_a_profile_without_operators_has_no_work(tmp_path):
    view = report_view(replace(training_trace([MODEL]).load(tmp_path), operators=()))
    assert (view.work, view.phase_work, view.first_choice) == ([], {}, "layers.N.fc")


def test_the_page_and_the_tab_load_neither_torch_nor_lightning():
    code = (
        "import sys, lt_modprof.reporters.tensorboard.plugin\n"
        "print({'torch', 'lightning', 'lt_modprof.reporters.html'} & {*sys.modules})"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "{'lt_modprof.reporters.html'}\n"
    )
