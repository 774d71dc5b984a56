"""`lt-modprof history`."""

import argparse
import socket
import sys

from lt_modprof.cli import arguments, output
from lt_modprof.redaction import for_sharing, without_hosts, without_secrets
from lt_modprof.regression.history.build import read_history
from lt_modprof.regression.history.history_data import HistoryData
from lt_modprof.regression.history.stored_runs import RunReader
from lt_modprof.reporters import markdown, text
from lt_modprof.reporters.text.status_line import status_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=arguments.path,
        nargs="+",
        metavar="PATH",
        help="a run, a folder of runs, or a saved profile",
    )
    parser.add_argument("--format", choices=["text", "json", "markdown", "html"], default="text")
    arguments.add_shared(parser)


def execute(options: argparse.Namespace) -> int:
    output.check_file(options.output, options.paths, "history" if options.format == "json" else None)
    with status_line(sys.stderr) as progress:
        reader = RunReader(options.stage or "train", options.max_size, progress)
        shown = _for_others if options.format in ("markdown", "html") else without_secrets
        history = read_history(reader, options.paths, options.top, shown)
        content = _drawn(history, options)
    output.write(content, options.output)
    return output.FINE


def _for_others(path: str) -> str:
    """Hugging Face and TensorBoard name a run's folder after the host."""
    return without_hosts(for_sharing(without_secrets(path)), [socket.gethostname()])


def _drawn(history: HistoryData, options: argparse.Namespace) -> str:
    if options.format == "html":
        from lt_modprof.reporters import html  # Jinja2 is slow to import

        return html.history_html(history)
    if options.format == "markdown":
        return markdown.history_markdown(history, options.top)
    return output.as_json(history) if options.format == "json" else text.history_report(history, options.top)
