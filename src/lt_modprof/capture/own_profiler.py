"""Makes and stops our torch.profiler so that the user's process does not notice."""

from contextlib import suppress
from functools import cache
from typing import Any

import torch

from lt_modprof.capture import other_profilers
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class _QuietProfiler(torch.profiler.profile):
    def prepare_trace(self) -> None:
        """Some versions warn that each cycle's events are cleared, though we run only one.

        Their remedy, `acc_events`, would build the Python events. A filter would use up the user's warning.
        """
        with Patches() as patches:
            patches.set(Patch.OWN_PROFILER, torch.profiler.profiler, "_warn_once", lambda *_, **__: None)
            try:
                super().prepare_trace()
            finally:
                if self.profiler is not None:
                    other_profilers.forget(self.profiler)
        assert self.profiler is not None
        other_profilers.took_kineto(self.profiler)


def new_profiler(trace_only: bool, **options: Any) -> torch.profiler.profile:
    """`trace_only` spares building the Python events when it stops, where torch offers that."""
    if trace_only:
        with suppress(AttributeError, TypeError):
            options["experimental_config"] = torch._C._profiler._ExperimentalConfig(trace_only=True)
    return other_profilers.hide_own_profiler(lambda: _QuietProfiler(**options))


def stop_without_waiting(profiler: torch.profiler.profile) -> None:
    """torch would first synchronise the GPU, which after an exception may be stuck in a collective."""
    with Patches() as patches:
        patches.set(Patch.OWN_PROFILER, profiler.profiler, "use_device", None)
        profiler.stop_trace()


@cache
def keep_gpu_tracing_possible() -> None:
    """Kineto is set up once: if a process's first profiler has no CUDA activity, none ever records kernels.

    So open an empty one that asks for CUDA and filters out all its events. That makes no CUDA context.
    A torch that has no such filter is left alone.
    """
    if not torch.cuda.device_count():
        return
    cpu, cuda = torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA
    autograd: Any = torch.autograd
    with suppress(AttributeError, TypeError):
        config = autograd.profiler.profile(use_kineto=True).config()
        autograd._prepare_profiler(config, {cpu, cuda}, activity_filter={cuda: set()})
        autograd._enable_profiler(config, {cpu})
        autograd._disable_profiler()
