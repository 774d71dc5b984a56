"""torch.compile keeps compiling the same function again."""

import re
from collections.abc import Iterator

from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.profiles.schema import Finding, ProfileData

CODE = "recompiles"
_SIZE_GUARD = re.compile(r"(size|stride) mismatch|\.(size|stride)\(")  # of a tensor
_SIZE_ADVICE = "Pad batches to a few sizes, or mark that dimension with torch._dynamo.mark_dynamic."
_ADVICE = 'Keep that value constant, or pass it as a tensor. TORCH_LOGS="recompiles" shows every guard.'


def find(profile: ProfileData) -> Iterator[Finding]:
    if profile.recompiles is None or not profile.recompiles.causes:
        return
    steps, causes = max(profile.recompiles.steps, 1), profile.recompiles.causes
    count, seconds = sum(cause.count for cause in causes), sum(cause.seconds for cause in causes)
    worst = max(causes, key=lambda cause: (cause.gave_up, cause.seconds))
    times = "once" if count == 1 else f"{count} times"
    which = "The costliest cause" if len(causes) > 1 else "The cause"
    limit = " It reached the recompile limit, and now runs eagerly for new inputs." if worst.gave_up else ""
    yield Finding(
        code=CODE,
        op=worst.function,
        count=count / steps,
        cost_ms=seconds * 1e3 / steps,
        up_to=True,  # code that serves all inputs takes longer to compile, and may run slower
        message=f"torch.compile recompiled {times} in {steps:,} steps, which took {seconds:,.1f} s. "
        f"{which} is this guard of {worst.function}: {worst.guard}.{limit} "
        + (_SIZE_ADVICE if _SIZE_GUARD.search(worst.guard) else _ADVICE),
    )


RULE = Rule(code=CODE, find=find)
