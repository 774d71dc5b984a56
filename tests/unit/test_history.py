"""`lt-modprof history` on built runs."""

import gzip
import os
import random
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from builder import training_trace
from built_runs import commit_of, history_json, noisy_window, printed, save_run, save_runs, with_clock
from built_windows import BASE, at_length, jittered, load_of, made
from msgspec.structs import replace

from lt_modprof.cli import main
from lt_modprof.profiles.schema import Repeat
from lt_modprof.regression.history.transitions import STEP_PRICE, cheapest_steps
from lt_modprof.reporters.text import SCREEN_LINES
from lt_modprof.storage import job_files, layout

FORMATS = Path(__file__).parents[1] / "formats"
RUNS = Path("runs")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def history(capsys):
    def of(windows):
        save_runs(RUNS, windows)
        return history_json(capsys, RUNS)

    return of


def found(history):
    return [(change["module"], change["run"]) for change in history["changes"]]


def in_modules(history):
    return [each for each in found(history) if each[0] is not None]


def test_a_change_has_its_module_run_commit_size_operator_and_setting(history, capsys):
    result = history(
        noisy_window(run, head=1.5 if run >= 11 else 1, run={"torch_version": "2.9" if run >= 11 else "2.8"})
        for run in range(14)
    )
    assert [run["path"] for run in result["runs"]] == [f"runs/{run}" for run in range(14)]
    assert [run["commit"] for run in result["runs"]] == list(map(commit_of, range(14)))
    assert (result["verdict"], found(result)) == ("changed", [("head", "runs/11"), (None, "runs/11")])
    change = result["changes"][0]
    assert (change["before_ms"], change["after_ms"]) == pytest.approx((12, 18), rel=0.03)
    assert (change["commit"], change["previous_run"], change["until"]) == (commit_of(11), "runs/10", None)
    assert (change["quantity"], change["runs_before"], change["runs_after"]) == ("all", 11, 3)
    operator = change["operators"][0]
    assert (operator["name"], operator["before_ms"]) == ("aten::added", 0)
    assert operator["after_ms"] == pytest.approx(6, rel=0.03)
    text = " ".join(printed(capsys, "history", RUNS).split())
    assert "Since run 11 (commit abababa, after aaaaaaa): head is up" in text
    assert "mostly in aten::added" in text and "The torch version differs: 2.8 before, 2.9 after." in text
    assert "lt-modprof diff runs/10 runs/11" in text


@pytest.mark.parametrize("first_slow", [1, 2, 9])
def test_a_change_at_either_end(history, first_slow):
    result = history(noisy_window(run, mlp=1.15 if run >= first_slow else 1) for run in range(10))
    assert in_modules(result) == [("layers.N.mlp", f"runs/{first_slow}")]


def test_one_slow_commit_that_is_taken_back(history):
    result = history(noisy_window(run, head=1.3 if run == 4 else 1) for run in range(10))
    assert in_modules(result) == [("head", "runs/4"), ("head", "runs/5")]
    directions = {(change["run"], change["after_ms"] > change["before_ms"]) for change in result["changes"]}
    assert directions == {("runs/4", True), ("runs/5", False)}


def test_a_creep_is_one_change(history, capsys):
    result = history(noisy_window(run, attn=1.02 ** min(max(run - 5, 0), 15)) for run in range(26))
    (change,) = [each for each in result["changes"] if each["module"]]
    assert change["module"] == "layers.N.attn" and len({each["run"] for each in result["changes"]}) == 1
    assert change["run"] in ("runs/5", "runs/6", "runs/7") and change["until"] in (
        "runs/19",
        "runs/20",
        "runs/21",
    )
    assert change["after_ms"] / change["before_ms"] == pytest.approx(1.02**15, rel=0.03)
    assert "Creeping from run" in printed(capsys, "history", RUNS)


def test_two_changes_are_not_also_a_third_in_their_parent(history):
    result = history(
        noisy_window(run, head=1.5 if run >= 4 else 1, attn=1.04 ** min(max(run - 9, 0), 10))
        for run in range(22)
    )
    assert in_modules(result) == [("head", "runs/4"), ("layers.N.attn", "runs/10")]


