"""What `lt-modprof run` adds before its first window: to a script's start-up, and to each step."""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import show
from paired import in_turn, with_interval

import lt_modprof

# Importing torch takes seconds and varies by tenths, so the start-up is timed before and after that.
JOB = """
import time
started = time.time()
import json, statistics, sys, torch
model = torch.nn.Linear(2, 2).to(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters())
batch = torch.ones(2, device=sys.argv[1])

def train():
    model(batch).sum().backward()
    optimizer.step()

def seconds(step, count):
    start = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - start

def added_to(step):
    ours, added = (torch.autograd._engine_run_backward, type(optimizer).step), []
    for _ in range(200 if hasattr(ours[0], "__wrapped__") else 0):  # with our wrappers and without, in turn
        torch.autograd._engine_run_backward, type(optimizer).step = (each.__wrapped__ for each in ours)
        without = seconds(step, 20)
        torch.autograd._engine_run_backward, type(optimizer).step = ours
        added.append((seconds(step, 20) - without) / 20)
    return statistics.median(added or [0])

first_steps_s = seconds(train, 3)
print(json.dumps([started, first_steps_s, added_to(train)]))
"""


def measure(prefix, device):
    """The seconds of the start-up, and those that we add to a step."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        command = [*prefix, sys.executable, "-c", JOB, device]
        output = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL)
    started, first_steps_s, added_s = json.loads(output)
    return started - began + first_steps_s, added_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    compileall.compile_dir(Path(lt_modprof.__file__).parent, quiet=1)  # as pip does
    prefixes = [(), (sys.executable, "-m", "lt_modprof", "run", "--wait", "100000", "--")]
    rounds = [
        {each: measure(each, options.device) for each in in_turn(prefixes, n)} for n in range(options.rounds)
    ]
    start_up = [each[prefixes[1]][0] - each[()][0] for each in rounds]
    step = [each[prefixes[1]][1] * 1e6 for each in rounds]
    row = [with_interval(start_up, 2, " s"), with_interval(step, 1, " us")]
    show(f"Added by lt-modprof run, on {options.device}", ["Start-up", "A step"], [row])


if __name__ == "__main__":
    main()
