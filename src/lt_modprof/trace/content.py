"""From a file as people bring it to JSON in UTF-8."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

from lt_modprof.errors import InputError
from lt_modprof.storage import filesystem
from lt_modprof.trace.compression import DAMAGE, GzipFile

DEFAULT_MAX_BYTES = 4 << 30
Content = bytes | bytearray
REPAIR_REACH = 1 << 14  # bytes, with room for the longest text that `_USERS_TEXT` mends

_CHUNK = 1 << 17  # it stays in the processor's cache until it is decoded
_KEPT_WHILE_UNSURE = 256 << 20
_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)
_BARE_WORD = re.compile(rb"(?<=[:\[,]) *(?:N/A|-?nan|-?inf|NaN|-?Infinity)(?= *[,}\]])")
_ESCAPE = re.compile(rb'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_TO_A_BARE_QUOTE = rb'[^"\\]*(?:\\.[^"\\]*)*"'
_NEXT_KEY = rb' *, *"[^"]*":'
_NEXT_KEY_OR_END = rb"(?:%b| *})" % _NEXT_KEY
# Kineto writes users' text unescaped. Each row has what precedes such a text, what shows that its first
# quote is its true end, and what follows it. The last row is for any other value, and the least sure.
_USERS_TEXT = tuple(
    re.compile(rb'(%b: *")(%b(?!%b).{0,10000}?)("(?=%b))' % (before, _TO_A_BARE_QUOTE, is_sound, after))
    for before, is_sound, after in (
        (rb'"ph": *"X", *"cat": *"\w*", *"name"', rb' *, *"\w+":', rb', *"pid":'),
        (rb'"traceName"', rb' *, *"\w+":', rb" *} *$"),
        (rb'"[\w ]+"', _NEXT_KEY_OR_END, _NEXT_KEY_OR_END),
    )
)
_BARE_QUOTE = re.compile(rb'(\\.)|"')


class TraceSource:
    """A path, or a seekable file that the caller keeps open. It can be read more than once."""

    def __init__(self, path_or_file: str | IO[bytes], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._path_or_file = path_or_file
        self._max_bytes = max_bytes

    def read(self) -> Content:
        content = bytearray()
        for chunk in self.chunks():
            content += chunk
        return content

    def chunks(self, scale: int = 1) -> Iterator[bytes]:
        """Of `scale` times the usual size."""
        is_blank = True
        try:
            with self._open() as file:
                for chunk in _as_utf8(_unpack(file, scale * _CHUNK, self._max_bytes)):
                    is_blank = is_blank and not chunk.strip()
                    yield chunk
        except EOFError:
            raise InputError("it is cut off: the gzip stream ends early") from None
        except DAMAGE as error:
            raise InputError(f"its gzip data is damaged ({error})") from None
        except OSError as error:
            reason = "no such file or folder" if isinstance(error, FileNotFoundError) else error.strerror
            raise InputError(f"cannot be read: {reason or error}") from None
        if is_blank:
            raise InputError("it is empty")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if isinstance(self._path_or_file, str):
            with filesystem.open_file(self._path_or_file) as file:
                if file.seekable():
                    yield file
                    return
                # A pipe gives its bytes only once.
                self._path_or_file = io.BytesIO(file.read(self._max_bytes + 1))
        yield self._path_or_file


def repair(content: Content) -> bytes:
    """Mend what Kineto writes: bad UTF-8, raw control characters, bare words, backslashes, quotes."""
    mended = content.decode("utf-8", "replace").encode().translate(_CONTROL_TO_SPACE)
    mended = _ESCAPE.sub(lambda match: match[1] or b"/", _BARE_WORD.sub(b"null", mended))
    for pattern in _USERS_TEXT:
        mended = pattern.sub(lambda match: match[1] + _escape_quotes(match[2]) + match[3], mended)
    return mended


def repairs_apart(content: Content, cut: int) -> bool:
    """Whether what precedes a cut is mended in the same way without what follows it."""
    start = max(cut - REPAIR_REACH, 0)
    return repair(content[start : cut + REPAIR_REACH]).startswith(repair(content[start:cut]))


def _escape_quotes(text: bytes) -> bytes:
    return _BARE_QUOTE.sub(lambda match: match[1] or b'\\"', text)


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    encoding = json.detect_encoding(first[:4])
    if encoding in ("utf-8", "utf-8-sig"):
        return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))


def _unpack(file: IO[bytes], chunk_size: int, max_bytes: int) -> Iterator[bytes]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if not packed:
        _check_size(size, max_bytes)
        while chunk := file.read(min(chunk_size, size)):
            size -= len(chunk)
            yield chunk
        return
    # Only unpacking tells the size. Past a point, count without keeping: a bomb must not fill the memory.
    given = size = 0
    with GzipFile(mode="rb", fileobj=file) as stream:
        while chunk := stream.read(chunk_size):
            size += len(chunk)
            _check_size(size, max_bytes)
            if size <= _KEPT_WHILE_UNSURE:
                given = size
                yield chunk
        if size > given:
            stream.seek(given)
            while chunk := stream.read(chunk_size):
                yield chunk


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(
            f"it unpacks to more than the limit of {max_bytes:,} bytes; raise it with --max-size or max_bytes"
        )
