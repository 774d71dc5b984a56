"""The quantities of a whole step that are logged, and that alerts can name."""

from lt_modprof.schema import ProfileData


def step_quantities(profile: ProfileData) -> dict[str, float]:
    """The whole step, in ms. What was not measured is left out."""
    phases, on_gpu = profile.phases, profile.device == "cuda"
    values: dict[str, float | None] = {
        "wall": profile.wall_ms,
        "cuda": profile.totals.cuda_ms,
        "forward": phases.forward_ms,
        "backward": phases.backward_ms,
        "optimizer": None if profile.lacks_optimizer else phases.optimizer_ms,
        "communication": phases.communication_ms,
        "data_wait": profile.data_wait_ms,
        "other": phases.other_ms + (phases.data_ms if on_gpu else 0),
    }
    if profile.totals.graph_cuda_ms:  # any part of the graph may belong to any of these
        values |= {"forward": None, "backward": None, "optimizer": None}
    if profile.lacks_kernels:
        values = {"wall": profile.wall_ms if profile.clock else None, "data_wait": values["data_wait"]}
    return {name: value for name, value in values.items() if value is not None}
