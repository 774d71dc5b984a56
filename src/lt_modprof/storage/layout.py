"""Where a run's files are kept.

    <dirpath>/epoch0003-step000120-rank0/<host>_<pid>-<run>.<ns>.pt.trace.json.gz
                                         <host>_<pid>-<run>.<ns>.modprof.json.gz

Other stages than training have their name in front, as in `validate-epoch0003-step000040-rank0`.
A window on demand is `epoch0003-step000131-capture-rank0`, so that a listing tells it from the others.
torch-tb-profiler reads a folder only once, so every window of every rank has its own.
"""

import os
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import cast

from lt_modprof.profiles.schema import Run, Stage
from lt_modprof.storage import filesystem

TRACE_SUFFIX = ".pt.trace.json.gz"
RAW_TRACE_SUFFIX = ".pt.trace.json"
PROFILE_SUFFIX = ".modprof.json.gz"

_FOLDER = re.compile(
    r"(?:(?P<stage>validate|test|predict)-)?"
    r"(?P<window>(?:epoch\d+-)?step\d+(?:-capture)?)-rank(?P<rank>\d+)(-v\d+)?"
)
_FILE = re.compile(r"(?P<worker>.*?)(?:\.(?P<stamp>\d+))?\.(?P<kind>pt\.trace|modprof)\.json(?:\.gz)?")
_RUN_ID = re.compile(r"-([0-9a-f]{12})$")
# Lightning's loggers give each resumed part of a run a folder of its own, beside the earlier ones.
_LOGGERS_VERSION = re.compile(r"(?<![^/\\])version_\d+(?![^/\\])")
_RANK_FOLDER = re.compile(r"rank[-_]?\d+")
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,6})(?!\d)", re.IGNORECASE)
_TRACE_NAME = re.compile(r"trace|rank[-_]?\d", re.IGNORECASE)
_LIGHTNING_STAGE = re.compile(r"\[Strategy\].*\.(training|validation|test|predict)_step")


@dataclass(frozen=True)
class Recording:
    """One rank's window: a trace, a saved profile, or both."""

    folder: str
    worker: str
    stamp: int  # larger is newer
    trace: str | None
    profile: str | None
    is_stamped: bool = True  # else the stamp is only when the file was last changed

    @property
    def path(self) -> str:
        """The file to load: the profile is far quicker, and knows the unprofiled steps too."""
        return self.profile or self.trace or ""


@dataclass(frozen=True)
class StoredWindow:
    """The recordings that may be ranks of one window, newest first."""

    run_folder: str  # with the stage joined on, if that is not training: each stage has a history of its own
    name: str  # empty in a folder that another tool wrote
    recordings: tuple[Recording, ...]
    stage: Stage = "train"
    fit: int = 0  # counts the runs that began in one folder
    resumes: int = 0  # how often its run had been resumed
    first_folder: str | None = None  # the `run_folder` in which its run began

    @property
    def run(self) -> tuple[str, int]:
        return self.first_folder or self.run_folder, self.fit

    @property
    def stamp(self) -> int:
        return self.recordings[0].stamp

    @property
    def is_capture(self) -> bool:
        """It was recorded on demand, perhaps with other options or on other ranks."""
        return "-capture" in self.name

    @property
    def epoch(self) -> int | None:
        match = re.match(r"epoch(\d+)", self.name)
        return int(match[1]) if match else None

    @property
    def folder(self) -> str:
        """The run's `dirpath`."""
        return os.path.dirname(self.recordings[0].folder) if self.name else self.run_folder

    @property
    def step(self) -> int | None:
        match = re.search(r"step(\d+)", self.name)
        return int(match[1]) if match else None

    @property
    def latest(self) -> list[Recording]:
        """Each process's newest."""
        return list({(each.folder, each.worker): each for each in reversed(self.recordings)}.values())

    def file_name(self, path: str) -> str:
        """With its folder where that is a rank's, since the files in those may have one name."""
        return path.removeprefix(self.run_folder).lstrip("/" + os.sep)

    def rank_of(self, recording: Recording) -> int | None:
        """As far as names tell."""
        ours = _FOLDER.fullmatch(os.path.basename(recording.folder))
        return int(ours["rank"]) if ours else rank_in_name(recording.path)


