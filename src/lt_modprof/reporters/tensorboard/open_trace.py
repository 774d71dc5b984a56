"""A trace that is read in order to be written out again for the stock profiler tab."""

from dataclasses import dataclass
from typing import IO

from lt_modprof.analysis.attribution import Attribution, attribute
from lt_modprof.analysis.summary import without_gc
from lt_modprof.errors import InputError
from lt_modprof.profile_reader import reading
from lt_modprof.reporters.tensorboard.stock_events import split_trace, write_events, write_trace
from lt_modprof.trace import content, document
from lt_modprof.trace.content import DEFAULT_MAX_BYTES, Content
from lt_modprof.trace.document import Document, Event
from lt_modprof.trace.reader import read_trace


@dataclass
class OpenTrace:
    """A trace with everything needed both to summarise it and to write it out again."""

    content: Content
    document: Document[Event]
    attribution: Attribution

    @classmethod
    def read(cls, path: str, max_bytes: int = DEFAULT_MAX_BYTES) -> "OpenTrace":
        with reading(path):
            return cls._of(content.read(path, max_bytes))

    @classmethod
    def from_bytes(cls, file_content: bytes) -> "OpenTrace":
        with without_gc():
            return cls._of(content.read(file_content))

    @classmethod
    def _of(cls, json: Content) -> "OpenTrace":
        decoded, text = document.decode(json)
        if decoded.events is None:
            raise InputError("it is a saved profile, and this needs a trace")
        return cls(text, decoded, attribute(read_trace(decoded, text)))

    def write_for_tensorboard(self, file: IO[bytes]) -> None:
        with without_gc():
            write_trace(file, self.content, self.document, self.attribution)

    def write_plain(self, file: IO[bytes]) -> None:
        """Without the events that we added for that tab, which other tools count twice."""
        with without_gc():
            header, originals = split_trace(self.content)
            events = zip(self.document.events or [], originals, strict=True)
            write_events(
                file, header, [raw for event, raw in events if not (event.args and event.args.added)]
            )
