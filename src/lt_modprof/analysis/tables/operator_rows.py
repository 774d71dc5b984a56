"""Each module's operators, with the inner operators and kernels they ran."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from msgspec import Struct, field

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
_Details = tuple[bytes, str | None, Chain]  # shapes, source and ranges, which few traces have
_NO_DETAILS: _Details = (b"", None, ())
_Parts = dict[str, list[float]]  # name: [calls, ns]


def _parts() -> _Parts:
    return defaultdict(lambda: [0.0, 0.0])


class _OperatorSums(Struct, gc=False):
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
        self._tally_of_alike: dict[Hashable, _OperatorSums] = {}
        self._weights = attribution.steps.weights
        self._has_details = attribution.trace.has_shapes or stacks.recorded or bool(ranges.spans)
        beside = attribution.on_other_threads()
        self._elsewhere = set(beside)
        self._add_host_time(attribution.timed)
        self._add_host_time(beside)
        self._add_kernels()
        for span, count in flops:
            operator = span.operator or span
            tally = self._tally_of.get(operator) or self._add_call(operator)
            tally.flops += count * self._weights[span.step]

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

    def _add_call(self, operator: Span) -> _OperatorSums:
        """Once for each operator. A row's key is slow to make, so alike operators share that work."""
        forward = operator.forward
        likeness = (
            operator.owner,
            operator.name,
            forward and forward.name,
            operator.share and operator.share.modules,
            operator in self._elsewhere,
            self._details(operator) if self._has_details else _NO_DETAILS,
        )
        tally = self._tally_of_alike.get(likeness)
        if tally is None:
            tally = self._tally_of_alike[likeness] = self._tally_for(operator, likeness[-1])
        self._tally_of[operator] = tally
        tally.calls += self._weights[operator.step]
        return tally

    def _details(self, operator: Span) -> _Details:
        forward = maker_of(operator)[0] if operator.forward else None
        dims = bytes((forward or operator).args.dims)
        return dims, self._stacks.source(operator), self._ranges.around(operator)

    def _tally_for(self, operator: Span, details: _Details) -> _OperatorSums:
        (dims, source, ranges), owner = details, operator.owner
        key = (
            owner.module,
            owner.phase,
            node_name(operator),
            dims.translate(None, b" \t\r\n"),
            source,
            maker_of(operator)[1],
            operator.share.modules if operator.share else (),
            ranges,
            owner.callback,
        )
        return self._beside[key] if operator in self._elsewhere else self._tallies[key]

    def _add_host_time(self, spans: list[Span]) -> None:
        weights, tally_of, first_operator_kind = self._weights, self._tally_of, Kind.NODE
        for span in spans:
            operator, weight = span.operator, weights[span.step]
            if operator is not None:
                part = (tally_of.get(operator) or self._add_call(operator)).inner[span.name]
                part[0] += weight
                part[1] += span.self_ns * weight
            elif span.kind >= first_operator_kind:
                tally = tally_of.get(span) or self._add_call(span)
                tally.own_ns += span.self_ns * weight

    def _add_kernels(self) -> None:
        weights, tally_of = self._weights, self._tally_of
        for event in self._attribution.launched:
            launch = event.parent
            assert launch is not None
            owner, share, weight = event.owner, event.share, weights[event.step]
            if owner is launch.owner and launch.operator is not None and share is None:
                tally = tally_of.get(launch.operator) or self._add_call(launch.operator)
            else:  # a kernel that no operator launched, as in a CUDA graph, goes by its own name
                name = share.operator if share else node_name(launch.operator or event)
                source = self._stacks.source(launch)
                fuses = share.modules if share else ()
                around = self._ranges.around(launch), owner.callback
                tally = self._tallies[(owner.module, owner.phase, name, b"", source, None, fuses, *around)]
                tally.calls += weight * (share.calls if share else 1)
            part = tally.kernels[event.name]
            part[0] += weight if share is None else weight * share.part
            part[1] += event.self_ns * weight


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
