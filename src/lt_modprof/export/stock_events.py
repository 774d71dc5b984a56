"""Makes a trace that torch-tb-profiler understands, by splicing events in (docs/formats.md).

That plugin stopped in 2023. It knows launches, data loading and modules only under their old names,
so each gets a marked copy; the originals stay for other tools, and our reader skips the copies.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import msgspec
from msgspec import Raw

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.errors import InputError
from lt_modprof.export.outline import ADDED, Label, Outline
from lt_modprof.export.stock_modules import Box, module_boxes
from lt_modprof.profiles.schema import Phase
from lt_modprof.trace import names
from lt_modprof.trace.compression import GzipFile
from lt_modprof.trace.content import Content
from lt_modprof.trace.document import ADDED_MARK, is_bare_array
from lt_modprof.trace.names import Kind
from lt_modprof.trace.pieces import TraceFile
from lt_modprof.trace.reader import Span

_FETCH_NAME = "enumerate(DataLoader)#_DataLoaderIter.__next__"
_FIRST_ADDED_ID = 1 << 40  # far above any id of torch's, and exact in JavaScript
_FIRST_WORKER_PID = 1 << 30
_GZIP_LEVEL = 1
_EVENTS_AT_ONCE = 200  # more would save no time, and each holds on to its piece of the text
_Json = dict[str, Any]


def write_trace(file: IO[bytes], source: TraceFile, outline: Outline, attribution: Attribution) -> None:
    header = _split(source.last_text)[0]
    header.pop("Framework", None)  # with it, the plugin ignores module events
    # Additions go first: of two events that cover the same time, the plugin nests the later inside.
    added = map(msgspec.json.encode, _additions(outline, attribution))
    _write_events(file, header, chain(added, _kept(_originals(source, outline), attribution)))


def write_plain(file: IO[bytes], source: TraceFile, outline: Outline) -> None:
    events = (raw for label, raw in _originals(source, outline) if label is not ADDED)
    _write_events(file, _split(source.last_text)[0], events)


def _originals(source: TraceFile, outline: Outline) -> Iterator[tuple[Label, Raw]]:
    events = chain.from_iterable(_split(text)[1] for text in source.texts())
    try:
        yield from zip(outline.labels, events, strict=True)
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(f"the trace has changed since it was read ({error})") from None


def _split(content: Content) -> tuple[dict[str, Raw], list[Raw]]:
    """A piece's other keys, and its events."""
    if not content.isascii():  # a stray byte in a field we never read would still stop other tools
        content = content.decode(errors="replace").encode()
    header = {"traceEvents": Raw(content)} if is_bare_array(content) else _decode(content, dict[str, Raw])
    return header, _decode(header.pop("traceEvents"), list[Raw])


def _write_events(file: IO[bytes], header: dict[str, Raw], events: Iterator[Any]) -> None:
    with GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed:
        # HolisticTraceAnalysis looks for the rank line by line, with a space after the colon.
        lines = (
            msgspec.json.format(msgspec.json.encode({key: value}), indent=0)[1:-1]
            for key, value in header.items()
        )
        packed.write(b"{\n" + b"".join(line + b",\n" for line in lines) + b'"traceEvents": [\n')
        separator = b""
        while some := list(islice(events, _EVENTS_AT_ONCE)):
            packed.write(separator + b",\n".join(some))
            separator = b",\n"
        packed.write(b"\n]}\n")


def _decode(content: Content | Raw, shape: Any) -> Any:
    return msgspec.json.decode(content, type=shape)


