"""The quantities of a whole step that are logged, and that alerts can name."""

from lt_modprof.analysis.step.account import account_parts, data_wait_ms
from lt_modprof.profiles.schema import Breakdown, ProfileData, is_sure


def step_quantities(profile: ProfileData) -> dict[str, float]:
    """The whole step, in ms. What was not measured is left out."""
    has_wall = profile.clock is not None or not profile.lacks_kernels
    values: dict[str, float | None] = {"wall": profile.wall_ms if has_wall else None}
    if not profile.is_cut_off:
        values |= _sure_parts(profile)
    values["data_wait"] = data_wait_ms(profile)
    if parts := account_parts(profile):
        values["preparation"] = parts.get("preparation")
    elif profile.clock:
        values["preparation"] = profile.clock.preparation_ms
    return {name: value for name, value in values.items() if value is not None}


def phase_quantities(phases: Breakdown, preparation: Breakdown | None, on_gpu: bool) -> dict[str, float]:
    """Preparing the batch is a quantity of its own, and so in none of the phases."""
    parts = {
        "forward": phases.forward_ms - (preparation.forward_ms if preparation else 0.0),
        "backward": phases.backward_ms,
        "optimizer": phases.optimizer_ms,
        "communication": phases.communication_ms,
        "other": phases.other_ms - (preparation.other_ms if preparation else 0.0),
    }
    if on_gpu:
        parts["other"] += phases.data_ms
        parts = {"cuda": phases.total_ms, **parts}
    return {name: max(ms, 0.0) for name, ms in parts.items()}


def _sure_parts(profile: ProfileData) -> dict[str, float]:
    on_gpu, totals = profile.device == "cuda", profile.totals
    parts = phase_quantities(profile.phases, totals.preparation, on_gpu)
    doubts = phase_quantities(totals.doubt, None, on_gpu) if totals.doubt else {}
    unknown = {name for name, doubt in doubts.items() if not is_sure(parts[name], doubt)}
    if profile.lacks_optimizer or profile.run.unmarked_optimizer:
        unknown.add("optimizer")
    if totals.graph_cuda_ms:  # any part of the graph may belong to any of these
        unknown |= {"forward", "backward", "optimizer"}
    return {name: ms for name, ms in parts.items() if name not in unknown}
