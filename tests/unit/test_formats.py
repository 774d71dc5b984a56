"""Later releases open whole what a release stored. Never regenerate a fixture: add one for a new version."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest
from built_runs import history_of_every_kind
from training import owners_of, rows

from lt_modprof import ModuleProfiler, cli, diff, load
from lt_modprof.profiles import job_status, schema
from lt_modprof.recording import monitor
from lt_modprof.regression.diff import COMPARISON_VERSION
from lt_modprof.regression.history.history_data import HISTORY_VERSION, HistoryData
from lt_modprof.trace import metadata

FORMATS = Path(__file__).parents[1] / "formats"
RELEASES = ("0.2.0", "0.3.0")  # whose fixtures are named after them


def holds(read, stored):
    """Later releases may add fields, but must keep all that was stored."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def stored_in(name):
    return json.loads(gzip.decompress((FORMATS / f"{name}.json.gz").read_bytes()))


@pytest.mark.parametrize("name", ["cpu", "cuda-ranks", "0.2.0", "0.2.0-cpu", "0.3.0", "0.3.0-job"])
def test_saved_profile_version_1(name):
    assert holds(load(FORMATS / f"profile-v1-{name}.json.gz").to_dict(), stored_in(f"profile-v1-{name}"))


def test_what_release_0_3_0_knew_of_a_job_is_reported(capsys):
    assert cli.main(["report", str(FORMATS / "profile-v1-0.3.0-job.json.gz")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "since step 120" in text
    assert "at step 400, waiting for rank 1 (forward of 1)" in text
    assert "* straggler" in text


def test_the_trace_of_release_0_3_0_keeps_modules_outside_the_model_and_uncalled_ones():
    result = load(FORMATS / "trace-v1-0.3.0.json.gz")
    assert "teachers.0" in owners_of(result, "aten::linear")
    assert owners_of(result, "aten::matmul") == {"head"}
    assert result.preparation_hook == "on_after_batch_transfer"


@pytest.mark.parametrize("release", RELEASES)
def test_trace_of_a_release(release):
    """It still gives what that release saved for the same window, but for what only the run knew."""
    result = load(FORMATS / f"trace-v1-{release}.json.gz").to_dict()
    saved = stored_in(f"profile-v1-{release}")
    for name in ("run", "totals", "modules", "step_rows", "operators", "ranges", "callbacks", "memory_peak"):
        assert saved[name] and holds(result[name], saved[name]), name
    assert any(row["fused_ms"] for row in result["modules"])
    assert [cause["count"] for cause in result["recompiles"]["causes"]] == [1]
    assert result["peak_memory_bytes"] > 0


def test_trace_version_1():
    result = load(FORMATS / "trace-v1.json.gz")
    linear = rows(result)["net.0.fc"]
    assert (result.steps, result.run.epoch, result.run.step, result.totals.wall_ms) == (2, 0, 5, 4.996724)
    assert (linear.type, linear.group, linear.parameters) == ("Linear", "net.N.fc", 72)
    assert (linear.cpu.self_forward_ms, linear.cpu.self_backward_ms) == (0.152471, 0.07444)
    assert owners_of(result, "AddmmBackward0") == {"net.0.fc", "net.1.fc"}
    assert [each.calls for each in result.loader_ranges if each.name == "decode"] == [2]


def test_callback_state_version_1():
    stored, profiler = json.loads((FORMATS / "callback-state-v1.json").read_text()), ModuleProfiler()
    profiler.load_state_dict(stored)
    state = json.loads(json.dumps(profiler.state_dict()))
    assert all(stored.values())
    for each in (stored, state):
        each["baseline"] = [json.loads(text) for text in each["baseline"]]
    assert holds(state, stored)


@pytest.mark.parametrize("release", RELEASES)
def test_callback_state_of_a_release(release):
    def with_open_baselines(state):
        stages = {name: with_open_baselines(each) for name, each in state.get("stages", {}).items()}
        return state | {"baseline": [json.loads(text) for text in state["baseline"]], "stages": stages}

    stored = stored_in(f"callback-state-v1-{release}")
    profiler = ModuleProfiler(stages=("train", "validate"))
    profiler.load_state_dict(stored)
    assert all(stored.values()) and stored["stages"]["validate"]["baseline"]
    state = json.loads(json.dumps(profiler.state_dict()))
    assert holds(with_open_baselines(state), with_open_baselines(stored))


def fields(value):
    """The names of all fields that hold something, with their types."""
    if isinstance(value, dict):
        return {(key, *rest) for key, inner in value.items() for rest in fields(inner)}
    if isinstance(value, list):
        return {field for item in value for field in fields(item)}
    return set() if value is None else {(type(value).__name__.replace("int", "float"),)}


COMPARED = ("profile-v1-compared-before", "profile-v1-compared-after")


@pytest.mark.parametrize(
    ("version", "name", "sides"),
    [
        (1, "comparison-v1", COMPARED),
        (2, "comparison-v2", COMPARED),
        *(
            (2, f"comparison-v2-{each}", (f"profile-before-v1-{each}", f"profile-v1-{each}"))
            for each in RELEASES
        ),
    ],
)
def test_comparison(version, name, sides):
    """The same two profiles still give all that it held."""
    stored = stored_in(name)
    now = diff(*(FORMATS / f"{side}.json.gz" for side in sides)).to_dict()
    assert stored.pop("schema_version") == version
    assert fields(stored) <= fields(now)
    for each in (stored, now):
        each |= {name: {row["name"]: row for row in each[name]} for name in ("modules", "instances")}
    for name in ("device", "step", "modules", "instances", "added", "removed"):
        assert holds(now[name], stored[name]), name
    assert holds(now["memory"], stored.get("memory", []))
    assert stored["regressions"] and all(each in now["regressions"] for each in stored["regressions"])


def test_history_version_1(tmp_path, monkeypatch):
    """The same runs still give all that it held."""
    monkeypatch.chdir(tmp_path)
    stored, now = stored_in("history-v1"), history_of_every_kind()
    assert holds(msgspec.to_builtins(msgspec.convert(stored, HistoryData)), stored)
    assert fields(stored) <= fields(now)
    assert holds(now["runs"], stored["runs"]) and holds(now["skipped"], stored["skipped"])
    for old, new in zip(stored["changes"], now["changes"], strict=True):
        assert (new["module"], new["run"], new["until"]) == (old["module"], old["run"], old["until"])
        assert (new["before_ms"], new["after_ms"]) == pytest.approx(
            (old["before_ms"], old["after_ms"]), rel=0.02
        )


def test_each_current_version_has_a_fixture():
    versions = {
        "profile": schema.SCHEMA_VERSION,
        "trace": metadata.VERSION,
        "callback-state": monitor.STATE_VERSION,
        "comparison": COMPARISON_VERSION,
        "history": HISTORY_VERSION,
        "status": job_status.STATUS_VERSION,
    }
    assert all(list(FORMATS.glob(f"{name}-v{version}*")) for name, version in versions.items())
