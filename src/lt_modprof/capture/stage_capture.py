"""All that the recording core needs of torch for one stage: the real `Capture` of recording/machine.py."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from types import FrameType

from msgspec.structs import replace

from lt_modprof.capture import cupti, oom_facts
from lt_modprof.capture.batch_size import BatchMeter
from lt_modprof.capture.compiled.inductor import watch_compilation
from lt_modprof.capture.compiled.recompile_log import RecompileLog
from lt_modprof.capture.cupti_cost import CuptiCost
from lt_modprof.capture.dataloader import WorkerTap
from lt_modprof.capture.distributed import collective_counts
from lt_modprof.capture.dynamo import around_compilation
from lt_modprof.capture.gpu_memory import PeakMemory
from lt_modprof.capture.gpu_stream import GpuStream
from lt_modprof.capture.model_state import measure_state
from lt_modprof.capture.module_tree import batch_shapes, describe_shapes, gpus_of, walk
from lt_modprof.capture.objects_in_use import watch_objects_in_use
from lt_modprof.capture.oom_site import out_of_memory_in, site_of, watch_failed_allocations
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.profiler_run import ProfilerRun
from lt_modprof.capture.size_limit import SizeLimit
from lt_modprof.capture.target import Target
from lt_modprof.capture.torch_internals import next_sequence_number
from lt_modprof.capture.waits.collective_calls import follow_collectives
from lt_modprof.capture.waits.wait_timer import WaitTimer
from lt_modprof.collector import without_gc
from lt_modprof.errors import warn_on_failure
from lt_modprof.options import Options
from lt_modprof.profiles.schema import BatchSize, Phase, ProfileData, Recompiles, Run
from lt_modprof.trace.metadata import Metadata

_WHOLE_PASS = 0.9  # an evaluation may leave out the loss


class StageCapture:
    """From the moment it is made it follows compilation, peak memory and DataLoader workers."""

    def __init__(
        self, target: Callable[[], Target], is_running: Callable[[], bool], options: Options
    ) -> None:
        self.gpu: GpuStream | None = None  # the model's first
        self._target = target
        self._options = options  # of the newest window
        self._patches = Patches()
        self._size = SizeLimit()
        self._batch_meter = BatchMeter()
        self._peak_memory = PeakMemory()
        self._cupti_cost = CuptiCost()
        self._waits = WaitTimer()
        self._is_outermost = False
        self._batches: Callable[[], int] = lambda: 0
        self._batch_shapes: Sequence[Sequence[int]] = ()  # of the newest batch
        self._profiler: ProfilerRun | None = None
        self._give_up: Callable[[Exception], None] | None = None
        self._is_recording = False
        self._windows_target: Target | None = None  # the profiler itself keeps no root alive
        self._calls_by_step: list[tuple[int, int]] = []  # at each one's start: all, and without grad
        self._windows_batch_shape: str | None = None
        self._earlier_backlog_ms = 0.0
        # Now, since the first epoch's workers start before training does.
        self._workers = WorkerTap(self._patches, is_running) if options.dataloader_workers else None
        self._recompiles = RecompileLog(lambda: self._batches())
        self._recompiles.install(self._patches)
        # On ranks that do not record too, since they fill the compile cache that the others read.
        watch_compilation(self._patches)
        watch_objects_in_use(self._patches, finds_optimizers=target().optimizers is None)

    @property
    def backlog_ms(self) -> float:
        """All the time so far in which we waited for the user's own kernels."""
        return self._earlier_backlog_ms + (self._profiler.backlog_ms if self._profiler else 0.0)

    def start(self, is_outermost: bool, batches: Callable[[], int]) -> None:
        """The model is on its device. `batches` tells how many have finished."""
        self._is_outermost = is_outermost
        self._batches = batches
        self._follow_gpus(self._target())

    def time_compilation(self, begin: Callable[[], None], end: Callable[[], None]) -> None:
        around_compilation(self._patches, begin, end)

    def time_waits(self) -> WaitTimer:
        """For the other ranks. Call it once, before any window."""
        follow_collectives(self._patches, self._waits)
        return self._waits

    def note_batch(self, batch: object, batch_sampler: object) -> BatchSize | None:
        size = self._batch_meter.measure(batch, self._profiler is not None, batch_sampler)
        try:
            self._batch_shapes = batch_shapes(batch)
        except Exception:  # a tensor subclass or a container with ways of its own
            self._batch_shapes = ()
        if self._profiler is not None:
            self._profiler.facts.note_batch(size)
            self._windows_batch_shape = self._windows_batch_shape or describe_shapes(self._batch_shapes)
        return size

    def recompiles(self) -> Recompiles | None:
        return self._recompiles.so_far()

    def peak_memory_bytes(self, is_step_end: bool = False) -> int | None:
        """In the run so far. Only at a step's end can we tell whether the user has reset the counter."""
        if is_step_end:
            self._peak_memory.step_ended()
        return self._peak_memory.so_far()

    def ran_out_of_memory(self, error: BaseException) -> bool:
        return out_of_memory_in(error) is not None

    def memory_facts(self, error: BaseException, in_batch: bool) -> oom_facts.MemoryFacts:
        batch = describe_shapes(self._batch_shapes) if in_batch else None
        return oom_facts.gather(out_of_memory_in(error) or error, self._target(), batch)

    def close(self) -> None:
        """Takes back the patches that last for the run."""
        self._waits.switch_off()
        self._patches.undo()

    def collective_counts(self) -> dict[str, int]:
        return collective_counts()

    def locate(self, frames: Sequence[FrameType]) -> tuple[Phase | None, str | None]:
        """The phase and the module that another thread's stack is in. Its outermost frame comes first."""
        paths = walk(self._target().model).paths
        # Before Python 3.13, reading a frame's variables copies them, and the copy would keep the user's
        # activations alive. A collection could let the frame end in the middle of that, and crash.
        without_forward = [each for each in frames if each.f_code.co_name != "forward"]
        with without_gc():
            site = site_of(without_forward, paths)
        return site.phase, site.module

    def warm_up(self, give_up: Callable[[Exception], None], options: Options, ranks: int) -> None:
        """Opens the profiler, as so many `ranks` do. `give_up` is called if it has to close at once.

        That must call `stop`.
        """
        self._options = options
        target = self._windows_target = self._target()
        self._give_up = give_up
        self._waits.hold(True)
        self._profiler = ProfilerRun(
            target.model,
            target.wrapper,
            target.holders,
            target.device,
            target.marks_root,
            self._options,
            give_up,
            self._check_size,
        )
        self._size.refresh(options, ranks, on_gpu=bool(self._profiler.gpus))
        self._follow_gpus(target)

    def has_room_for(self, steps: int) -> bool:
        """In memory. Raises if not even one step fits."""
        return self._size.allows(steps)

    def start_recording(self, steps: int) -> None:
        assert self._profiler is not None
        self._profiler.start_recording(self._size.event_bytes(steps), self._size.most_events)
        self._is_recording = True

    def begin_step(self, number: int) -> None:
        """Also for the steps before the recorded ones, by which we judge their size."""
        if self._profiler is not None and self._is_recording:
            self._profiler.begin_step(number)
        if self._profiler is not None:
            self._calls_by_step.append(
                (self._profiler.ranges.calls, self._profiler.ranges.calls_without_grad)
            )
        self._size.begin_step(self._operations())

    def step_held_a_pass_without_grad(self) -> bool:
        """The running step has a whole step's worth more such module calls than any earlier one had."""
        if self._profiler is None or not self._is_recording or len(self._calls_by_step) < 2:
            return False
        steps = [(end[0] - start[0], end[1] - start[1]) for start, end in pairwise(self._calls_by_step)]
        with_grad = max(calls - without for calls, without in steps)
        most_without = max(without for _, without in steps)
        without = self._profiler.ranges.calls_without_grad - self._calls_by_step[-1][1]
        return with_grad > 0 and without - most_without >= _WHOLE_PASS * (with_grad + most_without)

    def begin_range(self, name: str) -> object:
        """Does nothing unless it is recording."""
        if self._profiler is None or not self._is_recording:
            return None
        return self._profiler.ranges.begin(name)

    def end_range(self, opened: object) -> None:
        if self._profiler is not None:
            self._profiler.ranges.end(opened)

    def end_step(self) -> None:
        if self._is_recording:
            self._check_size()
        if self._profiler is not None:
            self._profiler.end_step()
        self._size.end_step(self._operations(), self._is_recording)

    def is_quick_to_export(self) -> bool:
        return self._size.is_quick_to_export(self._operations())

    def export(self, path: str, run: Run, weights: tuple[float, ...], hurried: bool) -> Run:
        """Writes the raw trace, with what torch does not record. Returns `run`, completed."""
        profiler = self._profiler
        assert profiler is not None
        run = profiler.describe(replace(run, batch_shape=self._windows_batch_shape))
        lanes = self._workers.lanes(profiler.began_ns) if self._workers else []
        profiler.end_step()
        known = Metadata(
            run=run,
            step_weights=weights,
            workers=tuple(lanes),
            recompiles=self.recompiles(),
            peak_memory_bytes=self.peak_memory_bytes(),
        )
        if self._options.profile_memory:
            with warn_on_failure("measure the parameters and the optimizer's state"):
                target = self._windows_target or self._target()
                state = measure_state(
                    target.model, profiler.paths, target.optimizers, "estimate" if hurried else "whole"
                )
                known = replace(known, state=state)
        profiler.export(path, known, hurried)
        return run

    def stop(self) -> None:
        """Closes the profiler, if it is open. It never waits for the GPU."""
        profiler, self._profiler = self._profiler, None
        self._is_recording = False
        self._windows_target = self._windows_batch_shape = None
        self._calls_by_step = []
        self._waits.hold(False)
        if profiler is not None:
            self._earlier_backlog_ms += profiler.backlog_ms
            profiler.close()

    def weigh_lasting_cost(self, profile: ProfileData | None, step_ms: float) -> float | None:
        return self._cupti_cost.weigh(profile, step_ms)

    def has_lasting_cost(self) -> bool:
        return cupti.is_attached()

    def _follow_gpus(self, target: Target) -> None:
        """Again for each window, since a plain loop may have moved its model since the start."""
        gpus = self._profiler.gpus if self._profiler else gpus_of(target.model, target.device)
        if not gpus:
            return
        self.gpu = self.gpu or GpuStream(gpus[0])
        watch_failed_allocations()
        if self._is_outermost:  # the counter cannot tell validation from the training around it
            self._peak_memory.gpus = gpus

    def _check_size(self) -> None:
        """It runs inside the user's modules too, so it never raises."""
        try:
            self._size.check_running_step(self._operations())
        except Exception as error:
            if self._give_up is not None:
                self._give_up(error)

    def _operations(self) -> int:
        return next_sequence_number() + (self._profiler.ranges.calls if self._profiler else 0)