def _kept(originals: Iterable[tuple[Label, Raw]], attribution: Attribution) -> Iterator[Any]:
    trace, steps = attribution.trace, attribution.steps
    unfinished = {step.position for step in trace.steps if step.start >= steps.bounds[-1][1]}
    if steps.skipped:  # reading the file again must find the same steps, and leave out the same
        unfinished.clear()
    for position, (event, raw) in enumerate(originals):
        if event is ADDED:
            continue
        name = event.name or ""
        changes: _Json = {}
        if event.name is None or (event.ph == "X" and event.cat is None):
            changes = {"name": name, "cat": event.cat or ""}
        elif event.cat == "cpu_op":
            if name.startswith(names.OUR_PREFIX):  # recorded as operators only because that is cheaper
                changes = {"cat": "user_annotation"}
        elif event.cat == "gpu_user_annotation":
            if name.startswith(names.STEP_PREFIX):  # the plugin would count it as one more step
                changes = {"name": name.replace(names.STEP_PREFIX, "GPU step ")}
        elif event.cat == "python_function":
            if "RecordFunctionFast" in name:  # it straddles our range, which Perfetto would then drop
                continue
            if name.startswith(names.TORCH_MODULE_PREFIX):  # ours replace torch's in the Module view
                changes = {"args": {**_decode(raw, _Json).get("args", {}), "Python module id": None}}
        elif position in unfinished:
            continue
        yield msgspec.json.encode(_decode(raw, _Json) | changes) if changes else raw


def _additions(outline: Outline, attribution: Attribution) -> Iterator[_Json]:
    def copy(span: Span, category: str, name: str, **args: object) -> _Json:
        return _event(Box.of(outline, span), category, name, args)

    boxes = module_boxes(outline, attribution)
    ids: dict[tuple[str, Phase], int] = {}
    for box in boxes:
        ids.setdefault((box.module, box.phase), _FIRST_ADDED_ID + len(ids))
    infos = attribution.owners.modules
    for box in boxes:
        parent = infos[box.module].parent
        while parent is not None and (parent, box.phase) not in ids:
            parent = infos[parent].parent
        # One id for all calls of a module, so that the plugin lists it once.
        own_id = ids[box.module, box.phase]
        parent_id = None if parent is None else ids[parent, box.phase]
        title = box.module or infos[box.module].type
        if box.phase != "forward":
            title += f" [{box.phase}]"
        args = {"Python id": own_id, "Python parent id": parent_id, "Python module id": own_id}
        yield _event(box, "python_function", names.TORCH_MODULE_PREFIX + title, args)

    for span in attribution.of_kind(Kind.FETCH):
        is_outermost = span.parent is None or span.parent.kind is not Kind.FETCH
        needs_copy = outline.labels[span.position].cat == "user_annotation" or span.name == names.FETCH_RANGE
        if is_outermost and needs_copy:
            yield copy(span, "cpu_op", _FETCH_NAME)

    launches = dict.fromkeys(event.parent for event in attribution.launched if event.parent)
    for launch in launches:
        if outline.labels[launch.position].cat == "Runtime":
            continue
        # The plugin joins a launch to its operator by this id, which some traces get wrong.
        operator = launch.parent
        while operator is not None and operator.kind is Kind.RUNTIME:
            operator = operator.parent
        external_id = operator.external_id if operator and _is_listed(outline, operator) else None
        if not external_id:
            external_id = 2 * _FIRST_ADDED_ID + launch.position
            yield copy(launch, "cpu_op", launch.name, **{"External id": external_id})
        yield copy(
            launch,
            "Runtime",
            launch.name,
            correlation=launch.correlation,
            **{"External id": external_id},
        )

    yield from _worker_lanes(attribution)


def _is_listed(outline: Outline, span: Span) -> bool:
    return outline.labels[span.position].cat == "cpu_op" and span.kind >= Kind.NODE


def _event(box: Box, category: str, name: str, args: _Json) -> _Json:
    place = {"pid": box.pid, "tid": box.tid, "ts": box.start, "dur": box.end - box.start}
    return {"ph": "X", "cat": category, "name": name, **place, "args": {**args, ADDED_MARK: True}}


def _worker_lanes(attribution: Attribution) -> Iterator[_Json]:
    metadata, base_ns = attribution.trace.metadata, attribution.trace.base_ns
    for lane in metadata.workers if metadata else ():
        pid, tid = _FIRST_WORKER_PID + lane.loader, lane.worker + 1
        for kind, title in (
            ("process", f"DataLoader {lane.loader} workers"),
            ("thread", f"worker {lane.worker}"),
        ):
            yield {
                "ph": "M",
                "name": f"{kind}_name",
                "pid": pid,
                "tid": tid,
                "args": {"name": title, ADDED_MARK: True},
            }
        for name, start, end in lane.spans:
            box = Box(pid, tid, (start - base_ns) / 1000, (end - base_ns) / 1000)
            yield _event(box, "dataloader_worker", name, {})
