"""The recorded steps are not like the others, so the window's means are not those of training."""

from collections.abc import Iterator
from statistics import median

from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.step import coverage
from lt_modprof.analysis.step.odd_step import odd_step
from lt_modprof.profiles.periodic_work import repeat_of
from lt_modprof.profiles.schema import Finding, ProfileData

CODE = "untypical-window"


def find(profile: ProfileData) -> Iterator[Finding]:
    repeat = repeat_of(profile)
    if repeat and coverage.misses_repeat(profile):
        loop = "training" if profile.run.stage == "train" else "the loop"
        evidence = (
            f"{len(repeat.steps)} in {repeat.period} steps take {repeat.extra_ms:,.1f} ms longer than the "
            f"others. They are {repeat.share:.0%} of {loop} and "
            f"{coverage.share_with_extra_work(profile):.0%} of this window"
        )
    elif ratio := coverage.untypical_size(profile):
        evidence = f"This window's batches are {ratio:.2f} times the size of the mean batch"
    elif coverage.is_too_quick(profile):
        evidence = (
            f"This window's steps took {profile.totals.wall_ms:,.1f} ms, and the others "
            f"{profile.wall_ms:,.1f} ms"
        )
    elif place := odd_step(profile):  # the first is cold_step's
        others = [row.wall_ms for row in profile.step_rows]
        odd_ms = others.pop(place)
        evidence = (
            f"One of this window's steps took {odd_ms:,.1f} ms, and the others {median(others):,.1f} ms"
        )
    else:
        return
    message = f"{evidence}, so its times are not those of a mean step."
    yield Finding(code=CODE, cost_ms=0.0, message=message)


RULE = Rule(code=CODE, find=find, is_caveat=True)
