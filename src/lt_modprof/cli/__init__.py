"""`lt-modprof report` and `lt-modprof diff`. Exit status: 0 fine, 1 regression, 2 any failure."""

import argparse
import gc
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NoReturn, get_args

import msgspec
from msgspec.structs import replace

from lt_modprof.analysis.profile_reader import Progress, load_path, newest_window
from lt_modprof.cli import output as cli_output
from lt_modprof.errors import InputError, describe, traceback_of
from lt_modprof.export.open_trace import OpenTrace
from lt_modprof.profiles.schema import Stage
from lt_modprof.redaction import remember_secrets, without_secrets
from lt_modprof.regression.diff import compare
from lt_modprof.reporters import text
from lt_modprof.reporters.folded_stacks import folded_stacks
from lt_modprof.reporters.sections.module_choice import costliest_match, selected_modules
from lt_modprof.reporters.sections.values import printable
from lt_modprof.reporters.text.status_line import status_line
from lt_modprof.reporters.tidy_tables import to_csv
from lt_modprof.storage import filesystem, layout
from lt_modprof.trace.content import DEFAULT_MAX_BYTES

FINE, REGRESSION, BAD_INPUT = 0, 1, 2
_TRACE_FORMATS = ("tensorboard", "trace")
_PATH_HELP = "a trace, a saved profile, or a folder (its newest window, ranks merged)"


def run() -> None:
    """As a process of its own, which need not spend a tenth of its time on collecting garbage."""
    gc.disable()
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    for argument in sys.argv[1:] if argv is None else argv:
        remember_secrets(argument)
    options = _parser().parse_args(argv)
    writes_folder = options.format in _TRACE_FORMATS
    sources = [getattr(options, name) for name in ("path", "before", "after") if name in options]
    try:
        cli_output.check_target(options.output, sources, writes_folder, _json_result(options))
        with status_line(sys.stderr) as progress:
            output, status = options.run(options, progress)
        cli_output.write(output, None if writes_folder else options.output)
        return int(status)
    except InputError as error:
        problem = str(error)
    except OSError as error:
        problem = f"cannot write {options.output or 'standard output'}: {error.strerror or error}"
    except MemoryError:
        problem = "out of memory: reading a trace takes about twice its unpacked size"
    except Exception as error:  # Python would exit with 1, which means a regression
        with suppress(OSError, AttributeError):
            sys.stderr.write(traceback_of(error))
        problem = f"this is a fault of ours ({describe(error)})"
    with suppress(OSError, AttributeError):  # standard error may be closed too
        sys.stderr.write(f"lt-modprof: {printable(without_secrets(problem))}\n")
    return BAD_INPUT


def _json_result(options: argparse.Namespace) -> str | None:
    if options.format != "json":
        return None
    return "diff" if "before" in options else "profile" if options.module is None else "modules"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))  # it quotes the arguments that it does not know


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("lt-modprof", description="Per-module times from torch.profiler traces.")
    commands = parser.add_subparsers(required=True, metavar="{report,diff}")

    report = commands.add_parser("report", help="where the time of a step goes")
    report.set_defaults(run=_report)
    report.add_argument("path", type=_path, metavar="PATH", help=_PATH_HELP)
    formats = ["text", "json", "csv", "html", "stacks", *_TRACE_FORMATS]
    report.add_argument("--format", choices=formats, default="text")
    focus = report.add_mutually_exclusive_group()
    focus.add_argument("--module", metavar="GLOB", help="show these modules' operators and kernels")
    focus.add_argument("--operator", metavar="GLOB", help="show the modules that run these operators")
    report.add_argument("--weight", choices=["cpu", "cuda"], help="for stacks (default: cuda if measured)")

    diff = commands.add_parser("diff", help="what changed between two runs")
    diff.set_defaults(run=_diff)
    diff.add_argument("before", type=_path, metavar="BEFORE", help=_PATH_HELP)
    diff.add_argument("after", type=_path, metavar="AFTER")
    diff.add_argument("--format", choices=["text", "json", "html"], default="text")
    diff.add_argument(
        "--fail-above", type=_percent, metavar="PCT", help="exit 1 on a significant slowdown above this"
    )

    for command in (report, diff):
        command.add_argument(
            "-o", "--output", type=_path, metavar="OUT", help="a file, or a folder for a format of traces"
        )
        command.add_argument("--stage", choices=get_args(Stage), help="of a folder's windows (train)")
        command.add_argument(
            "--top", type=_positive, default=10, metavar="K", help="rows in text tables (10)"
        )
        command.add_argument(
            "--max-size",
            type=_size,
            default=DEFAULT_MAX_BYTES,
            metavar="SIZE",
            help="largest unpacked file (4GiB)",
        )
    return parser


