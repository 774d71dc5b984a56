"""All that is known of one kind of finding."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from lt_modprof.analysis.findings.gain import Cause
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.profiles.schema import Finding, ProfileData


class Rule(Struct, frozen=True, kw_only=True):
    code: str
    # Words the findings. It reads only the profile, so it can run again once ranks or the clock are added.
    find: Callable[[ProfileData], Iterable[Finding]]
    # Picks events out of a GPU trace, and says what a fix would change. The step is replayed without each.
    causes: Callable[[ProfileData, GpuEvidence], Iterable[Cause]] | None = None
    # The fields of `WhatIf` that tell its causes apart. Most rules have only one cause. They name where
    # it costs the most, and that place may differ from rank to rank.
    cause_fields: tuple[str, ...] = ()
    # It is about the measurement, so mending it saves nothing.
    is_caveat: bool = False
    # Its fix shortens kernels, so its gain explains none of the GPU's idle time.
    shortens_kernels: bool = False
    # It runs again when the run's budget changes, and with it what is known of the job.
    reads_budget: bool = False
    # It does not go by the GPU's idle time, which lost records look like.
    survives_lost_records: bool = False
    # In a profile that holds no replays (`what_ifs`), its findings cannot be found again.
    keeps_saved_findings: bool = False
    # It runs after the others. The profile that it gets holds their findings that explain idle time.
    is_last_resort: bool = False
