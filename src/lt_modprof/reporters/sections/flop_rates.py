"""How near each module comes to the GPU's peaks."""

from msgspec import Struct

from lt_modprof.analysis.flops.gpu_peaks import peaks_of
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.reporters.sections.blocks import Section, paragraphs, table_of, without_empty_columns
from lt_modprof.reporters.sections.values import ms, short, size


class RooflinePoint(Struct, frozen=True, kw_only=True):
    name: str  # folded
    dtype: str | None
    ms: float
    flops_per_byte: float | None
    flops_per_second: float | None
    moved_bytes: float
    bound: str | None
    share_of_peak: float | None


class Roofline(Struct, frozen=True):
    points: tuple[RooflinePoint, ...]
    roofs: dict[str, float]  # FLOP/s by dtype
    bytes_per_second: float | None
    remarks: tuple[str, ...]


def step_rate(profile: ProfileData) -> str:
    rate = profile.flops_per_second
    if rate is None:
        return ""
    share = "" if profile.mfu is None else f", {profile.mfu:.1%} of the GPU's peak (MFU)"
    return f"The model runs at {_flops(rate)}/s{share}."


def flop_rates(profile: ProfileData, top_k: int) -> Section:
    columns = ["Counted operators of", "dtype", "ms", "GFLOP", "GFLOP/s", "moved", "bound", "of peak"]
    rows = [_cells(profile, row) for row in _counted_modules(profile)[:top_k]]
    return without_empty_columns(table_of(columns, rows)), *paragraphs(_caveats(profile))


def roofline(profile: ProfileData, top_k: int) -> Roofline | None:
    """Each module's FLOP/s over its FLOPs for each byte moved."""
    points = tuple(
        RooflinePoint(
            name=row.name,
            dtype=row.dtype,
            ms=short(row.flops_ms or 0),
            flops_per_byte=short(row.flops / row.moved_bytes) if row.flops else None,
            flops_per_second=row.flops_per_second and short(row.flops_per_second),
            moved_bytes=row.moved_bytes,
            bound=row.bound,
            share_of_peak=row.share_of_peak,
        )
        for row in _counted_modules(profile)[:top_k]
        if row.moved_bytes
    )
    remarks = tuple(filter(None, [step_rate(profile), *_caveats(profile)]))
    if not points and not remarks:
        return None
    peaks = peaks_of(profile.run.gpu) if profile.device == "cuda" else None
    if peaks is None:
        return Roofline(points, {}, None, remarks)
    used = {point.dtype for point in points if point.flops_per_second}
    roofs = {dtype: rate for dtype, rate in peaks.flops_per_second.items() if dtype in used}
    return Roofline(points, roofs, peaks.bytes_per_second, remarks)


def _counted_modules(profile: ProfileData) -> list[ModuleRow]:
    """Folded, and costliest first."""
    rows = [row for row in fold(profile.modules) if row.flops_ms and (row.flops or row.moved_bytes)]
    return sorted(rows, key=lambda row: (-(row.flops_ms or 0), row.name))


def _caveats(profile: ProfileData) -> list[str]:
    if profile.has_host_times_only and any(row.flops for row in profile.modules):
        return ["No kernels were recorded, so FLOPs have no rate."]
    texts = []
    if uncounted_ms := profile.totals.uncounted_products_ms:
        texts.append(
            f"FLOPs are unknown for {uncounted_ms:,.2f} ms of matrix products, such as those in a CUDA "
            "graph, in a custom kernel or of sparse tensors. So their modules and the step have no rate."
        )
    if profile.device == "cuda" and profile.totals.flops and profile.mfu is None:
        texts.append(
            f"The peak of {profile.run.gpu or 'this GPU'} at these dtypes is not known, so there is no MFU."
        )
    return texts


def _cells(profile: ProfileData, row: ModuleRow) -> list[str]:
    return [
        profile.label(row.name),
        row.dtype or "",
        ms(row.flops_ms),
        f"{row.flops / 1e9:,.3f}" if row.flops else "",
        f"{row.flops_per_second / 1e9:,.1f}" if row.flops_per_second else "",
        "" if row.moved_bytes is None else f"~{size(row.moved_bytes)}",
        row.bound or "",
        "" if row.share_of_peak is None else f"{row.share_of_peak:.0%}",
    ]


def _flops(count: float) -> str:
    return f"{count / 1e12:,.1f} TFLOP" if count >= 1e12 else f"{count / 1e9:,.2f} GFLOP"
