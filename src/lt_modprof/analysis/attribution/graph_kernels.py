"""Matches the kernels of a CUDA graph's replay to the call sites that were captured.

They come in the same order. A generated kernel bears its site's name, so those are fixed points. Between
two of them, library calls launch an unknown number of kernels each, and several matches may be possible.
"""

import re
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache

_GENERATED = "triton_"
_PRODUCT_SITE = re.compile(r"aten::(\w*mm|addmv|convolution\w*)$")
_ATTENTION_SITE = re.compile(r"aten::_(scaled_dot_product|flash|efficient|cudnn)_\w*attention")


class _Role(Enum):
    """What a kernel's name tells. The first pattern to match counts."""

    FOLLOW_UP = r"splitKreduce"  # of a matrix product
    HELPER = r"^Mem(set|cpy)|at::native::"
    ATTENTION = r"flash|fmha|sdpa|attn|[aA]ttention"
    PRODUCT = r"gem[mv]|cutlass|nvjet|^Cijk_"
    UNKNOWN = r""


def possible_sites(sites: Sequence[str], kernels: Sequence[str]) -> list[range] | None:
    """For each kernel, the sites that may have launched it. None if the two lists do not go together."""
    site_marks, kernel_marks = _generated(sites), _generated(kernels)
    if len(site_marks) != len(kernel_marks):
        return None
    found: list[range] = []
    first_site = 0
    for site, kernel in zip(site_marks, kernel_marks, strict=True):
        if kernels[kernel] not in (sites[site], _GENERATED):  # unique kernel names can be turned off
            return None
        found += _match_library_calls(sites[first_site:site], kernels[len(found) : kernel], first_site)
        found.append(range(site, site + 1))
        first_site = site + 1
    return found + _match_library_calls(sites[first_site:], kernels[len(found) :], first_site)


def _generated(names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name.startswith(_GENERATED)]


@lru_cache(maxsize=4096)
def _role(kernel: str) -> _Role:
    return next(role for role in _Role if re.search(role.value, kernel))


def _main_role(site: str) -> _Role | None:
    """A site that has one is sure to launch a main kernel. Others may launch anything, or nothing."""
    if _PRODUCT_SITE.match(site):
        return _Role.PRODUCT
    return _Role.ATTENTION if _ATTENTION_SITE.match(site) else None


_State = tuple[int, bool]  # a site, and whether it has had its main kernel (or needs none)


def _match_library_calls(sites: Sequence[str], kernels: Sequence[str], offset: int) -> list[range]:
    """Follows every possible match forwards, then keeps the states from which the end can be reached."""
    mains = [_main_role(site) for site in sites]

    def moves_on(state: _State) -> list[_State]:
        """The state itself, and those that follow it with no kernel between."""
        states = [state]
        while states[-1][1] and (site := states[-1][0] + 1) < len(sites):
            states.append((site, mains[site] is None))
        return states

    def takes(state: _State, role: _Role) -> _State | None:
        site, has_main = state
        if mains[site] is None or role is _Role.HELPER:
            return state
        if role is _Role.FOLLOW_UP:
            return state if has_main and mains[site] is _Role.PRODUCT else None
        return (site, True) if role in (mains[site], _Role.UNKNOWN) else None

    current = {(0, mains[0] is None)} if sites else set()
    steps: list[set[tuple[_State, _State]]] = []
    for role in map(_role, kernels):
        moves = set()
        for state in current:
            for each in moves_on(state):
                if after := takes(each, role):
                    moves.add((state, after))
        steps.append(moves)
        current = {after for _, after in steps[-1]}
    current = {state for state in current if moves_on(state)[-1] == (len(sites) - 1, True)}
    if not current:
        return [range(offset, offset + len(sites))] * len(kernels)
    found = []
    for step in reversed(steps):
        found.append(range(offset + min(current)[0], offset + max(current)[0] + 1))
        current = {before for before, after in step if after in current}
    return found[::-1]
