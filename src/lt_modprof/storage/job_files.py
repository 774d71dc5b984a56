"""The files in `dirpath` through which a running job is seen and reached.

They are hidden, so that `dirpath/*` names only windows.

.job-<run>.<rank>.status   rank 0 writes it for all. Another rank does only if rank 0 does not
.job-<run>.request         from `lt-modprof capture`. The job removes it
.job-<run>.capture         the profile that answers it, with its ranks merged
"""

import os
import re
import time
from collections import defaultdict
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.errors import InputError
from lt_modprof.profiles.job_status import STATUS_VERSION, JobStatus, RankStatus, state_of_job
from lt_modprof.storage import filesystem

_STATUS = re.compile(r"\.job-[0-9a-f]+\.\d+\.status")
_MOST_BYTES = 1 << 26
# A job is silent once it has missed so many updates, and for this long.
_MISSED_UPDATES, _LEAST_SILENCE_S = 3, 10.0
_Message = TypeVar("_Message")


class _StatusVersion(Struct):
    schema_version: int = STATUS_VERSION


def status_path(dirpath: str, run_id: str, rank: int) -> str:
    return filesystem.join(dirpath, f".job-{run_id}.{rank}.status")


def request_path(dirpath: str, run_id: str) -> str:
    return filesystem.join(dirpath, f".job-{run_id}.request")


def capture_path(dirpath: str, run_id: str) -> str:
    return filesystem.join(dirpath, f".job-{run_id}.capture")


def write(path: str, message: Struct) -> None:
    write_bytes(path, msgspec.json.encode(message))


def write_bytes(path: str, content: bytes) -> None:
    """It replaces a link or a pipe, so that whoever may send a request cannot redirect the answer."""
    with filesystem.write_whole(path, follows_links=False) as file:
        file.write(content)


def read(path: str, kind: type[_Message], most_bytes: int = _MOST_BYTES) -> _Message:
    with filesystem.open_file(path) as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise InputError(f"it has over {most_bytes:,} bytes")
    try:
        version = msgspec.json.decode(content, type=_StatusVersion).schema_version
        if version > STATUS_VERSION:
            raise InputError(f"its version {version} is newer than this release reads; upgrade lt-modprof")
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"it is malformed ({error})") from None


def find_jobs(folder: str) -> list[tuple[str, JobStatus]]:
    """As `jobs_in`, also further down. There is at least one."""
    try:
        if not filesystem.is_folder(folder):
            raise InputError(f"{folder}: there is no such folder")
        jobs = jobs_in(folder, or_below=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error}") from None
    if not jobs:
        raise InputError(f"{folder}: no job has written its status there. One does once it begins to train")
    return jobs


def jobs_in(folder: str, or_below: bool = False) -> list[tuple[str, JobStatus]]:
    """Each with its `dirpath`. First come those that are alive, and then the newest.

    Raises for a damaged file only if there is no other.
    """
    paths = [filesystem.join(folder, name) for name in filesystem.names_in(folder) if _STATUS.fullmatch(name)]
    if or_below and not paths:
        paths = [path for path in filesystem.files_under(folder) if _STATUS.fullmatch(os.path.basename(path))]
    by_attempt: dict[tuple[str, str], list[JobStatus]] = defaultdict(list)
    problems = []
    for path in sorted(paths):
        try:
            status = _as_of_now(read(path, JobStatus))
            by_attempt[os.path.dirname(path), status.attempt].append(status)
        except (InputError, OSError) as error:
            problems.append(f"{path}: {error}")
    if problems and not by_attempt:
        raise InputError(problems[0])
    jobs = [(dirpath, _merged(parts)) for (dirpath, _), parts in by_attempt.items()]
    return sorted(jobs, key=lambda job: _relevance(job[1]), reverse=True)


def _relevance(status: JobStatus) -> tuple[bool, bool, float]:
    return status.is_alive, status.ranks[0].rank == 0, status.started_at


def _as_of_now(status: JobStatus) -> JobStatus:
    age_s = time.time() - status.updated_at
    if age_s <= max(_MISSED_UPDATES * status.interval_s, _LEAST_SILENCE_S):
        return status
    ranks = tuple(
        replace(each, state="silent", since_step_s=each.since_step_s + age_s)
        if each.state in ("running", "stalled")
        else each
        for each in status.ranks
    )
    return replace(status, ranks=ranks, state=state_of_job(ranks))


def _merged(parts: list[JobStatus]) -> JobStatus:
    """What several ranks have written of one job. Only rank 0 knows of windows, alerts and captures."""
    parts = sorted(parts, key=lambda part: part.updated_at)
    by_rank: dict[int, list[RankStatus]] = defaultdict(list)
    for part in parts:
        for each in part.ranks:
            by_rank[each.rank].insert(0, each)
    ranks = tuple(max(by_rank[rank], key=_finality) for rank in sorted(by_rank))
    stalls = {stall.step: stall for part in parts for stall in part.stalls}
    fullest = max(parts, key=lambda part: (part.window is not None, bool(part.captures), len(part.ranks)))
    return replace(
        fullest,
        state=state_of_job(ranks),
        updated_at=parts[-1].updated_at,
        stalls=tuple(stalls[step] for step in sorted(stalls)),
        ranks=ranks,
    )


def _finality(rank: RankStatus) -> int:
    return {"failed": 3, "finished": 2, "silent": 0}.get(rank.state, 1)