def test_all_modules_alike_count_on_a_gpu(history):
    result = history(noisy_window(run, pace=1.3 if run >= 6 else 1) for run in range(12))
    assert {run for _, run in found(result)} == {"runs/6"}
    assert all(
        each["after_ms"] / each["before_ms"] == pytest.approx(1.3, rel=0.05) for each in result["changes"]
    )


def test_on_a_cpu_they_are_a_doubt_and_hide_no_module(history):
    result = history(
        noisy_window(run, device="cpu", pace=1.4 if run >= 6 else 1, head=2 if run >= 9 else 1)
        for run in range(14)
    )
    assert in_modules(result) == [("head", "runs/9")] and {run for _, run in found(result)} == {"runs/9"}
    assert "From runs/6 on, all modules are" in result["series"][0]["doubts"][0]


def test_where_most_modules_get_faster_the_others_are_not_called_slower(history):
    faster = {"attn": 0.75, "mlp": 0.75, "tiny": 0.75}
    result = history(noisy_window(run, device="cpu", **(faster if run >= 6 else {})) for run in range(12))
    assert not [change for change in result["changes"] if change["after_ms"] > change["before_ms"]]


@pytest.mark.parametrize("factor", [1, 1.12])
def test_batches_of_varying_size_neither_cause_a_change_nor_hide_one(history, factor):
    generator = random.Random(1)

    def lengths(run):  # they also grow by half
        return [round(generator.lognormvariate(0, 0.4) * (150 if run >= 5 else 100)) for _ in range(3)]

    result = history(noisy_window(run, lengths(run), attn=factor if run >= 12 else 1) for run in range(20))
    assert len(result["series"]) == 1
    assert in_modules(result) == ([] if factor == 1 else [("layers.N.attn", "runs/12")])
    assert result["verdict"] == ("unchanged" if factor == 1 else "changed")


def test_a_slightly_longer_fixed_batch_is_no_change(history):
    assert not found(history(noisy_window(run, [120 if run >= 6 else 100] * 3) for run in range(12)))


def test_runs_that_cannot_be_compared_form_named_series(history, capsys):
    other_model = made([{"stem": (1, 2), "body": (3, 4)}] * 3, gpu="A100")
    kinds = [
        lambda run: noisy_window(run, run={"gpu": "A100"}),
        lambda run: noisy_window(run, pace=0.5, run={"gpu": "H100"}),
        lambda run: noisy_window(run, [400] * 3, run={"gpu": "A100"}),
        lambda run: noisy_window(run, pace=2, run={"gpu": "A100", "eager": True}),
        lambda run: noisy_window(run, device="cpu", pace=9),
        lambda run: noisy_window(run, device="cpu", pace=30, run={"extras": ("with_stack",)}),
        lambda run: other_model,
    ]
    result = history(kinds[run % 7](run) for run in range(21))
    assert not found(result)
    assert [run["series"] for run in result["runs"]] == [6, 5, 4, 3, 2, 1, 0] * 3
    names = [series["name"] for series in reversed(result["series"])]
    assert len(set(names)) == 7
    for name, fact in zip(
        names,
        ["A100", "H100", "3,200 elements", "force_eager", "CPU", "with_stack", "3 modules"],
        strict=True,
    ):
        assert fact in name
    assert "The runs form 7 series" in printed(capsys, "history", RUNS)
    unfolded = printed(capsys, "history", RUNS, "--format", "markdown").partition("<details>")[0]
    assert "No significant change in 21 runs (7 series, each judged alone)." in unfolded


