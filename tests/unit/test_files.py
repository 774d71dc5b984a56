"""Files as people bring them."""

import codecs
import gzip
import json
import random

import pytest
from builder import training_trace
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import recorded_profile, trace_path

from lt_modprof import diff, load
from lt_modprof.cli import main
from lt_modprof.errors import InputError
from lt_modprof.reporters.folded_stacks import folded_stacks
from lt_modprof.trace import content

TRACE = training_trace([{"a": (1, 2), "b.é": (3, 4)}] * 2, data_wait=1, communication=2)
TEXT = TRACE.text()


def load_bytes(folder, data, name="file.json"):
    (folder / name).write_bytes(data)
    return load(folder / name)


def with_extra(field):
    return TEXT.encode().replace(b'"correlation"', field + b', "correlation"')


SAME = {
    "gzipped": gzip.compress(TEXT.encode()),
    "two gzip members": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 big-endian without BOM": TEXT.encode("utf-16-be"),
    "gzipped UTF-16": gzip.compress(TEXT.encode("utf-16")),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "numbers as text": json.dumps(
        TRACE.header | {"traceEvents": [e | {"ts": str(e["ts"]), "tid": str(e["tid"])} for e in TRACE.events]}
    ).encode(),
    "bare N/A": with_extra(b'"occupancy": N/A'),
    "bare nan": with_extra(b'"bandwidth": -nan'),
    "control character": with_extra(b'"note": "a\x01\tb"'),
    "lone backslash": with_extra(b'"path": "C:\\data\\x"'),
}


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("variant", SAME)
def test_the_same_result(tmp_path, variant, name):
    assert load_bytes(tmp_path, SAME[variant], name) == TRACE.load(tmp_path)


def test_a_stray_byte_in_a_name(tmp_path):
    result = load_bytes(tmp_path, TEXT.encode().replace(b"aten::mm", b"aten::m\xffm"))
    assert result.modules == TRACE.load(tmp_path).modules
    assert "aten::m\ufffdm" in {op.name for op in result.operators}


@pytest.mark.parametrize("trace", ["h100_vgg13", "mi250_toy", "v100_dlrm_rank0"])
def test_a_real_trace_as_a_shuffled_bare_array(tmp_path, trace):
    events = json.loads(gzip.decompress(trace_path(trace).read_bytes()))["traceEvents"]
    original = load_bytes(
        tmp_path, json.dumps({"traceEvents": events}).encode()
    )  # an array names no GPU either
    random.Random(0).shuffle(events)
    result = load_bytes(tmp_path, json.dumps(events).encode())
    assert result.totals.cuda == recorded_profile(trace).totals.cuda
    assert (result.modules, result.totals, result.operators) == (
        original.modules,
        original.totals,
        original.operators,
    )


BAD = {
    "empty": (b"", "empty"),
    "blank": (b" \n", "empty"),
    "cut off": (TEXT.encode()[:900], "cut off"),
    "cut off gzip": (gzip.compress(TEXT.encode())[:200], "cut off"),
    "damaged gzip": (b"\x1f\x8b" + bytes(50), "gzip data is damaged"),
    "prose": (b"hello", "not a trace"),
    "a picture": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a trace"),
    "other JSON": (b'{"a": 1}', "no traceEvents"),
    "numbers": (b"[1, 2]", "not a torch.profiler trace"),
    "no events": (b'{"traceEvents": []}', "no torch.profiler events"),
    "another tool's trace": (
        b'[{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]',
        "not one of torch.profiler's",
    ),
    "nested": (b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
    "newer profile": (b'{"schema_version": 2, "steps": {}}', "version 2 is newer"),
    "newer Kineto": (TEXT.replace('"schemaVersion": 1', '"schemaVersion": 2').encode(), "version 2 is newer"),
    "newer trace of ours": (TEXT.replace('"version": 1', '"version": 2').encode(), "version 2 is newer"),
    "damaged profile": (b'{"schema_version": 1}', "damaged profile"),
}


@pytest.mark.parametrize("variant", BAD)
def test_a_bad_file_gets_one_line_and_status_2(tmp_path, capsys, variant):
    data, cause = BAD[variant]
    (tmp_path / "bad.json").write_bytes(data)
    assert main(["report", str(tmp_path / "bad.json")]) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    assert str(tmp_path / "bad.json") in error
    assert cause in error


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), ("", "holds no traces")])
def test_nothing_there(tmp_path, name, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit(tmp_path, capsys, pack):
    path = tmp_path / "t"
    path.write_bytes(pack(TEXT.encode()))
    assert main(["report", str(path), "--max-size", "1KiB"]) == 2
    assert "limit of 1,024 bytes" in capsys.readouterr().err
    assert load(path, max_bytes=len(TEXT.encode())).steps == 2


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate((4 << 30) + 1)  # sparse
    with pytest.raises(ValueError, match="limit of 4,294,967,296 bytes"):
        load(tmp_path / "huge.json")


def test_a_large_gzip_file_is_measured_before_it_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_CHUNK", 100)
    monkeypatch.setattr(content, "_KEPT_WHILE_UNSURE", 250)
    assert load_bytes(tmp_path, SAME["gzipped"]) == TRACE.load(tmp_path)


def loads_or_is_refused(folder, data):
    try:
        result = load_bytes(folder, data)
    except InputError as error:
        assert "file.json" in str(error)
        return
    assert "total" in str(result)
    assert folded_stacks(result)
    assert result.metrics()
    assert not diff(result, result).regressions


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, len(TEXT)), st.integers(0, 9), st.binary(max_size=4)), min_size=1, max_size=4
    )
)
def test_fuzzed_bytes(tmp_path, edits):
    data = bytearray(TEXT.encode())
    for position, length, replacement in edits:
        data[position : position + length] = replacement
    loads_or_is_refused(tmp_path, bytes(data))


VALUES = st.one_of(
    st.sampled_from(
        [None, 0, -1, 1e300, 2**70, 0.5, "", "X", "kernel", "cpu_op", "ProfilerStep#x", "[memory]", [], {}]
    ),
    st.sampled_from(sorted({event["name"] for event in TRACE.events})),
    st.integers(0, 30_000),
)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("saved", [False, True], ids=["trace", "saved profile"])
@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 10_000), VALUES), min_size=1, max_size=3))
def test_fuzzed_fields(tmp_path, saved, edits):
    document = TRACE.load(tmp_path).to_dict() if saved else json.loads(TEXT)
    candidates = list(places(document))
    for index, value in edits:
        container, key = candidates[index % len(candidates)]
        container[key] = value
    loads_or_is_refused(tmp_path, json.dumps(document).encode())
