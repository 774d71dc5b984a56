"""Windows of a small transformer, built from given times with seeded noise."""

import random

from builder import module_tree, training_trace

from lt_modprof.api import Profile
from lt_modprof.profiles.folding import group_names
from lt_modprof.profiles.schema import BatchSize, Breakdown, HostLoad, ModuleRow, Run, StepRow, Times, Totals
from lt_modprof.profiles.upgrade import upgrade

BASE = {f"layers.{i}.{part}": times for i in range(4) for part, times in (("attn", (2, 3)), ("mlp", (3, 6)))}
BASE |= {"head": (4, 8), "embed": (1, 1), "tiny": (0.05, 0.05)}


def window(forward=None, backward=None, base=BASE, noise=0.0, pace=1.0, seed=0, steps=3, **options):
    """`forward` and `backward` map the ending of a name to a factor."""
    generator = random.Random(seed)

    def scaled(name, ms, factors):
        factor = next((value for ending, value in (factors or {}).items() if name.endswith(ending)), 1)
        return ms * factor * pace * generator.lognormvariate(0, noise)

    times = [
        {name: (scaled(name, f, forward), scaled(name, b, backward)) for name, (f, b) in base.items()}
        for _ in range(steps)
    ]
    return training_trace(times, **options)


POWERS = {"attn": 2, "embed": 0, "tiny": 0}  # of the length; the other modules are linear


def at_length(length, base=BASE, **factors):
    """One step's times. They are `base` at a length of 100, and `factors` go by the last part of a name."""

    def scale(part):
        return factors.get(part, 1) * (0.1 + 0.9 * (length / 100) ** POWERS.get(part, 1))

    return {name: tuple(ms * scale(name.rpartition(".")[2]) for ms in pair) for name, pair in base.items()}


def jittered(times, generator, deviation, pace=1.0):
    return {
        name: tuple(ms * pace * generator.lognormvariate(0, deviation) for ms in pair)
        for name, pair in times.items()
    }


def load_of(queued_ms=0.0, **more):
    return HostLoad(**{"cpu_ms": 1e9, "queued_ms": queued_ms, **more})


def made(steps, device="cuda", lengths=None, loads=None, weights=None, compiled=(), clock=None, **run):
    """A profile straight from each step's `{path: (forward, backward)}`: far quicker than through a trace."""
    count = len(steps)
    weights = weights or [1 / count] * count
    infos = module_tree(path for times in steps for path in times)
    groups = group_names(infos)

    def mean(values):
        return sum(value * weight for value, weight in zip(values, weights, strict=True))

    def phases(forward, backward):
        others = dict.fromkeys(("optimizer_ms", "communication_ms", "data_ms", "other_ms"), 0.0)
        return Breakdown(total_ms=forward + backward, forward_ms=forward, backward_ms=backward, **others)

    own = {
        i.name: [tuple(times.get(i.name, (0, 0))[phase] for times in steps) for phase in (0, 1)]
        for i in infos
    }
    whole = {name: [mean(series) for series in pair] for name, pair in own.items()}
    for info in reversed(infos[1:]):
        whole[info.parent] = [a + b for a, b in zip(whole[info.parent], whole[info.name], strict=True)]
    modules = []
    for info in infos:
        times = Times(*whole[info.name], 0.0, *map(mean, own[info.name]), 0.0)
        modules.append(
            ModuleRow(
                name=info.name,
                type=info.type,
                parent=info.parent,
                group=groups[info.name],
                calls=1,
                cpu=times,
                cuda=times if device == "cuda" else None,
                compiled=info.name in compiled,
                forward_by_step_ms=own[info.name][0],
                backward_by_step_ms=own[info.name][1],
            )
        )
    rows = []
    for times, weight, length, load in zip(
        steps, weights, lengths or [100] * count, loads or [load_of()] * count, strict=True
    ):
        step = phases(*map(sum, zip(*times.values(), strict=True)))
        rows.append(
            StepRow(
                wall_ms=step.total_ms,
                data_wait_ms=None,
                weight=weight,
                phases=step,
                batch=length and BatchSize(8.0, 8.0 * length, 8.0 * length**2),
                host=load if device == "cpu" else None,
            )
        )
    total = phases(*whole[""])
    on_gpu = {"cuda": total, "cuda_ms": total.total_ms} if device == "cuda" else {}
    profile = Profile(
        device=device,
        steps=count,
        totals=Totals(wall_ms=total.total_ms, cpu=total, **on_gpu),
        modules=tuple(modules),
        step_rows=tuple(rows),
        run=Run(**run),
        clock=clock,
    )
    return upgrade(profile)  # which works out the accounts


def with_lengths(*lengths, **factors):
    return made([at_length(length, **factors) for length in lengths], lengths=lengths)


def steady(steps=3, **factors):
    return with_lengths(*[100] * steps, **factors)
