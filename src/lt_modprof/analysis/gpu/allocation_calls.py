"""The runtime's calls that allocate and free memory, and whether later steps will make them too."""

import re
from collections import Counter

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.trace.reader import Span

_ALLOCATION = re.compile(r"(cuda|hip|cu)\w*(Malloc|Alloc|Free|Mem(Create|Map|Unmap|Release|SetAccess))")


def allocation_calls(attribution: Attribution) -> list[Span]:
    return attribution.launches.named(_ALLOCATION.match)


def repeated_frees(calls: list[Span], steps: int) -> list[Span]:
    """Without those of a first step: cuBLAS and cuDNN call cudaFree as they start.

    In a window of one step, frees count only if they are a good part of the calls.
    """
    frees = [call for call in calls if "Free" in call.name or "Unmap" in call.name]
    if steps > 1:
        return [call for call in frees if call.step > 0]
    return frees if 3 * len(frees) >= len(calls) else []


def only_fill_the_cache(calls: list[Span], steps: int) -> bool:
    """Nothing is given back, and the calls do not go on at the same rate in every step."""
    if repeated_frees(calls, steps):
        return False
    counts = Counter(call.step for call in calls)
    return steps == 1 or 2 * min(counts[step] for step in range(steps)) < max(counts.values(), default=0)
