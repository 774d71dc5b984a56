"""The bar of a step."""

from msgspec.structs import replace

from lt_modprof.reporters.html.view import Bar, Measure, Segment, short
from lt_modprof.reporters.notes import clock_summary
from lt_modprof.schema import Device, ProfileData, Totals

DEVICE_NAMES = {"cuda": "GPU", "cpu": "CPU"}
# How far the bar may be from the step's length before the page says why.
_NOTABLE_GAP = 0.03
_TRAINING_ONLY = ("backward", "optimizer")

_Part = tuple[str, float | None, str]


def measure(profile: ProfileData, device: Device, key: str, label: str) -> Measure:
    totals = profile.totals
    bar = step_bar(totals, device)
    if profile.run.stage != "train":
        bar = Bar(bar.total_ms, [part for part in bar.segments if part.ms or part.key not in _TRAINING_ONLY])
    if has_recompute(profile):
        segments = [
            replace(part, label="Backward + recompute") if part.key == "backward" else part
            for part in bar.segments
        ]
        bar = Bar(bar.total_ms, segments)
    remarks = [clock_summary(profile)] if profile.clock else []
    busy = totals.cuda if device == "cuda" and totals.cuda else totals.cpu
    if device == "cuda":
        hidden = totals.communication_ms - totals.exposed_communication_ms
        if hidden > 0.001 * totals.wall_ms:
            remarks.append(f"Another {hidden:,.2f} ms of communication is hidden behind compute.")
        if bar.total_ms > (1 + _NOTABLE_GAP) * totals.wall_ms:
            remarks.append(
                f"The parts add up to {bar.total_ms:,.2f} ms, more than the step: "
                "streams overlap, or the host ran ahead of the GPU."
            )
        if totals.no_launch_cuda_ms:
            remarks.append(f"Not counted: {totals.no_launch_cuda_ms:,.2f} ms launched before the trace.")
    return Measure(
        key=key,
        label=label,
        device=DEVICE_NAMES[device],
        wall_ms=short(totals.wall_ms),
        busy_ms=short(busy.total_ms),
        bar=bar,
        remarks=remarks,
    )


def has_recompute(profile: ProfileData) -> bool:
    """The step counts it as backward, and modules show it apart."""
    return any(row.times.self_recompute_ms for row in profile.modules)


def step_bar(totals: Totals, device: Device) -> Bar:
    parts = _gpu_parts(totals) if device == "cuda" else _cpu_parts(totals)
    whole = sum(ms or 0 for _, ms, _ in parts)
    segments = [
        Segment(key, key.capitalize(), None, None, hint)
        if ms is None
        else Segment(key, key.capitalize(), short(ms), short(ms / whole) if whole else None, hint)
        for key, ms, hint in parts
    ]
    return Bar(short(whole), segments)


def _data(totals: Totals, ms: float) -> float | None:
    return ms if ms or totals.data_wait_ms is not None else None


def _cpu_parts(totals: Totals) -> list[_Part]:
    cpu = totals.cpu
    return [
        ("data", _data(totals, cpu.data_ms), "Waiting for the next batch"),
        ("forward", cpu.forward_ms, "The host in the forward pass"),
        ("backward", cpu.backward_ms, "The host in the backward pass, recompute included"),
        ("optimizer", cpu.optimizer_ms, "The host in the optimizer"),
        ("communication", cpu.communication_ms, "The host in collectives"),
        ("other", cpu.other_ms, "The rest of the step: the loop, logging, callbacks and waiting"),
    ]


def _gpu_parts(totals: Totals) -> list[_Part]:
    gpu, idle = totals.cuda, totals.gpu_idle
    assert gpu is not None
    starved = idle.data_ms if idle else 0.0
    communication, held_up = totals.exposed_communication_ms, 0.0
    if totals.communication_ms != gpu.communication_ms:
        # With gloo the host communicates, and the GPU's part in that is to wait.
        held_up = idle.communication_ms if idle else 0.0
        communication = gpu.communication_ms + held_up
    other_idle = max(idle.total_ms - starved - held_up, 0.0) if idle else None
    return [
        ("data", _data(totals, gpu.data_ms + starved), "The GPU waits for the next batch, or copies it"),
        ("forward", gpu.forward_ms, "Kernels of the forward pass"),
        ("backward", gpu.backward_ms, "Kernels of the backward pass, recompute included"),
        ("optimizer", gpu.optimizer_ms, "Kernels of the optimizer"),
        ("communication", communication, "Communication that is not hidden behind compute"),
        ("other", gpu.other_ms, "Kernels outside these phases"),
        ("idle", other_idle, "The GPU has nothing to run, for a reason other than data"),
    ]
