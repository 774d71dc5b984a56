"""A one-off cost fell inside the window, so its numbers are not those of a steady step."""

from collections.abc import Iterator
from statistics import median

from lt_modprof.analysis.findings.odd_step import is_far_above, odd_step
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.profiles.schema import Finding, ProfileData

CODE = "cold-step"
MIN_SHARE = 0.1
_COMES_BACK_RATIO = 1.5
_ADVICE = "Raise wait, so that it is over before the window begins."
_ADVICE_WITHOUT_SCHEDULE = "Start the profiler after a few steps have run."


def find(profile: ProfileData) -> Iterator[Finding]:
    advice = _ADVICE_WITHOUT_SCHEDULE if profile.run.steps_from else _ADVICE
    start_up = sum(each.duration_ms for each in profile.start_ups) / profile.steps
    first, *later = (row.wall_ms for row in profile.step_rows)
    if profile.start_ups and start_up >= MIN_SHARE * profile.totals.wall_ms:
        worst = profile.start_ups[0]
        place = "" if worst.module is None else f" in {profile.label(worst.module)}"
        kernel = f" for a kernel of {worst.kernel_ms * 1e3:,.0f} us" if worst.kernel_ms else ""
        yield Finding(
            code=CODE,
            module=worst.module,
            op=worst.op,
            count=len(profile.start_ups) / profile.steps,
            cost_ms=0.0,
            message=f"The window holds one-off start-up work: {worst.op}{place} took "
            f"{worst.duration_ms:,.1f} ms{kernel}. {advice}",
        )
    elif odd_step(profile) == 0 and not _is_periodic_work(profile):
        yield Finding(
            code=CODE,
            cost_ms=0.0,
            message=f"The window's first step took {first:,.1f} ms, and the others {median(later):,.1f} ms. "
            f"That may be start-up. {advice}",
        )


def _is_periodic_work(profile: ProfileData) -> bool:
    """Whether the first step's extra time lies in modules of its own, or shows on the clock too."""
    first, *later = (row.wall_ms for row in profile.step_rows)
    only_first = sum(
        row.forward_by_step_ms[0] + row.backward_by_step_ms[0]
        for row in profile.modules
        if not any(row.forward_by_step_ms[1:])
    )
    # Recording makes no step quicker, so a longer mean on the clock shows that such steps come back.
    comes_back = profile.clock is not None and profile.clock.wall_ms > _COMES_BACK_RATIO * max(later)
    return comes_back or not is_far_above(first - only_first, max(later))


RULE = Rule(code=CODE, find=find, is_caveat=True)
