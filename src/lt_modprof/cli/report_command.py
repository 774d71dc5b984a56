"""`lt-modprof report`. What only one format needs is imported when that is asked for."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from msgspec.structs import replace

from lt_modprof.analysis.profile_reader import Progress, load_path
from lt_modprof.cli import arguments, output
from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import without_secrets
from lt_modprof.reporters import text
from lt_modprof.reporters.folded_stacks import folded_stacks
from lt_modprof.reporters.sections.job_words import state_sentence
from lt_modprof.reporters.sections.module_choice import costliest_match, selected_modules
from lt_modprof.reporters.sections.notes import NO_MODULES
from lt_modprof.reporters.text.status_line import status_line
from lt_modprof.reporters.tidy_tables import to_csv
from lt_modprof.storage import filesystem, job_files, layout
from lt_modprof.storage.window_choice import WindowChoice, read_newest

_TRACE_FORMATS = ("tensorboard", "trace")
_FORMATS_OF_FLAG = {
    "module": ("text", "json", "csv", "html"),
    "operator": ("text",),
    "weight": ("stacks",),
    "by_type": ("text", "markdown", "html"),
    "depth": ("text", "markdown", "html"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=arguments.path, metavar="PATH", help=arguments.PATH_HELP)
    formats = ["text", "json", "csv", "markdown", "html", "stacks", *_TRACE_FORMATS]
    parser.add_argument("--format", choices=formats, default="text")
    focus = parser.add_mutually_exclusive_group()
    focus.add_argument("--module", metavar="GLOB", help="show these modules' operators and kernels")
    focus.add_argument("--operator", metavar="GLOB", help="show the modules that run these operators")
    focus.add_argument("--by-type", action="store_const", const="type", help="sum the modules of each class")
    focus.add_argument(
        "--depth", type=_depth, metavar="N", help="sum each module at this depth with all below it"
    )
    parser.add_argument("--weight", choices=["cpu", "cuda"], help="for stacks (default: cuda if measured)")
    arguments.add_shared(parser)


def _depth(value: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a depth such as 1, for the model's own children")
    return int(value)


def execute(options: argparse.Namespace) -> int:
    for flag, formats in _FORMATS_OF_FLAG.items():
        if getattr(options, flag) is not None and options.format not in formats:
            raise InputError(f"--{flag.replace('_', '-')} goes only with --format {' or '.join(formats)}")
    if options.format in _TRACE_FORMATS:
        notes: list[str] = []
        with status_line(sys.stderr) as progress:
            next_step = _convert_traces(options, progress, notes)
        output.tell(notes)
        output.write(next_step, None)
        return output.FINE
    output.check_file(options.output, [options.path], _json_result(options))
    with status_line(sys.stderr) as progress:
        with _saying_what_became_of_the_job(options.path):
            profile, choice = load_path(options.path, options.max_size, progress, options.stage)
        progress("writing the report")
        content = _report(profile, options, choice)
    if options.format not in ("text", "markdown", "html"):
        output.tell(choice.notes)
    output.write(content, options.output)
    return output.FINE


@contextmanager
def _saying_what_became_of_the_job(path: str) -> Iterator[None]:
    """That is often why there is nothing to report."""
    try:
        yield
    except InputError as error:
        jobs = []
        with suppress(InputError):
            jobs = job_files.find_jobs(path)
        if not jobs:
            raise
        raise InputError(f"{error}. {state_sentence(jobs[0][1].facts())}") from None


def _json_result(options: argparse.Namespace) -> output.JsonResult | None:
    if options.format != "json":
        return None
    return "profile" if options.module is None else "modules"


def _text(profile: ProfileData, options: argparse.Namespace) -> str:
    if options.module is not None:
        return text.module_report(profile, options.module, options.top)
    if options.operator is not None:
        return text.operator_report(profile, options.operator, options.top)
    return text.report(profile, options.top, options.by_type or options.depth)


def _report(profile: ProfileData, options: argparse.Namespace, choice: WindowChoice) -> str:
    notes = choice.notes
    grouping = options.by_type or options.depth
    if grouping and not profile.modules:
        raise InputError(f"there are no modules to sum. {NO_MODULES}")
    if options.format == "text":
        return text.with_notes(_text(profile, options), notes)
    if options.format == "markdown":
        from lt_modprof.reporters import markdown

        return markdown.profile_markdown(profile, options.top, notes, grouping)
    if options.format == "stacks":
        return folded_stacks(profile, options.weight)
    if options.format == "html":
        from lt_modprof.reporters import html

        chosen = None if options.module is None else costliest_match(profile, options.module)
        return html.report_html(profile, options.path, chosen, notes, grouping, choice.window)
    if options.module is not None:
        names = selected_modules(profile, options.module)
        modules = tuple(row for row in profile.modules if row.name in names)
        operators = tuple(row for row in profile.operators if row.module in names)
        if options.format == "json":  # not as a profile, whose parts would no longer add up
            return output.as_json({"device": profile.device, "modules": modules, "operators": operators})
        profile = replace(profile, modules=modules)
    return to_csv(profile) if options.format == "csv" else output.as_json(profile)


def _convert_traces(options: argparse.Namespace, progress: Progress, notes: list[str]) -> str:
    """Returns the folder, or the command that opens it."""
    from lt_modprof.export.open_trace import OpenTrace

    if not options.output:
        raise InputError(f"--format {options.format} needs -o FOLDER")
    if options.output == output.STANDARD_OUTPUT:
        raise InputError("this format is written to a folder, not to standard output")
    output.refuse_to_replace(options.output, [options.path])
    paths = [options.path]
    if filesystem.is_folder(options.path):
        windows = layout.find_windows(options.path)
        recordings, choice = read_newest(options.path, windows, options.stage, lambda window: window.latest)
        notes += choice.notes
        paths = [each.trace for each in recordings if each.trace]
        if not paths:
            raise InputError(f"{options.path}: its newest window has a saved profile but no trace")
    for path, stem in zip(paths, _stems(paths), strict=True):
        progress(f"converting {filesystem.shown_name(path)}")
        trace = OpenTrace.read(path, options.max_size)
        target = filesystem.join(options.output, stem + layout.TRACE_SUFFIX)
        output.refuse_to_replace(target, paths)
        with filesystem.write_whole(target) as file:
            if options.format == "trace":
                trace.write_plain(file)
            else:
                trace.write_for_tensorboard(file)
    folder = without_secrets(options.output)
    return folder if options.format == "trace" else f"tensorboard --logdir {shlex.quote(folder)}"


def _stems(paths: list[str]) -> list[str]:
    """A name for each converted trace, without the suffix."""
    shown = [PurePath(without_secrets(path)) for path in paths]
    stems = [re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?(\?.*\*)?$", "", path.name) for path in shown]
    workers = {stem.partition(".")[0] for stem in stems}
    if len(workers) == len(stems):
        return stems
    # Only their folders tell these ranks apart.
    return [f"{path.parent.name}-{stem}" for path, stem in zip(shown, stems, strict=True)]
