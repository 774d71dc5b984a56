"""The user's `record_function` ranges, and callbacks' and loggers' rows, on traces with explicit times."""

import json

import pytest
from builder import AUTOGRAD, TraceBuilder, module_tree
from hypothesis import given
from hypothesis import strategies as st

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.reporters.folded_stacks import folded_stacks
from lt_modprof.trace import names
from lt_modprof.trace.content import repair


def ranges(profile):
    return {(row.module, row.name): row for row in profile.ranges}


def stacks(profile, weight):
    lines = (line.rpartition(" ") for line in folded_stacks(profile, weight).splitlines())
    return {stack: int(microseconds) / 1e3 for stack, _, microseconds in lines}


def words(text):
    return [line.split() for line in text.splitlines()]


def attention_trace(modules=True, scale=1, **run):
    """`encode` holds a module, in which `scores` holds one of two operators. The host is far ahead."""
    trace = TraceBuilder()
    trace.step(0, 30)
    if modules:
        trace.module("", 0, 12)
        trace.module("attn", 2, 9)
    trace.range("encode", 1, 10)
    trace.range("scores", 3, 6)
    trace.op("aten::bmm", 3, 5, sequence=1, kernel=(40, 40 + 4 * scale))
    trace.op("aten::relu", 7, 8, sequence=2, kernel=(60, 61))
    trace.op("aten::sum", 10.5, 11, sequence=3, kernel=(61, 63))
    trace.node("SumBackward0", 13, 14, 3, AUTOGRAD, kernel=(63, 66))
    trace.node("ReluBackward0", 14, 16, 2, AUTOGRAD, kernel=(66, 68))
    trace.node("BmmBackward0", 16, 20, 1, AUTOGRAD, kernel=(68, 76))
    if modules:
        trace.describe(module_tree(["attn"]), **run)
    return trace


def test_a_range_has_its_module_and_its_backward(tmp_path):
    found = ranges(attention_trace().load(tmp_path))
    assert list(found) == [("", "encode"), ("attn", "scores")]
    encode, scores = found.values()
    assert (scores.calls, scores.cuda_ms, scores.backward_cuda_ms) == (1, 4 + 8, 8)
    assert (scores.cpu_ms, scores.backward_cpu_ms) == (3 + 4, 4)
    assert (encode.cuda_ms, encode.backward_cuda_ms, encode.cpu_ms) == (5 + 10, 10, 9 + 6)


def test_ranges_take_nothing_from_modules(tmp_path):
    trace = attention_trace()
    with_ranges = trace.load(tmp_path)
    trace.events = [event for event in trace.events if event["name"] not in ("encode", "scores")]
    without = trace.load(tmp_path)
    assert (with_ranges.modules, with_ranges.totals) == (without.modules, without.totals)
    assert not without.ranges


def test_a_range_inside_itself_or_around_its_own_backward_counts_time_once(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 20)
    trace.range("all", 0, 10)
    trace.range("all", 1, 4)
    trace.op("aten::mm", 2, 3, sequence=1, kernel=(3, 5))
    trace.node("MmBackward0", 5, 6, 1, AUTOGRAD, kernel=(6, 9))
    trace.node("torch::autograd::AccumulateGrad", 7, 8, thread=AUTOGRAD, kernel=(9, 10))
    (row,) = trace.load(tmp_path).ranges
    assert (row.calls, row.cpu_ms, row.cuda_ms, row.backward_cuda_ms) == (2, 10, 6, 4)


def test_torchs_ranges_are_not_the_users(tmp_path):
    trace = attention_trace()
    torchs = [
        "DistributedDataParallel.forward",
        "Optimizer.step#SGD.step",
        "FSDP::all_gather",
        "gloo:barrier",
    ]
    for start, name in enumerate([*torchs, "Torch-Compiled Region: 0/0", names.LIBRARY_PREFIX + "DDP"], 21):
        trace.range(name, start, start + 0.5)
    assert [row.name for row in trace.load(tmp_path).ranges] == ["encode", "scores"]


def test_ranks_are_averaged_even_if_only_one_has_the_range(tmp_path):
    for rank in (0, 1):
        trace = attention_trace(scale=1 + rank, rank=rank, world_size=2)
        if rank:
            trace.range("report", 22, 26)
            trace.range(names.LOGGER_PREFIX + "CSVLogger", 27, 29)
        trace.save(tmp_path / f"rank{rank}" / "host.1.pt.trace.json")
    merged = load(tmp_path)
    assert ranges(merged)["attn", "scores"].cuda_ms == (12 + 16) / 2
    assert ranges(merged)[None, "report"].cpu_ms == 2
    assert [(row.name, row.cpu_ms) for row in merged.callbacks] == [("CSVLogger", 1)]


