"""One run of torch.profiler: warm up, record whole steps, export."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.profiler import ProfilerActivity

from lt_modprof.capture import cupti, heap, module_tree, other_profilers, own_profiler, precision
from lt_modprof.capture.compiled.graph_ranges import GraphRanges
from lt_modprof.capture.event_watch import mute_after
from lt_modprof.capture.forks import protect_forked_children
from lt_modprof.capture.gpu_graphs import avoid_deadlock
from lt_modprof.capture.gpu_lag import GpuLag
from lt_modprof.capture.library_code import mark_library_code
from lt_modprof.capture.metric_ranges import MetricRanges
from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.open_ranges import OpenRanges
from lt_modprof.capture.parameter_uses import ParameterUses
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.pipeline_stages import PipelineStages
from lt_modprof.capture.ranges import Ranges
from lt_modprof.capture.step_facts import StepFactsLog
from lt_modprof.errors import ProfilerBusy
from lt_modprof.options import Options
from lt_modprof.profiles.schema import Run
from lt_modprof.trace import metadata, names

_open_runs: set["ProfilerRun"] = set()


def _is_profiling() -> bool:
    return bool(_open_runs)


def any_profiler_is_open() -> bool:
    return bool(_open_runs) or other_profilers.another_profiler_is_open()


class ProfilerRun:
    """Warms up from the moment it is made."""

    def __init__(
        self,
        model: nn.Module,
        wrapper: nn.Module | None,
        holders: Sequence[object],
        device: torch.device | None,
        marks_root: bool,
        options: Options,
        give_up: Callable[[Exception], None],
        check_size: Callable[[], None],
    ) -> None:
        """`give_up` is called when it has to close at once, and `check_size` now and then in a step.

        With `marks_root`, the caller puts the root module's range around its own step function.
        `holders` may hold further modules, as for `ModuleNames`.
        """
        if any_profiler_is_open():
            raise ProfilerBusy
        protect_forked_children(_is_profiling)
        self._names = ModuleNames(model, wrapper, holders, marks_root, options.force_eager)
        self.gpus = gpus = module_tree.gpus_of(model, device)
        self.ranges = Ranges(self._names, check_size, "cuda" if gpus else "cpu")
        self._graphs = GraphRanges(self._names)
        self._parameter_uses = ParameterUses(self._names, self.ranges)
        self._stages = PipelineStages(self._names)
        self._weights_format = precision.format_of_weights(model)
        self._lag = GpuLag(gpus)
        self._untraced_device = None if gpus else _accelerator_of(model, device)
        self._eager = options.force_eager
        self._step: Any = None
        self._heap_top: object = None
        self.began_ns = 0
        self.backlog_ms = 0.0  # spent waiting for the steps' kernels, which is no cost of ours
        if not gpus:
            own_profiler.keep_gpu_tracing_possible()
        self._profiler = own_profiler.new_profiler(
            trace_only=not options.with_stack,
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpus else [])],
            record_shapes=options.record_shapes or options.with_flops,
            profile_memory=options.profile_memory,
            with_stack=options.with_stack,
            with_flops=options.with_flops,
        )
        self._started = False
        with ExitStack() as cleanup:
            patches = cleanup.enter_context(Patches())
            if gpus:
                avoid_deadlock(patches, give_up)
                cupti.before_attaching(gpus[0])
            if torch.version.hip:  # ROCm's tracer can hang if it starts while the queues are busy
                self.backlog_ms = self._lag.drain()
            if options.force_eager:
                stance = ExitStack()
                patches.add(Patch.EAGER_STANCE, "set_stance", stance.close)
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._profiler.prepare_trace()
            cleanup.callback(self._stop_profiler)
            _open_runs.add(self)
            cleanup.callback(_open_runs.discard, self)
            self.facts = StepFactsLog(on_cpu=not gpus)
            other_profilers.before_another_profiler(patches, lambda: give_up(ProfilerBusy()))
            self._users_ranges = OpenRanges()
            cleanup.callback(self._users_ranges.end_all)  # after the step's own, as the analysis expects
            cleanup.callback(self.end_step)
            cleanup.callback(self.ranges.remove)
            self.ranges.install()
            in_the_model = cleanup.enter_context(Patches())
            MetricRanges(self._names, self.ranges).install(in_the_model)
            self._graphs.install(in_the_model)
            self._cleanup = cleanup.pop_all()

    @property
    def paths(self) -> dict[int, str]:
        return self._names.paths()

    def start_recording(self, event_bytes: int, most_events: int) -> None:
        """`event_bytes` is about what its events will take. Beyond `most_events`, recording may be muted."""
        if not self.gpus:
            self._heap_top = heap.make_room(event_bytes)
        self.began_ns = time.time_ns()
        patches = self._cleanup.enter_context(Patches())
        self._parameter_uses.install(patches)
        self._stages.install(patches)
        self._users_ranges.install(patches)
        if self.gpus:
            mark_library_code(patches, self.ranges.begin, self.ranges.end)
        mute_after(patches, most_events)
        self._started = True
        self._profiler.start_trace()
        self.ranges.recording = True
        # Waiting for earlier steps' kernels instead would take away their overlap with this step.
        self._lag.mark()

    def begin_step(self, number: int) -> None:
        self.ranges.renew()
        self.facts.begin_step()
        self._step = torch.profiler.record_function(f"{names.STEP_PREFIX}{number}")
        self._step.__enter__()

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None, None, None)
            self.facts.end_step()

    def export(self, path: str, known: metadata.Metadata, hurried: bool = False) -> None:
        """Adds what the window has learned to what is `known` of the run."""
        self.end_step()
        # torch waits for the current device only.
        self.backlog_ms += self._lag.drain_briefly() if hurried else self._lag.drain()
        described = replace(
            known,
            step_facts=self.facts.facts(),
            modules=tuple(self._names.infos.values()),
            thread_calls=tuple(self.ranges.thread_calls),
            # Each thread numbers its nodes for itself, so with several a number says nothing.
            parameter_uses=() if self.ranges.thread_calls else self._parameter_uses.found(),
            compiled=self._graphs.describe(),
            input_elements=tuple((path, fmean(sizes)) for path, sizes in self.ranges.input_elements.items()),
            gpu_lag_ms=self._lag.lag_at_mark_ms(),
        )
        self._profiler.add_metadata_json(metadata.KEY, metadata.encode(described))
        self.close()
        if not hurried:
            cupti.after_window()
        self._profiler.export_chrome_trace(path)
        if not os.path.exists(path):  # torch only logs its failure
            raise OSError(f"torch.profiler wrote nothing to {path}; is that disk full or read-only?")

    def describe(self, run: Run) -> Run:
        elsewhere = {call.module for call in self.ranges.thread_calls}
        outermost: dict[str | None, str | None] = {None: None}  # of those, at or above each module
        for info in self._names.infos.values():
            above = outermost[info.parent]
            outermost[info.name] = info.name if above is None and info.name in elsewhere else above
        return replace(
            run,
            on_other_threads=tuple(
                name for name in outermost if name is not None and outermost[name] == name
            ),
            pipeline_stages=tuple(sorted(self._stages.indices)),
            pipeline_length=self._stages.length,
            torch_version=str(torch.__version__),
            cuda_version=(torch.version.cuda or torch.version.hip) if self.gpus else None,
            precision=self._precision(),
            gpu=torch.cuda.get_device_name(self.gpus[0]) if self.gpus else None,
            gpu_in_use=bool(self.gpus),
            untraced_device=self._untraced_device,
            eager=self._eager,
        )

    def close(self) -> None:
        """Stop, and take back every patch. It never waits for the GPU, and is safe to repeat."""
        self._cleanup.close()
        # torch's profiler refers to itself, so its events would wait for a full garbage collection.
        vars(self._profiler).pop("action_map", None)

    def _precision(self) -> str | None:
        """Autocast shows only at a module's call."""
        if self._weights_format is None or self._untraced_device or not self.ranges.calls:
            return None
        return precision.describe_precision(self._weights_format, self.ranges.autocast, bool(self.gpus))

    def _stop_profiler(self) -> None:
        if not self._started:  # a profiler that is only prepared cannot be stopped
            self._profiler.start_trace()
        with cupti.seeing_teardown_through():
            own_profiler.stop_without_waiting(self._profiler)


def _accelerator_of(model: nn.Module, device: torch.device | None) -> str | None:
    device = device or next((each.device for each in model.parameters()), None)
    return None if device is None or device.type == "cpu" else device.type
