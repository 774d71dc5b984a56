"""On a GPU: what a window costs, how it distorts kernel times, and whether training stays slower after it.

CUPTI stays attached to a process once used, so each case runs in a new one. `--device cpu` only checks
that the script works.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch
from common import show
from torch import nn

from lt_modprof import profile

MODELS = {"small kernels": (128, 8, 32), "large kernels": (1024, 32, 256)}  # width, batch, length
SCHEDULE = {"wait": 1, "warmup": 1, "active": 3}


def measure(name, device, steps):
    width, batch_size, length = MODELS[name] if device == "cuda" else (32, 2, 8)
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(batch_size, length, width, device=device)

    def train(count, after_step=lambda: None):
        """ms for all of them, with the GPU's queue empty before and after."""
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            after_step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) * 1e3

    def pace():
        return median(train(steps) / steps for _ in range(5))

    train(steps)
    result, count = {"before": pace(), "windows": []}, sum(SCHEDULE.values())
    for _ in range(2):  # the first also pays for starting CUPTI
        with tempfile.TemporaryDirectory() as folder, profile(model, folder, **SCHEDULE) as session:
            result["windows"].append(train(count, session.step) - count * result["before"])
        result.setdefault("after", pace())
    return result | {
        "kernels": session.last_profile.phases.total_ms,
        "device": session.last_profile.run.gpu or device,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--case", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("\ngpu: skipped, since there is no CUDA device")
        return
    if options.case:
        print(json.dumps(measure(options.case, options.device, options.steps)))
        return
    rows = []
    for name in MODELS:
        for teardown in ("0", "1"):
            command = [sys.executable, __file__, *sys.argv[1:], "--case", name]
            output = subprocess.check_output(command, env=os.environ | {"TEARDOWN_CUPTI": teardown})
            result = json.loads(output.splitlines()[-1])
            before = result["before"]
            costs = [f"{ms:.0f} ms" for ms in result["windows"]]
            ratios = [f"{result[key] / before:.3f}x" for key in ("after", "kernels")]
            rows.append([name, teardown, f"{before:.2f} ms", *costs, *ratios])
    headers = [
        "Model",
        "TEARDOWN_CUPTI",
        "Step",
        "First window",
        "Second",
        "Step after / before",
        "Kernels / step",
    ]
    show(f"Profiling on {result['device']}", headers, rows)
    print("\nWith large kernels the GPU never idles, so there the last column is their distortion.")


if __name__ == "__main__":
    main()
