"""Two real gloo ranks on loopback. Starting them is slow, so one pair runs many scenarios in turn."""

import json
from dataclasses import dataclass
from pathlib import Path

import lightning
import pytest
from msgspec.structs import replace
from processes import run_script
from training import fit, owners_of, rows, saved_profiles

from lt_modprof import load
from lt_modprof.analysis.findings import with_budget
from lt_modprof.integrations import this_machine
from lt_modprof.recording.window import TRANSITIONS, State
from lt_modprof.reporters.text import module_report

pytestmark = pytest.mark.xdist_group("two ranks")
LINEARS = {"net.0.fc", "net.1.fc"}
HAS_TIMED_VALIDATION = lightning.__version__ >= "2.6"
STOPPED = ["stopped_rank:step", "stopped_rank:export"]
BROKEN_MONITORS = [
    f"monitors_on_a_broken_rank:{each}" for each in ("0:_begin_epoch", "1:_begin_epoch", "1:__init__")
]
SCENARIOS = [
    "straggler",
    "compiled",
    "without_us",
    "with_everything",
    "only_rank_1_records",
    "uneven_epochs",
    "very_uneven_epochs",
    "stop_in_mid_epoch",
    "stop_after_uneven_epochs",
    "failure_after_an_agreed_stop:1",
    "slowdown",
    "broken_export",
    "short_epochs",
    "costly_windows",
    "restarted",
    *STOPPED,
    *BROKEN_MONITORS,
    *["timed_validation", "timed_validation:validate"] * HAS_TIMED_VALIDATION,
    "fsdp2",
]
PLACES = [f"{a.name}-{b.name}" for a, targets in TRANSITIONS.items() for b in State if b in targets]
# A window is dropped only on a rank that is far behind, which tests/unit/test_session_ranks.py covers.
PLACES = [name for name in PLACES if "DROPPED" not in name]
PLACES += ["__init__", "_begin_epoch", "end_step", "export", "settle", "close"]
FAULTS = [f"fault:{rank}:{place}" for rank in (0, 1) for place in PLACES]


def shared_part(profile):
    """Each rank has its own budget, and logs at its own step. Only rank 0 follows the job."""
    return with_budget(replace(profile, logged_step=None, job=None), (), profile.budget_steps)


@dataclass
class Outcome:
    folder: Path
    output: str

    def seen(self, rank):
        return json.loads((self.folder / f"seen{rank}").read_text())

    def agreed(self):
        """The merged profile and what rank 0 saw, having checked that rank 1 has the same."""
        assert self.seen(0) == self.seen(1)
        first, second = (shared_part(load(self.folder / f"profile{rank}")) for rank in (0, 1))
        assert first == second
        return load(self.folder / "profile0"), self.seen(0)


def run(folder, scenarios):
    # With this limit, a rank that waits for the long deadline outlasts the process group's and fails.
    output = run_script("two_ranks.py", folder, *scenarios, LT_MODPROF_TIMEOUT_S=1000)
    return {scenario: Outcome(folder / scenario.replace(":", "_"), output) for scenario in scenarios}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run(tmp_path_factory.mktemp("ranks"), SCENARIOS)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return run(tmp_path_factory.mktemp("faults"), FAULTS)


def test_a_straggler_is_named_and_monitors_work(outcomes):
    outcome = outcomes["straggler"]
    result, seen = outcome.agreed()
    assert seen["epochs"] == 2  # EarlyStopping ended it
    assert list(outcome.folder.glob("best/*.ckpt"))
    assert owners_of(result, "AddmmBackward0") == LINEARS
    planted = rows(result)["net.2"]
    assert planted.slowest_rank == 1
    assert planted.slowest_rank_ms > 200 > planted.cpu.self_ms > 100
    assert [finding.module for finding in result.findings if finding.code == "straggler"] == ["net.2"]
    waiting = result.ranks[0].totals
    assert waiting.communication_ms >= waiting.exposed_communication_ms > waiting.cpu.backward_ms
    assert seen["metrics"]["modprof/step/communication_ms"] > 0
    assert load(outcome.folder / "host1").missing_ranks == (0,)


