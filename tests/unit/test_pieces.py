"""Reading a trace in pieces gives what reading it whole does, and holds less."""

import gzip
import io
import json
import os
import threading
import tracemalloc

import pytest
from builder import TraceBuilder, training_trace
from hypothesis import given, settings
from hypothesis import strategies as st

from lt_modprof import load
from lt_modprof.analysis.summary import summarise
from lt_modprof.errors import InputError
from lt_modprof.export.open_trace import OpenTrace
from lt_modprof.recording.pipeline.trace_jobs import TraceJobs
from lt_modprof.trace import content, pieces
from lt_modprof.trace.content import TraceSource
from lt_modprof.trace.pieces import TraceFile

TRACE = training_trace([{"a": (1, 2), "b.é": (3, 4)}] * 2, data_wait=1, communication=2)
REACH = 300  # in place of 16 KiB, so that a short text is cut. The texts to mend here are shorter still
WHOLE = 1 << 30
LAYOUTS = {
    "minified": {"separators": (",", ":")},
    "one line": {},
    "indented": {"indent": "\t"},
    "sorted keys": {"sort_keys": True, "indent": 1},
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")
BOUNDARY = '}, {"ph": "X", "name": '
NAME_PARTS = ('"', "},{", BOUNDARY, '"traceEvents": [', "]", "[nan]", "\\", "\x01", "é", "😀", "a")
ARGS = (
    {},
    {"nested": [{"name": "a"}, {"name": "b"}, {"ph": "X"}]},
    {"traceEvents": [{"ph": "X"}]},
    {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]},
    {"occupancy": "<N/A>"},
)


@pytest.fixture
def in_chunks(monkeypatch):
    monkeypatch.setattr(pieces, "REPAIR_REACH", REACH)
    monkeypatch.setattr(content, "REPAIR_REACH", REACH)
    return lambda size: monkeypatch.setattr(content, "_CHUNK", size)


def outcome(data):
    """The profile and both written traces, or the error."""
    try:
        trace = OpenTrace(TraceSource(io.BytesIO(data)))
        profile = summarise(trace.attribution)
    except InputError as error:
        return type(error), str(error)
    files = io.BytesIO(), io.BytesIO()
    trace.write_for_tensorboard(files[0])
    trace.write_plain(files[1])
    return profile, *(gzip.decompress(file.getvalue()) for file in files)


def piece_sizes(data):
    return TraceFile(TraceSource(io.BytesIO(data))).read(lambda found: [len(piece.events) for piece in found])


@st.composite
def files(draw):
    events = [dict(event) for event in TRACE.events]
    names = draw(st.lists(st.lists(st.sampled_from(NAME_PARTS), max_size=4).map("".join), max_size=3))
    for index in range(len(names)):
        extra = {"ph": "X", "cat": "cpu_op", "name": f"<{index}>", "pid": 100, "tid": 1, "ts": 1500, "dur": 1}
        events.insert(draw(st.integers(0, len(events))), extra | {"args": draw(st.sampled_from(ARGS))})
    keys = [*TRACE.header.items(), ("traceEvents", events)]
    keys += draw(st.sampled_from([[], [("other", [{"name": "x"}] * 60)], [("x", {"traceEvents": []})]]))
    document = events if draw(st.booleans()) else dict(draw(st.permutations(keys)))
    text = json.dumps(document, ensure_ascii=False, **LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))])
    as_kineto = draw(st.booleans())
    for index, name in enumerate(names):
        text = text.replace(f"<{index}>", name if as_kineto else json.dumps(name)[1:-1])
    data = bytearray(text.replace('"<N/A>"', "N/A").encode(draw(st.sampled_from(ENCODINGS))))
    place = draw(st.randoms(use_true_random=True)).randrange(len(data))
    damage = draw(st.sampled_from(["none"] * 4 + ["cut", "edit"]))
    if damage != "none":
        data[place : len(data) if damage == "cut" else place + 1] = draw(st.binary(max_size=1))
    return gzip.compress(data) if draw(st.booleans()) else bytes(data)


@settings(max_examples=200)
@given(files(), st.integers(4, 300))
def test_tiny_pieces_equal_the_whole(in_chunks, data, size):
    in_chunks(WHOLE)
    whole = outcome(data)
    in_chunks(size)
    assert outcome(data) == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("flaw", ["null", "N/A", '"a "b" c"', json.dumps(ARGS[1]), json.dumps(BOUNDARY)])