def test_ranges_are_in_text_json_stacks_and_the_operator_view(tmp_path, capsys):
    def report(*arguments):
        assert main(["report", str(path), *arguments]) == 0
        return capsys.readouterr().out

    path = attention_trace().save(tmp_path / "trace.json")
    line = ["scores", "attn", "1", "7.000", "12.000", "8.000", "60.0%"]
    assert line in words(report())
    assert line in words(report("--module", "attn"))
    assert "aten::bmm" in report("--operator", "scores")
    assert "aten::relu" not in report("--operator", "scores")
    assert words(report("--operator", "bmm"))[3][-1] == "scores"
    saved = json.loads(report("--format", "json"))["ranges"][1]
    assert saved.items() >= {"name": "scores", "module": "attn", "calls": 1, "cuda_ms": 12}.items()

    profile = load(path)
    on_gpu = stacks(profile, "cuda")
    assert on_gpu["(root);encode;attn;scores;aten::bmm"] == 4
    assert on_gpu["(root);encode;attn;scores;[backward];BmmBackward0"] == 8
    assert sum(on_gpu.values()) == profile.totals.cuda_ms
    assert sum(ms for stack, ms in stacks(profile, "cpu").items() if "scores" in stack) == 7
    profile.save(tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == profile


def test_without_modules_ranges_are_the_main_table(tmp_path):
    lines = words(str(attention_trace(modules=False).load(tmp_path)))
    assert [line[0] for line in (lines[2], lines[4], lines[5])] == ["range", "encode", "scores"]


def callbacks_trace():
    trace = TraceBuilder()
    trace.step(0, 60)
    trace.module("", 0, 2)
    trace.op("aten::mm", 0, 2, kernel=(2, 32))
    trace.range(names.CALLBACK_PREFIX + "EMA", 3, 6)
    trace.op("aten::lerp_", 3, 4, kernel=(32, 37))
    trace.module("teacher", 4, 5)
    trace.op("aten::mm", 4, 5, kernel=(37, 39))
    trace.range(names.LOGGER_PREFIX + "CSVLogger", 10, 50)
    trace.op("aten::item", 10, 39)
    trace.launch(10, 39, None, call="cudaStreamSynchronize")
    trace.describe(module_tree(["teacher"]))
    return trace


def test_callbacks_and_loggers_get_lines_out_of_the_remainder(tmp_path):
    profile = callbacks_trace().load(tmp_path)
    assert [(row.kind, row.name, row.cpu_ms, row.cuda_ms) for row in profile.callbacks] == [
        ("callback", "EMA", 2, 5),  # without the module that it calls
        ("logger", "CSVLogger", 11, 0),  # without its wait for others' kernels
    ]
    lines = words(str(profile))
    assert ["EMA", "callback", "5.000", "13.5%"] in lines
    assert next(line for line in lines if line[:1] == ["remainder"])[-2] == "0.000"
    assert "On the CPU: CSVLogger 11.00 ms, EMA 2.00 ms." in str(profile)
    assert stacks(profile, "cuda")["[other];EMA;aten::lerp_"] == 5


def test_callbacks_in_lightnings_own_traces_are_named():
    action = "[pl][profile][Callback]main.<locals>.EMA{'decay': 0.9}.on_train_batch_end"
    assert names.classify("user_annotation", action) is names.Kind.CALLBACK
    assert names.callback_of(action) == ("callback", "EMA")


def as_kineto_writes(*event_names):
    events = ",".join(
        f'\n  {{\n    "ph": "X", "cat": "user_annotation", "name": "{name}", "pid": 1, "tid": 1,\n'
        f'    "ts": {index}, "dur": 1\n  }}'
        for index, name in enumerate(event_names)
    )
    return f'{{"traceEvents": [{events}],\n  "traceName": "{event_names[0]}"\n}}'.encode()


@given(st.lists(st.sampled_from(['"', '", "', '": ', ",", "{", "}", "]", "a", " ", "é"]), max_size=8))
def test_any_quotes_in_a_name_are_repaired(pieces):
    name = "".join(pieces)
    document = json.loads(repair(as_kineto_writes(name, "plain", name)))
    assert [event["name"] for event in document["traceEvents"]] == [name, "plain", name]
    assert document["traceName"] == name


@pytest.mark.parametrize("name", ['load "a"', '{"a": "b", "c": 1}', '"a", "b": c'])
def test_a_trace_with_quotes_in_a_name_loads(tmp_path, name):
    path = tmp_path / "trace.json"
    path.write_bytes(as_kineto_writes(name))
    assert [row.name for row in load(path).ranges] == [name]


def test_quotes_in_any_other_value_are_repaired():
    """torch 2.14 mends names itself, but not the file that a module was called from."""
    written = b'{"args": {"CallFrom": "my "best" model.py:2", "Python id": 2, "last": "a "b""}}'
    expected = {"CallFrom": 'my "best" model.py:2', "Python id": 2, "last": 'a "b"'}
    assert json.loads(repair(written)) == {"args": expected}


def test_repair_leaves_sound_names_in_other_layouts_alone():
    events = [{"ph": "X", "cat": "cpu_op", "name": 'a "b"', "ts": 1, "args": {"x": "y", "pid": 2}}] * 2
    document = {"traceName": 'c"', "traceEvents": events, "last": "z"}
    assert json.loads(repair(json.dumps(document).encode())) == document
