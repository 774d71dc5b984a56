"""The arguments that several commands take."""

import argparse
import os
import re
from typing import get_args

from lt_modprof.profiles.schema import Stage
from lt_modprof.trace.content import DEFAULT_MAX_BYTES

PATH_HELP = "a trace, a saved profile, or a folder (its newest window, ranks merged)"
JOB_HELP = "the job's dirpath, or a folder above it"
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=path, metavar="OUT", help="a file, or a folder for a format of traces"
    )
    parser.add_argument("--stage", choices=get_args(Stage), help="of a folder's windows (train)")
    parser.add_argument("--top", type=_positive, default=10, metavar="K", help="rows in text tables (10)")
    parser.add_argument(
        "--max-size",
        type=_size,
        default=DEFAULT_MAX_BYTES,
        metavar="SIZE",
        help="largest unpacked file (4GiB)",
    )


def path(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(value)


def _positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number of 1 or more")
    return int(value)


def _size(value: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", value, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{value!r} is not a size such as 500MiB or 8GiB")
    number, unit = match.groups(default="")
    return int(float(number) * _UNITS[unit.upper()])
