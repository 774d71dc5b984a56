"""How the launcher and the job talk: its settings go down in a variable, and notes come back in a file."""

import json
import os
import sys
from contextlib import suppress
from typing import Any, Literal, NamedTuple

VARIABLE = "LT_MODPROF_RUN"  # boot/sitecustomize.py reads it too


class Note(NamedTuple):
    kind: Literal["started", "summary", "reason", "elsewhere"]  # the last two: why there is no summary here
    text: str  # with `rank`, the run's id as far as that rank knows it
    dirpath: str = ""
    rank: int | None = None  # for "started" and "elsewhere"


def encode_settings(arguments: dict[str, Any], folder: str, notes: str) -> str:
    """`arguments` are the callback's. `folder` is where a plain loop's files go if they name none."""
    return json.dumps({"arguments": arguments, "folder": folder, "notes": notes})


def settings() -> dict[str, Any]:
    return dict(json.loads(os.environ[VARIABLE]))


def add(notes: str, note: Note) -> None:
    """On another host, or once the launcher has gone, a summary goes straight to standard error."""
    try:
        with open(os.open(notes, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(json.dumps(note._asdict()).encode() + b"\n")
    except OSError:
        if note.kind == "summary":
            with suppress(OSError, ValueError):
                print(note.text, file=sys.stderr)


def read(notes: str) -> list[Note]:
    with open(notes, "rb") as file:
        return [Note(**json.loads(line)) for line in file if line.endswith(b"\n")]
