"""A pipeline runs at the pace of its slowest stage. That is no fault of the stage's device or inputs."""

from collections.abc import Iterator

from lt_modprof.analysis.step.stages import Imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData

MIN_SHARE = 0.1


def find_in(profile: ProfileData, stages: Imbalance, code: str) -> Iterator[Finding]:
    gain = stages.slowest_ms - stages.mean_ms
    if gain <= MIN_SHARE * profile.totals.wall_ms:
        return
    module = stages.slowest.slow_module
    largest = "" if module is None else f" Its largest excess is in {profile.label(module)}."
    yield Finding(
        code=code,
        module=module,
        cost_ms=gain,
        up_to=True,  # layers cannot be cut at will, and filling the pipeline takes as long as before
        message=f"Rank {stages.slowest.rank} has the slowest stage of the pipeline: it computes for "
        f"{figure(stages.slowest_ms)} ms a profiled step, and the mean rank for {figure(stages.mean_ms)} ms."
        f"{largest} Move layers to the quicker stages.",
    )
