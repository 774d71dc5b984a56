"""The command line and the ways to show a profile."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from builder import TraceBuilder, training_trace
from recorded import TRACES, recorded_profile, trace_path
from training import WIDTH, Block, profile_steps

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.reporters.folded_stacks import folded_stacks
from lt_modprof.reporters.metrics import key_names
from lt_modprof.reporters.text import status_line


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("pattern", "owner"), [("net.1", "net.1.fc"), ("net.N", "net.N.fc")])
def test_operators_of_one_instance_do_not_pass_for_those_of_all(report, pattern, owner):
    text = report(Path(__file__).parents[1] / "formats/trace-v1.json.gz", "--module", pattern)
    assert re.findall(r"aten::linear +(\S+) +forward", text) == [owner]


def test_text_has_whole_names_and_adds_up(tmp_path, report):
    long = "encoder." + "very_long_name." * 12 + "fc"
    path = training_trace([{long: (10, 20), "b": (2, 3), "c": (1, 4)}], communication=10).save(
        tmp_path / "t.json"
    )
    lines = [line.split() for line in report(path, "--top", 1).splitlines()]
    assert [long, "Layer", "1", "10.000", "20.000", "30.000", "60.0%"] in lines
    assert ["(2", "more)", "3.000", "7.000", "10.000", "20.0%"] in lines
    assert ["communication", "10.000", "20.0%"] in lines
    assert ["total", "13.000", "27.000", "50.000", "100.0%"] in lines


def test_without_modules_there_are_phases_operators_and_advice(report):
    text = report(trace_path("a100_ddp"))
    assert re.search(r"^backward +\d", text, re.MULTILINE)
    assert "ConvolutionBackward0 <- aten::convolution" in text
    assert "with_stack=True" in text
    assert report(trace_path("a100_ddp"), "--format", "csv").startswith("module,phase,name")


def test_json_is_the_saved_profile(tmp_path, report):
    text = report(trace_path("h100_bert"), "--format", "json")
    profile = recorded_profile("h100_bert")
    assert json.loads(text) == profile.to_dict()
    assert set(json.loads(text)["findings"][0]) == {
        "code",
        "module",
        "op",
        "count",
        "cost_ms",
        "up_to",
        "message",
    }
    for name in ("p.json", "p.json.gz"):
        profile.save(tmp_path / name)
        assert load(tmp_path / name) == profile
    report(tmp_path / "p.json", "--format", "json", "-o", tmp_path / "new/again.json")
    assert (tmp_path / "new/again.json").read_text() == text


@pytest.mark.parametrize("name", ["=cmd()", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_a_name_in_csv_is_no_formula(tmp_path, report, name):
    path = training_trace([{name: (1, 2)}]).save(tmp_path / "t.json")
    row = list(csv.DictReader(io.StringIO(report(path, "--format", "csv"))))[1]
    spelled = "'" + name.replace("\t", r"\t")
    assert (row["name"], row["group"], row["cuda_self_backward_ms"]) == (spelled, spelled, "2.0")


def test_a_name_cannot_steer_the_terminal(tmp_path):
    assert r"a\x1b[2J\nb" in str(training_trace([{"a\x1b[2J\nb": (1, 2)}]).load(tmp_path))


def test_from_a_module_to_its_operators_and_kernels(report):
    text = report(trace_path("h100_vgg13"), "--module", "Linear_[0]")
    assert re.search(
        r"AddmmBackward0 <- aten::addmm +Linear_0 +backward +1 +3\.977 +\[4096\] \[512,25088\]", text
    )
    assert "AddmmBackward0: the gradients of nn.Linear" in text
    assert re.search(r"\nkernel .*\n.*\n.*gemm", text)
    assert "Conv2d" not in text
    chosen = json.loads(report(trace_path("h100_vgg13"), "--module", "Linear_*", "--format", "json"))
    assert {row["name"] for row in chosen["modules"]} == {op["module"] for op in chosen["operators"]}
    assert len(chosen["modules"]) == 3


def test_from_an_operator_to_its_modules(report):
    text = report(trace_path("h100_bert"), "--operator", "_local_scalar_dense")
    assert re.search(r"BertModel_0 +forward +aten::is_nonzero .*modeling_attn_mask_utils\.py\(429\)", text)
    assert "reads one value out of a tensor" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--module", "nothing"], "no module matches 'nothing'"),
        (["--operator", "nothing"], "no operator or kernel matches"),
        (["--format", "tensorboard"], "needs -o"),
        (["--format", "stacks", "--weight", "cuda"], "no GPU time"),
        (["--weight", "cpu"], "only with --format stacks"),
        (["-o", "/proc/self/nowhere"], "cannot write /proc/self/nowhere"),
    ],
)
def test_bad_requests(tmp_path, capsys, arguments, message):
    path = training_trace([{"a": (1, 2)}], gpu=False).save(tmp_path / "t.json")
    assert main(["report", str(path), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_dataframes():
    profile = recorded_profile("mi300_resnet_ckpt")
    modules, operators, steps = map(profile.to_dataframe, ("modules", "operators", "steps"))
    assert len(modules) == len(profile.modules)
    assert modules.set_index("name").cuda_self_recompute_ms["Conv2d_1"] * 3 == pytest.approx(0.1538, abs=1e-4)
    assert operators.cuda_ms.sum() == pytest.approx(steps.cuda_total_ms.mean(), abs=0.001)
    assert list(steps.step) == [0, 1, 2]
    with pytest.raises(ValueError, match="table"):
        profile.to_dataframe("kernels")


def parse_stacks(text):
    return {stack: int(weight) for stack, weight in (line.rsplit(" ", 1) for line in text.splitlines())}


@pytest.mark.parametrize("weight", ["cpu", "cuda"])
@pytest.mark.parametrize("trace", TRACES)
def test_stacks_hold_the_whole_step(trace, weight):
    profile = recorded_profile(trace)
    stacks = parse_stacks(folded_stacks(profile, weight))
    total_us = getattr(profile.totals, weight).total_ms * 1000
    assert sum(stacks.values()) == pytest.approx(total_us, abs=len(stacks) / 2 + 1)


def test_backward_time_is_under_the_function_that_ran_the_forward(tmp_path):
    block = Block()

    def compute_loss():
        return block(torch.ones(2, WIDTH)).sum()

    stacks = parse_stacks(
        folded_stacks(profile_steps(tmp_path, block, lambda: compute_loss().backward(), with_stack=True))
    )
    (backward,) = (stack for stack in stacks if stack.endswith("AddmmBackward0"))
    assert re.search(
        r"test_reports\.py\(\d+\): compute_loss;\(root\);training\.py\(\d+\): forward;fc;\[backward\];",
        backward,
    )
    assert backward.replace("[backward];AddmmBackward0", "aten::linear") in stacks
    assert not [stack for stack in stacks if "lt_modprof/" in stack or "torch/" in stack]


def test_stacks_fall_back_on_the_module_tree(tmp_path):
    profile = training_trace([{"l.0.a;b": (1, 2), "l.1.a;b": (3, 4)}]).load(tmp_path)
    path = "(root);l;l.N;l.N.a,b"
    assert parse_stacks(folded_stacks(profile)) == {
        f"{path};aten::mm": 4000,
        f"{path};[backward];MmBackward0": 6000,
    }
    assert folded_stacks(training_trace([{"a": (0.0001, 0.0001)}]).load(tmp_path)).endswith(" 1\n")


def test_metric_keys_are_safe_distinct_and_stable():
    names = [
        "",
        "_root",
        "Head",
        "head",
        "a b",
        "a_b",
        "模块",
        "块模",
        "x" * 200 + "1",
        "x" * 200 + "2",
        "a/../b",
    ]
    keys = key_names(names)
    assert len({key.lower() for key in keys.values()}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]+", key) for key in keys.values())
    assert max(len(f"modprof/backward_cuda_ms/{key}") for key in keys.values()) == 100
    assert key_names(["a b", "new"]) == {"a b": keys["a b"], "new": "new"}
    assert keys["a b"] == "a_b-c8687a08"  # dashboards depend on it


def test_ranks_in_a_folder_are_merged_and_missing_ones_named(tmp_path, report):
    for rank in (0, 1):
        shutil.copy(trace_path(f"v100_dlrm_rank{rank}"), tmp_path)
    merged = load(tmp_path)
    assert merged.totals.cuda_ms == pytest.approx((6.851 + 12.398) / 2)
    assert [row.totals.communication_cuda_ms for row in merged.ranks] == [5.798, 11.336]
    assert "Missing ranks: 2-7." in report(tmp_path)


def test_each_modules_mean_and_slowest_rank(tmp_path, report):
    for rank, (a, b) in enumerate([(1, 9), (5, 3), (3, 3)]):
        training_trace([{"a": (a, 0), "b": (0, b)}], rank=rank, world_size=4).save(
            tmp_path / f"rank{rank}.json"
        )
    training_trace([{"a": (99, 0)}], gpu=False, rank=3, world_size=4).save(tmp_path / "rank3.json")
    merged = load(tmp_path)
    assert [(r.cuda.self_ms, r.slowest_rank, r.slowest_rank_ms) for r in merged.modules[1:]] == [
        (3, 1, 5),
        (5, 0, 9),
    ]
    assert merged.missing_ranks == (3,)  # it has no GPU time
    assert re.search(r"\nb .* 9\.000 on 0\n", report(tmp_path))


def test_a_folder_from_tensorboard_trace_handler_gives_its_newest_window(tmp_path):
    for stamp, forward in ((100, 1), (300, 3), (200, 2)):
        training_trace([{"a": (forward, 0)}]).save(tmp_path / f"run/host_7.{stamp}.pt.trace.json")
    assert load(tmp_path).phases.forward_ms == 3


def test_reports_load_neither_torch_nor_lightning():
    program = (
        "import sys; from lt_modprof import load, diff, Alert, cli; "
        "import lt_modprof.recording.pipeline.worker_main, lt_modprof.export.open_trace; "
        "cli.main(sys.argv[1:]); print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "report", trace_path("mi250_toy")], capture_output=True, text=True
    )
    assert "total" in result.stdout
    assert not {"torch", "lightning", "pandas", "numpy"} & set(result.stdout.split())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_work_shows_progress_on_a_terminal_only(monkeypatch, is_terminal):
    monkeypatch.setattr(status_line, "QUIET_SECONDS", 0)
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with status_line.status_line(stream) as show:
        show("reading big.json")
        time.sleep(0.3)
        while is_terminal and "reading big.json" not in stream.getvalue():
            time.sleep(0.05)
    assert stream.getvalue().endswith("\r\x1b[K") if is_terminal else stream.getvalue() == ""


def ranked(forward, rank, steps=1, **run):
    return training_trace([{"a": (forward, 0)}] * steps, rank=rank, world_size=2, **run)


@pytest.mark.parametrize(
    ("files", "forward"),
    [
        # A rerun with more ranks, whose folders got different version suffixes.
        (
            {
                "step1-rank0/h_1.1": ranked(9, 0),
                "step1-rank1/h_3.2": ranked(3, 1),
                "step1-rank0-v1/h_2.3": ranked(1, 0),
            },
            2,
        ),
        # A rerun with fewer ranks.
        ({"step1-rank1/h_3.2": ranked(9, 1), "step1-rank0-v1/h_2.3": ranked(1, 0, expected_ranks=(0,))}, 1),
        ({"h_1.1600000000000000000": ranked(9, 1), "h_2.1700000000000000000": ranked(1, 0)}, 1),
        ({"rank0/trace": ranked(1, 0), "rank_1/trace": ranked(3, 1)}, 2),
    ],
    ids=["more ranks", "fewer ranks", "years apart", "a folder for each rank"],
)
def test_only_ranks_of_one_run_are_merged(tmp_path, files, forward):
    for name, trace in files.items():
        trace.save(tmp_path / f"{name}.pt.trace.json")
    assert load(tmp_path).phases.forward_ms == forward


def test_a_report_or_a_config_beside_the_traces_is_no_rank(tmp_path, report):
    for rank in (0, 1):
        ranked(1 + 2 * rank, rank, steps=2 + rank).save(tmp_path / f"rank{rank}.json")
    merged = load(tmp_path)
    assert sum(row.weight for row in merged.step_rows) == pytest.approx(1)
    assert parse_stacks(folded_stacks(merged)) == {"(root);a;aten::mm": 3000}  # rank 1's
    assert "operators are those of each module's slowest rank" in report(tmp_path, "--operator", "mm")
    report(tmp_path, "--format", "json", "-o", tmp_path / "report.json")
    (tmp_path / "config.json").write_text('{"lr": 1}')
    assert load(tmp_path) == merged


def test_the_input_is_never_replaced_and_an_unknown_url_is_bad_input(tmp_path, capsys):
    path = str(ranked(1, 0).save(tmp_path / "t.json"))
    assert main(["report", path, "-o", path]) == main(["diff", path, path, "-o", "bogus://x"]) == 2
    assert re.search("would replace it.*\n.*bogus://x", capsys.readouterr().err)


def test_stacks_hold_python_time_between_operators(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 60)
    trace.event("python_function", "train.py(1): main", 0, 60)
    trace.event("python_function", "train.py(9): tokenize", 5, 25)
    trace.op("aten::mm", 10, 12)
    main_frame, tokenize = "train.py(1): main", "train.py(1): main;train.py(9): tokenize"
    wanted = {main_frame: 40_000, tokenize: 18_000, f"{tokenize};aten::mm": 2000}
    assert parse_stacks(folded_stacks(trace.load(tmp_path))) == wanted
