"""The bar of a step: the account of the profiled step, on one device's clock."""

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.analysis.step.account import profiled_account
from lt_modprof.profiles.schema import Account, Device, ProfileData, Totals
from lt_modprof.reporters.sections.step_remarks import remarks_on_bar
from lt_modprof.reporters.sections.values import DEVICE_NAMES, short

_TRAINING_ONLY = ("backward", "optimizer")
_MIN_SHARE_OF_RARE_PART = 0.005
_HINTS: dict[Device, dict[str, str]] = {
    "cpu": {
        "data": "Waiting for the next batch",
        "preparation": "Making the batch ready and moving it, with the modules that run for that",
        "forward": "The host in the forward pass",
        "backward": "The host in the backward pass, recompute included",
        "optimizer": "The host in the optimizer",
        "communication": "The host in collectives",
        "other": "The rest of the step: the loop, logging, callbacks and waiting",
    },
    "cuda": {
        "data": "The GPU waits for the next batch",
        "preparation": "The GPU waits while the host makes the batch ready, or runs kernels for that",
        "copy": "The GPU copies the batch, and computes nothing",
        "forward": "Kernels of the forward pass",
        "backward": "Kernels of the backward pass, recompute included",
        "optimizer": "Kernels of the optimizer",
        "communication": "Communication that is not hidden behind compute",
        "other": "Kernels outside these phases",
        "idle": "The GPU has nothing to run, for a reason other than its batch",
        "unrecorded": "Work is queued, and the trace does not show what the GPU runs",
    },
}
# Most steps have next to none of these. Then each is left in the part that is named here.
_RARE_PARTS = {"preparation": "other", "copy": "other", "unrecorded": "idle"}


class BarSegment(Struct, frozen=True):
    key: str
    label: str
    ms: float | None
    share: float | None
    hint: str


class Bar(Struct, frozen=True):
    total_ms: float
    segments: tuple[BarSegment, ...]


class Measure(Struct, frozen=True, kw_only=True):
    """One set of times for the modules: "cuda" or "cpu" of a profile, "after" or "before" in a comparison."""

    key: str
    label: str
    device: str  # "GPU" or "CPU"
    wall_ms: float
    busy_ms: float  # what a module's share is a share of
    bar: Bar
    remarks: tuple[str, ...]


def measure(profile: ProfileData, device: Device, key: str, label: str) -> Measure:
    totals = profile.totals
    bar = step_bar(totals, device)
    segments = []
    for part in bar.segments:
        if part.key == "backward" and has_recompute(profile):
            part = replace(part, label="Backward + recompute")
        if part.key == "optimizer" and profile.run.unmarked_optimizer and not part.ms:
            part = replace(part, ms=None, share=None)
        if part.ms or part.key not in _TRAINING_ONLY or profile.run.stage == "train":
            segments.append(part)
    busy = totals.cuda if device == "cuda" and totals.cuda else totals.cpu
    return Measure(
        key=key,
        label=label,
        device=DEVICE_NAMES[device],
        wall_ms=bar.total_ms,
        busy_ms=short(busy.total_ms),
        bar=Bar(bar.total_ms, tuple(segments)),
        remarks=tuple(filter(None, remarks_on_bar(profile, device))),
    )


def has_recompute(profile: ProfileData) -> bool:
    """The step counts it as backward, and modules show it apart."""
    return any(row.times.self_recompute_ms for row in profile.modules)


def step_bar(totals: Totals, device: Device) -> Bar:
    account = profiled_account(totals, device)
    parts, whole = _parts(account), account.wall_ms
    for rare, holder in _RARE_PARTS.items():
        if parts[rare] <= _MIN_SHARE_OF_RARE_PART * whole:
            parts[holder] += parts.pop(rare)
    segments = []
    for key, hint in _HINTS[device].items():
        if key == "data" and totals.data_wait_ms is None and not parts[key]:
            segments.append(BarSegment(key, key.capitalize(), None, None, hint))
        elif key in parts:
            share = short(parts[key] / whole) if whole else None
            segments.append(BarSegment(key, key.capitalize(), short(parts[key]), share, hint))
    return Bar(short(whole), tuple(segments))


def _parts(account: Account) -> dict[str, float]:
    return {
        "data": account.data_wait_ms,
        "preparation": account.preparation_ms + account.preparation_wait_ms,
        "copy": account.copy_ms,
        "forward": account.forward_ms,
        "backward": account.backward_ms,
        "optimizer": account.optimizer_ms,
        "communication": account.communication_ms,
        "other": account.other_ms,
        "idle": account.host_wait_ms + account.communication_wait_ms + account.start_up_ms,
        "unrecorded": account.unrecorded_ms,
    }
