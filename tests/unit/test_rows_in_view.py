"""What reports say of time that no module owns, and of modules whose names are only numbers."""

import pytest
from builder import TraceBuilder, module_tree, training_trace
from msgspec.structs import replace

from lt_modprof import diff
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.text import module_report, summary
from lt_modprof.trace.metadata import ModuleInfo


def mostly_loose(folder, loose_ms, in_root=False):
    trace = TraceBuilder()
    if in_root:
        trace.module("", 0, 100)
    trace.op("aten::conv2d", 0, 1, kernel=(0, loose_ms))
    trace.module("head", 1, 2)
    trace.op("aten::linear", 1, 2, kernel=(loose_ms, 100))
    trace.step(0, 100)
    trace.describe(module_tree(["head"]), torch_version="2.14", gpu_in_use=True)
    return trace.load(folder)


@pytest.mark.parametrize(
    ("in_root", "where"), [(False, "outside all modules' calls"), (True, "in (root)'s own code")]
)
def test_a_large_unowned_share_comes_with_its_operators(tmp_path, in_root, where):
    result = mostly_loose(tmp_path, 90, in_root)
    sentence = f"Operators {where} take 90% of the CUDA time: aten::conv2d (90 ms)."
    assert sentence in summary(result, 10)
    assert sentence in report_view(result).notes
    assert "Operators" not in summary(mostly_loose(tmp_path, 10, in_root), 10)


def test_numbered_rows_keep_their_type_in_view(tmp_path):
    long = "an_encoder_with_a_very_long_name.that_leaves_no_room.for_the_column_of_types.projection"
    trace = training_trace([{"0": (9, 9), "1": (5, 5), long: (1, 1)}])
    infos = module_tree(["0", "1", long], signature=lambda path: path)
    trace.describe(
        replace(info, type={"0": "Conv2d", "1": "GELU"}.get(info.name, "L" * 30)) for info in infos
    )
    result = trace.load(tmp_path)
    wide = replace(
        result, modules=tuple(replace(row, fused_ms=1.0, estimated_ms=1.0) for row in result.modules)
    )
    text = summary(wide, 10)
    assert " type " not in text
    assert "\n0 (Conv2d) " in text and "\n1 (GELU) " in text
    assert "0 (Conv2d)" in module_report(result, "0", 10)
    assert {"0 (Conv2d)", "1 (GELU)"} <= {node.leaf for node in report_view(result).folded}


def test_a_module_that_only_now_has_a_row_is_no_regression(tmp_path):
    """Earlier releases counted a reference model as the root's own time."""

    def window(owner):
        trace = TraceBuilder()
        for start in range(0, 500, 100):
            trace.module("", start, start + 100)
            if owner:
                trace.module(owner, start, start + 60)
            trace.op("aten::mm", start, start + 60, kernel=(start, start + 60))
            trace.module("fc", start + 60, start + 99)
            trace.op("aten::mm", start + 60, start + 99, kernel=(start + 60, start + 99))
            trace.step(start, start + 100)
        trace.describe([*module_tree(["fc"]), ModuleInfo("ref_model", "Net", None, in_model=False)])
        return trace.load(tmp_path)

    assert not diff(window(None), window("ref_model")).regressions
