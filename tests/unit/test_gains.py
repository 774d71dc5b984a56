"""A promised gain against the step's true time without the mistake, on a model of a GPU."""

import random
import sys
from functools import partial

import pytest
from builder import with_own_classes
from device_model import ADD, record, step_ms
from msgspec.structs import replace
from recorded import TRACES, recorded_profile
from simulated import SIMULATED, simulated_profile

from lt_modprof import load
from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.gpu import dependencies, replay
from lt_modprof.profiles.schema import Clock
from lt_modprof.trace import names


def gains(profile, code="host-sync"):
    return {finding.module: finding.cost_ms for finding in profile.findings if finding.code == code}


def true_gain(program):
    return step_ms(partial(program, fixed=False)) - step_ms(partial(program, fixed=True))


def profile_of(program, folder, **options):
    return record(partial(program, fixed=False), **options).load(folder)


def item(device, module):
    with device.module(module):
        device.item()


def sync_between(gpu_ms, host_before, host_after):
    def program(device, fixed):
        device.kernel(gpu_ms)
        device.work(host_before)
        if not fixed:
            item(device, "a")
        device.work(host_after)
        device.kernel(1)

    return program


@pytest.mark.parametrize(
    ("gpu_ms", "host_before", "host_after", "gain"),
    [(50, 0, 0.5, 0.5), (50, 0, 21, 21), (50, 0, 70, 50), (50, 30, 30, 20), (10, 40, 5, 0)],
)
def test_a_sync_saves_the_overlap_that_it_prevents(tmp_path, gpu_ms, host_before, host_after, gain):
    program = sync_between(gpu_ms, host_before, host_after)
    assert true_gain(program) == pytest.approx(gain, abs=1.1)
    assert gains(profile_of(program, tmp_path)) == {"a": pytest.approx(true_gain(program), abs=0.05)}


def test_a_harmless_sync_says_so(tmp_path):
    (finding,) = profile_of(sync_between(50, 0, 0.1), tmp_path).findings
    assert "next to nothing" in finding.message


def test_a_sync_at_the_end_of_a_step_answers_for_the_start_of_the_next(tmp_path):
    def program(device, fixed):
        device.work(10)
        device.kernel(40)
        item(device, "a")

    for steps in (1, 3):
        assert gains(profile_of(program, tmp_path, steps=steps)) == {"a": pytest.approx(10, abs=0.05)}


@pytest.mark.parametrize("in_library", [False, True])
def test_a_second_sync_takes_over_from_the_first(tmp_path, in_library):
    def program(device, fixed):
        device.kernel(40)
        item(device, "a")
        with device.range(f"{names.LIBRARY_PREFIX}a check") if in_library else device.module("b"):
            device.item()
        device.work(20)

    nothing = pytest.approx(0, abs=0.05)
    together = {} if in_library else {"b": nothing, None: pytest.approx(20, abs=0.05)}
    profile = with_own_classes(record(partial(program, fixed=False))).load(tmp_path)
    assert gains(profile) == {"a": nothing, **together}


@pytest.mark.parametrize("event_cost", [0.003, 0.008, 0.02])
def test_what_recording_adds_is_not_promised(tmp_path, event_cost):
    """It slows the launches, and not the host's other work."""

    def program(device, fixed):
        device.kernel(35)
        if not fixed:
            item(device, "a")
        device.work(5)
        for _ in range(500):
            device.kernel(0.002, ADD, "aten::add", host_ms=0.01)

    profile = profile_of(program, tmp_path, steps=2, event_cost=event_cost)
    assert gains(profile)["a"] > 1.2 * true_gain(program)
    clock = Clock(steps=9, wall_ms=step_ms(partial(program, fixed=False)))
    assert gains(with_findings(replace(profile, clock=clock)))["a"] == pytest.approx(
        true_gain(program), rel=0.03
    )


