"""What a profile holds: frozen data, and the JSON it is saved as (docs/formats.md).

Times are in ms and, like counts, are means per step. None means "not measured".
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from lt_modprof.profiles.job_facts import JobFacts
from lt_modprof.profiles.labels import is_numbered, label, typed_label
from lt_modprof.profiles.origin import Origin
from lt_modprof.profiles.stage import Stage as Stage

SCHEMA_VERSION = 1
ROOT = ""  # the model itself, as in `named_modules()`
MAX_DOUBT = 0.02  # a time that lost GPU records could put further off than this share is not logged
# Of a step on a CPU. Regular waits can keep falling in one module, so they must stay below what counts as a
# change. A process at `nice 10`, as our worker is, takes twice this from a core that it shares.
MAX_CORE_WAIT = 0.05

Device = Literal["cpu", "cuda"]
Phase = Literal[
    "forward", "backward", "recompute", "optimizer", "communication", "data", "preparation", "other"
]
# Why a compiled region's time is not split among its modules. reporters/sections/notes.py explains each.
OpaqueReason = Literal["cached", "earlier", "failed", "ambiguous", "unmatched"]
Framework = Literal["lightning", "huggingface"]
# "refresh": steps have become faster, or there has been no window for long.
WindowReason = Literal["schedule", "confirmation", "slowdown", "refresh", "capture"]
StepSource = Literal["loader", "training_batches", "optimizer", "unknown"]
# A part inside another, such as a logger that a callback calls, counts once, as the inner one.
BudgetKind = Literal[
    "train",  # all of an epoch that no other kind claims, with any loading that is not seen
    "data",  # waiting for training batches
    "validation",  # with its loading, and the sanity check. In a plain loop, from `eval()` to `train()`
    "checkpoint",  # `ModelCheckpoint`'s hooks and `save_checkpoint`. In a plain loop, `torch.save`
    "callback",  # also the LightningModule's own `on_train_*` hooks
    "logger",  # `log_metrics` and `save`. A write through `logger.experiment` counts where it is called
    "start_up",  # setup, starting workers, compilation, and what the first step took beyond a usual one
    "profiler",  # our calls, how much longer the profiled steps took, and an attached CUPTI
    "other",  # between epochs, and after the last
]
MemoryKind = Literal[
    "activations",  # kept for backward, or recomputed for it
    "parameters",  # with buffers
    "gradients",  # made in backward, and outliving it
    "optimizer",  # its state
    "temporaries",  # workspaces, the gradients of activations, and tensors that the user's code holds
    "batch",  # allocated while loading data
    "communication",  # allocated by DDP, FSDP and collectives
    "earlier",  # all else that is older than the window. In another tool's trace, the model's state too
]
CallbackKind = Literal["callback", "logger"]
RangeKey = tuple[str | None, str]  # a `record_function` range: the module that opened it, and its name
Bound = Literal["gpu", "host", "input", "communication"]
# What the host does while the GPU idles.
IdleCause = Literal[
    "data",  # it fetches a batch
    "preparation",  # it prepares or moves the batch
    "sync",  # it catches up after it waited for the GPU, for at most as long as that wait
    "host",  # it launches nothing for over 1 ms, or a quarter of the step if that is less
    "launches",  # it is between launches that are closer than that, or a kernel is about to start
    "communication",  # it is in a collective, or in DDP's or FSDP's hooks
    "allocator",  # it is in the runtime's calls that allocate or free memory
    "start_up",  # it compiles, captures a graph or loads a kernel, once
    "unrecorded",  # work has been queued for over 1 ms, so the GPU probably runs what the trace lacks
]
KernelKind = Literal[
    "matmul",
    "convolution",
    "attention",
    "elementwise",
    "reduction",  # with norms, softmax and pooling
    "copy",
    "layout",
    "communication",
    "other",
]


def counts_as(phase: str) -> str:
    """Which of a `Breakdown`'s six phases holds this one."""
    return {"recompute": "backward", "preparation": "other"}.get(phase, phase)


def is_sure(time: float, doubt: float) -> bool:
    return doubt <= MAX_DOUBT * time