def _path(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(value)


def _percent(value: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%?", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a percentage such as 10%")
    return float(value.removesuffix("%"))


def _positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number of 1 or more")
    return int(value)


def _size(value: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", value, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{value!r} is not a size such as 500MiB or 8GiB")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _report(options: argparse.Namespace, progress: Progress) -> tuple[str, int]:
    for flag, formats in (
        ("module", ("text", "json", "csv", "html")),
        ("operator", ("text",)),
        ("weight", ("stacks",)),
    ):
        if getattr(options, flag) is not None and options.format not in formats:
            raise InputError(f"--{flag} goes only with --format {' or '.join(formats)}")
    if options.format in _TRACE_FORMATS:
        return _convert_traces(options, progress), FINE
    profile = load_path(options.path, options.max_size, progress, options.stage)
    progress("writing the report")
    if options.format == "text":
        if options.module is not None:
            return text.module_report(profile, options.module, options.top), FINE
        if options.operator is not None:
            return text.operator_report(profile, options.operator, options.top), FINE
        return text.report(profile, options.top), FINE
    if options.format == "stacks":
        return folded_stacks(profile, options.weight), FINE
    if options.format == "html":
        from lt_modprof.reporters import html  # Jinja2 is slow to import

        chosen = None if options.module is None else costliest_match(profile, options.module)
        return html.report_html(profile, options.path, chosen), FINE
    if options.module is not None:
        names = selected_modules(profile, options.module)
        modules = tuple(row for row in profile.modules if row.name in names)
        operators = tuple(row for row in profile.operators if row.module in names)
        if options.format == "json":  # not as a profile, whose parts would no longer add up
            return _json({"device": profile.device, "modules": modules, "operators": operators}), FINE
        profile = replace(profile, modules=modules)
    return (to_csv(profile) if options.format == "csv" else _json(profile)), FINE


def _convert_traces(options: argparse.Namespace, progress: Progress) -> str:
    if not options.output:
        raise InputError(f"--format {options.format} needs -o FOLDER")
    paths = [options.path]
    if filesystem.is_folder(options.path):
        window = newest_window(options.path, options.stage)
        paths = [each.trace for each in window.latest if each.trace]
        if not paths:
            raise InputError(f"{options.path}: its newest window has a saved profile but no trace")
    shown = [PurePath(without_secrets(path)) for path in paths]
    stems = [re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?(\?.*\*)?$", "", path.name) for path in shown]
    for path, shown_path, stem in zip(paths, shown, stems, strict=True):
        progress(f"converting {shown_path.name}")
        trace = OpenTrace.read(path, options.max_size)
        if len({each.partition(".")[0] for each in stems}) < len(
            stems
        ):  # ranks that only their folders tell apart
            stem = f"{shown_path.parent.name}-{stem}"
        target = filesystem.join(options.output, stem + layout.TRACE_SUFFIX)
        cli_output.refuse_to_replace(target, paths)
        with filesystem.write_whole(target) as file:
            (trace.write_plain if options.format == "trace" else trace.write_for_tensorboard)(file)
    folder = without_secrets(options.output)
    return folder if options.format == "trace" else f"tensorboard --logdir {shlex.quote(folder)}"


def _diff(options: argparse.Namespace, progress: Progress) -> tuple[str, int]:
    before, after = (
        load_path(path, options.max_size, progress, options.stage) for path in (options.before, options.after)
    )
    result = compare(before, after)
    limit = options.fail_above
    status = (
        REGRESSION if limit is not None and any(c.increase_pct > limit for c in result.regressions) else FINE
    )
    if options.format == "html":
        from lt_modprof.reporters import html

        return html.diff_html(before, after, (options.before, options.after)), status
    return (_json(result) if options.format == "json" else text.diff_report(result, options.top)), status


def _json(data: object) -> str:
    text = msgspec.json.format(msgspec.json.encode(data)).decode()
    return re.sub(
        r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text
    )  # a terminal would obey these
