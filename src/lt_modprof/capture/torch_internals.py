"""Every private name of torch's that we use, each with what happens where it is missing."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn

from lt_modprof.capture.dynamo import CALL_OVERRIDE, hide_from_dynamo, unseen_by_dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

MODULE_CALL = "_call_impl"  # without it, a traceback shows a module but not its inputs
FLAT_PARAMETER = "_flat_param"
_STEP_COUNTER = "ProfilerStep"


def range_class() -> Callable[[str], Any]:
    """The fast class costs a tenth of `record_function`, and is no operator for dispatch modes to see."""
    fast = getattr(getattr(torch._C, "_profiler", None), "_RecordFunctionFast", None)
    return fast or torch.profiler.record_function


def only_picks_the_call(module_call: object) -> bool:
    """Whether it is torch's, which runs CALL_OVERRIDE or else `_call_impl`. If not, we add a frame."""
    return module_call is getattr(nn.Module, "_wrapped_call_impl", None) and hasattr(nn.Module, CALL_OVERRIDE)


# Profilers are per thread. Without this, calls on other threads go unnoticed.
this_thread_is_recorded: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
# Autograd numbers the nodes that each thread makes. Without this, only module calls tell a step's size.
next_sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)


def flattened_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Size]]:
    """The owner, name and whole shape of each parameter that an FSDP1 wrapper has flattened and sharded."""
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    shapes: dict[tuple[int, str], torch.Size] = {}
    for info, shape in zip(getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ()), strict=False):
        shapes[id(info.module), info.param_name] = shape
        yield info.module, info.param_name, shape
    for tied in getattr(flat, "_shared_param_infos", ()):
        yield tied.module, tied.param_name, shapes[id(tied.prim_module), tied.prim_param_name]


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers. The public methods, which it falls back on, take five times as long."""
    try:
        found = (*module._parameters.values(), *module._buffers.values())
    except AttributeError:
        found = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [each for each in found if each is not None]


# The current stream's address, by the GPU's index. Without it, each look at the stream takes longer.
current_stream_address: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def _step_counters() -> dict[str, int] | None:
    return getattr(getattr(torch.autograd.profiler, "KinetoStepTracker", None), "_step_dict", None)


class _Profiler(torch.profiler.profile):
    def prepare_trace(self) -> None:
        """Some versions warn that each cycle's events are cleared, though we run only one.

        Their remedy, `acc_events`, would build the Python events. A filter would use up the user's warning.
        """
        patches = Patches()
        patches.set(Patch.OWN_PROFILER, torch.profiler.profiler, "_warn_once", lambda *_, **__: None)
        try:
            super().prepare_trace()
        finally:
            patches.undo()


def new_profiler(trace_only: bool, **options: Any) -> torch.profiler.profile:
    """A profiler that leaves no mark for `another_profiler_is_open` to follow up."""
    if trace_only:  # spares building the Python events when it stops
        with suppress(AttributeError, TypeError):
            options["experimental_config"] = torch._C._profiler._ExperimentalConfig(trace_only=True)
    counters = _step_counters()
    had_counter = counters is None or _STEP_COUNTER in counters
    profiler = _Profiler(**options)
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


def stop_without_waiting(profiler: torch.profiler.profile) -> None:
    """torch would first synchronise the GPU, which after an exception may be stuck in a collective."""
    patches = Patches()
    patches.set(Patch.OWN_PROFILER, profiler.profiler, "use_device", None)
    try:
        profiler.stop_trace()
    finally:
        patches.undo()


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
        patches.set(Patch.OTHER_PROFILERS, owner, name, preceded(getattr(owner, name)))


def stop_recording_in_this_process() -> None:
    """For a forked child, which inherits the profiler and would collect events without end."""
    with suppress(AttributeError):
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    sys.setprofile(None)


def batch_sampler_of(loader_iterator: object) -> object:
    return getattr(loader_iterator, "_index_sampler", None)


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


def local_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors that hold its data in this process. An unknown kind counts as plain."""
    if isinstance(shard := getattr(tensor, "ds_tensor", None), torch.Tensor):  # ZeRO-3
        yield shard
    elif flatten := getattr(tensor, "__tensor_flatten__", None):  # DTensor, and quantized weights
        for inner in (getattr(tensor, name) for name in flatten()[0]):
            if isinstance(inner, torch.Tensor):
                yield from local_parts(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    else:
        yield tensor


def optimizer_classes_in_use() -> tuple[type, ...]:
    """torch marks a class's `step` when it makes the first instance. Without that mark, all of them."""
    kinds: list[Any] = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return tuple(kind for kind in kinds if getattr(kind.step, "hooked", False)) or tuple(kinds)


def on_failed_allocation(observe: Callable[..., None]) -> None:
    """For the life of the process: torch cannot take it back. Without it, backward names no module."""
    observe = unseen_by_dynamo(observe)  # an allocation may fail inside a compiled function
    with suppress(AttributeError, RuntimeError):  # other allocators refuse
        torch._C._cuda_attach_out_of_memory_observer(observe)  # type: ignore[attr-defined]


running_backward_node: Callable[[], Any] = getattr(torch._C, "_current_autograd_node", lambda: None)


def before_backward(patches: Patches, observe: Callable[[list[Any]], None]) -> None:
    """Has `observe` called with the nodes that each backward pass starts from.

    Without it, the parameters of a module that is never called do not tell which operators are its own.
    """
    original = getattr(torch.autograd, "_engine_run_backward", None)
    if original is None:
        return

    @unseen_by_dynamo
    def look(outputs: Any) -> None:
        with suppress(Exception):  # whatever is wrong with them, it is for torch to say
            observe([each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs])

    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            look(outputs)
        return original(outputs, *args, **kwargs)

    hide_from_dynamo(_engine_run_backward.__code__)
    patches.set(Patch.BACKWARD_START, torch.autograd, "_engine_run_backward", _engine_run_backward)


def sequence_number_of(node: Any) -> int:
    """Only for the observer of `before_backward`, which gives up where this is missing."""
    return int(node._sequence_nr())


def before_pipeline_stage(patches: Patches, observe: Callable[[nn.Module, int, int], None]) -> None:
    """Has `observe` told of a stage's module, its index and the number of stages, before each forward.

    Without it, only their different modules show that ranks are a pipeline's stages.
    """
    kind = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)
    original = getattr(kind, "forward_one_chunk", None)
    if original is None:
        return

    def forward_one_chunk(stage: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            observe(stage.submod, int(stage.stage_index), int(stage.num_stages))
        return original(stage, *args, **kwargs)

    patches.set(Patch.PIPELINE_STAGES, kind, "forward_one_chunk", forward_one_chunk)
