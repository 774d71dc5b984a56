"""The user's own `record_function` ranges: what ran in each, and the backward of that.

Ranges own nothing: time keeps its module and phase, and counts once towards each range around it.
"""

from collections import defaultdict
from typing import NamedTuple

from lt_modprof.analysis.attribution.attribute import Attribution, recomputed_modules
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.intervals import enclosing, innermost
from lt_modprof.profiles.folding import costliest_first
from lt_modprof.profiles.schema import OperatorRow, Phase, RangeKey, RangeRow
from lt_modprof.trace.names import Kind, is_users_range
from lt_modprof.trace.reader import Span

Chain = tuple[RangeKey, ...]  # outermost first
_BACKWARD = ("backward", "recompute")


class _Place(NamedTuple):
    open: Chain  # the ranges that are open at the time
    counted: Chain  # those, and in backward the ones that were open in forward


_OUTSIDE = _Place((), ())


class UserRanges:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        ranges = attribution.of_kind(Kind.RANGE)
        users = set(filter(is_users_range, {span.name for span in ranges}))
        self.spans = [span for span in ranges if span.name in users and not enclosing(span, Kind.COMPILE)]
        self._places: dict[Span | None, _Place] = {}
        self._calls: dict[RangeKey, float] = defaultdict(float)
        # What each module and range ran under in forward, for when checkpointing runs it again.
        self._in_forward: dict[tuple[Kind, str], dict[Chain, None]] = defaultdict(dict)
        self._previous_nodes: dict[Span | None, Span] = {}
        if self.spans:
            self._recomputed = recomputed_modules(attribution.trace)
            self._place_all()

    def around(self, span: Span) -> Chain:
        """Also of a GPU event or a piece of a fused kernel, which lie where their parent does."""
        return (self._places.get(span) or self._places.get(span.parent, _OUTSIDE)).counted

    def rows(self) -> tuple[RangeRow, ...]:
        if not self.spans:
            return ()
        attribution, on_gpu = self._attribution, self._attribution.on_gpu
        elsewhere = (span for span in attribution.spans if span.thread != attribution.steps.main_thread)
        on_host = dict.fromkeys([*attribution.timed, *elsewhere])
        cpu = self._add_up([(span, span.self_ns) for span in on_host])
        cuda = self._add_up([(event, event.end - event.start) for event in attribution.launched])
        return costliest_first(
            RangeRow(
                name=key[1],
                module=key[0],
                calls=round(calls, 6),
                cpu_ms=to_ms(sum(cpu[key])),
                cuda_ms=to_ms(sum(cuda[key])) if on_gpu else None,
                backward_cpu_ms=to_ms(cpu[key][1]),
                backward_cuda_ms=to_ms(cuda[key][1]) if on_gpu else None,
            )
            for key, calls in self._calls.items()
        )

    def gaps(self) -> tuple[OperatorRow, ...]:
        """The host's time in ranges that no operator accounts for."""
        if not self.spans:
            return ()
        sums: dict[tuple[str | None, Phase, str | None, Chain], float] = defaultdict(float)
        for span in self._attribution.timed:
            if span.operator is None and span.kind < Kind.NODE and (chain := self.around(span)):
                owner = span.owner
                key = owner.module, owner.phase, owner.callback[1] if owner.callback else None, chain
                sums[key] += span.self_ns * self._attribution.steps.weights[span.step]
        return tuple(
            OperatorRow(
                module=module,
                phase=phase,
                name="",
                calls=0.0,
                cpu_ms=to_ms(ns),
                ranges=chain,
                callback=callback,
            )
            for (module, phase, callback, chain), ns in sums.items()
        )

    def _add_up(self, times: list[tuple[Span, int]]) -> dict[RangeKey, list[float]]:
        """For each range, its ns outside backward and in it."""
        weights = self._attribution.steps.weights
        sums: dict[RangeKey, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for span, ns in times:
            for key in self.around(span):
                sums[key][span.owner.phase in _BACKWARD] += ns * weights[span.step]
        return sums

    def _place_all(self) -> None:
        users, places = set(self.spans), self._places
        for span in self._attribution.spans:
            parent = span.parent
            place = places.get(parent, _OUTSIDE)
            if span.kind is Kind.NODE:
                place = self._of_node(span, place)
            elif span in users:
                place = self._of_range(span, place)
            elif span.kind is Kind.MODULE:
                place = self._of_module(span, place)
            elif (
                span.kind is Kind.COMMUNICATION
                and parent
                and parent.owner
                and parent.owner.phase in _BACKWARD
            ):
                place = _Place(place.open, place.open)  # DDP's and FSDP's hooks run in unrelated nodes
            elif (
                span.owner.phase == "recompute"
                and parent
                and parent.owner
                and parent.owner.phase == "backward"
            ):
                place = self._of_recomputed_operator(span, place)
            places[span] = place

    def _of_node(self, node: Span, place: _Place) -> _Place:
        main_thread = self._attribution.steps.main_thread
        if node.parent is None and node.thread != main_thread:  # it works for whoever called `backward()`
            caller, _ = innermost(self._attribution.trace.threads[main_thread], node.start)
            place = self._places.get(caller, _OUTSIDE)
        outer, source = enclosing(node, Kind.NODE), node.forward
        if not node.name.endswith("AccumulateGrad"):
            self._previous_nodes[outer] = node
        elif self._attribution.trace.metadata:  # as for modules
            source = self._previous_nodes.get(outer)
        return _Place(place.open, _joined(self._places.get(source, _OUTSIDE).counted, place.open))

    def _of_range(self, span: Span, place: _Place) -> _Place:
        key = span.owner.module, span.name
        is_in_node = enclosing(span, Kind.NODE) is not None
        if is_in_node and (earlier := self._as_in_forward(Kind.RANGE, span.name, place, key)):
            return _Place(place.open, _joined(earlier, place.open))
        is_call = span not in self._attribution.continuations
        self._calls[key] += self._attribution.steps.weights[span.step] if is_call else 0.0
        place = _Place(_joined(place.open, (key,)), _joined(place.counted, (key,)))
        if not is_in_node:
            self._in_forward[Kind.RANGE, span.name][place.counted] = None
        return place

    def _of_module(self, span: Span, place: _Place) -> _Place:
        if span.owner.phase != "recompute":
            self._in_forward[Kind.MODULE, span.name][place.counted] = None
            return place
        earlier = self._as_in_forward(Kind.MODULE, span.name, place)
        return place if earlier is None else _Place(place.open, _joined(earlier, place.open))

    def _of_recomputed_operator(self, span: Span, place: _Place) -> _Place:
        """One node runs a whole checkpoint again, so only its ranges around all of that apply."""
        module = self._recomputed.get(enclosing(span, Kind.NODE))
        around = enclosing(span, Kind.RANGE, Kind.NODE)
        if module is None or around is None or around.kind is Kind.RANGE:
            return place
        earlier = self._as_in_forward(Kind.MODULE, module, place) or ()
        return _Place(place.open, _joined(tuple(key for key in place.counted if key in earlier), place.open))

    def _as_in_forward(
        self, kind: Kind, name: str, place: _Place, key: RangeKey | None = None
    ) -> Chain | None:
        """Of the chains that it had in forward, the one that is most like its place in backward."""

        def likeness(chain: Chain) -> tuple[bool, int, int]:
            return key in chain, sum(each in place.counted for each in chain), -len(chain)

        return max(self._in_forward.get((kind, name), ()), key=likeness, default=None)


def _joined(first: Chain, second: Chain) -> Chain:
    return first + tuple(key for key in second if key not in first) if second else first
