"""How well the modules inside torch.compile are seen, and what that adds to compile time (docs/evidence.md).

Each case runs in a new process, with an empty compile cache. `--device cuda` needs a GPU or the simulator.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median

import torch
from common import show
from torch import nn

from lt_modprof import load, profile
from lt_modprof.capture.compiled import known_graphs

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

SCHEDULE = {"wait": 3, "warmup": 1, "active": 10}
LARGE_SHARE = 0.01  # of forward and backward, for a Linear to count as large


def gpt(device, autocast=False):
    from gpt import GPT, LENGTH

    model = GPT(layers=4).to(device, torch.float32 if autocast else torch.bfloat16)
    tokens = torch.zeros(8, LENGTH, dtype=torch.long, device=device)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(tokens).float().mean()

    return model, loss


def distilgpt2(device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    model.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    tokens = torch.zeros((8, 512) if device == "cuda" else (2, 64), dtype=torch.long, device=device)
    # The loss is the model's own code, so inside the region it would rightly be the region's own time.
    return model, lambda: model(input_ids=tokens, use_cache=False).logits.float().mean()


def uneven(device):
    def block(hidden):
        return nn.Sequential(nn.Linear(512, hidden), nn.GELU(), nn.Linear(hidden, 512))

    class Uneven(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = block(512), block(8 * 512)

        def forward(self, x):
            return self.large(self.small(x))

    model, batch = Uneven().to(device), torch.randn(512, 512, device=device, requires_grad=True)
    return model, lambda: model(batch).mean()


MODELS = {
    "GPT, bf16": gpt,
    "GPT, autocast": lambda device: gpt(device, autocast=True),
    "distilgpt2": distilgpt2,
    "uneven": uneven,
}


def time_our_hooks():
    """All our work on compiled code runs inside `failure_noted`."""
    spent, failure_noted = [0.0], known_graphs.failure_noted

    @contextmanager
    def timed():
        began = time.thread_time()
        with failure_noted():
            yield
        spent[0] += time.thread_time() - began

    known_graphs.failure_noted = timed
    return spent


def cpu_seconds():
    return sum(os.times()[:4])  # with the compilers that have ended


def measure(name, device, mode, profiled, folder):
    import torch._inductor.compile_fx

    model, loss = MODELS[name](device)
    if mode != "eager":
        # Tuning by timing picks other block sizes from run to run.
        torch._inductor.config.triton.autotune_pointwise = False
        model.compile(mode=mode)
    spent = time_our_hooks()
    with profile(model, folder, **SCHEDULE) if profiled else nullcontext() as session:
        for step in range(sum(SCHEDULE.values()) if profiled else 1):
            began = time.perf_counter(), cpu_seconds()
            loss().backward()
            model.zero_grad()
            if step == 0:
                first = {
                    "wall": time.perf_counter() - began[0],
                    "cpu": cpu_seconds() - began[1],
                    "hooks": spent[0],
                }
            if profiled:
                session.step()
    if profiled:
        session.last_profile.save(Path(folder, "result.json"))
    return first | {"prepare": spent[0] - first["hooks"]}


def in_new_process(name, device, mode, profiled=True):
    with tempfile.TemporaryDirectory() as folder:
        caches = {key: f"{folder}/{key}" for key in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        case = json.dumps([name, device, mode, profiled, folder])
        environment = os.environ | caches | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, __file__, "--case", case], env=environment, capture_output=True
        )
        if done.returncode:
            sys.exit(done.stderr.decode())
        return json.loads(done.stdout.splitlines()[-1]), load(f"{folder}/result.json") if profiled else None


def against_eager(result, eager):
    rows, root = {row.name: row for row in result.modules}, result.modules[0].times
    least = LARGE_SHARE * eager.modules[0].times.total_ms
    large = [row for row in eager.modules if row.type in ("Linear", "Conv1D") and row.times.self_ms > least]

    def spread(ratios):
        return f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"

    def errors(phase):
        return spread([getattr(rows[row.name].times, phase) / getattr(row.times, phase) for row in large])

    def products_ms(profile, row):
        parts = (part for op in profile.operators if op.module == row.name for part in op.kernels)
        return sum(part.ms for part in parts if re.search("gemm|nvjet|cutlass", part.name))

    working = {row.name for row in eager.modules if row.times.self_ms}
    return [
        f"{len(working & set(rows))} of {len(working)}",
        f"{1 - root.self_ms / root.total_ms:.1%}",
        f"{sum(row.fused_ms or 0 for row in result.modules) / root.total_ms:.1%}",
        str(len(large)),
        errors("forward_ms"),
        errors("backward_ms"),
        spread([products_ms(result, row) / products_ms(eager, row) for row in large])
        if result.run.gpu
        else "",
    ]


def show_targets(device, names):
    lines, costs = [], []
    for name in names:
        _, eager = in_new_process(name, device, "eager")
        for mode in ("default", "reduce-overhead") if device == "cuda" else ("default",):
            cost, result = in_new_process(name, device, mode)
            lines.append([name, mode, *against_eager(result, eager)])
            ours = [
                f"{cost[key] * 1e3:.0f} ms ({cost[key] / cost['cpu']:.2%})" for key in ("hooks", "prepare")
            ]
            costs.append([name, mode, f"{cost['cpu']:.1f} s", *ours])
    headers = ["Model", "Mode", "Eager rows found", "Below the region", "Fused", "Large Linears"]
    show(
        f"On {result.run.gpu or 'the CPU'}",
        [*headers, "Forward, against eager", "Backward", "Their products"],
        lines,
    )
    show("CPU time", ["Model", "Mode", "Compiling", "Our hooks", "Marking, at the first window"], costs)


def show_work_ratio():
    lines = []
    for mode in ("eager", "default"):
        rows = {row.name: row.cpu for row in in_new_process("uneven", "cpu", mode)[1].modules}
        ratios = [
            getattr(rows["large"], f) / getattr(rows["small"], f) for f in ("forward_ms", "backward_ms")
        ]
        lines.append([mode, *(f"{ratio:.1f}" for ratio in ratios)])
    show("A block with 8 times the work, on the CPU", ["Mode", "Forward", "Backward"], lines)


def show_compile_time(device, name, repeats):
    runs = [[in_new_process(name, device, "default", on)[0] for on in (False, True)] for _ in range(repeats)]
    lines = []
    for title, side in zip(("without", "with"), zip(*runs, strict=True), strict=True):
        columns = [[run[key] for run in side] for key in ("cpu", "wall")]
        lines.append([title, *(f"{median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in columns)])
    show(f"First step of {name}, median of {repeats}", ["Profiler", "CPU s", "Wall s"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5, help="of the whole compile, with and without us")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        print(json.dumps(measure(*json.loads(options.case))))
    elif options.device == "cuda":
        show_targets("cuda", ["GPT, bf16", "GPT, autocast", "distilgpt2"])
        if options.repeats:
            show_compile_time("cuda", "GPT, bf16", options.repeats)
    else:
        show_work_ratio()
        show_targets("cpu", ["distilgpt2"])


if __name__ == "__main__":
    main()