def rank_in_name(path: str) -> int | None:
    """From the file's own name, or else from its folder's."""
    folder, name = os.path.split(path)
    match = _RANK_IN_NAME.search(name) or _RANK_IN_NAME.fullmatch(os.path.basename(folder))
    return int(match[1]) if match else None


def new_stem(run_id: str) -> str:
    """A file name as `tensorboard_trace_handler` makes it, with the run's id, and without the suffix."""
    import socket

    return f"{socket.gethostname()}_{os.getpid()}-{run_id}.{time.time_ns()}"


def traces_of(dirpath: str, run_id: str, stage: Stage, rank: int) -> list[str]:
    """Those that one rank of one run has in this folder itself, oldest first."""
    found = []
    for folder in filesystem.names_in(dirpath):  # no further down: a dataset may lie there
        window = _FOLDER.fullmatch(folder)
        if not window or (window["stage"] or "train", int(window["rank"])) != (stage, rank):
            continue
        for path in filesystem.files_under(filesystem.join(dirpath, folder)):
            file = _FILE.fullmatch(os.path.basename(path))
            if (
                file
                and file["stamp"]
                and file["kind"] == "pt.trace"
                and file["worker"].endswith(f"-{run_id}")
            ):
                found.append((int(file["stamp"]), path))
    return [path for _, path in sorted(found)]


def new_folder(dirpath: str, run: Run) -> str:
    epoch = "" if run.epoch is None else f"epoch{run.epoch:04d}-"
    stage = "" if run.stage == "train" else f"{run.stage}-"
    capture = "-capture" if run.reason == "capture" else ""
    name = f"{stage}{epoch}step{run.step or 0:06d}{capture}-rank{run.rank}"
    folder = first = filesystem.join(dirpath, name)
    version = 0
    while filesystem.is_folder(folder):
        version += 1
        folder = f"{first}-v{version}"
    return folder


def find_windows(folder: str, by_any_name: bool = False) -> list[StoredWindow]:
    """Every window below a folder, oldest first. `by_any_name` adds such files as `trace.json`."""
    # Runs that reuse a folder repeat a window's name. Each rank's newest recording is of the newest run.
    runs: dict[tuple[str, str, Stage], list[dict[object, Recording]]] = defaultdict(list)
    for recording in reversed(_recordings(folder, by_any_name)):
        parent, name = os.path.split(recording.folder)
        # We stamp every file, so any other has only been put there.
        ours = _FOLDER.fullmatch(name) if recording.is_stamped else None
        if ours:
            stage = cast("Stage", ours["stage"] or "train")
            key = (filesystem.join(parent, stage) if ours["stage"] else parent, ours["window"], stage)
        else:
            key = (parent if _RANK_FOLDER.fullmatch(name) else recording.folder, "", "train")
        rank = ours["rank"] if ours else recording
        if all(rank in run for run in runs[key]):
            runs[key].append({})
        next(run for run in runs[key] if rank not in run)[rank] = recording
    windows = [
        StoredWindow(run_folder, name + (f"-v{version}" if version else ""), tuple(run.values()), stage)
        for (run_folder, name, stage), newest_first in runs.items()
        for version, run in enumerate(reversed(newest_first))
    ]
    return _with_runs(sorted(windows, key=lambda window: window.stamp))


class _Part:
    """The windows of one run from its start or a resume on. Within it, steps only grow."""

    def __init__(self, first: StoredWindow) -> None:
        self.first = first
        self.windows: list[StoredWindow] = []
        self.workers: dict[int | None, str] = {}  # by rank
        self.ids: set[str] = set()  # files up to release 0.2.0 have none
        self.add(first)

    def add(self, window: StoredWindow) -> None:
        self.windows.append(window)
        self.workers |= {window.rank_of(each): each.worker for each in window.recordings}
        self.ids |= {match[1] for each in window.recordings if (match := _RUN_ID.search(each.worker))}

    def goes_on_with(self, window: StoredWindow) -> bool:
        if (window.step or 0) <= (self.windows[-1].step or 0):
            return False
        other = _Part(window)
        if not self.ids and not other.ids:
            return True
        shared = self.workers.keys() & other.workers.keys()
        if shared:
            return any(self.workers[rank] == other.workers[rank] for rank in shared)
        return bool(self.ids & other.ids)

    def resumes(self, run: "list[_Part]") -> bool:
        """Runs that branch off one checkpoint share its id too, and so only follow it one at a time."""
        last = run[-1]
        places = {_LOGGERS_VERSION.sub("version", part.first.run_folder) for part in (self, last)}
        # One process can fit one model twice from the start.
        starts_again = self.workers == last.workers and (self.first.step or 0) <= (run[0].first.step or 0)
        follows = last.windows[-1].stamp < self.first.stamp
        return bool(self.ids & last.ids) and len(places) == 1 and follows and not starts_again


