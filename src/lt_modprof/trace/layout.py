"""Where a run's files are kept.

    <dirpath>/epoch0003-step000120-rank0/<host>_<pid>.<ns>.pt.trace.json.gz
                                         <host>_<pid>.<ns>.modprof.json.gz

torch-tb-profiler reads a folder only once, so every window of every rank has its own.
"""

import os
import re
import socket
import time
from collections import defaultdict
from dataclasses import dataclass

from lt_modprof.model import Run
from lt_modprof.trace import storage

TRACE_SUFFIX = ".pt.trace.json.gz"
RAW_TRACE_SUFFIX = ".pt.trace.json"
PROFILE_SUFFIX = ".modprof.json.gz"

_FOLDER = re.compile(r"(?P<window>(?:epoch\d+-)?step\d+)-rank(?P<rank>\d+)(?P<version>-v\d+)?")
_FILE = re.compile(r"(?P<worker>.*?)(?:\.(?P<stamp>\d+))?\.(?P<kind>pt\.trace|modprof)\.json(?:\.gz)?")
_OUR_WORKER = re.compile(r".*_\d+")


@dataclass(frozen=True)
class Recording:
    """One rank's window: a trace, a saved profile, or both."""

    folder: str
    worker: str
    stamp: int  # larger is newer
    trace: str | None
    profile: str | None

    @property
    def path(self) -> str:
        """The file to load: the profile is far quicker, and knows the unprofiled steps too."""
        return self.profile or self.trace or ""


@dataclass(frozen=True)
class Window:
    """The recordings that may be ranks of one window, newest first."""

    run_folder: str
    name: str  # empty in a folder that another tool wrote
    recordings: tuple[Recording, ...]


def new_stem() -> str:
    """A file name as `tensorboard_trace_handler` makes it, without the suffix."""
    return f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}"


def new_folder(dirpath: str, run: Run) -> str:
    epoch = "" if run.epoch is None else f"epoch{run.epoch:04d}-"
    folder = first = storage.join(dirpath, f"{epoch}step{run.step or 0:06d}-rank{run.rank}")
    version = 0
    while storage.is_folder(folder):
        version += 1
        folder = f"{first}-v{version}"
    return folder


def find_windows(folder: str) -> list[Window]:
    """Every window below a folder, oldest first."""
    grouped: dict[tuple[str, str], list[Recording]] = defaultdict(list)
    for recording in _recordings(folder):
        ours = _FOLDER.fullmatch(os.path.basename(recording.folder))
        if ours:
            grouped[os.path.dirname(recording.folder), ours["window"] + (ours["version"] or "")].append(
                recording
            )
        else:
            grouped[recording.folder, ""].append(recording)
    windows = [Window(*key, tuple(reversed(recordings))) for key, recordings in grouped.items()]
    return sorted(windows, key=lambda window: window.recordings[0].stamp)


def prune(dirpath: str, rank: int, keep: int) -> None:
    """Remove all but the newest `keep` traces that this rank wrote. Saved profiles stay."""
    traces = [
        recording.trace
        for recording in _recordings(dirpath)
        if recording.trace
        and _OUR_WORKER.fullmatch(recording.worker)
        and storage.join(dirpath, os.path.basename(recording.folder)) == recording.folder
        and (ours := _FOLDER.fullmatch(os.path.basename(recording.folder)))
        and int(ours["rank"]) == rank
    ]
    for trace in traces[: max(len(traces) - keep, 0)]:
        storage.remove(trace)


def _recordings(folder: str) -> list[Recording]:
    """Oldest first."""
    found: dict[tuple[str, str, str | None], dict[str, str]] = defaultdict(dict)
    paths = sorted(storage.files_under(folder))
    for path in paths:
        if match := _FILE.fullmatch(os.path.basename(path)):
            found[os.path.dirname(path), match["worker"], match["stamp"]][match["kind"]] = path
    if not found:  # such as rank0.json and rank1.json, from export_chrome_trace
        for path in paths:
            name = os.path.basename(path)
            if name.endswith((".json", ".json.gz")) and storage.join(folder, name) == path:
                found[os.path.dirname(path), name, None]["pt.trace"] = path
    recordings = [
        Recording(parent, worker, _age(stamp, files), files.get("pt.trace"), files.get("modprof"))
        for (parent, worker, stamp), files in found.items()
    ]
    return sorted(recordings, key=lambda recording: recording.stamp)


def _age(stamp: str | None, files: dict[str, str]) -> int:
    if stamp is not None:
        return int(stamp) * (1_000_000 if len(stamp) == 13 else 1)  # older torch counted in ms
    try:
        return os.stat(next(iter(files.values()))).st_mtime_ns
    except OSError:
        return 0
