"""Each module's FLOPs and memory traffic, beside the time that the GPU would need for them at its peak."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.flops.formulas import COUNTED, HAS_FLOPS, OperatorWork, count_work
from lt_modprof.analysis.flops.gpu_peaks import peaks_of
from lt_modprof.analysis.flops.workless_operators import operators_without_work
from lt_modprof.analysis.gpu.kernel_kinds import PRODUCTS, kind_of
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

# They multiply matrices on a CPU, and their FLOPs are unknown.
_PRODUCT_OPERATOR = re.compile(
    r"(mkl|mkldnn|onednn|quantized)::(_mkl_|_|q)?(linear|conv)|aten::_weight_int\dpack_mm"
)
_TF32_KERNEL = re.compile(r"tf32|s1688|tensorop|xf32", re.I)
_MAX_UNCOUNTED_SHARE = 0.02  # of the time of all matrix products
_MODEL_PHASES = ("forward", "backward")


class _Counted(Struct):
    work: OperatorWork
    ns: int = 0
    has_tf32_kernel: bool = False


class _Sum(Struct):
    flops: float = 0.0
    moved_bytes: float = 0.0
    ns: float = 0.0
    peak_ms: float | None = 0.0  # for the FLOPs; None if the peak of one of their dtypes is unknown
    dtypes: Counter[str] = field(default_factory=Counter)


class Efficiency:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self._peaks = peaks_of(attribution.trace.run.gpu) if attribution.on_gpu else None
        self._counted: dict[Span, _Counted] = {}
        self._uncounted_ns: Counter[str | None] = Counter()  # of matrix products, by module
        trace = attribution.trace
        if trace.has_shapes and any(span.args.dims for span in trace.by_kind[Kind.OPERATOR]):
            self._count()

    def flops(self) -> Iterator[tuple[Span, float]]:
        return ((span, each.work.flops) for span, each in self._counted.items() if each.work.flops)

    def add_to(self, profile: ProfileData) -> ProfileData:
        if not self._counted and not self._uncounted_ns:
            return profile
        by_module: dict[str | None, _Sum] = defaultdict(_Sum)
        weights, model = self._attribution.steps.weights, _Sum()
        for span, counted in self._counted.items():
            self._add(by_module[span.owner.module], counted, weights[span.step])
            if counted.work.flops and span.owner.phase in _MODEL_PHASES:
                self._add(model, counted, weights[span.step])
        modules = tuple(
            replace(row, **self._fields(by_module[row.name], self._uncounted_ns[row.name]))
            if row.name in by_module
            else row
            for row in profile.modules
        )
        if profile.has_host_times_only:  # the host only queued that work
            modules = tuple(replace(row, flops_ms=None) for row in modules)
        uncounted_ns = self._uncounted_ns.total()
        if _is_partial(model, uncounted_ns):
            totals = replace(profile.totals, uncounted_products_ms=to_ms(uncounted_ns))
        else:
            totals = replace(
                profile.totals, flops=model.flops or None, flops_at_peak_ms=model.peak_ms or None
            )
        return replace(profile, modules=modules, totals=totals)

    def _count(self) -> None:
        attribution, weights = self._attribution, self._attribution.steps.weights
        known: dict[tuple[str, bytes, bytes, bytes, bytes], OperatorWork | None] = {}
        # Each span's counted operator; None if its FLOPs are unknown.
        around: dict[Span | None, _Counted | None] = {}
        workless = operators_without_work(attribution)
        for span in attribution.timed:
            args = span.args
            if span.parent in around:
                around[span] = around[span.parent]
            elif span in workless:
                continue
            elif span.name in COUNTED or (not attribution.on_gpu and _PRODUCT_OPERATOR.match(span.name)):
                key = (
                    span.name,
                    bytes(args.dims),
                    bytes(args.types),
                    bytes(args.strides),
                    bytes(args.concrete_inputs),
                )
                if (work := known.get(key) or known.setdefault(key, count_work(span.name, args))) is not None:
                    around[span] = self._counted[span] = _Counted(
                        work, 0 if attribution.on_gpu else span.end - span.start
                    )
                elif span.name in HAS_FLOPS or span.name not in COUNTED:
                    around[span] = None
                    if not attribution.on_gpu:
                        self._note_uncounted(span, weights[span.step])
        names = {event.name for event in attribution.launched}
        products = {name for name in names if kind_of(name) in PRODUCTS}
        tf32 = set(filter(_TF32_KERNEL.search, names))
        for event in attribution.launched:
            if counted := around.get(event.parent):
                counted.ns += event.end - event.start
                counted.has_tf32_kernel |= event.name in tf32
            elif event.parent in around or event.name in products:
                self._note_uncounted(event, weights[event.step])

    def _note_uncounted(self, span: Span, weight: float) -> None:
        self._uncounted_ns[span.owner.module] += round((span.end - span.start) * weight)

    def _add(self, total: _Sum, counted: _Counted, weight: float) -> None:
        flops, moved_bytes, dtype = counted.work
        rates = self._peaks.flops_per_second if self._peaks else {}
        # The trace says "float" for both, so TF32 shows only in a kernel's name or speed.
        is_too_fast = "tf32" in rates and counted.ns and flops / counted.ns * 1e9 > rates["fp32"]
        if dtype == "fp32" and flops and (counted.has_tf32_kernel or is_too_fast):
            dtype = "tf32"
        total.flops += flops * weight
        total.moved_bytes += moved_bytes * weight
        total.ns += counted.ns * weight
        total.dtypes[dtype] += round(flops or moved_bytes**0.5)  # products decide, where there are any
        if flops and total.peak_ms is not None:
            total.peak_ms = total.peak_ms + flops * weight / rates[dtype] * 1e3 if dtype in rates else None

    def _fields(self, total: _Sum, uncounted_ns: float) -> dict[str, Any]:
        if _is_partial(total, uncounted_ns):
            return {}
        has_peak = self._peaks is not None and total.peak_ms is not None
        return {
            "flops": total.flops or None,
            "flops_ms": to_ms(total.ns),
            "moved_bytes": total.moved_bytes,
            "dtype": total.dtypes.most_common(1)[0][0],
            "flops_at_peak_ms": total.peak_ms if has_peak else None,
            "bytes_at_peak_ms": total.moved_bytes / self._peaks.bytes_per_second * 1e3
            if self._peaks and has_peak
            else None,
        }


def _is_partial(total: _Sum, uncounted_ns: float) -> bool:
    return uncounted_ns > _MAX_UNCOUNTED_SHARE * (total.ns + uncounted_ns)
