"""Every private name of torch's that we use, each with what happens where it is missing."""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import nn

from lt_modprof.capture.patches import Patches

CALL_OVERRIDE = "_compiled_call_impl"
_STEP_COUNTER = "ProfilerStep"


def range_class() -> Callable[[str], Any]:
    """The fast class costs a tenth of `record_function`, and is no operator for dispatch modes to see."""
    fast = getattr(getattr(torch._C, "_profiler", None), "_RecordFunctionFast", None)
    return fast or torch.profiler.record_function


def overridable_call(module: nn.Module) -> Callable[..., Any] | None:
    """What calling the module runs, if setting CALL_OVERRIDE replaces that. Else hooks have to do."""
    if not hasattr(nn.Module, CALL_OVERRIDE):
        return None
    return vars(module).get(CALL_OVERRIDE) or getattr(module, "_call_impl", None)


def compiled_in_place(module: nn.Module) -> bool:
    """By `module.compile()`, by compiling its `forward`, or by Lightning for a compiled LightningModule."""
    own = vars(module)
    if own.get(CALL_OVERRIDE) is not None or own.get("_compiler_ctx") is not None:
        return True
    return hasattr(own.get("forward"), "_torchdynamo_orig_callable") and not hasattr(
        own["forward"], "_torchdynamo_disable"
    )


def dynamo_has_compiled() -> bool:
    """Without it, a module with its own `__call__` inside a compiled function may be compiled once more."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def hide_from_dynamo(code: CodeType) -> None:
    """After a graph break, dynamo would compile our function as a frame of its own."""
    skip = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip is not None:
        skip(code)


def _step_counters() -> dict[str, int] | None:
    return getattr(getattr(torch.autograd.profiler, "KinetoStepTracker", None), "_step_dict", None)


def new_profiler(trace_only: bool, **options: Any) -> torch.profiler.profile:
    """A profiler that leaves no mark for `another_profiler_is_open` to follow up."""
    if trace_only:  # spares building the Python events when it stops
        with suppress(AttributeError, TypeError):
            options["experimental_config"] = torch._C._profiler._ExperimentalConfig(trace_only=True)
    counters = _step_counters()
    had_counter = counters is None or _STEP_COUNTER in counters
    profiler = torch.profiler.profile(**options)
    if counters is not None and not had_counter:
        counters.pop(_STEP_COUNTER, None)
    return profiler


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


def another_profiler_is_open() -> bool:
    """Two at once crash the process, even while one of them is only warming up."""
    if getattr(torch.autograd, "_profiler_enabled", bool)():
        return True
    counters = _step_counters()
    if counters is not None and _STEP_COUNTER not in counters:
        return False  # no torch.profiler.profile is alive, so spare the search
    kind = torch.autograd.profiler.profile
    return any(
        type(each) is kind
        and getattr(each, "entered", False)
        and getattr(each, "kineto_results", None) is None
        for each in gc.get_referrers(kind)
    )


def before_another_profiler(patches: Patches, give_way: Callable[[], None]) -> None:
    """Have `give_way` called just before anyone else opens a profiler."""
    profilers = torch.autograd.profiler
    can_prepare = "_prepare_trace" in vars(profilers.profile)
    entrances: list[tuple[type, str]] = [
        (profilers.profile, "_prepare_trace") if can_prepare else (torch.profiler.profile, "start"),
        (profilers.emit_nvtx, "__enter__"),
        (profilers.emit_itt, "__enter__"),
    ]

    def preceded(original: Callable[..., Any]) -> Callable[..., Any]:
        def open_profiler(profiler: object, *args: Any, **kwargs: Any) -> Any:
            if getattr(profiler, "enabled", True):
                give_way()
            return original(profiler, *args, **kwargs)

        return open_profiler

    for owner, name in entrances:
        patches.set(owner, name, preceded(getattr(owner, name)))


def stop_recording_in_this_process() -> None:
    """For a forked child, which inherits the profiler and would collect events without end."""
    with suppress(AttributeError):
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    sys.setprofile(None)


def loader_iterator_class() -> type | None:
    """Without it, `profile()` knows the data wait of the window only."""
    return getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)


def on_new_fetcher(adapt: Callable[[Any], None]) -> None:
    """In a DataLoader worker: pass on each object that fetches batches. Without it, workers go unreported."""
    kinds: Any = getattr(torch.utils.data, "_DatasetKind", None)
    create = getattr(kinds, "create_fetcher", None)
    if create is None:
        return

    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = create(*args, **kwargs)
        if hasattr(fetcher, "fetch") and hasattr(fetcher, "collate_fn"):
            adapt(fetcher)
        return fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)