def test_a_launch_that_waits_for_room_in_the_queue_is_no_work_of_the_hosts(tmp_path):
    def program(device, fixed):
        for _ in range(400):
            device.kernel(0.1)
            if not fixed:
                device.kernel(0.05, "nchwToNhwcKernel", "aten::cudnn_convolution")

    profile = profile_of(program, tmp_path)
    assert profile.totals.cpu.total_ms > 45  # more than the mended step takes
    assert gains(profile, "channels-last") == {None: pytest.approx(20, rel=0.02)}


def test_the_queue_limits_the_hosts_lead(tmp_path):
    def program(device, fixed):
        for _ in range(2000):
            device.kernel(0.02)
        if not fixed:
            item(device, "a")
        device.work(30)

    assert true_gain(program) == pytest.approx(1024 * 0.02, rel=0.02)
    assert gains(profile_of(program, tmp_path, steps=1))["a"] == pytest.approx(true_gain(program), rel=0.02)


@pytest.mark.parametrize(("load_ms", "gain"), [(30, None), (80, 30)])
def test_loading_saves_only_what_the_gpu_does_not_hide(tmp_path, load_ms, gain):
    def program(device, fixed):
        device.fetch(load_ms)
        device.kernel(50)

    assert gains(profile_of(program, tmp_path), "input-bound").get(None) == pytest.approx(gain, abs=0.05)


def test_loading_that_makes_the_gpu_idle_only_later(tmp_path):
    def program(device, fixed):
        device.fetch(0 if fixed else 30)
        device.kernel(40, host_ms=25)

    clock = Clock(steps=9, wall_ms=step_ms(partial(program, fixed=False)), data_wait_ms=0)
    profile = with_findings(replace(profile_of(program, tmp_path), clock=clock))
    assert gains(profile, "input-bound") == {None: pytest.approx(true_gain(program), abs=0.1)}
    assert "Fetching takes the host 30 ms" in str(profile)


def test_nothing_else_is_promised_while_the_workers_set_the_pace(tmp_path):
    def program(device, fixed):
        device.fetch(40, "_MultiProcessingDataLoaderIter")
        sync_between(30, 0, 20)(device, fixed)

    profile = profile_of(program, tmp_path)
    assert [(each.code, round(each.cost_ms)) for each in profile.findings] == [
        ("input-bound", 39),
        ("host-sync", 0),
    ]


def test_a_wait_for_workers_behind_a_busy_gpu_hides_no_other_gain(tmp_path):
    def program(device, fixed):
        device.fetch(30, "_MultiProcessingDataLoaderIter")
        if not fixed:
            item(device, "a")
        device.work(25)
        device.kernel(70)

    profile = profile_of(program, tmp_path)
    assert (profile.bound, gains(profile, "input-bound")) == ("host", {})
    assert gains(profile) == {"a": pytest.approx(true_gain(program), abs=0.1)}


@pytest.mark.parametrize(("wire_ms", "gain"), [(15, None), (35, 15)])
def test_communication_saves_only_what_compute_does_not_hide(tmp_path, wire_ms, gain):
    def program(device, fixed):
        device.kernel(20)
        device.all_reduce(wire_ms)
        device.kernel(20)
        device.join()
        device.kernel(1)

    assert gains(profile_of(program, tmp_path), "exposed-communication").get(None) == pytest.approx(
        gain, abs=0.05
    )


