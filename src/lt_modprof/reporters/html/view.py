"""What the page draws. Python fills these in; the scripts only lay them out, sort and filter.

Times are in ms per step. What is defined here belongs to the page's pictures, and the rest are sections.
"""

from typing import Literal

from msgspec import Struct

from lt_modprof.reporters.sections.advice import Advice
from lt_modprof.reporters.sections.diff_report import Outcome
from lt_modprof.reporters.sections.flop_rates import Roofline
from lt_modprof.reporters.sections.lost_time import ShareLine
from lt_modprof.reporters.sections.memory_use import MemoryCard
from lt_modprof.reporters.sections.rank_times import RankLine
from lt_modprof.reporters.sections.run_budget import RunBudget
from lt_modprof.reporters.sections.sources import SourceFiles
from lt_modprof.reporters.sections.step_bar import Measure
from lt_modprof.reporters.sections.trend import Trend
from lt_modprof.reporters.sections.user_ranges import CallbackLine, LoaderLine, RangeLine
from lt_modprof.reporters.sections.values import short

Tone = Outcome | Literal["holds-slower", "holds-faster", "mixed"]


class Split(Struct, frozen=True, array_like=True):
    forward: float
    backward: float
    recompute: float
    all: float

    @classmethod
    def of(cls, forward: float, backward: float, recompute: float) -> "Split":
        return cls(short(forward), short(backward), short(recompute), short(forward + backward + recompute))


class NodeTimes(Struct, frozen=True):
    own: Split
    total: Split
    # Self times summed down the tree. Totals follow calls, so with shared modules they would not nest.
    area: Split


class Delta(Struct, frozen=True, array_like=True):
    ms: float
    percent: float | None


OperatorChange = tuple[str, str, float, float, Delta]  # name, phase, before, after, change


class NodeChange(Struct, frozen=True, kw_only=True):
    own: Delta
    total: Delta
    own_tone: Tone
    # With children. By forward, backward, recompute and all together, as in `Split`.
    areas: tuple[Delta, ...]
    tones: tuple[Tone, ...]
    operators: tuple[OperatorChange, ...] = ()


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str | None  # None for the node that joins several top-level modules
    label: str
    leaf: str  # the label without its parent's
    type: str
    parent: int  # an earlier node, or -1
    times: dict[str, NodeTimes]
    group: str | None = None
    instances: int = 1
    rank_share: float = 1.0
    calls: float | None = None
    compiled: bool = False
    fused_ms: float | None = None  # on the first measure
    parameters: int | None = None
    kernels: float | None = None
    gpu_idle_ms: float | None = None
    saved_bytes: float | None = None
    parameter_bytes: float | None = None
    gradient_bytes: float | None = None
    optimizer_bytes: float | None = None
    allocated_bytes: float | None = None
    held_bytes: float | None = None
    flops: float | None = None
    flops_per_second: float | None = None
    slowest_rank: int | None = None
    slowest_rank_ms: float | None = None
    # Indexes into `View.work`.
    own_work: int | None = None
    total_work: int | None = None
    change: NodeChange | None = None


class OperatorLine(Struct, frozen=True, array_like=True):
    # Name, phase, explanation, shapes, source and fused modules, as indexes into `View.texts`: a model
    # repeats the same long names thousands of times.
    texts: tuple[int, ...]
    calls: float
    cpu_ms: float
    cuda_ms: float | None


class OperatorList(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The costliest operators of a module or a phase, and what they ran."""

    operators: list[OperatorLine]  # enough for either device
    # By device: how many operators to show, how many that leaves out, and their time.
    cuts: dict[str, tuple[int, int, float]] = {}
    kernels: tuple[tuple[int, float, float, int], ...] = ()  # text, calls, ms, shortened text
    inner: tuple[tuple[int, float, float, int], ...] = ()


class StepChange(Struct, frozen=True):
    label: str
    before_ms: float
    after_ms: float
    change: Delta
    tone: Tone


class View(Struct, frozen=True, kw_only=True):
    kind: Literal["report", "diff"]
    title: str
    subtitles: list[str]
    notes: list[str]
    measures: list[Measure]
    advice: list[Advice]
    verdict: str | None = None  # of a comparison that found no slowdown
    folded: list[Node]
    instances: list[Node] | None  # None when folding changes nothing
    types: list[Node] = []  # one level of modules summed by class, the costliest first
    first_choice: str | None
    first_depth: str = ""  # at which the page opens
    costliest: list[tuple[str, float]] = []  # folded modules by self time, on the first measure
    texts: list[str] = []
    work: list[OperatorList] = []
    phase_work: dict[str, int] = {}
    loaders: list[LoaderLine] = []
    bound: str = ""
    idle: list[ShareLine] = []  # shares of the step
    kernel_kinds: list[ShareLine] = []  # shares of all kernel time
    budget: RunBudget | None = None
    job_state: str = ""
    operator_remark: str = ""  # of a comparison: why operators may not add up to their module
    ranges: list[RangeLine] = []
    callbacks: list[CallbackLine] = []
    ranks: list[RankLine] = []
    memory_peak: str | None = None
    roofline: Roofline | None = None
    memory: MemoryCard | None = None
    trend: Trend | None = None
    step_changes: list[StepChange] = []
    operator_changes: list[OperatorChange] = []  # of a comparison without modules
    sources: list[SourceFiles] = []
    by_rank: "dict[str, View]" = {}
