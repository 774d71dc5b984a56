"""`lt-modprof capture`."""

import argparse
import os
import sys
import time
from contextlib import suppress
from typing import Literal

from lt_modprof.analysis.profile_reader import Progress, load_file
from lt_modprof.cli import arguments, output
from lt_modprof.errors import InputError
from lt_modprof.profiles.job_status import CaptureRequest, JobStatus
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters import text
from lt_modprof.reporters.sections.job_words import state_sentence
from lt_modprof.reporters.text.status_line import status_line
from lt_modprof.storage import filesystem, job_files

_EXTRAS = {
    "record_shapes": "the operators' input shapes",
    "with_stack": "Python stacks",
    "profile_memory": "each module's memory",
    "with_flops": "FLOPs",
}
_LONGEST_S = 86_400
_LOOKS_PER_UPDATE = 5
_ACTIVITIES = {
    "waiting": "waiting for the window to open",
    "recording": "recording",
    "analysing": "analysing the window",
}
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=arguments.path, metavar="DIR", help=arguments.JOB_HELP)
    parser.add_argument("--ranks", type=_ranks, metavar="A,B", help="these record, or all (the job's own)")
    for name, what in _EXTRAS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=f"also record {what}")
    parser.add_argument("--timeout", type=_seconds, default=300.0, metavar="S", help="to wait for it (300)")
    parser.add_argument("--format", choices=["text", "json"], default="text")


def execute(options: argparse.Namespace) -> int:
    folder, status = _the_job(options.path)
    request = CaptureRequest(
        id=os.urandom(6).hex(),
        attempt=status.attempt,
        asked_at=time.time(),
        timeout_s=options.timeout,
        ranks=options.ranks,
        **{name: getattr(options, name) for name in _EXTRAS},
    )
    path = job_files.request_path(folder, status.run_id)
    _send(request, path)
    try:
        with status_line(sys.stderr) as progress:
            profile = _awaited(request, folder, status, progress)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        if _unread(path) == request:  # so that the job does not take it later
            with suppress(OSError):
                filesystem.remove(path)
    output.write(output.as_json(profile) if options.format == "json" else text.report(profile), None)
    return output.FINE


def _the_job(path: str) -> tuple[str, JobStatus]:
    jobs = job_files.find_jobs(path)
    alive = [job for job in jobs if job[1].is_alive]
    if not alive:
        raise InputError(f"{path}: no job is running there. {state_sentence(jobs[0][1].facts())}")
    folder, status = alive[0]
    if any(other != folder for other, _ in alive):
        folders = ", ".join(sorted({filesystem.shortest(other) for other, _ in alive})[:4])
        raise InputError(f"{path}: several jobs are running there. Name one of {folders}")
    if status.state == "stalled":
        raise InputError(f"{path}: the job is stalled, so it has no steps to record. `status` shows where")
    return folder, status


def _unread(path: str) -> CaptureRequest | None:
    with suppress(InputError, OSError):
        if filesystem.is_file(path):
            return job_files.read(path, CaptureRequest)
    return None


def _send(request: CaptureRequest, path: str) -> None:
    earlier = _unread(path)
    if (
        earlier
        and earlier.attempt == request.attempt
        and request.asked_at < earlier.asked_at + earlier.timeout_s
    ):
        raise InputError("nothing was captured: another capture is under way")
    try:
        job_files.write(path, request)
    except OSError as error:
        raise InputError(
            f"cannot write {path}, through which the job is asked: {error.strerror or error}"
        ) from None


def _awaited(request: CaptureRequest, folder: str, status: JobStatus, progress: Progress) -> ProfileData:
    until, activity = time.monotonic() + request.timeout_s, "waiting for the job to read the request"
    while time.monotonic() < until:
        progress(f"{activity} (step {status.step:,}, {status.ranks[0].phase})")
        time.sleep(status.interval_s / _LOOKS_PER_UPDATE)
        same = [each for _, each in job_files.find_jobs(folder) if each.attempt == request.attempt]
        if not same:
            raise InputError("the job was restarted before it had recorded the window")
        status = same[0]
        reply = next((each for each in status.captures if each.id == request.id), None)
        if reply is not None and reply.state == "done":
            return load_file(job_files.capture_path(folder, status.run_id))
        if reply is not None and reply.state in ("refused", "failed"):
            raise InputError(f"nothing was captured: {reply.message}")
        if not status.is_alive:
            raise InputError(f"nothing was captured. {state_sentence(status.facts())}")
        if reply is not None:
            activity = _ACTIVITIES[reply.state]
    raise InputError(
        f"no window came in {request.timeout_s:g} s. We were {activity}, at step {status.step:,} "
        f"({status.ranks[0].phase}). --timeout waits longer"
    )


def _ranks(value: str) -> tuple[int, ...] | Literal["all"]:
    if value == "all":
        return "all"
    numbers = [part.strip() for part in value.split(",")]
    if not all(part.isdecimal() and len(part) < 9 for part in numbers):
        raise argparse.ArgumentTypeError(f"{value!r} is neither all nor rank numbers such as 0,3")
    return tuple(sorted({int(part) for part in numbers}))


def _seconds(value: str) -> float:
    with suppress(ValueError):
        if 0 < float(value) <= _LONGEST_S:
            return float(value)
    raise argparse.ArgumentTypeError(
        f"{value!r} is not a number of seconds above 0, and up to {_LONGEST_S:,}"
    )
