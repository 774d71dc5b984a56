"""`lt-modprof status`."""

import argparse
import sys
import time
from contextlib import suppress

from lt_modprof.cli import arguments, output
from lt_modprof.errors import InputError
from lt_modprof.profiles.job_status import JobStatus
from lt_modprof.reporters.sections.status_report import status_report
from lt_modprof.reporters.text.drawing import draw
from lt_modprof.storage import job_files

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=arguments.path, metavar="DIR", help=arguments.JOB_HELP)
    parser.add_argument("--watch", action="store_true", help="refresh until the job has ended")
    parser.add_argument("--format", choices=["text", "json", "prometheus"], default="text")
    parser.add_argument("-o", "--output", type=arguments.path, metavar="OUT", help="a file, replaced whole")


def execute(options: argparse.Namespace) -> int:
    jobs = job_files.find_jobs(options.path)
    folder, status = jobs[0]
    others = len(jobs) - 1
    is_screen = options.output is None and options.format == "text" and sys.stdout.isatty()
    clearing = _CLEAR_SCREEN if options.watch and is_screen else ""
    with suppress(KeyboardInterrupt):
        output.write(clearing + _written(status, options.format, others), options.output)
        while options.watch and not status.is_over:
            time.sleep(status.interval_s)
            with suppress(InputError):  # a remote folder may fail once. The age shows if it goes on failing
                status = job_files.find_jobs(folder)[0][1]
            output.write(clearing + _written(status, options.format, others), options.output)
    return output.FINE


def _written(status: JobStatus, form: str, others: int) -> str:
    if form == "json":
        return output.as_json(status)
    if form == "prometheus":
        from lt_modprof.reporters.prometheus import prometheus_text

        return prometheus_text(status)
    return draw(status_report(status, time.time(), others))
