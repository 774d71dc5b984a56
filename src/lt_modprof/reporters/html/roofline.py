"""The page's roofline: each module's FLOP/s over its FLOPs for each byte moved."""

from lt_modprof.analysis.flops.gpu_peaks import peaks_of
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.efficiency_text import caveats, counted_modules, step_rate
from lt_modprof.reporters.html.view import Roofline, RooflinePoint, short

_POINTS = 40


def roofline(profile: ProfileData) -> Roofline | None:
    points = [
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
        for row in counted_modules(profile)[:_POINTS]
        if row.moved_bytes
    ]
    remarks = [*filter(None, [step_rate(profile)]), *caveats(profile)]
    if not points and not remarks:
        return None
    peaks = peaks_of(profile.run.gpu) if profile.device == "cuda" else None
    used = {point.dtype for point in points if point.flops_per_second}
    roofs = {dtype: rate for dtype, rate in peaks.flops_per_second.items() if dtype in used} if peaks else {}
    return Roofline(points, roofs, peaks and peaks.bytes_per_second, remarks)
