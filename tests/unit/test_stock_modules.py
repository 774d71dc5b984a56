"""The module ranges that are added to a trace for torch-tb-profiler."""

import gzip
import io
import json

from builder import TraceBuilder, module_tree

from lt_modprof.export.open_trace import OpenTrace


def test_backward_inside_a_range_that_began_before_the_steps(tmp_path):
    trace = TraceBuilder()
    trace.range("mine", 0, 20, thread=3)
    trace.step(5, 20)
    trace.module("a", 6, 8)
    trace.op("aten::mm", 6, 8, sequence=1)
    trace.node("MmBackward0", 10, 13, sequence=1, thread=3)
    trace.describe(module_tree(["a"]))
    written = io.BytesIO()
    OpenTrace.read(str(trace.save(tmp_path / "trace.json"))).write_for_tensorboard(written)
    events = json.loads(gzip.decompress(written.getvalue()))["traceEvents"]
    boxes = {event["name"]: event["dur"] for event in events if event["cat"] == "python_function"}
    assert boxes == {"nn.Module: a": 2000, "nn.Module: a [backward]": 3000}