class Times(Struct, frozen=True):
    forward_ms: float
    backward_ms: float
    recompute_ms: float
    self_forward_ms: float
    self_backward_ms: float
    self_recompute_ms: float

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms + self.recompute_ms

    @property
    def self_ms(self) -> float:
        return self.self_forward_ms + self.self_backward_ms + self.self_recompute_ms


class ModuleRow(Struct, frozen=True, kw_only=True):
    name: str
    type: str
    parent: str | None
    calls: float
    cpu: Times
    cuda: Times | None = None
    group: str  # the name under which it is folded with its equal siblings
    code_of: str | None = None  # the base class whose code it runs, if its own class adds none
    instances: int = 1  # above 1 in folded rows only
    parameters: int | None = None
    compiled: bool = False
    fused_ms: float | None = None  # the part of self time that is an estimated share of fused kernels
    estimated_ms: float | None = None  # the part of self time that stands in for lost GPU records
    doubt: Times | None = None  # how far such losses could put each of the times in `cuda` off
    # Self time with that of the modules compiled into it, on the profile's device. None if there are none.
    region_forward_ms: float | None = None
    region_backward_ms: float | None = None
    # Self time in each step, on the profile's device. Recompute counts as backward.
    forward_by_step_ms: tuple[float, ...] = ()
    backward_by_step_ms: tuple[float, ...] = ()
    kernels: float | None = None
    preparation_ms: float | None = None  # the part of its forward self time that prepared a batch
    gpu_idle_ms: float | None = None  # the GPU had nothing to do while the host was in this module
    input_elements: float | None = None  # of the tensors that its calls were given
    saved_bytes: float | None = None  # kept for backward, children included
    # On this rank, children included.
    parameter_bytes: float | None = None
    gradient_bytes: float | None = None
    optimizer_bytes: float | None = None
    allocated_bytes: float | None = None  # during forward, children included
    held_bytes: float | None = None  # of those, still alive when forward returned
    # Of its own operators with a known formula, in all phases (analysis/flops/formulas.py).
    flops: float | None = None
    flops_ms: float | None = None  # the time of those operators
    moved_bytes: float | None = None  # an estimate: the least that they can do with
    dtype: str | None = None
    flops_at_peak_ms: float | None = None  # what those FLOPs would take at the GPU's peak
    bytes_at_peak_ms: float | None = None
    slowest_rank: int | None = None
    slowest_rank_ms: float | None = None
    rank_share: float = 1.0  # of the merged ranks, those that have it. Its times are means over these

    @property
    def mean_rank_ms(self) -> float:
        """Its self time as a part of the step's total, which is a mean over all ranks."""
        return self.times.self_ms * self.rank_share

    @property
    def times(self) -> Times:
        """GPU time where it was measured, else CPU time."""
        return self.cuda or self.cpu

    @property
    def as_one_row_ms(self) -> tuple[float, float]:
        """Forward and backward self time, where a compiled region keeps that of the modules inside it."""
        if self.region_forward_ms is not None and self.region_backward_ms is not None:
            return self.region_forward_ms, self.region_backward_ms
        return self.times.self_forward_ms, self.times.self_backward_ms + self.times.self_recompute_ms

    @property
    def as_one_row_doubt_ms(self) -> tuple[float, float]:
        if (doubt := self.doubt) is None:
            return 0.0, 0.0
        if self.region_forward_ms is not None:
            return doubt.forward_ms, doubt.backward_ms + doubt.recompute_ms
        return doubt.self_forward_ms, doubt.self_backward_ms + doubt.self_recompute_ms

    @property
    def is_in_doubt(self) -> bool:
        """Lost GPU records could put its forward or backward self time too far off."""
        return not all(map(is_sure, self.as_one_row_ms, self.as_one_row_doubt_ms))

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.flops_ms * 1e3 if self.flops and self.flops_ms else None

    @property
    def bound(self) -> Literal["compute", "memory"] | None:
        """The peak that it would reach first."""
        if self.flops_at_peak_ms is None or self.bytes_at_peak_ms is None:
            return None
        return "compute" if self.flops_at_peak_ms >= self.bytes_at_peak_ms else "memory"

    @property
    def share_of_peak(self) -> float | None:
        """Of the peak that bounds it."""
        if self.flops_at_peak_ms is None or self.bytes_at_peak_ms is None or not self.flops_ms:
            return None
        return max(self.flops_at_peak_ms, self.bytes_at_peak_ms) / self.flops_ms