def test_a_module_blamed_on_rank_1_shows_rank_1s_operators(outcomes):
    result, _ = outcomes["straggler"].agreed()
    (sleep,) = [op for op in result.operators if (op.module, op.name) == ("net.2", "_Sleep")]
    assert (sleep.rank, sleep.cpu_ms > 200) == (1, True)
    assert "rank 1" in module_report(result, "net.2", 10)


def test_compiled(outcomes):
    result, _ = outcomes["compiled"].agreed()
    assert len(result.ranks) == 2
    assert owners_of(result, "CompiledFunctionBackward") == {"net"}


def test_we_issue_no_collective(outcomes):
    _, seen = outcomes["with_everything"].agreed()
    assert seen["collectives"] == outcomes["without_us"].seen(0)["collectives"] > 20
    assert len(load(outcomes["with_everything"].folder, "validate").ranks) == 2
    assert "modprof/validate/cpu_ms/net.N.fc" in seen["metrics"]


def test_ranges_and_callbacks_have_rows_on_two_ranks(outcomes):
    result, _ = outcomes["with_everything"].agreed()
    (mine,) = [row for row in result.ranges if row.name == "my loss"]
    assert (len(result.ranks), mine.module, mine.calls) == (2, "", 1)
    assert 0 < mine.backward_cpu_ms < mine.cpu_ms
    (pacemaker,) = [row for row in result.callbacks if row.name == "Pacemaker"]
    # Its hook comes after ours, and so in the next step. One that follows a validation has none before it.
    follows_validation = result.run.step % 5 == 0
    assert pacemaker.calls == pytest.approx(1 - follows_validation / result.steps)
    assert pacemaker.cpu_ms >= 20 * pacemaker.calls  # the mean of the two ranks' 10 and 30 ms


def test_rank_0_logs_what_another_rank_recorded_into_rank_0s_folder(outcomes):
    outcome = outcomes["only_rank_1_records"]
    result, _ = outcome.agreed()
    assert (result.run.rank, result.missing_ranks) == (1, ())
    assert load(outcome.folder / "lightning_logs/version_0/modprof").modules == result.modules


@pytest.mark.skipif(not HAS_TIMED_VALIDATION, reason="Lightning has it since 2.6")
def test_ranks_that_validate_by_their_own_clocks(outcomes):
    result, seen = outcomes["timed_validation"].agreed()
    assert (seen["steps"], len(result.ranks)) == (50, 2)
    # Such ranks do not validate together, so those windows reach them at different times.
    for rank in (0, 1):
        seen = outcomes["timed_validation:validate"].seen(rank)
        assert seen["steps"] == 50 and "modprof/validate/step/wall_ms" in seen["metrics"]


def test_epochs_of_different_lengths(outcomes):
    outcome = outcomes["uneven_epochs"]
    first, second = outcome.seen(0), outcome.seen(1)
    assert first["steps"] == second["steps"] == 50
    assert first["by_epoch"][:2] == second["by_epoch"][:2]
    assert first["metrics"] == second["metrics"]
    assert "modprof/cpu_ms/net.N.fc" in first["by_epoch"][0]


def test_a_rank_whose_epochs_end_before_the_window_gets_its_metrics_later(outcomes):
    outcome = outcomes["very_uneven_epochs"]
    first, second = outcome.seen(0), outcome.seen(1)
    assert first["steps"] == second["steps"] == 50
    assert second["by_epoch"][0] == {}
    assert first["metrics"] == second["metrics"] != {}


@pytest.mark.parametrize(
    "scenario", ["stop_in_mid_epoch", "stop_after_uneven_epochs", "failure_after_an_agreed_stop:1"]
)
def test_an_alert_stops_all_ranks_at_one_step(outcomes, scenario):
    assert outcomes[scenario].seen(0)["steps"] == outcomes[scenario].seen(1)["steps"] < 2000


def test_ranks_open_an_extra_window_together(outcomes):
    outcome = outcomes["slowdown"]
    result, _ = outcome.agreed()
    assert (len(result.ranks), result.run.step > 110) == (2, True)
    assert len(list(outcome.folder.glob(f"modprof/*step{result.run.step:06d}-rank*"))) == 2
    assert "steps slowed from" in outcome.output
    assert "Rank 1 holds the others up" in outcome.output
    assert "more in net.2" in outcome.output