def _parts(windows: list[StoredWindow]) -> list[_Part]:
    """In the order in which they began."""
    parts = []
    by_folder: dict[str, list[_Part]] = defaultdict(list)
    for window in windows:
        earlier = by_folder[window.run_folder]
        # Several jobs may write into one folder at once, and only ids tell theirs apart.
        open_parts = (part for part in reversed(earlier) if part.ids or part is earlier[-1])
        part = next((part for part in open_parts if part.goes_on_with(window)), None)
        if part:
            part.add(window)
        else:
            parts.append(_Part(window))
            earlier.append(parts[-1])
    return parts


def _with_runs(windows: list[StoredWindow]) -> list[StoredWindow]:
    """Oldest first, as they are given."""
    runs: list[list[_Part]] = []
    by_id: dict[str, list[list[_Part]]] = defaultdict(list)
    for part in _parts([window for window in windows if window.name]):
        candidates = (run for run_id in sorted(part.ids) for run in reversed(by_id[run_id]))
        run = next((run for run in candidates if part.resumes(run)), None)
        if run:
            run.append(part)
        else:
            runs.append([part])
            for run_id in part.ids:
                by_id[run_id].append(runs[-1])

    placed = {}
    fits: Counter[str] = Counter()
    for run in runs:
        folder = run[0].first.run_folder
        for resumes, part in enumerate(run):
            for window in part.windows:
                placed[window] = replace(window, fit=fits[folder], resumes=resumes, first_folder=folder)
        fits[folder] += 1
    return [placed.get(window, window) for window in windows]


def _recordings(folder: str, by_any_name: bool) -> list[Recording]:
    """Oldest first."""
    found: dict[tuple[str, str, str | None], dict[str, str]] = defaultdict(dict)
    paths = sorted(filesystem.files_under(folder))
    for path in paths:
        if match := _FILE.fullmatch(os.path.basename(path)):
            found[os.path.dirname(path), match["worker"], match["stamp"]][match["kind"]] = path
    # Lightning's profiler also writes traces of validation, and writes them last.
    stages = {key: match[1] for key in found if (match := _LIGHTNING_STAGE.search(key[1]))}
    if "training" in stages.values():
        for key, stage in stages.items():
            if stage != "training":
                del found[key]
    others = list(filter(_is_other_json, paths))
    if by_any_name:
        others = [path for path in others if _TRACE_NAME.search(os.path.basename(path))]
    else:  # such as rank0.json and rank1.json, from export_chrome_trace
        at_top = [path for path in others if filesystem.join(folder, os.path.basename(path)) == path]
        others = [] if found else at_top
    for path in others:
        found[os.path.dirname(path), os.path.basename(path), None]["pt.trace"] = path
    recordings = [
        Recording(
            parent, worker, _age(stamp, files), files.get("pt.trace"), files.get("modprof"), stamp is not None
        )
        for (parent, worker, stamp), files in found.items()
    ]
    return sorted(recordings, key=lambda recording: recording.stamp)


def other_json_files(folder: str) -> list[str]:
    """Those below a folder whose names do not tell what they are. Users save profiles under any name."""
    return sorted(filter(_is_other_json, filesystem.files_under(folder)))


def _is_other_json(path: str) -> bool:
    return path.endswith((".json", ".json.gz")) and not _FILE.fullmatch(os.path.basename(path))


def stamp_of(path: str) -> int:
    """As a `Recording` has it."""
    match = _FILE.fullmatch(os.path.basename(path))
    return _age(match["stamp"] if match else None, {"": path})


def _age(stamp: str | None, files: dict[str, str]) -> int:
    if stamp is not None:
        return int(stamp) * (1_000_000 if len(stamp) == 13 else 1)  # older torch counted in ms
    try:
        return os.stat(next(iter(files.values()))).st_mtime_ns
    except OSError:
        return 0
