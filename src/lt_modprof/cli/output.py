"""Where the command line's result goes. It never replaces what was read."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from lt_modprof.errors import InputError
from lt_modprof.reporters.sections.values import printable
from lt_modprof.storage import filesystem, layout

FINE, REGRESSION, FAILURE = 0, 1, 2  # the exit status
STANDARD_OUTPUT = "-"
JsonResult = Literal["profile", "modules", "diff", "history"]


def check_file(target: str | None, sources: Iterable[str], result: JsonResult | None) -> None:
    """Before the work is done. `result` is what will be written, if that is JSON."""
    if target is None or target == STANDARD_OUTPUT:
        return
    if target.endswith(("/", os.sep)) or filesystem.is_folder(target):
        raise InputError(f"cannot write {target}: it is a folder; name a file in it")
    refuse_to_replace(target, sources, result)


def refuse_to_replace(target: str, sources: Iterable[str], result: JsonResult | None = None) -> None:
    if not filesystem.is_file(target):  # there is nothing to lose, and listing a remote folder is slow
        return
    place = filesystem.canonical(target)
    for source in sources:
        files = _recorded_files(source) if filesystem.is_folder(source) else [source]
        is_read = place in map(filesystem.canonical, files) and not filesystem.is_stream(place)
        if is_read and (len(files) == 1 or not result or _earlier_result(target) != result):
            raise InputError(f"{target}: it is read, and the result would replace it; choose another with -o")


def as_json(data: object) -> str:
    text = msgspec.json.format(msgspec.json.encode(data)).decode()
    # A terminal would obey these control characters.
    return re.sub(r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def tell(notes: Iterable[str]) -> None:
    """On standard error, for a format that has no place for them."""
    with suppress(OSError, AttributeError):  # it may be closed
        sys.stderr.writelines(f"lt-modprof: {printable(note)}\n" for note in notes)


def write(output: str, target: str | None) -> None:
    content = (output if output.endswith("\n") else f"{output}\n").encode(errors="backslashreplace")
    if target not in (None, STANDARD_OUTPUT):
        with filesystem.write_whole(str(target)) as file:
            file.write(content)
        return
    if sys.stdout is None:
        raise InputError("cannot write standard output: it is closed")
    try:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    except OSError as error:  # keep the flush at exit from failing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` has what it wanted
            raise


def _recorded_files(folder: str) -> list[str]:
    recordings = [each for window in layout.find_windows(folder) for each in window.recordings]
    return [path for each in recordings for path in (each.trace, each.profile) if path]


def _earlier_result(path: str) -> JsonResult | None:
    """In a folder of another tool's traces, any JSON file counts as a recording, our own output too."""
    if not path.endswith(".json") or path.endswith(".modprof.json"):
        return None
    with filesystem.open_file(path) as file:
        start = file.read(128)
    if b'"schema_version"' in start[:32] and b'"runs"' in start:
        return "history"
    if b'"schema_version"' in start[:32]:
        return "diff" if b'"verdict"' in start else "profile"
    return "modules" if b'"device"' in start[:32] else None
