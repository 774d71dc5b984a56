"""How near each module comes to the GPU's peaks."""

from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.reporters.terminal import ms, paragraph, size, table


def counted_modules(profile: ProfileData) -> list[ModuleRow]:
    """Folded, and costliest first."""
    rows = [row for row in fold(profile.modules) if row.flops_ms and (row.flops or row.moved_bytes)]
    return sorted(rows, key=lambda row: (-(row.flops_ms or 0), row.name))


def step_rate(profile: ProfileData) -> str:
    if (rate := profile.flops_per_second) is None:
        return ""
    share = "" if profile.mfu is None else f", {profile.mfu:.1%} of the GPU's peak (MFU)"
    return f"The model runs at {_flops(rate)}/s{share}."


def caveats(profile: ProfileData) -> list[str]:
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


def efficiency_table(profile: ProfileData, top_k: int) -> str:
    rows = counted_modules(profile)[:top_k]
    columns: dict[str, list[str]] = {
        "Counted operators of": [profile.label(row.name) for row in rows],
        "dtype": [row.dtype or "" for row in rows],
        "ms": [ms(row.flops_ms) for row in rows],
        "GFLOP": [f"{row.flops / 1e9:,.3f}" if row.flops else "" for row in rows],
        "GFLOP/s": [f"{rate / 1e9:,.1f}" if (rate := row.flops_per_second) else "" for row in rows],
        "moved": ["" if row.moved_bytes is None else f"~{size(row.moved_bytes)}" for row in rows],
        "bound": [row.bound or "" for row in rows],
        "of peak": ["" if row.share_of_peak is None else f"{row.share_of_peak:.0%}" for row in rows],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    parts = [table(list(shown), [list(cells) for cells in zip(*shown.values(), strict=True)])] if rows else []
    return "\n".join([*parts, *map(paragraph, caveats(profile))])


def _flops(count: float) -> str:
    return f"{count / 1e12:,.1f} TFLOP" if count >= 1e12 else f"{count / 1e9:,.2f} GFLOP"
