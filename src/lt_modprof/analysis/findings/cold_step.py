"""A one-off cost fell inside the window, so its numbers are not those of a steady step."""

from collections.abc import Iterator
from statistics import median

from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.step.odd_step import has_long_start_ups, has_slow_first_step
from lt_modprof.profiles.schema import Finding, ProfileData

CODE = "cold-step"
_ADVICE = "Raise wait, so that it is over before the window begins."
_ADVICE_WITHOUT_SCHEDULE = "Start the profiler after a few steps have run."


def find(profile: ProfileData) -> Iterator[Finding]:
    advice = _ADVICE_WITHOUT_SCHEDULE if profile.run.steps_from else _ADVICE
    first, *later = (row.wall_ms for row in profile.step_rows)
    if has_long_start_ups(profile):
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
    elif has_slow_first_step(profile):
        yield Finding(
            code=CODE,
            cost_ms=0.0,
            message=f"The window's first step took {first:,.1f} ms, and the others {median(later):,.1f} ms. "
            f"That may be start-up. {advice}",
        )


RULE = Rule(code=CODE, find=find, is_caveat=True)
