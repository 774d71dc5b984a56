"""Typed decoding of a trace or a saved profile. Fields we have no use for are skipped unread."""

import gzip
import re
import zlib
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import asdict

from lt_modprof.errors import InputError, NotATrace
from lt_modprof.profiles.merging import without_details
from lt_modprof.profiles.schema import SCHEMA_VERSION, ProfileData
from lt_modprof.profiles.upgrade import upgrade
from lt_modprof.storage import filesystem
from lt_modprof.trace.content import Content, repair
from lt_modprof.trace.metadata import check_version

ADDED_MARK = "modprof added"
_KINETO_SCHEMA_VERSION = 1
_Microseconds = Annotated[float, Meta(ge=-1e20, le=1e20)]
# Older traces count whole microseconds since 1970. As integers, these stay exact.
_Stamp = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | _Microseconds
_EventT = TypeVar("_EventT")


class Args(Struct, gc=False, frozen=True):
    correlation: int | None = None
    sequence: int | None = field(name="Sequence number", default=None)
    forward_thread: int | None = field(name="Fwd thread id", default=None)
    external_id: int | None = field(name="External id", default=None)
    dims: Raw = field(name="Input Dims", default=Raw())
    types: Raw = field(name="Input type", default=Raw())
    strides: Raw = field(name="Input Strides", default=Raw())
    concrete_inputs: Raw = field(name="Concrete Inputs", default=Raw())
    size: int | None = field(name="Bytes", default=None)
    address: int | None = field(name="Addr", default=None)
    total_allocated: int | None = field(name="Total Allocated", default=None)
    device_type: int | None = field(name="Device Type", default=None)
    device_index: int | None = field(name="Device Id", default=None)
    copy_kind: object = field(name="kind", default=None)  # of a call on ROCm. Others put anything there
    added: bool = field(name=ADDED_MARK, default=False)


class Event(Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: _Stamp | None = None
    dur: _Microseconds | None = None
    id: int | str | None = None
    args: Args | None = None


class _Gpu(Struct):
    name: str | None = None


class _Distributed(Struct):
    rank: Annotated[int, Meta(ge=0)] = 0
    world_size: Annotated[int, Meta(ge=0, le=1 << 20)] = 1


class Document(Struct, Generic[_EventT]):
    events: list[_EventT] | None = field(name="traceEvents", default=None)
    kineto_version: int = field(name="schemaVersion", default=1)
    base_ns: int = field(name="baseTimeNanoseconds", default=0)
    gpus: list[_Gpu] | None = field(name="deviceProperties", default=None)
    distributed: _Distributed | None = field(name="distributedInfo", default=None)
    with_stack: int = 0
    record_shapes: int = 0
    profile_memory: int = 0
    modprof: Raw = Raw()
    schema_version: int | None = None  # only saved profiles have it


class _ExactTime(Struct, gc=False):
    ts: Decimal | None = None


class Piece(NamedTuple):
    """Some of a file's events. Only its last piece has the other keys."""

    document: Document[Event]
    text: Content  # what it was decoded from, which may have needed mending

    @property
    def events(self) -> list[Event] | None:
        return self.document.events


class CutOff(InputError):
    """JSON that ends early."""


class Malformed(InputError):
    """Invalid JSON."""


def decode(content: Content) -> Piece:
    try:
        return decode_unmended(content)
    except (CutOff, Malformed):
        return decode_unmended(repair(content))


def decode_unmended(content: Content) -> Piece:
    try:
        document = _decode_as(content, Event)
    except RecursionError:
        raise InputError("it is not a trace: its JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise NotATrace(f"it is not a torch.profiler trace ({error})") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "truncated" in str(error):
            raise CutOff("it is cut off: the JSON ends early") from None
        raise Malformed(f"it is not a trace or a saved profile ({error})") from None
    check_version("schema", document.kineto_version, _KINETO_SCHEMA_VERSION)
    if document.events is None and document.schema_version is None:
        raise NotATrace("it is not a trace or a saved profile: it has no traceEvents")
    return Piece(document, content)


def exact_times(content: Content) -> list[Decimal | None]:
    """Each event's `ts`, for traces whose stamps have more digits than a float holds."""
    return [event.ts for event in _decode_as(content, _ExactTime).events or ()]


def _decode_as(content: Content, event: type[_EventT]) -> Document[_EventT]:
    if is_bare_array(content):
        return Document(events=msgspec.json.decode(content, type=list[event], strict=False))  # type: ignore[valid-type]
    return msgspec.json.decode(content, type=Document[event], strict=False)  # type: ignore[valid-type]


def is_bare_array(content: Content) -> bool:
    return re.match(rb"\s*\[", content) is not None


class _UnreadDetails(ProfileData, frozen=True, kw_only=True):
    operators: Raw = Raw()  # type: ignore[assignment]
    range_gaps: Raw = Raw()  # type: ignore[assignment]
    stacks: Raw = Raw()  # type: ignore[assignment]


def decode_profile(content: Content, version: int = SCHEMA_VERSION, with_details: bool = True) -> ProfileData:
    """Without operators and stacks it takes a fraction of the time."""
    check_version("schema", version, SCHEMA_VERSION)
    try:
        if with_details:
            profile = msgspec.json.decode(content, type=ProfileData)
        else:
            profile = ProfileData(
                **asdict(without_details(msgspec.json.decode(content, type=_UnreadDetails)))
            )
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"it is a damaged profile ({error})") from None
    damage = _inconsistency(profile)
    if damage:
        raise InputError(f"it is a damaged profile ({damage})")
    return upgrade(profile)


def _inconsistency(profile: ProfileData) -> str | None:
    if profile.steps < 1 or len(profile.step_rows) != profile.steps:
        return "its step rows do not match its step count"
    if (profile.device == "cuda") != (profile.totals.cuda is not None):
        return "its totals do not match its device"
    seen: set[str | None] = {None}
    for row in profile.modules:
        if row.parent not in seen or row.name in seen:
            return f"module {row.name!r} is listed twice or before its parent"
        if not len(row.forward_by_step_ms) == len(row.backward_by_step_ms) == profile.steps:
            return f"module {row.name!r} has no time for some steps"
        if (profile.device == "cuda") != (row.cuda is not None):
            return f"module {row.name!r} does not match its device"
        seen.add(row.name)
    if any(not -1 <= frame.parent < index for index, frame in enumerate(profile.stacks)):
        return "a stack frame comes before its parent"
    return None


def encode_profile(profile: ProfileData, compressed: bool) -> bytes:
    content = msgspec.json.encode(profile)
    return gzip.compress(content, compresslevel=3, mtime=0) if compressed else content


def save_profile(profile: ProfileData, path: str) -> None:
    with filesystem.write_whole(path) as file:
        file.write(encode_profile(profile, path.endswith(".gz")))


def logged_step(path: str) -> int | None:
    """Of a saved profile, from its first bytes."""
    with suppress(OSError, InputError, zlib.error), filesystem.open_file(path) as file:
        start = file.read(4096)
        if start.startswith(b"\x1f\x8b"):
            start = zlib.decompressobj(wbits=31).decompress(start, 128)
        if match := re.search(rb'"logged_step": *(\d{1,18})\b', start[:128]):
            return int(match[1])
    return None
