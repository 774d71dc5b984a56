"""A trace that is read in order to be written out again for the stock profiler tab."""

from collections.abc import Iterator
from typing import IO

from lt_modprof.analysis.attribution.attribute import attribute
from lt_modprof.analysis.profile_reader import reading
from lt_modprof.collector import without_gc
from lt_modprof.errors import InputError
from lt_modprof.export.outline import Outline
from lt_modprof.export.stock_events import write_plain, write_trace
from lt_modprof.trace.content import DEFAULT_MAX_BYTES, TraceSource
from lt_modprof.trace.document import Piece
from lt_modprof.trace.pieces import TraceFile
from lt_modprof.trace.reader import Trace, read_trace


class OpenTrace:
    """A trace that can be summarised, and written out again. Writing reads its source a second time."""

    def __init__(self, source: TraceSource) -> None:
        self._file = TraceFile(source)
        trace, self._outline = self._file.read(_read_with_outline)
        self.attribution = attribute(trace)

    @classmethod
    def read(cls, path: str, max_bytes: int = DEFAULT_MAX_BYTES) -> "OpenTrace":
        with reading(path):
            return cls(TraceSource(path, max_bytes))

    def write_for_tensorboard(self, file: IO[bytes]) -> None:
        with without_gc():
            write_trace(file, self._file, self._outline, self.attribution)

    def write_plain(self, file: IO[bytes]) -> None:
        """Without the events that we added for that tab, which other tools count twice."""
        with without_gc():
            write_plain(file, self._file, self._outline)


def _read_with_outline(pieces: Iterator[Piece]) -> tuple[Trace, Outline]:
    outline = Outline()

    def outlined(piece: Piece) -> Piece:
        if piece.events is None:
            raise InputError("it is a saved profile, and this needs a trace")
        outline.add(piece.events)
        return piece

    return read_trace(map(outlined, pieces)), outline