@pytest.mark.parametrize("seed", range(25))
def test_random_steps(tmp_path, seed):
    draw = random.Random(seed)
    parts = [(draw.choice(["gpu", "gpu", "host", "wire", "join"]), draw.uniform(0.1, 10)) for _ in range(20)]
    parts.insert(draw.randrange(20), ("mistake", 0))
    parts.insert(draw.randrange(20), (draw.choice(["library", "host"]), 1))

    def program(device, fixed):
        for kind, ms in parts:
            if kind == "library":
                with device.range(f"{names.LIBRARY_PREFIX}a check"):
                    device.item()
            elif kind == "mistake" and not fixed:
                item(device, "a")
            elif kind in ("gpu", "host", "wire"):
                {"gpu": device.kernel, "host": device.work, "wire": device.all_reduce}[kind](ms)
            elif kind == "join":
                device.join()
        device.join()
        device.kernel(1)

    profile = profile_of(program, tmp_path)
    assert profile.what_ifs[0].before_ms[0] == pytest.approx(profile.totals.wall_ms, rel=0.01)
    assert gains(profile)["a"] == pytest.approx(true_gain(program), rel=0.25, abs=0.01 * profile.wall_ms)


def test_all_ranks_gain_from_the_fix_of_one(tmp_path):
    def program(device, is_late):
        sync_between(50, 0, 21)(device, fixed=not is_late)
        device.all_reduce(1 if is_late else 22)
        device.join()

    for rank in range(4):
        record(partial(program, is_late=rank == 2), rank=rank, world_size=4).save(
            tmp_path / f"rank{rank}.json"
        )
    assert gains(load(tmp_path)) == {"a": pytest.approx(21, abs=0.05)}


def test_a_cause_that_is_worst_elsewhere_on_each_rank_is_named_once(tmp_path):
    def program(device, worst):
        for index in range(40):
            with device.module("ab"[index % 2]):
                device.kernel(0.01, host_ms=0.6 if index % 2 == worst else 0.5)

    for rank in range(2):
        record(partial(program, worst=rank), rank=rank, world_size=2).save(tmp_path / f"rank{rank}.json")
    assert [finding.code for finding in load(tmp_path).findings] == ["launch-bound"]


def test_ranks_saved_without_replays_keep_their_findings(tmp_path):
    """As release 0.1.0 saved them."""
    for rank in range(2):
        profile = record(partial(sync_between(50, 0, 21), fixed=rank == 0), rank=rank, world_size=2).load(
            tmp_path
        )
        old = replace(profile, what_ifs=None, idle=(), kernel_kinds=(), bound=None)
        old.save(tmp_path / "saved" / f"rank{rank}.modprof.json")
    merged = load(tmp_path / "saved")
    assert (len(merged.ranks), merged.bound, gains(merged)) == (2, None, {"a": pytest.approx(21, abs=0.05)})
    assert "host-sync (saves up to 21.0" in str(merged)


@pytest.mark.parametrize("name", TRACES + SIMULATED)
def test_the_replay_gives_back_the_recorded_step(name):
    profile = recorded_profile(name) if name in TRACES else simulated_profile(name)
    # The legacy trace's last step runs on after its kernels' records have stopped.
    tolerance = 0.06 if "legacy" in name else 0.02
    for each in profile.what_ifs:
        if not profile.start_ups:
            assert each.before_ms[0] == pytest.approx(profile.totals.wall_ms, rel=tolerance)
        assert all(after <= before for after, before in zip(each.after_ms, each.before_ms, strict=True))
    costs = [finding.cost_ms for finding in profile.findings]
    assert costs == sorted(costs, reverse=True)
    assert all(0 <= cost < profile.wall_ms for cost in costs)


def test_the_replays_work_grows_with_the_events_and_no_faster(tmp_path):
    """Counted in lines run, with a sync in every module."""

    def lines_run(modules):
        def program(device):
            for index in range(modules):
                device.kernel(1)
                device.all_reduce(0.1)
                item(device, f"m{index}")

        path, lines = record(program, steps=1).save(tmp_path / "trace.json"), 0

        def count(frame, event, _):
            nonlocal lines
            lines += event == "line"
            return count if frame.f_code.co_filename in (dependencies.__file__, replay.__file__) else None

        earlier = sys.gettrace()
        sys.settrace(count)
        try:
            load(path)
        finally:
            sys.settrace(earlier)
        return lines

    assert 6 < lines_run(320) / lines_run(40) < 8.5
