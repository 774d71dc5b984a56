"""Windows of a small transformer, built from given times with seeded noise."""

import random

from builder import training_trace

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
