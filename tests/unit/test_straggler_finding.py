"""One `straggler` finding, from the ranks' histories and from whatever windows there are."""

import pytest
from built_windows import made
from device_model import record
from msgspec.structs import replace

from lt_modprof import load
from lt_modprof.analysis.findings import with_budget
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.job_facts import JobFacts
from lt_modprof.profiles.late_rank import Straggler
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.schema import Repeat
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.sections.verdict import bound_sentence, slow_rank

LATE = Straggler(rank=1, cause="slower", cost_ms=38.0, step_ms=52.0)


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """Rank 0's alone, and both merged. Rank 1 takes 40 ms longer in `slow`."""
    folder = tmp_path_factory.mktemp("ranks")
    for rank in (0, 1):

        def program(device, rank=rank):
            with device.module("slow"):
                device.kernel(10 + 40 * rank)
            device.all_reduce(41 - 40 * rank)
            device.join()
            device.sync()

        record(program, rank=rank, world_size=2).save(folder / f"rank{rank}.json")
    return load(folder / "rank0.json"), load(folder)


def at_the_end(profile, straggler):
    return with_budget(replace(profile, job=JobFacts(straggler=straggler)), (), 0)


def found(profile, code="straggler"):
    return [each for each in profile.findings if each.code == code]


def test_one_ranks_window_is_enough(windows):
    alone, _ = windows
    assert not found(alone) and found(alone, "exposed-communication")
    profile = at_the_end(alone, LATE)
    (finding,) = found(profile)
    assert (finding.cost_ms, finding.module) == (38.0, None)
    assert finding.message.startswith("Rank 1 holds the others up by 38 ms a step (73%)")
    assert not found(profile, "exposed-communication")  # it is the same time, and that advice is wrong
    assert "bound by the slowest rank (1)" in bound_sentence(profile)
    assert "Rank 1 holds" in str(profile)
    assert not report_view(profile).ranks


def test_a_rotating_one_marks_no_rank(windows):
    for window in windows:
        profile = at_the_end(window, replace(LATE, rank=None))
        assert [each.message[:19] for each in found(profile)] == ["A rank that changes"]
        assert slow_rank(profile) is None
        assert not any(line.is_slow for line in report_view(profile).ranks)


def test_merged_windows_add_the_module(windows):
    (finding,) = found(at_the_end(windows[1], LATE))
    assert (finding.cost_ms, finding.module) == (38.0, "slow")
    assert "40 ms more in slow" in finding.message


def test_windows_still_speak_where_the_histories_do_not(windows):
    (finding,) = found(at_the_end(windows[1], None))
    assert (finding.module, finding.cost_ms) == ("slow", pytest.approx(40, abs=0.5))


def test_it_goes_when_the_straggler_has(windows):
    assert not found(at_the_end(at_the_end(windows[0], LATE), None))


def test_validation_is_not_given_trainings_straggler(windows):
    validating = replace(windows[0], run=replace(windows[0].run, stage="validate"))
    assert not found(at_the_end(validating, LATE))


def with_a_hang(folder, rank, place, lead=40):
    """Rank 1 takes `lead` ms longer in `slow`. In the second step, `rank` hangs for 3 s in `place`."""
    for own in (0, 1):
        hangs = iter([0, 0, 3000, 0])  # the first step is not recorded

        def program(device, own=own, hangs=hangs):
            hang = next(hangs)
            own_hang = {place: hang} if own == rank else {}
            device.fetch(1 + own_hang.get("data", 0))
            for name, ms in (("slow", 10 + lead * own), ("other", 5)):
                with device.module(name):
                    device.kernel(ms + own_hang.get(name, 0))
            device.all_reduce(1 + lead * (1 - own) + (0 if own == rank else hang))
            device.join()
            device.sync()

        record(program, steps=3, rank=own, world_size=2).save(folder / f"rank{own}.json")
    return load(folder)


@pytest.mark.parametrize("place", ["slow", "other", "data"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_hang_in_the_window_is_no_part_of_the_usual_lead(tmp_path, rank, place):
    (finding,) = found(at_the_end(with_a_hang(tmp_path, rank, place), LATE))
    assert (finding.cost_ms, finding.module) == (38.0, "slow")
    assert "It spends 40 ms more in slow" in finding.message


@pytest.mark.parametrize("place", ["slow", "data"])
def test_a_hang_alone_explains_nothing(tmp_path, place):
    window = with_a_hang(tmp_path, 1, place, lead=0)
    assert not found(window)
    (finding,) = found(at_the_end(window, LATE))
    assert finding.module is None and finding.message.count(" ms") == 1


@pytest.mark.parametrize("work", ["update", "periodic"])
def test_a_regular_long_step_is_no_hang(tmp_path, work):
    repeat = Repeat(period=3, steps=(1,), extra_ms=200) if work == "periodic" else None
    for rank in (0, 1):
        is_long = iter([False, False, True, False])

        def program(device, rank=rank, is_long=is_long):
            with device.module("slow"):
                device.kernel(10 + 40 * rank)
            device.all_reduce(41 - 40 * rank)
            device.join()
            if next(is_long):
                with device.module("generator") if repeat else device.range("Optimizer.step#Adam.step"):
                    device.kernel(200)
            device.sync()

        record(program, rank=rank, world_size=2, step=0, repeat=repeat).save(tmp_path / f"rank{rank}.json")
    (finding,) = found(load(tmp_path))
    assert (finding.module, finding.cost_ms) == ("slow", pytest.approx(40, abs=0.5))


def test_a_hang_makes_no_stage_the_slowest():
    quick = made([{"first": (10 + hang, 10)} for hang in (0, 3000, 0)], rank=0, world_size=2)
    slow = made([{"second": (30, 30)}] * 3, rank=1, world_size=2)
    stages = stage_imbalance(merge([quick, slow]))
    assert stages.slowest.rank == 1
    assert (stages.slowest_ms, stages.quickest_ms, stages.mean_ms) == pytest.approx((60, 20, 40))