def test_a_rank_whose_capture_fails_is_left_out(outcomes):
    result, seen = outcomes["broken_export"].agreed()
    assert "ZeroDivisionError" in outcomes["broken_export"].output
    assert (seen["epochs"], result.run.rank, result.missing_ranks) == (2, 1, (0,))


def test_ranks_skip_the_same_epochs(outcomes):
    outcome = outcomes["short_epochs"]
    result, _ = outcome.agreed()
    assert len(result.ranks) == 2
    assert 3 in [
        each.steps for each in saved_profiles(outcome.folder)
    ]  # the run's end may cut the last short
    first, second = (
        sorted(
            path.name.removesuffix(f"-rank{rank}") for path in outcome.folder.glob(f"modprof/*-rank{rank}")
        )
        for rank in (0, 1)
    )
    assert first == second
    assert 5 < sum(name.startswith("epoch") for name in first) < 12
    assert 1 < sum(name.startswith("validate") for name in first) < 10
    assert len(list(outcome.folder.glob("best/*.ckpt"))) == 2


def test_a_rank_that_does_not_record_knows_what_two_windows_cost(outcomes):
    assert float((outcomes["costly_windows"].folder / "cost1").read_text()) > 2 * 0.5


@pytest.mark.parametrize("scenario", BROKEN_MONITORS)
def test_monitors_act_alike_where_one_rank_has_no_measurement(outcomes, scenario):
    outcome = outcomes[scenario]
    assert outcome.seen(0)["steps"] == outcome.seen(1)["steps"] == 30
    first, second = (json.loads((outcome.folder / f"ranked{rank}").read_text()) for rank in (0, 1))
    assert first == second
    for scores in first[0]:
        assert bool(scores) != scenario.endswith("__init__")
        assert len(set(scores)) == len(scores) <= 3
    assert (outcome.folder / "by_step/last.ckpt").exists()


@pytest.mark.parametrize("scenario", STOPPED)
def test_four_seconds_for_which_a_rank_was_stopped_are_no_overhead(outcomes, scenario):
    result, seen = outcomes[scenario].agreed()
    assert sum(row.seconds for row in result.budget) > 4
    assert 0 < seen["metrics"]["modprof/overhead_ms"] < 2000


def test_ranks_that_have_been_restarted_unequally_often(outcomes):
    _, seen = outcomes["restarted"].agreed()
    assert "modprof/cpu_ms/net.N.fc" in seen["metrics"]


def test_fsdp2(outcomes):
    result, _ = outcomes["fsdp2"].agreed()
    assert owners_of(result, "AddmmBackward0") == LINEARS
    assert owners_of(result, "AddBackward0") == {"net.0", "net.1"}
    assert (rows(result)["net.0"].type, rows(result)["net.0"].group) == ("Block", "net.N")
    assert result.phases.communication_ms > 0
    assert not [op for op in result.operators if op.module is not None and "c10d" in repr(op)]
    assert load(outcomes["fsdp2"].folder / "modprof").modules == result.modules


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_hangs_no_one(faults, fault):
    first, second = faults[fault].seen(0), faults[fault].seen(1)
    assert first["steps"] == second["steps"] > 0
    if fault.endswith(("-WAITING", "-WARMING_UP", "-RECORDING", "close", "export")):  # it costs one window
        assert first == second


def test_ddp_spawn_with_an_alert_that_stops_both_and_a_profile_in_the_parent(tmp_path):
    outcome = run(tmp_path, ["spawn"])["spawn"]
    result, seen = outcome.agreed()
    assert (seen["epochs"], seen["steps"]) == (1, 10)
    assert outcome.output.count("Stopping training") == outcome.output.count("tensorboard --logdir") == 1
    assert (result.ranks, result.missing_ranks) == ((), ())
    assert load(outcome.folder / "lightning_logs/version_0/modprof").modules == result.modules
    assert load(outcome.folder / "parent") == result


def test_a_trainer_of_its_own_never_uses_a_process_group_that_happens_to_exist(tmp_path, monkeypatch):
    monkeypatch.setattr(this_machine, "rank_and_world_size", lambda: (1, 2))
    monkeypatch.setattr(this_machine, "connect_to_store", pytest.fail)
    run_alone = fit(tmp_path)[0].last_profile.run
    assert (run_alone.rank, run_alone.world_size) == (0, 1)
