"""Decodes a trace a few hundred events at a time, so that its text and its events are never held whole.

The text is cut where one event seems to end and the next to begin. Decoding proves each cut: one inside a
name or a nested object leaves invalid JSON. The last piece is the document less the events before it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from lt_modprof.errors import InputError
from lt_modprof.trace.content import REPAIR_REACH, Content, TraceSource, repair, repairs_apart
from lt_modprof.trace.document import CutOff, Malformed, Piece, decode, decode_unmended

_EVENTS_KEY = b'"traceEvents"'
_EVENTS_BEGIN = re.compile(rb"%b\s*:\s*\[" % _EVENTS_KEY)
_BARE_ARRAY = re.compile(rb"\s*\[")
_BETWEEN_EVENTS = re.compile(rb'(?<=\})\s*,\s*(?=\{\s*"(?:ph|cat|name|pid|tid|ts|dur|id|args)")')
_TRIES = 8  # cuts that may fail one after another
_MENDED_SCALE = 8  # larger pieces, since the text around each cut is mended three times
_T = TypeVar("_T")


class _NeedsMending(Exception):
    """The JSON is invalid wherever it is cut. Only then may we mend it, since that can change sound names."""


class _CannotCut(Exception):
    pass


class TraceFile:
    """A trace, or a saved profile. That has no events, and so is one piece."""

    def __init__(self, source: TraceSource) -> None:
        self._source = source
        self._mends = False
        self._is_whole = False
        self._places: list[tuple[int, int]] = []  # in the file's text, of all pieces but the last
        self.last_text: Content = b""

    def read(self, consume: Callable[[Iterator[Piece]], _T]) -> _T:
        """`consume` starts again if the text turns out to need mending, and again if that does not help.

        It then gets the file as one piece, so that an error names its place in the file.
        """
        with suppress(_CannotCut):
            with suppress(_NeedsMending):
                return consume(self._pieces())
            self._mends = True
            with suppress(_NeedsMending):
                return consume(self._pieces())
        self._is_whole = True
        return consume(self._pieces())

    def texts(self) -> Iterator[Content]:
        """After `read`: the pieces' JSON once more."""
        chunks, text, offset = self._source.chunks(), bytearray(), 0
        for start, end in self._places:
            while offset + len(text) < end and (chunk := next(chunks, None)) is not None:
                text += chunk
            yield self._mended(_as_array(text, start - offset, end - offset))
            del text[: end - offset]
            offset = end
        yield self.last_text

    def _pieces(self) -> Iterator[Piece]:
        self._places = []
        if self._is_whole:
            last = decode(self._source.read())
        else:
            chunks, text = self._source.chunks(_MENDED_SCALE if self._mends else 1), bytearray()
            head = self._take_head(chunks, text)
            yield from self._take_events(chunks, head, text)
            last = self._decode_rest(head, text)
        self.last_text = last.text
        yield last

    def _take_head(self, chunks: Iterator[bytes], text: bytearray) -> bytes:
        """Reads into `text`, and takes out of it all that precedes the first event."""
        for chunk in chunks:
            searched = max(len(text) - REPAIR_REACH, 0)
            text += chunk
            if begin := _BARE_ARRAY.match(text) or _EVENTS_BEGIN.search(text, searched):
                head = bytes(text[: begin.end()])
                del text[: begin.end()]
                with suppress(InputError):  # the key may be one of a nested object
                    if self._decode(head + (b"]" if begin.re is _BARE_ARRAY else b"]}")).events == []:
                        return head
                self._check_start(head)
                raise _CannotCut
        return b""

    def _take_events(self, chunks: Iterator[bytes], head: bytes, text: bytearray) -> Iterator[Piece]:
        """Reads the rest into `text`, and takes out of it all but the last few events and what follows."""
        offset, failures, searched = len(head), 0, 0
        for chunk in chunks:
            text += chunk
            until = max(len(text) - REPAIR_REACH, 0)
            cut = _BETWEEN_EVENTS.search(text, max(until - REPAIR_REACH, searched), until)
            if cut is None:
                continue
            if piece := self._piece_before(cut.start(), text):
                self._places.append((offset, offset + cut.start()))
                del text[: cut.end()]
                offset += cut.end()
                failures = searched = 0
                yield piece
            else:
                self._check_start(head + text[: cut.end()])
                failures, searched = failures + 1, cut.end()
                if failures == _TRIES:
                    raise _CannotCut

    def _piece_before(self, cut: int, text: bytearray) -> Piece | None:
        if not self._mends or repairs_apart(text, cut):
            with suppress(InputError):
                return self._decode(_as_array(text, 0, cut))
        return None

    def _decode_rest(self, head: bytes, text: bytearray) -> Piece:
        if not self._places:
            text[:0] = head
            return decode(text)
        try:
            if _EVENTS_KEY not in text:  # of two equal keys, only the later counts
                return self._decode(head + text)
        except (CutOff, Malformed) as error:
            if self._mends and isinstance(error, CutOff):  # the commonest damage, and it names no place
                raise
            raise _NeedsMending from None
        except InputError:
            pass
        raise _CannotCut

    def _check_start(self, start: Content) -> None:
        """Sound JSON that stops early is only cut off."""
        if not self._mends:
            try:
                decode_unmended(start)
            except InputError as error:
                if isinstance(error, Malformed):
                    raise _NeedsMending from None

    def _decode(self, text: Content) -> Piece:
        return decode_unmended(self._mended(text))

    def _mended(self, text: Content) -> Content:
        return repair(text) if self._mends else text


def _as_array(text: bytearray, start: int, end: int) -> bytes:
    with memoryview(text)[start:end] as events:  # a slice would be one more copy of the whole trace
        return b"".join((b"[", events, b"]"))
