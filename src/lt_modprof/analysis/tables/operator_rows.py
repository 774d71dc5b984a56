"""Each module's operators, with the inner operators and kernels they ran."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.autograd import maker_of, node_name
from lt_modprof.analysis.attribution.owners import Callback
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.tables.call_stacks import Stacks
from lt_modprof.analysis.tables.range_rows import Chain, UserRanges
from lt_modprof.profiles.schema import OperatorRow, Part, Phase
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

# module, phase, name, shapes, source, forward operator, the modules that a kernel fuses, ranges, callback
_Key = tuple[
    str | None, Phase, str, bytes, str | None, str | None, tuple[str | None, ...], Chain, Callback | None
]
_Parts = dict[str, list[float]]  # name: [calls, ns]


def _parts() -> _Parts:
    return defaultdict(lambda: [0.0, 0.0])


@dataclass(slots=True)
class _OperatorSums:
    calls: float = 0.0
    own_ns: float = 0.0
    flops: float = 0.0
    other_thread: bool = False
    inner: _Parts = field(default_factory=_parts)
    kernels: _Parts = field(default_factory=_parts)


class OperatorTable:
    def __init__(
        self,
        attribution: Attribution,
        stacks: Stacks,
        ranges: UserRanges,
        flops: Iterable[tuple[Span, float]],
    ) -> None:
        self._ranges = ranges
        self._attribution = attribution
        self._stacks = stacks
        self._tallies: dict[_Key, _OperatorSums] = defaultdict(_OperatorSums)
        self._beside: dict[_Key, _OperatorSums] = defaultdict(lambda: _OperatorSums(other_thread=True))
        self._tally_of: dict[Span, _OperatorSums] = {}
        beside = attribution.on_other_threads()
        self._elsewhere = set(beside)
        self._add_host_time([*attribution.timed, *beside])
        self._add_kernels()
        for span, count in flops:
            self._tally(span.operator or span).flops += count * attribution.steps.weights[span.step]

    def rows(self) -> tuple[OperatorRow, ...]:
        on_gpu = self._attribution.on_gpu
        rows = [
            OperatorRow(
                module=module,
                phase=phase,
                name=name,
                calls=round(tally.calls, 6),
                cpu_ms=to_ms(tally.own_ns + sum(ns for _, ns in tally.inner.values())),
                cuda_ms=to_ms(sum(ns for _, ns in tally.kernels.values())) if on_gpu else None,
                shapes=_shapes_text(shapes),
                source=source,
                forward_op=forward_op,
                flops=tally.flops or None,
                fuses=fuses,
                other_thread=tally.other_thread,
                ranges=ranges,
                callback=callback[1] if callback else None,
                inner=_part_rows(tally.inner, leave_out=name),
                kernels=_part_rows(tally.kernels),
            )
            for (
                module,
                phase,
                name,
                shapes,
                source,
                forward_op,
                fuses,
                ranges,
                callback,
            ), tally in (*self._tallies.items(), *self._beside.items())
        ]
        return tuple(sorted(rows, key=lambda row: (-row.ms, -row.cpu_ms, row.name, row.module or "")))

    def _tally(self, operator: Span) -> _OperatorSums:
        """Counts the call too, the first time an operator is seen."""
        if operator in self._tally_of:
            return self._tally_of[operator]
        (forward, forward_name), owner = maker_of(operator), operator.owner
        dims = (forward or operator).args.dims
        key = (
            owner.module,
            owner.phase,
            node_name(operator),
            bytes(dims).translate(None, b" \t\r\n") if dims else b"",
            self._stacks.source(operator) if self._stacks.recorded else None,
            forward_name,
            operator.share.modules if operator.share else (),
            self._ranges.around(operator),
            owner.callback,
        )
        tally = self._tally_of[operator] = (self._beside if operator in self._elsewhere else self._tallies)[
            key
        ]
        tally.calls += self._attribution.steps.weights[operator.step]
        return tally

    def _add_host_time(self, spans: list[Span]) -> None:
        weights, tally_of, first_operator_kind = self._attribution.steps.weights, self._tally_of, Kind.NODE
        for span in spans:
            weight = weights[span.step]
            if span.operator is not None:
                part = (tally_of.get(span.operator) or self._tally(span.operator)).inner[span.name]
                part[0] += weight
                part[1] += span.self_ns * weight
            elif span.kind >= first_operator_kind:
                self._tally(span).own_ns += span.self_ns * weight

    def _add_kernels(self) -> None:
        weights = self._attribution.steps.weights
        for event in self._attribution.launched:
            launch = event.parent
            assert launch is not None
            owner, share = event.owner, event.share
            if owner is launch.owner and launch.operator is not None and share is None:
                tally = self._tally(launch.operator)
            else:  # a kernel that no operator launched, as in a CUDA graph, goes by its own name
                name = share.operator if share else node_name(launch.operator or event)
                source = self._stacks.source(launch)
                fuses = share.modules if share else ()
                around = self._ranges.around(launch), owner.callback
                tally = self._tallies[(owner.module, owner.phase, name, b"", source, None, fuses, *around)]
                tally.calls += weights[event.step] * (share.calls if share else 1)
            part = tally.kernels[event.name]
            part[0] += weights[event.step] * (share.part if share else 1)
            part[1] += (event.end - event.start) * weights[event.step]


def _part_rows(parts: _Parts, leave_out: str | None = None) -> tuple[Part, ...]:
    ordered = sorted(parts.items(), key=lambda item: (-item[1][1], item[0]))
    # From a list: on Python 3.10 only then is an empty result the default `()`, which JSON leaves out.
    parts_shown = [
        Part(name, round(calls, 6), to_ms(ns)) for name, (calls, ns) in ordered if name != leave_out
    ]
    return tuple(parts_shown)


def _shapes_text(dims: bytes) -> str | None:
    """`[[8,4],[4],[]]` as `[8,4] [4]`: scalars and other arguments have no shape worth showing."""
    text = dims.decode(errors="replace")[1:-1].replace("[],", "").replace(",[]", "").removeprefix("[]")
    return text.replace("],[", "] [") if text.startswith("[") else None