@pytest.mark.parametrize("is_bare", [False, True])
def test_no_form_of_trace_is_held_whole(in_chunks, encoding, layout, flaw, is_bare):
    events = [*TRACE.events[:20], {"ph": "M", "args": {"note": "<>"}}, *TRACE.events[20:]]
    text = json.dumps(events if is_bare else TRACE.header | {"traceEvents": events}, **LAYOUTS[layout])
    in_chunks(8)
    sizes = piece_sizes(text.replace('"<>"', flaw).encode(encoding))
    assert sum(sizes) == len(events) and max(sizes) <= 6


def test_a_name_that_looks_like_two_events_until_it_is_mended(in_chunks):
    name = 'a"}, {"name": "b"c'
    trace = TraceBuilder()
    for start in range(20):
        trace.range("<>" if start == 9 else "plain", start, start + 1)
    data = trace.text().replace("\n", "").replace(",   ", ", ").replace("<>", name).encode()
    in_chunks(4)
    assert name in {row.name for row in outcome(data)[0].ranges}


@pytest.mark.parametrize("others", range(10, 100, 10))
def test_cuts_that_fail_get_no_sound_name_mended(in_chunks, others):
    events = [TRACE.events[0] | {"name": "x[nan]"}, *TRACE.events]
    in_chunks(22)
    data = json.dumps({"traceEvents": events, "other": [{"name": "x"}] * others}).encode()
    assert "x[nan]" in {row.name for row in outcome(data)[0].ranges}


def test_of_two_lists_of_events_the_later_counts(in_chunks):
    events = json.dumps(TRACE.events)
    in_chunks(100)
    data = f'{{"traceEvents": {events}, "traceEvents": {json.dumps(TRACE.events[:1])}}}'.encode()
    assert piece_sizes(data) == [1]


def test_an_error_names_its_place_in_the_file(in_chunks):
    in_chunks(100)
    data = json.dumps({"traceEvents": [*TRACE.events[:30], {"ph": 1}, *TRACE.events[30:]]}).encode()
    assert "$.traceEvents[30].ph" in outcome(data)[1]


@pytest.mark.parametrize("size", [64, WHOLE])
def test_stamps_since_1970_keep_their_nanoseconds(in_chunks, size):
    """Also where most are whole microseconds. A float that large holds only quarters of one."""
    offsets = [f"{10 * index}.{index:03}" if index % 7 == 6 else f"{10 * index}" for index in range(10, 40)]
    event = '{"ph": "X", "cat": "cpu_op", "name": "a", "pid": 1, "tid": 1, "ts": 1700000000000%s, "dur": 1}'
    in_chunks(size)
    trace = OpenTrace(TraceSource(io.BytesIO(f"[{', '.join(event % each for each in offsets)}]".encode())))
    expected = [round(float(each) * 1000) - 100_000 for each in offsets]
    assert [span.start for span in trace.attribution.spans] == expected


def test_a_pipe_that_needs_mending_is_read_once(tmp_path, in_chunks):
    expected = TRACE.load(tmp_path)
    os.mkfifo(pipe := tmp_path / "pipe")
    data = TRACE.text().replace('"correlation"', '"occupancy": N/A, "correlation"').encode()
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    in_chunks(100)
    assert load(pipe) == expected


def test_a_trace_that_changes_before_it_is_written_again(tmp_path, in_chunks):
    in_chunks(100)
    trace = OpenTrace.read(str(path := TRACE.save(tmp_path / "t.json")))
    path.write_text(TRACE.text()[:2000])
    with pytest.raises(InputError, match="changed since it was read"):
        trace.write_plain(io.BytesIO())


def test_the_text_is_not_kept_for_the_sake_of_shapes(tmp_path):
    trace = TraceBuilder()
    for start in range(1000):
        trace.op("aten::add", start, start + 1, **ARGS[3], unread="x" * 10_000)
    path = trace.save(tmp_path / "t.json")
    tracemalloc.start()
    try:
        assert load(path).operators[0].shapes == "[2,3] [3,4]"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def test_the_worker_holds_no_text_and_leaves_no_file(tmp_path):
    trace = TraceBuilder()
    for start in range(1000):
        trace.op("aten::add", start, start + 1, unread="x" * 10_000)
    raw_trace = trace.save(tmp_path / "private" / "trace.json")
    size, jobs = raw_trace.stat().st_size, TraceJobs()
    tracemalloc.start()
    try:
        jobs.analyse(str(raw_trace))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2
    assert not raw_trace.parent.exists()
    jobs.finish_trace(str(finished := tmp_path / "finished.json.gz"))
    assert gzip.decompress(finished.read_bytes()).count(b"x" * 10_000) == 1000
