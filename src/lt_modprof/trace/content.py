"""From a file as people bring it to JSON in UTF-8."""

import codecs
import io
import json
import re
from typing import IO

from lt_modprof.errors import InputError
from lt_modprof.trace import storage
from lt_modprof.trace.compression import DAMAGE, GzipFile

DEFAULT_MAX_BYTES = 4 << 30
Content = bytes | bytearray

_CHUNK = 1 << 20
_KEPT_WHILE_UNSURE = 512 << 20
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


def read(source: str | bytes, max_bytes: int = DEFAULT_MAX_BYTES) -> Content:
    """From a path, or from a file's bytes."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else storage.open_file(source) as file:
            content = _unpack(file if file.seekable() else io.BytesIO(file.read(max_bytes + 1)), max_bytes)
    except EOFError:
        raise InputError("it is cut off: the gzip stream ends early") from None
    except DAMAGE as error:
        raise InputError(f"its gzip data is damaged ({error})") from None
    except OSError as error:
        reason = "no such file or folder" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"cannot be read: {reason or error}") from None
    encoding = json.detect_encoding(bytes(content[:4]))
    if encoding == "utf-8-sig":
        content = content[len(codecs.BOM_UTF8) :]
    elif encoding != "utf-8":
        content = content.decode(encoding, "replace").encode()
    if not content or content.isspace():
        raise InputError("it is empty")
    return content


def repair(content: Content) -> bytes:
    """Mend what Kineto writes: bad UTF-8, raw control characters, bare words, backslashes, quotes."""
    mended = content.decode("utf-8", "replace").encode().translate(_CONTROL_TO_SPACE)
    mended = _ESCAPE.sub(lambda match: match[1] or b"/", _BARE_WORD.sub(b"null", mended))
    for pattern in _USERS_TEXT:
        mended = pattern.sub(lambda match: match[1] + _escape_quotes(match[2]) + match[3], mended)
    return mended


def _escape_quotes(text: bytes) -> bytes:
    return _BARE_QUOTE.sub(lambda match: match[1] or b'\\"', text)


def _unpack(file: IO[bytes], max_bytes: int) -> Content:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if not packed:
        _check_size(size, max_bytes)
        return file.read(size)
    # Only unpacking tells the size. Past a point, count without keeping: a bomb must not fill the memory.
    content = bytearray()
    size = 0
    with GzipFile(mode="rb", fileobj=file) as stream:
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            _check_size(size, max_bytes)
            if size <= _KEPT_WHILE_UNSURE:
                content += chunk
        if size > len(content):
            stream.seek(len(content))
            while chunk := stream.read(_CHUNK):
                content += chunk
    return content


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(
            f"it unpacks to more than the limit of {max_bytes:,} bytes; raise it with --max-size or max_bytes"
        )