class Part(Struct, frozen=True):
    """An inner operator (self CPU time) or a kernel (GPU time) of an operator."""

    name: str
    calls: float
    ms: float


class OperatorRow(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An outermost operator or backward node, with everything it ran."""

    module: str | None
    phase: Phase
    name: str
    calls: float
    cpu_ms: float
    cuda_ms: float | None = None
    shapes: str | None = None
    source: str | None = None  # the calling function and its first line, since torch records no other
    forward_op: str | None = None
    flops: float | None = None
    rank: int | None = None  # in a merged profile: the module's slowest rank, whose operators these are
    fuses: tuple[str | None, ...] = ()  # the modules that share this kernel. The time is this one's share
    ranges: tuple[RangeKey, ...] = ()  # the user's ranges that it counts towards, outermost first
    callback: str | None = None  # the callback or logger that ran it
    other_thread: bool = False  # it ran beside the training thread, so its CPU time is no part of the step's
    inner: tuple[Part, ...] = ()
    kernels: tuple[Part, ...] = ()

    @property
    def ms(self) -> float:
        return self.cpu_ms if self.cuda_ms is None else self.cuda_ms


class RangeRow(Struct, frozen=True, kw_only=True):
    """One of the user's `record_function` ranges, with all that it ran and the backward of that."""

    name: str
    module: str | None
    calls: float
    cpu_ms: float
    cuda_ms: float | None = None
    # The parts of those that are backward or recompute.
    backward_cpu_ms: float = 0.0
    backward_cuda_ms: float | None = None

    @property
    def ms(self) -> float:
        return self.cpu_ms if self.cuda_ms is None else self.cuda_ms


class CallbackRow(Struct, frozen=True, kw_only=True):
    """A callback's or logger's part of `other_ms`. The modules that it calls are not in it."""

    kind: CallbackKind
    name: str  # its class
    calls: float  # of all its hooks
    cpu_ms: float  # without waits for the GPU, which are mostly for others' kernels
    cuda_ms: float | None = None
    gpu_idle_ms: float | None = None

    @property
    def ms(self) -> float:
        return self.cpu_ms if self.cuda_ms is None else self.cuda_ms


class Breakdown(Struct, frozen=True, kw_only=True):
    """One device's time in a step. The six phases add up to `total_ms`."""

    total_ms: float
    forward_ms: float
    backward_ms: float  # recompute included
    optimizer_ms: float
    communication_ms: float
    data_ms: float  # also 0 where no fetch was seen. `Totals.data_wait_ms` is then None
    other_ms: float
    # The parts of forward and backward that belong to no module.
    unattributed_forward_ms: float = 0.0
    unattributed_backward_ms: float = 0.0

    @property
    def remainder_ms(self) -> float:
        """What is left after modules, optimizer, communication and data."""
        return self.other_ms + self.unattributed_forward_ms + self.unattributed_backward_ms

    @property
    def attributed_share(self) -> float | None:
        """The share of forward and backward that is charged to a module."""
        both = self.forward_ms + self.backward_ms
        return 1 - (self.unattributed_forward_ms + self.unattributed_backward_ms) / both if both else None


class Account(Struct, frozen=True, kw_only=True):
    """A step's wall time on one device's clock. Each moment is in exactly one part."""

    # The device computes.
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    optimizer_ms: float = 0.0
    preparation_ms: float = 0.0  # kernels that were launched while a batch was prepared
    other_ms: float = 0.0
    # It moves data, with no compute beside that.
    copy_ms: float = 0.0  # the batch, to the GPU
    communication_ms: float = 0.0
    # It waits while the host is busy with something else.
    data_wait_ms: float = 0.0
    preparation_wait_ms: float = 0.0  # on a CPU, all of the preparation
    communication_wait_ms: float = 0.0
    host_wait_ms: float = 0.0
    start_up_ms: float = 0.0
    # Nothing says what it does.
    unrecorded_ms: float = 0.0  # work is queued, so it probably runs something that the trace lacks
    unexplained_ms: float = 0.0  # what an unprofiled step takes beyond all that the window saw

    @property
    def wall_ms(self) -> float:
        return sum(astuple(self))

    @property
    def compute_ms(self) -> float:
        return self.forward_ms + self.backward_ms + self.optimizer_ms + self.preparation_ms + self.other_ms

    @property
    def spare_ms(self) -> float:
        """The most that the step can shrink by, as long as its kernels stay as they are."""
        return self.wall_ms - self.compute_ms

    @property
    def main_parts(self) -> dict[str, float]:
        """The same time in fewer parts, as reports and metrics give it."""
        return {
            "compute": self.compute_ms - self.preparation_ms,
            "data_wait": self.data_wait_ms,
            "preparation": self.preparation_ms + self.preparation_wait_ms,
            "copy": self.copy_ms,
            "communication": self.communication_ms + self.communication_wait_ms,
            "host": self.host_wait_ms + self.start_up_ms,
            "unknown": self.unrecorded_ms + self.unexplained_ms,
        }


# The part of an `Account` that holds each cause of a GPU's idle time.
PART_OF_CAUSE: dict[IdleCause, str] = {
    "data": "data_wait_ms",
    "preparation": "preparation_wait_ms",
    "communication": "communication_wait_ms",
    "sync": "host_wait_ms",
    "host": "host_wait_ms",
    "launches": "host_wait_ms",
    "allocator": "host_wait_ms",
    "start_up": "start_up_ms",
    "unrecorded": "unrecorded_ms",
}


class HostPause(Struct, frozen=True, kw_only=True):
    """The host's time in the loop's own code at one place of the step, without its calls to the GPU."""

    ms: float
    gpu_idle_ms: float | None = None  # the part of it in which the GPU had nothing to do


class Totals(Struct, frozen=True, kw_only=True):
    wall_ms: float
    cuda_ms: float | None = None
    communication_cuda_ms: float | None = None
    no_launch_cuda_ms: float | None = None  # GPU work whose launch is not in the trace, and so has no owner
    data_wait_ms: float | None = None  # the host's time in fetches, also while the GPU works
    # Only where no fetch was seen: the places in which a loop usually loads.
    before_forward: HostPause | None = None  # the step's first
    before_backward: HostPause | None = None  # the longest pause from each forward pass to its backward
    communication_ms: float = 0.0  # in flight, hidden or not
    exposed_communication_ms: float = 0.0  # the part that no compute hides
    host_syncs: float | None = None
    stalled_cuda_ms: float | None = None  # work was queued, yet nothing recorded ran
    launches: float | None = None
    lost_launches: float | None = None  # launches whose kernel is not in the trace
    estimated_cuda_ms: float | None = None  # the part of `cuda_ms` that stands in for lost records
    doubt: Breakdown | None = None  # how far losses could put `cuda` off. None where nothing bounds that
    # Counts of recorded steps that lost too much: those left out, and those counted for want of others.
    skipped_steps: float | None = None
    partial_steps: float | None = None
    graph_cuda_ms: float | None = None  # replayed from CUDA graphs of unknown phase; part of `other_ms`
    flops: float | None = None  # of forward and backward, without recompute
    flops_at_peak_ms: float | None = None
    uncounted_products_ms: float | None = None  # matrix products of unknown size, for which `flops` is absent
    cpu: Breakdown
    cuda: Breakdown | None = None
    gpu_idle: Breakdown | None = None  # by what the host was doing meanwhile
    # The part of the phases on the profile's device that prepared a batch.
    preparation: Breakdown | None = None
    cpu_account: Account | None = None
    cuda_account: Account | None = None

    @property
    def lost_to_fetches_ms(self) -> float | None:
        """The account's data wait. None if no fetch was seen."""
        account = self.cuda_account or self.cpu_account
        return account.data_wait_ms if account and self.data_wait_ms is not None else self.data_wait_ms


class BatchSize(Struct, frozen=True):
    """Summed over the tensors of a batch. A module's time tends to follow one of these."""

    samples: float  # the first dimension of `input_ids`, or else of the first tensor
    elements: float
    pairs: float  # of elements within one sample, as attention forms them
    tokens: float | None = None  # the elements of `input_ids`, padding included

    def plus(self, other: "BatchSize | None") -> "BatchSize":
        """For a step that fetches several batches."""
        if other is None:
            return self
        tokens = (self.tokens or 0.0) + (other.tokens or 0.0)
        sums = self.samples + other.samples, self.elements + other.elements, self.pairs + other.pairs
        return BatchSize(*sums, tokens or None)


class HostLoad(Struct, frozen=True, kw_only=True):
    """What the machine did to a step that ran on the CPU."""

    cpu_ms: float  # the training thread's CPU time
    queued_ms: float | None = None  # it was ready to run, and waited for a core
    others_queued_ms: float | None = None  # likewise torch's other threads, if it uses several
    # No longer measured or read. They are here so that a stored file opens whole.
    probe_ms: float | None = None
    memory_probe_ms: float | None = None


class StepRow(Struct, frozen=True, kw_only=True):
    """One recorded step. The phases are on the profile's device."""

    wall_ms: float
    data_wait_ms: float | None
    weight: float  # its share in every mean; unequal under gradient accumulation
    phases: Breakdown
    preparation: Breakdown | None = None  # the part of them that prepared a batch
    number: int | None = None  # counted over the run
    batch: BatchSize | None = None
    host: HostLoad | None = None
    queued: Breakdown | None = None  # like `HostLoad.probe_ms`, only in stored files

    @property
    def core_wait_ms(self) -> float:
        """Summed over torch's threads, so it can exceed the step. 0 if it was not measured."""
        if self.host is None:
            return 0.0
        if self.host.queued_ms is None:  # not Linux: waiting cannot be told from sleeping
            asleep_ms = self.phases.data_ms + self.phases.communication_ms
            return max(self.wall_ms - self.host.cpu_ms - asleep_ms, 0.0)
        return self.host.queued_ms + (self.host.others_queued_ms or 0.0)


class Repeat(Struct, frozen=True, kw_only=True):
    """Extra work that comes at regular intervals, such as a generator's update in every fifth batch."""

    period: int
    steps: tuple[int, ...]  # those that have it, as remainders of the step's number over the run
    extra_ms: float  # in each of them

    @property
    def share(self) -> float:
        return len(self.steps) / self.period

    def comes_in(self, step: int) -> bool:
        return step % self.period in self.steps


class Clock(Struct, frozen=True, kw_only=True):
    """The typical step among those that ran without the profiler."""

    steps: int
    wall_ms: float
    data_wait_ms: float | None = None
    # In the user's code that prepares a batch, if there is any. On a GPU: its kernels, and the wait for it.
    preparation_ms: float | None = None
    # The distance between the first and third quartiles.
    wall_spread_ms: float = 0.0
    data_wait_spread_ms: float = 0.0
    preparation_spread_ms: float = 0.0
    # The means of the blocks of steps that the medians are taken over.
    wall_by_block_ms: tuple[float, ...] = ()
    data_wait_by_block_ms: tuple[float, ...] = ()
    preparation_by_block_ms: tuple[float, ...] = ()
    batch_elements: float | None = None  # the mean
    batch_samples: float | None = None
    batch_tokens: float | None = None
    repeat: Repeat | None = None
    typical_step: int | None = None  # where a window would have been most like the whole


class Sync(Struct, frozen=True, kw_only=True):
    """A place where the host waited for the GPU."""

    module: str | None
    phase: Phase
    op: str
    source: str | None
    count: float
    blocked_ms: float
    idle_ms: float | None = None  # the GPU's idle time that it causes
    in_library: bool = False  # in torch's or Lightning's own code, which `source` then names


class StartUp(Struct, frozen=True, kw_only=True):
    """A one-off cost inside the window. Its times are for the whole window, not per step."""

    module: str | None
    op: str
    duration_ms: float
    kernel_ms: float | None = None


class OpaqueRegion(Struct, frozen=True, kw_only=True):
    """Compiled code whose time stays with the module that ran it."""

    module: str | None
    reason: OpaqueReason
    error: str | None = None


class Recompile(Struct, frozen=True, kw_only=True):
    """The times that torch.compile compiled one function again for one kind of reason, in the run so far."""

    function: str
    guard: str  # the one that failed last
    count: int
    seconds: float
    gave_up: bool = False  # it reached the limit, and runs eagerly for inputs that no version fits


class Recompiles(Struct, frozen=True, kw_only=True):
    steps: int  # that the run has taken so far
    causes: tuple[Recompile, ...]


class LoaderRange(Struct, frozen=True, kw_only=True):
    """A range inside data loading, per batch fetched."""

    loader: int | None  # None in the training process
    name: str
    calls: float
    ms: float


class MemoryPart(Struct, frozen=True):
    kind: MemoryKind
    bytes: int


class CheckpointOption(Struct, frozen=True):
    """An estimate of what checkpointing each instance of some folded modules would do."""

    modules: tuple[str, ...]
    type: str
    instances: int
    peak_saving_bytes: int
    added_ms: float


class MemoryPeak(Struct, frozen=True, kw_only=True):
    """The window's. In a merged profile, that of the fullest rank."""

    bytes: int
    module: str | None
    phase: Phase
    parts: tuple[MemoryPart, ...] = ()  # they add up to `bytes`
    checkpointing: tuple[CheckpointOption, ...] = ()  # alternatives, the largest saving first


class StackFrame(Struct, frozen=True, array_like=True):
    """A node of the call tree with its self time. `parent` indexes an earlier node, or is -1."""

    parent: int
    name: str
    cpu_ms: float
    cuda_ms: float


class RankRow(Struct, frozen=True, kw_only=True):
    rank: int
    totals: Totals
    communication_wait_ms: float  # the median step's time in collectives
    # If `totals` include a step in which it hung: that hang's part of their forward, backward and optimizer.
    stalled_work_ms: float | None = None
    # The folded module that this rank spends the most extra time in, against the mean. Stalls are left out.
    slow_module: str | None = None
    slow_module_extra_ms: float = 0.0

    @property
    def has_stall(self) -> bool:
        return self.stalled_work_ms is not None


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    module: str | None = None
    op: str | None = None
    count: float | None = None
    cost_ms: float  # the wall time per step that the fix would save
    up_to: bool = False  # at most that: it depends on kernels or code that have not run yet
    message: str


class WhatIf(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A possible cause of lost time, and the step replayed with and without it."""

    code: str  # of the finding that it may become
    module: str | None = None  # folded
    more_modules: int = 0  # further folded ones, in which the same code has the same cause
    phase: Phase | None = None
    op: str | None = None
    source: str | None = None
    callback: str | None = None
    count: float | None = None
    spent_ms: float  # in the cause, as recorded
    kernel_ms: float | None = None  # the GPU's work that the fix takes away
    rank: int | None = None  # on which it was found, if there are several
    detail: str = ""  # for the finding's message
    # The step's wall time: as recorded, and then with ever more of the host's time put down to the profiler.
    before_ms: tuple[float, ...] = ()
    after_ms: tuple[float, ...] = ()

    @property
    def size(self) -> tuple[float, float]:
        """For ranking causes: the gain in the step as recorded, and then the time spent."""
        gain_ms = self.before_ms[0] - self.after_ms[0] if self.before_ms and self.after_ms else 0.0
        return gain_ms, self.spent_ms


class IdleRow(Struct, frozen=True, kw_only=True):
    """Time in which the GPU ran nothing, by where the host was meanwhile."""

    module: str | None
    phase: Phase
    cause: IdleCause
    ms: float


class KindRow(Struct, frozen=True, kw_only=True):
    """The step's kernels of one kind."""

    kind: KernelKind
    calls: float
    ms: float


class BudgetRow(Struct, frozen=True, kw_only=True):
    """A part of the run's wall time so far. Unlike the other times it is a total, and in seconds."""

    kind: BudgetKind
    name: str  # a callback's or logger's class, the part of start-up, "CUPTI" or "stalls"; else empty
    seconds: float
    starts: int | None = None  # of "worker start": how often workers were started


class Run(Struct, frozen=True, kw_only=True):
    """Where and when the window was recorded."""

    stage: Stage = "train"
    framework: Framework | None = None  # whose trainer ran the loop
    epoch: int | None = None
    step: int | None = None  # the first recorded training batch, counted over the run
    rank: int = 0  # in a merged profile, the lowest rank, whose stacks it holds
    world_size: int = 1
    expected_ranks: tuple[int, ...] | None = None  # None: all of them
    # Under torch.distributed.pipelining: the stages that ran here, and how many there are in all.
    pipeline_stages: tuple[int, ...] = ()
    pipeline_length: int = 0
    gpu: str | None = None
    torch_version: str | None = None
    cuda_version: str | None = None  # that torch was built for, or ROCm's
    precision: str | None = None  # such as "float32 with bfloat16 autocast"
    batch_shape: str | None = None
    extras: tuple[str, ...] = ()  # options that slow the host: with_stack, record_shapes, profile_memory
    gpu_in_use: bool = False
    untraced_device: str | None = None  # such as "mps": the model ran there, and only the host was recorded
    on_other_threads: tuple[str, ...] = ()  # the outermost modules that were called there
    steps_from: StepSource | None = None  # in a trace that marks none; if "unknown", all of it is one step
    unread_categories: tuple[str, ...] = ()  # of events that we cannot read, such as another accelerator's
    unread_files: tuple[str, ...] = ()  # that lie beside this trace, and may be other ranks'
    damaged_profile: bool = False  # so this was read from the trace beside it
    unmarked_optimizer: bool = False  # operators follow backward, and no range says whether they are one's
    cold: bool = False  # the run's very first step was measured
    eager: bool = False  # compiled code was made to run eagerly
    repeat: Repeat | None = None  # what the window was placed and weighted to cover
    reason: WindowReason | None = None  # why it was recorded


class ProfileData(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    # The trackers' step for its metrics. It comes early, so that a listing need only read a file's start.
    logged_step: int | None = None
    device: Device
    steps: int
    totals: Totals
    modules: tuple[ModuleRow, ...] = ()  # parents before children
    uncalled_modules: tuple[
        str, ...
    ] = ()  # this rank has them too. Only for merging, so only on one of several
    findings: tuple[Finding, ...] = ()
    run: Run = Run()
    origin: Origin | None = None
    step_rows: tuple[StepRow, ...] = ()
    clock: Clock | None = None
    overhead_ms: float | None = None
    budget: tuple[BudgetRow, ...] = ()  # adds up to the run's wall time
    budget_steps: int = 0  # the training batches that it covers
    budget_is_resumed: bool = False  # it covers only the part since a resume
    job: JobFacts | None = None  # up to this window's publication
    account: Account | None = None  # adds up to `wall_ms`
    bound: Bound | None = None  # None if too much of the step is unknown (analysis/step/bound.py)
    preparation_hook: str | None = None  # the user's method in which batches were prepared the longest
    idle: tuple[IdleRow, ...] = ()  # adds up to `totals.gpu_idle`
    kernel_kinds: tuple[KindRow, ...] = ()  # adds up to `totals.cuda_ms`
    what_ifs: tuple[WhatIf, ...] | None = None  # None if the step was not replayed, as on a CPU
    batches_from_workers: bool = False
    syncs: tuple[Sync, ...] = ()
    start_ups: tuple[StartUp, ...] = ()
    opaque_regions: tuple[OpaqueRegion, ...] = ()
    recompiles: Recompiles | None = None
    callbacks: tuple[CallbackRow, ...] = ()
    ranges: tuple[RangeRow, ...] = ()
    loader_ranges: tuple[LoaderRange, ...] = ()
    memory_peak: MemoryPeak | None = None
    peak_memory_bytes: int | None = None  # on the fullest GPU, in the run so far
    gradients_estimated: bool = False  # they were gone when the step ended, so their parameters stand in
    ranks: tuple[RankRow, ...] = ()  # empty unless several were merged
    missing_ranks: tuple[int, ...] = ()
    operators: tuple[OperatorRow, ...] = ()
    range_gaps: tuple[OperatorRow, ...] = ()  # the host's time between operators in those ranges; nameless
    stacks: tuple[StackFrame, ...] = ()

    def label(self, module: str | None) -> str:
        """`typed_label` of a module's name or folded name."""
        if not module or not is_numbered(module):
            return label(module)
        return typed_label(
            module, next((row.type for row in self.modules if module in (row.name, row.group)), "")
        )

    @property
    def phases(self) -> Breakdown:
        """The step on the profile's device."""
        return self.totals.cuda or self.totals.cpu

    @property
    def budget_stage(self) -> Stage:
        """Whose steps the budget's kind `train` holds. A validation window inside `fit` has the fit's."""
        is_in_fit = self.run.stage == "validate" and any(row.kind == "validation" for row in self.budget)
        return "train" if is_in_fit else self.run.stage

    @property
    def gpu_peak_bytes(self) -> int | None:
        """The highest that is known, from the allocator's counter or from the window."""
        in_window = self.memory_peak.bytes if self.memory_peak and self.device == "cuda" else 0
        return max(self.peak_memory_bytes or 0, in_window) or None

    @property
    def has_host_times_only(self) -> bool:
        """The work ran on a GPU that left no records, so a module's time is that of launches and waits."""
        return self.device == "cpu" and bool(self.run.gpu_in_use or self.run.untraced_device)

    @property
    def core_wait_ms(self) -> float:
        return sum(row.weight * row.core_wait_ms for row in self.step_rows)

    @property
    def was_disturbed(self) -> bool:
        """Other work took the CPU's cores away for so long that the times say little about the code."""
        return self.device == "cpu" and self.core_wait_ms > MAX_CORE_WAIT * self.totals.wall_ms

    @property
    def disturbance_ms(self) -> float:
        """A disturbed step's waits for a core, all of which may lie in any one module."""
        return self.core_wait_ms if self.was_disturbed else 0.0

    @property
    def lacks_kernels(self) -> bool:
        """So many GPU records were lost that the step's GPU time cannot be trusted. A module's still may."""
        return bool(self.totals.partial_steps)

    @property
    def is_cut_off(self) -> bool:
        """Nothing says whose records were lost, so every GPU time is only a lower bound."""
        return self.lacks_kernels and self.totals.doubt is None

    @property
    def idle_is_in_doubt(self) -> bool:
        """Lost kernels look like idle time, unless work was queued behind them and shows that they ran."""
        totals = self.totals
        if totals.doubt is None or not self.lacks_kernels:
            return self.lacks_kernels
        return not is_sure(self.phases.total_ms, totals.doubt.total_ms - (totals.stalled_cuda_ms or 0.0))

    @property
    def lacks_optimizer(self) -> bool:
        cpu = self.totals.cpu
        is_training = self.run.stage == "train" and cpu.backward_ms > 0
        return is_training and cpu.optimizer_ms == 0 and not self.run.unmarked_optimizer

    @property
    def wall_ms(self) -> float:
        """The step's true length: from unprofiled steps when there are any."""
        return self.clock.wall_ms if self.clock else self.totals.wall_ms

    @property
    def data_wait_ms(self) -> float | None:
        """As measured, in the step that `wall_ms` is of. On a GPU, only while that had nothing to do."""
        if self.clock and self.clock.data_wait_ms is not None:
            return self.clock.data_wait_ms
        return self.totals.lost_to_fetches_ms

    @property
    def flops_per_second(self) -> float | None:
        return self._per_wall_ms(self.totals.flops and self.totals.flops * 1e3)

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilisation: the share of the step that its FLOPs would take at the GPU's peak."""
        return self._per_wall_ms(self.totals.flops_at_peak_ms)

    def _per_wall_ms(self, amount: float | None) -> float | None:
        """The window's batches may be larger or smaller than those that the clock timed."""
        if not amount or not self.wall_ms or self.lacks_kernels or self.has_host_times_only:
            return None
        recorded = sum(row.batch.elements * row.weight for row in self.step_rows if row.batch)
        usual = self.clock.batch_elements if self.clock else None
        return amount / self.wall_ms * (usual / recorded if usual and recorded else 1.0)

    @property
    def throughput(self) -> dict[str, float]:
        """One rank's "samples" and "tokens" per second in unprofiled steps, as far as they are known."""
        if (clock := self.clock) is None or not clock.wall_ms:
            return {}
        counts = {"samples": clock.batch_samples, "tokens": clock.batch_tokens}
        return {unit: count / clock.wall_ms * 1e3 for unit, count in counts.items() if count}
