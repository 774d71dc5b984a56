"""What our traces say about themselves, under the top-level key `modprof` (docs/formats.md)."""

from collections.abc import Callable
from typing import Annotated
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct

from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import BatchSize, HostLoad, Recompiles, Run
from lt_modprof.trace.graphs import CompiledCode
from lt_modprof.trace.names import escape

KEY = "modprof"
VERSION = 1
HOST = -1  # in place of a GPU's index


class ModuleInfo(Struct, frozen=True, array_like=True):
    name: str
    type: str
    parent: str | None
    signature: str = ""  # equal for modules with equal classes and parameter shapes throughout
    parameters: int | None = None
    compiled: bool = False
    in_model: bool = True  # else `model.modules()` does not list it, and its state is not measured
    code_of: str | None = None  # the base class whose code it runs, if its own class adds none


class StepFacts(Struct, frozen=True, omit_defaults=True):
    """What was measured beside the profiler in one step."""

    batch: BatchSize | None = None
    host: HostLoad | None = None


class WorkerLane(Struct, frozen=True):
    loader: int
    worker: int
    spans: tuple[tuple[str, int, int], ...]  # name, start and end in ns since the Unix epoch


class ThreadCall(Struct, frozen=True, array_like=True):
    """A module's call on a thread that torch.profiler does not record."""

    module: str
    system_thread: int
    python_thread: int  # a trace names an unknown thread by one of the two
    start_ns: int  # since the Unix epoch
    end_ns: int
    first_node: int  # the sequence numbers of the backward nodes that it made: from this one,
    end_node: int  # and up to this one


class ModuleState(Struct, frozen=True, array_like=True):
    """What one module holds on one device, without its children."""

    module: str
    device: int
    parameter_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


class ModelState(Struct, frozen=True):
    """This rank's, when the window ended."""

    modules: tuple[ModuleState, ...]
    has_optimizer: bool
    gradients_estimated: bool


class Metadata(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    run: Run = Run()
    step_weights: tuple[float, ...]  # one for each step that ran to its end
    step_facts: tuple[StepFacts, ...] = ()
    modules: tuple[ModuleInfo, ...] = ()  # parents before children
    input_elements: tuple[
        tuple[str, float], ...
    ] = ()  # by module: of the tensors that its mean call was given
    workers: tuple[WorkerLane, ...] = ()
    # How long into the first step the GPU still ran earlier steps' work.
    gpu_lag_ms: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    thread_calls: tuple[ThreadCall, ...] = ()
    # The sequence number of each backward node that uses a parameter of a module that was never called.
    parameter_uses: tuple[tuple[int, str], ...] = ()
    compiled: CompiledCode | None = None
    recompiles: Recompiles | None = None
    state: ModelState | None = None  # with `profile_memory`
    peak_memory_bytes: int | None = None


class _Versioned(Struct):
    version: int


def encode(metadata: Metadata) -> str:
    return msgspec.json.encode(_map_text(msgspec.to_builtins(metadata), escape)).decode()


def decode(raw: msgspec.Raw) -> Metadata:
    check_version("trace format", msgspec.json.decode(raw, type=_Versioned).version, VERSION)
    return msgspec.convert(_map_text(msgspec.json.decode(raw), unquote), Metadata)


def check_version(what: str, found: int, supported: int) -> None:
    if found > supported:
        raise InputError(
            f"its {what} version {found} is newer than this release reads ({supported}); upgrade lt-modprof"
        )


def _map_text(value: object, convert: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, list | tuple):
        return [_map_text(item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _map_text(item, convert) for key, item in value.items()}
    return value
