"""Later releases open whole what a release stored. Never regenerate a fixture: add one for a new version."""

import gzip
import json
from pathlib import Path

import pytest
from training import owners_of, rows

from lt_modprof import ModuleProfiler, load, schema
from lt_modprof.recording import monitor
from lt_modprof.trace import metadata

FORMATS = Path(__file__).parents[1] / "formats"


def holds(read, stored):
    """Later releases may add fields, but must keep all that was stored."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("name", ["profile-v1-cpu", "profile-v1-cuda-ranks"])
def test_saved_profile_version_1(name):
    path = FORMATS / f"{name}.json.gz"
    assert holds(load(path).to_dict(), json.loads(gzip.decompress(path.read_bytes())))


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


def test_each_current_version_has_a_fixture():
    versions = {
        "profile": schema.SCHEMA_VERSION,
        "trace": metadata.VERSION,
        "callback-state": monitor.STATE_VERSION,
    }
    assert all(list(FORMATS.glob(f"{name}-v{version}*")) for name, version in versions.items())
