"""One run of torch.profiler: warm up, record whole steps, export."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.profiler import ProfilerActivity

from lt_modprof.capture import module_tree, torch_internals
from lt_modprof.capture.gpu_queue import GpuQueue
from lt_modprof.capture.library_code import mark_library_code
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.ranges import Ranges
from lt_modprof.errors import InputError
from lt_modprof.options import RecordingOptions
from lt_modprof.schema import ROOT, Run
from lt_modprof.trace import metadata, names

_open_windows: set["Window"] = set()


def _after_fork() -> None:
    if _open_windows:
        torch_internals.stop_recording_in_this_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ProfilerBusy(InputError):
    def __init__(self) -> None:
        super().__init__("another torch profiler is running, and two at once would crash the process")


@dataclass(frozen=True)
class Subject:
    """What is being trained."""

    model: nn.Module
    device: torch.device | None = None  # where it computes, if its parameters do not tell
    # Methods to put a range around: owner, method, range name. One named for the root replaces the model's.
    methods: Sequence[tuple[object, str, str]] = ()


class Window:
    def __init__(self, subject: Subject, options: RecordingOptions, displaced: Callable[[], None]) -> None:
        """Begins the warm-up. `displaced` is called if someone else opens a profiler."""
        if _open_windows or torch_internals.another_profiler_is_open():
            raise ProfilerBusy
        self._subject = subject
        self._tree = module_tree.walk(subject.model, options.force_eager)
        gpus = module_tree.gpus_of(subject.model)
        if subject.device is not None and subject.device.type == "cuda":
            gpus.add(subject.device)
        self._gpus = sorted(gpus, key=str)
        self._queue = GpuQueue(self._gpus)
        self._untraced_device = None if gpus else _accelerator_of(subject)
        self._eager = options.force_eager
        self._step: Any = None
        self.ranges: Ranges | None = None  # set while recording
        self.began_ns = 0
        self.backlog_ms = 0.0  # of `export`: spent waiting for the steps' kernels, which is no cost of ours
        if not gpus:
            torch_internals.keep_gpu_tracing_possible()
        self._profiler = torch_internals.new_profiler(
            trace_only=not options.with_stack,
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpus else [])],
            record_shapes=options.record_shapes or options.with_flops,
            profile_memory=options.profile_memory,
            with_stack=options.with_stack,
            with_flops=options.with_flops,
        )
        self._started = False
        with ExitStack() as cleanup:
            if options.force_eager:
                cleanup.enter_context(torch.compiler.set_stance("force_eager"))
            self._profiler.prepare_trace()
            cleanup.callback(self._stop_profiler)
            _open_windows.add(self)
            cleanup.callback(_open_windows.discard, self)
            patches = Patches()
            cleanup.callback(patches.undo)
            torch_internals.before_another_profiler(patches, displaced)
            self._cleanup = cleanup.pop_all()

    def begin_step(self, number: int) -> None:
        if self.ranges is None:
            self._start_recording()
            # Waiting for earlier steps' kernels instead would take away their overlap with this step.
            self._queue.mark()
        self._step = torch.profiler.record_function(f"{names.STEP_PREFIX}{number}")
        self._step.__enter__()

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None, None, None)

    def export(
        self, path: str, run: Run, weights: Sequence[float], workers: Sequence[metadata.WorkerLane]
    ) -> None:
        self.end_step()
        self.backlog_ms = self._queue.drain()  # torch waits for the current device only
        described = metadata.Metadata(
            run=run,
            step_weights=tuple(weights),
            modules=tuple(self._tree.infos),
            workers=tuple(workers),
            gpu_lag_ms=self._queue.lag_at_mark_ms(),
        )
        self._profiler.add_metadata_json(metadata.KEY, metadata.encode(described))
        self.close()
        self._profiler.export_chrome_trace(path)
        if not os.path.exists(path):  # torch only logs its failure
            raise OSError(f"torch.profiler wrote nothing to {path}; is that disk full or read-only?")

    def describe(self, run: Run) -> Run:
        return replace(
            run,
            torch_version=str(torch.__version__),
            gpu=torch.cuda.get_device_name(self._gpus[0]) if self._gpus else None,
            gpu_in_use=bool(self._gpus),
            untraced_device=self._untraced_device,
            eager=self._eager,
        )

    def close(self) -> None:
        """Stop, and take back every patch. Safe to repeat."""
        self._cleanup.close()
        # torch's profiler refers to itself, so its events would wait for a full garbage collection.
        vars(self._profiler).pop("action_map", None)

    def _start_recording(self) -> None:
        self.began_ns = time.time_ns()
        self._cleanup.callback(self.end_step)
        ranges = self.ranges = Ranges()
        self._cleanup.callback(ranges.remove)
        root_range = names.module_range(ROOT)
        root_is_a_method = any(name == root_range for _, _, name in self._subject.methods)
        for path, module in self._tree.timed:
            if path != ROOT or not root_is_a_method:
                ranges.around_module(module, names.module_range(path))
        for owner, method, name in self._subject.methods:
            ranges.around_method(owner, method, name)
        if self._gpus:
            patches = Patches()
            self._cleanup.callback(patches.undo)
            mark_library_code(patches, ranges.begin, ranges.end)
        self._started = True
        self._profiler.start_trace()

    def _stop_profiler(self) -> None:
        if not self._started:  # a profiler that is only prepared cannot be stopped
            self._profiler.start_trace()
        self._profiler.stop_trace()


def _accelerator_of(subject: Subject) -> str | None:
    device = subject.device or next((each.device for each in subject.model.parameters()), None)
    return None if device is None or device.type == "cpu" else device.type
