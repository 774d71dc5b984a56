"""Folders of runs, with saved profiles that are built from given times."""

import json
import os
import random

from built_windows import at_length, jittered, made
from msgspec.structs import replace

from lt_modprof.cli import main
from lt_modprof.profiles.origin import Origin
from lt_modprof.profiles.schema import Clock, OperatorRow
from lt_modprof.storage import layout
from lt_modprof.trace.document import save_profile


def noisy_window(seed, lengths=(100, 100, 100), device="cuda", pace=1.0, loads=None, run=(), **factors):
    """`factors` go by the last part of a module's name. What they add is in an operator of its own."""
    generator = random.Random(seed)
    pace *= generator.lognormvariate(0, 0.02)
    steps = [jittered(at_length(length, **factors), generator, 0.02, pace) for length in lengths]
    profile = made(steps, device, list(lengths), loads, **dict(run))
    operators = []
    for row in profile.modules:
        factor = factors.get(row.name.rpartition(".")[2], 1)
        for name, share in (("aten::usual", 1 / factor), ("aten::added", 1 - 1 / factor)):
            if (ms := row.times.self_ms * share) > 0:
                operators.append(OperatorRow(module=row.name, phase="forward", name=name, calls=1, cpu_ms=ms))
    return replace(profile, operators=tuple(operators))


def with_clock(profile, wall_ms):
    return replace(profile, clock=Clock(steps=30, wall_ms=wall_ms, batch_elements=800.0))


def commit_of(number):
    return f"{number + 160:02x}" * 20


def save_run(folder, number, *windows):
    """It starts `number` minutes after the first, and has a commit of its own. Returns its files."""
    origin = Origin(started=f"2026-01-01T10:{number:02d}:00.000+00:00", commit=commit_of(number), dirty=False)
    paths = []
    for epoch, window in enumerate(windows):
        window = replace(window, origin=origin, run=replace(window.run, epoch=epoch, step=10 * epoch + 5))
        name = f"host_1.{10**18 + 100 * number + epoch}{layout.PROFILE_SUFFIX}"
        paths.append(os.path.join(layout.new_folder(str(folder), window.run), name))
        save_profile(window, paths[-1])
    return paths


def save_runs(folder, windows):
    for number, window in enumerate(windows):
        save_run(folder / str(number), number, window)


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def history_json(capsys, *arguments):
    return json.loads(printed(capsys, "history", *arguments, "--format", "json"))


def history_of_every_kind():
    """A step, a creep, a second series and a damaged run, in the working directory. A fixture holds it."""
    for run in range(24):
        factors = {"head": 1.5 if run >= 4 else 1, "attn": 1.04 ** min(max(run - 9, 0), 10)}
        facts = {"gpu": "Built" if run < 23 else "Another", "torch_version": "2.9" if run >= 4 else "2.8"}
        (path,) = save_run(f"runs/{run}", run, noisy_window(run, run=facts, **factors))
        if run == 22:
            os.truncate(path, 100)
    assert main(["history", "runs", "--format", "json", "-o", "history.json"]) == 0
    with open("history.json") as file:
        return json.load(file)