def test_a_wider_model_is_another_model(history):
    def sized(profile, parameters):
        return replace(profile, modules=tuple(replace(row, parameters=parameters) for row in profile.modules))

    result = history(sized(noisy_window(run, pace=1 + run // 3), 100 + run // 3) for run in range(6))
    assert (found(result), len(result["series"])) == ([], 2)


def maybe_compiled(run, is_compiled, device="cuda"):
    """As a whole, so that only the root has a row."""
    generator = random.Random(run)
    times, pace = (
        {"": (16, 32)} if is_compiled else BASE | {"": (0.3, 0.3)},
        generator.lognormvariate(0, 0.01),
    )
    steps = [jittered(times, generator, 0.02, pace) for _ in range(3)]
    return made(steps, device, compiled=[""] * is_compiled)


@pytest.mark.parametrize("compiled", [range(4), range(4, 10)])
def test_compiling_the_model_is_a_change_and_not_another_model(history, compiled):
    result = history(maybe_compiled(run, run in compiled) for run in range(10))
    assert (len(result["series"]), in_modules(result)) == (1, [("", "runs/4")])
    change = result["changes"][0]
    assert sorted([change["before_ms"], change["after_ms"]]) == pytest.approx([48, 70.7], rel=0.03)
    assert any("torch.compile differs" in each for each in change["also_changed"])


def test_a_compiled_run_has_no_pace_and_no_times_of_the_modules_inside(history):
    (series,) = history(maybe_compiled(run, run < 3, "cpu") for run in range(10))["series"]
    assert series["pace"] == pytest.approx([1] * 10, abs=0.05) and len(set(series["pace"][:3])) == 1
    (head,) = [curve["ms"] for curve in series["curves"] if curve["module"] == "head"]
    assert head[:3] == [None] * 3 and head[3:] == pytest.approx([12] * 7, rel=0.05)


@pytest.mark.parametrize(
    "odd", [{"reason": "capture"}, {"reason": "slowdown"}, {"eager": True}, {"cold": True}], ids=str
)
def test_a_window_that_does_not_stand_for_its_run_is_left_out(capsys, odd):
    for run in range(10):
        extra = [noisy_window(run, head=3, run=odd)] if run >= 5 else []
        save_run(RUNS / str(run), run, noisy_window(run), noisy_window(run + 50), *extra)
    result = history_json(capsys, RUNS)
    assert (result["verdict"], {run["windows"] for run in result["runs"]}) == ("unchanged", {2})


def test_a_busy_cpu_is_no_change(history):
    busy = {"tiny": 200, "loads": [load_of(30)] * 3}
    result = history(noisy_window(run, device="cpu", **(busy if run in (4, 9) else {})) for run in range(10))
    assert (result["verdict"], found(result)) == ("inconclusive", [])


def test_periodic_work_that_only_some_windows_hold_is_no_change(history):
    repeat = Repeat(period=50, steps=(6,), extra_ms=100)

    def window(run):
        steps = [
            jittered(at_length(100, head=9 if step == 1 and run >= 5 else 1), random.Random(run), 0.02)
            for step in range(3)
        ]
        return made(steps, repeat=repeat if run >= 5 else replace(repeat, steps=(20,)))

    result = history(map(window, range(10)))
    assert not found(result) and "periodic work" in result["series"][0]["notes"][0]


def test_a_new_module_is_named_and_a_renamed_one_is_not(history):
    def window(run):
        base = {("output" if name == "head" and run >= 3 else name): times for name, times in BASE.items()}
        base |= {"layers.0.mlp.extra": (2, 4)} if run >= 7 else {}
        return made([jittered(base, random.Random(3 * run + step), 0.02) for step in range(3)])

    result = history(map(window, range(11)))
    assert in_modules(result) == [("layers.0.mlp.extra", "runs/7")] and result["changes"][0]["before_ms"] == 0


def test_the_clock_shows_a_lasting_change_outside_modules_and_doubts_a_brief_one(history):
    wall_ms = [100, 100, 100, 140, 100, 100, 100, 130, 130, 130, 130, 130, 170]
    result = history(with_clock(noisy_window(run), ms) for run, ms in enumerate(wall_ms))
    assert found(result) == [(None, "runs/7")] and result["changes"][0]["quantity"] == "wall"
    assert "In the newest run, step wall time is up" in result["series"][0]["doubts"][0]


def test_a_damaged_run_is_named_and_skipped(capsys):
    files = [save_run(RUNS / str(run), run, noisy_window(run))[0] for run in range(7)]
    content = Path(files[0]).read_bytes()
    newer = gzip.decompress(content).replace(b'"schema_version":1', b'"schema_version":9')
    for path, damaged in zip(files[1:], [content[:300], b"", b"{}", newer], strict=False):
        Path(path).write_bytes(damaged)
    result = history_json(capsys, RUNS)
    assert [run["path"] for run in result["runs"]] == ["runs/0", "runs/5", "runs/6"]
    assert [each["path"] for each in result["skipped"]] == files[1:5]
    for each, cause in zip(result["skipped"], ["cut off", "empty", "damaged", "newer"], strict=True):
        assert cause in each["reason"]
    text = printed(capsys, "history", RUNS)
    assert "(4 paths skipped)" in text and files[1] in text


def test_saved_profiles_are_found_at_any_depth_and_beside_runs(capsys):
    files = [save_run(RUNS / str(run), run, noisy_window(run))[0] for run in range(4)]
    os.rename(files[0], "runs/old.json")
    os.rename(files[1], "runs/1/profile.json.gz")
    shutil.copy(files[2], "runs/2/copy.json")
    Path("runs/3/config.json").write_text('{"lr": 0.1}')
    Path("runs/3/cut.json").write_bytes(Path(files[3]).read_bytes()[:300])
    result = history_json(capsys, RUNS)
    paths = [run["path"] for run in result["runs"]]
    assert paths == ["runs/old.json", "runs/1/profile.json.gz", "runs/2", "runs/3"]
    assert [each["path"] for each in result["skipped"]] == ["runs/2/copy.json", "runs/3/cut.json"]
    alone = history_json(capsys, "runs/1")
    assert (len(alone["runs"]), alone["skipped"]) == (1, [])


def test_no_trace_is_opened_and_status_files_are_no_recordings(capsys):
    for run in range(2):
        (path,) = save_run(RUNS / str(run), run, noisy_window(run))
        os.mkfifo(path.replace(layout.PROFILE_SUFFIX, layout.TRACE_SUFFIX))  # opening it would never return
        Path(job_files.status_path(str(RUNS / str(run)), "abc", 0)).write_text("{}")
    result = history_json(capsys, RUNS, RUNS / "1", "./runs")
    assert (len(result["runs"]), result["skipped"]) == (2, [])
    assert len(layout.find_windows("runs", by_any_name=True)) == 2


def test_runs_in_one_folder_are_told_apart_and_diff_takes_their_paths(capsys):
    for run in range(6):
        save_run(RUNS, run, *(noisy_window(2 * run + each, head=2 if run >= 3 else 1) for each in range(2)))
    result = history_json(capsys, RUNS)
    assert [(run["commit"], run["windows"]) for run in result["runs"]] == [
        (commit_of(run), 2) for run in range(6)
    ]
    change = result["changes"][0]
    assert change["run"] == result["runs"][3]["path"]
    assert main(["diff", change["previous_run"], change["run"], "--fail-above", "50%"]) == 1


def test_ranks_are_merged(capsys):
    for run in range(8):
        for rank in range(2):
            slow = 2 if rank and run >= 4 else 1
            save_run(RUNS / str(run), run, noisy_window(run, head=slow, run={"rank": rank, "world_size": 2}))
    change = history_json(capsys, RUNS)["changes"][0]
    assert (change["module"], change["run"]) == ("head", "runs/4")
    assert change["after_ms"] == pytest.approx(18, rel=0.04)


def save_ranks(folder, run, ranks=(0, 1), windows=1):
    """The second rank is the slower one. Returns each rank's files."""
    profiles = [noisy_window(run, head=1 + rank, run={"rank": rank, "world_size": 2}) for rank in ranks]
    return [save_run(folder, run, *[profile] * windows) for profile in profiles]


def test_a_window_that_lacks_a_rank_is_left_out_or_else_said_to(capsys):
    for run in range(8):
        _, of_second = save_ranks(RUNS / str(run), run, windows=2)
        for path in of_second[: max(run - 3, 0)]:
            os.remove(path)
    result = history_json(capsys, RUNS)
    assert (in_modules(result), result["runs"][4]["windows"]) == ([("head", "runs/5")], 1)
    assert "The number of recorded ranks differs: 2 before, 1 after." in result["changes"][0]["also_changed"]


@pytest.mark.parametrize("rank", [0, 1])
def test_of_several_ranks_the_damaged_one_is_named(capsys, rank):
    damaged = save_ranks(RUNS, 0, windows=2)[rank][0]
    os.truncate(damaged, 100)
    (skipped,) = history_json(capsys, RUNS)["skipped"]
    assert skipped == {"path": damaged, "reason": "it is cut off: the gzip stream ends early"}


def test_a_reason_for_skipping_hides_the_host_from_others(capsys, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node17")
    save_runs(RUNS, map(noisy_window, range(2)))
    (folder := RUNS / "Dec31_node17").mkdir()
    (folder / "worker.1.pt.trace.json").write_text('{"traceEvents": [')
    page = printed(capsys, "history", RUNS, "--format", "markdown")
    assert "worker.1.pt.trace.json" in page and "node17" not in page


def test_runs_in_one_folder_are_compared_by_their_first_ranks(capsys):
    for run in range(2):
        save_ranks(RUNS, run)
    paths = [run["path"] for run in history_json(capsys, RUNS)["runs"]]
    assert paths == ["runs/epoch0000-step000005-rank0", "runs/epoch0000-step000005-rank0-v1"]


def test_runs_that_wrote_into_one_folder_at_the_same_time_stay_whole(capsys):
    for run in range(2):
        for epoch, path in enumerate(save_run(RUNS, run, *map(noisy_window, range(3)))):
            os.rename(path, Path(path).with_name(f"host_1.{10 * epoch + run}{layout.PROFILE_SUFFIX}"))
    runs = history_json(capsys, RUNS)["runs"]
    assert [(run["commit"], run["windows"]) for run in runs] == [(commit_of(0), 3), (commit_of(1), 3)]


def test_a_window_that_is_given_by_itself_keeps_its_path(capsys):
    folders = [os.path.dirname(path) for path in save_run(RUNS, 0, noisy_window(0), noisy_window(1))]
    assert [run["path"] for run in history_json(capsys, *folders)["runs"]] == folders


def test_loose_profiles_other_tools_traces_and_urls(capsys):
    for run in range(3):
        (path,) = save_run(Path("whole") / str(run), run, noisy_window(run))
        assert main(["report", path, "--format", "json", "-o", f"loose/{2 - run}.json"]) == 0
        assert main(["report", path, "--format", "json", "-o", f"memory://history/{run}.json"]) == 0
        training_trace([BASE] * 3).save(Path(f"traces/{run}/worker.{run}.pt.trace.json"))
    for _ in range(2):  # its own result is no run, and may be replaced
        assert main(["history", "loose", "--format", "json", "-o", "loose/history.json"]) == 0
    assert [run["path"] for run in history_json(capsys, "loose")["runs"]] == [
        f"loose/{run}.json" for run in (2, 1, 0)
    ]
    assert [run["path"] for run in history_json(capsys, "traces")["runs"]] == [
        f"traces/{run}" for run in range(3)
    ]
    assert len(history_json(capsys, "memory://history")["runs"]) == 3


def test_profiles_of_earlier_releases_take_part(capsys):
    sides = ["before"] * 3 + ["after"] * 3
    for run, side in enumerate(sides):
        (folder := RUNS / str(run) / "step000005-rank0").mkdir(parents=True)
        shutil.copy(
            FORMATS / f"profile-v1-compared-{side}.json.gz", folder / f"host_1.{run}{layout.PROFILE_SUFFIX}"
        )
    result = history_json(capsys, RUNS)
    assert {run for _, run in found(result)} == {"runs/3"} and in_modules(result)
    assert {run["commit"] for run in result["runs"]} == {None}
    every = sorted(FORMATS.glob("profile-*"))
    for form in ("text", "markdown", "html"):
        assert printed(capsys, "history", *every, "--format", form)
    assert len(history_json(capsys, *every)["runs"]) == len(every)


def test_runs_without_sizes_stay_in_their_series(history):
    def without_sizes(profile):
        return replace(profile, step_rows=tuple(replace(row, batch=None) for row in profile.step_rows))

    windows = [noisy_window(run, head=1.3 if run >= 5 else 1) for run in range(10)]
    result = history([*map(without_sizes, windows[:5]), *windows[5:]])
    assert in_modules(result) == [("head", "runs/5")] and len(result["series"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["nowhere"], "no such file"), (["."], "it holds no traces or saved profiles")]
)
def test_nothing_to_read_is_an_error(capsys, arguments, cause):
    assert main(["history", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_one_run_is_inconclusive_and_other_stages_are_asked_for(history, capsys):
    assert history([noisy_window(0)])["verdict"] == "inconclusive"
    save_run(RUNS / "0", 0, noisy_window(0, run={"stage": "validate"}))
    assert [run["path"] for run in history_json(capsys, RUNS, "--stage", "validate")["runs"]] == ["runs/0"]


def test_the_text_fits_a_screen(history, capsys):
    history(noisy_window(run, head=1 + run // 4 % 2, run={"gpu": str(max(run - 50, 0))}) for run in range(60))
    lines = printed(capsys, "history", RUNS).splitlines()
    assert len(lines) <= SCREEN_LINES and max(map(len, lines)) <= 100
    assert "12 changes in 60 runs" in lines[0]


def test_the_partition_is_the_cheapest_of_all():
    generator = np.random.default_rng(0)
    values, weights = generator.normal(0, 3, (20, 7)), generator.uniform(0.5, 2, (20, 7))

    def cost(row, starts):
        parts = zip(np.split(values[row], starts), np.split(weights[row], starts), strict=True)
        return sum(w @ (v - np.average(v, weights=w)) ** 2 + STEP_PRICE for v, w in parts)

    every = [[start for start in range(1, 7) if mask >> start & 1] for mask in range(0, 128, 2)]
    for row, steps in enumerate(cheapest_steps(values, weights)):
        assert [step.first_after for step in steps] == min(
            every, key=lambda starts, row=row: cost(row, starts)
        )


@pytest.mark.parametrize("form", ["text", "markdown", "html", "json"])
def test_report_names_the_run_that_it_shows_of_several(capsys, form):
    save_runs(RUNS, map(noisy_window, range(3)))
    assert main(["report", "runs", "--format", form]) == 0
    out, err = capsys.readouterr()
    note = " ".join((err if form == "json" else out).replace("`", "").split())
    assert "runs holds 3 runs, and this is of the newest: runs/2." in note
    assert main(["report", "runs/2", "--format", form]) == 0
    assert "holds 3 runs" not in "".join(capsys.readouterr())


def test_the_largest_change_comes_first_whichever_way_it_goes(history):
    result = history(
        noisy_window(run, **({"embed": 1.5, "mlp": 0.5} if run >= 3 else {})) for run in range(6)
    )
    assert in_modules(result) == [("layers.N.mlp", "runs/3"), ("embed", "runs/3")]


def test_a_short_wait_for_data_that_doubles_does_not_matter(history):
    def window(run):
        profile = with_clock(noisy_window(run), 70)
        return replace(profile, clock=replace(profile.clock, data_wait_ms=(0.4, 0.9, 9)[run // 4]))

    assert [(each["quantity"], each["run"]) for each in history(map(window, range(12)))["changes"]] == [
        ("data_wait", "runs/8")
    ]


def test_a_window_that_has_only_its_trace_so_far_belongs_to_its_run(capsys):
    save_run(RUNS, 0, noisy_window(0))
    trace = RUNS / "epoch0001-step000015-rank0" / f"host_1.{2 * 10**18}{layout.RAW_TRACE_SUFFIX}"
    training_trace([BASE] * 3, epoch=1, step=15).save(trace)
    assert [(run["path"], run["commit"]) for run in history_json(capsys, RUNS)["runs"]] == [
        ("runs", commit_of(0))
    ]
