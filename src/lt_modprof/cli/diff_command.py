"""`lt-modprof diff`."""

import argparse
import re
import sys

from lt_modprof.analysis.profile_reader import load_path
from lt_modprof.cli import arguments, output
from lt_modprof.errors import InputError
from lt_modprof.regression.diff import compare
from lt_modprof.reporters import markdown, text
from lt_modprof.reporters.text.status_line import status_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=arguments.path, metavar="BEFORE", help=arguments.PATH_HELP)
    parser.add_argument("after", type=arguments.path, metavar="AFTER")
    parser.add_argument("--format", choices=["text", "json", "markdown", "html"], default="text")
    parser.add_argument(
        "--fail-above", type=_percent, metavar="PCT", help="exit 1 on a significant slowdown above this"
    )
    arguments.add_shared(parser)


def execute(options: argparse.Namespace) -> int:
    paths = (options.before, options.after)
    output.check_file(options.output, paths, "diff" if options.format == "json" else None)
    with status_line(sys.stderr) as progress:
        (before, old), (after, new) = (
            load_path(path, options.max_size, progress, options.stage) for path in paths
        )
        if options.fail_above is not None and (failures := old.failures + new.failures):
            # An older window may be of other code, and nobody reads the notes of a job that has passed.
            raise InputError(f"{failures[0]}. --fail-above judges no older window in its place")
        notes = list(dict.fromkeys(old.notes + new.notes))
        result = compare(before, after)
        if options.format == "html":
            from lt_modprof.reporters import html  # Jinja2 is slow to import

            content = html.diff_html(before, after, paths, (old.window, new.window), notes)
        elif options.format == "json":
            content = output.as_json(result)
        elif options.format == "markdown":
            content = markdown.diff_markdown(result, options.top, notes)
        else:
            content = text.with_notes(text.diff_report(result, options.top), notes)
    if options.format == "json":
        output.tell(notes)
    output.write(content, options.output)
    limit = options.fail_above
    if limit is not None and any(
        change.exceeds(limit, after.disturbance_ms) for change in result.regressions
    ):
        return output.REGRESSION
    return output.FINE


def _percent(value: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%?", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a percentage such as 10%")
    return float(value.removesuffix("%"))
