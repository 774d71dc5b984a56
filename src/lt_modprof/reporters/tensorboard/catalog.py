"""The windows in TensorBoard's log folders. A request can name only what is listed here, never a path."""

import hashlib
import os
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from lt_modprof.redaction import without_secrets
from lt_modprof.reporters.sections.sources import run_title
from lt_modprof.storage import filesystem, layout
from lt_modprof.storage.layout import Recording, StoredWindow
from lt_modprof.storage.window_choice import place

# Walking a large or remote folder is slow, and every open tab polls.
_MIN_SECONDS_BETWEEN_SCANS = 1.0
_REST_PER_SECOND_OF_SCAN = 10


@dataclass(frozen=True)
class LogFolder:
    """A folder that TensorBoard was started on."""

    name: str
    folder: str

    def holds(self, path: str) -> bool:
        """Whether it is a plain file in the folder or in one linked from it, and no link that leads out."""
        if filesystem.is_remote(self.folder):
            return ".." not in path.removeprefix(self.folder).split("/")
        real = os.path.realpath(path)
        is_inside = real.startswith(os.path.join(os.path.realpath(self.folder), ""))
        return (is_inside or not os.path.islink(path)) and os.path.isfile(real)

    def name_of(self, folder: str) -> str:
        below = folder.removeprefix(self.folder).strip("/" + os.sep)
        return without_secrets("/".join(filter(None, (self.name, below))) or ".")

    def windows(self, by_any_name: bool) -> list[StoredWindow]:
        found = map(self.confine, layout.find_windows(self.folder, by_any_name))
        return [window for window in found if window.recordings]

    def json_files(self) -> list[str]:
        return list(filter(self.holds, layout.other_json_files(self.folder)))

    def confine(self, window: StoredWindow) -> StoredWindow:
        def allowed(path: str | None) -> str | None:
            return path if path and self.holds(path) else None

        kept = (replace(r, trace=allowed(r.trace), profile=allowed(r.profile)) for r in window.recordings)
        return replace(window, recordings=tuple(recording for recording in kept if recording.path))


@dataclass(frozen=True)
class ListedRun:
    name: str
    root: LogFolder
    windows: dict[str, StoredWindow]  # by id, oldest first
    revision: str  # changes when a window is added, pruned or rewritten


def roots(logdir: str | None, logdir_spec: str | None) -> list[LogFolder]:
    if logdir:
        return [LogFolder("", _normal(logdir))]
    found = []
    for entry in filter(None, (logdir_spec or "").split(",")):
        name, colon, folder = entry.partition(":")
        is_named = colon and not folder.startswith("//") and not os.path.isabs(entry)
        found.append(LogFolder(name, _normal(folder)) if is_named else LogFolder(entry, _normal(entry)))
    return found


def _normal(folder: str) -> str:
    if filesystem.is_remote(folder):
        scheme, _, path = folder.partition("://")
        if scheme not in ("file", "local"):  # those two have links, which only a local path can resolve
            return folder.rstrip("/")
        folder = path
    return os.path.abspath(os.path.expanduser(folder))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def fingerprint(window: StoredWindow) -> str:
    """A saved profile is rewritten at the end of its epoch, so its name does not identify its content."""
    return digest(*((recording.path, _stat(recording)) for recording in window.recordings))


def _stat(recording: Recording) -> Any:
    try:
        if filesystem.is_remote(recording.path):
            import fsspec

            remote, inner = fsspec.core.url_to_fs(recording.path)
            return remote.ukey(inner)
        status = os.stat(recording.path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class Catalog:
    def __init__(self, folders: list[LogFolder]) -> None:
        self.roots = folders
        self._lock = threading.Lock()
        self._runs: dict[str, ListedRun] = {}
        self._fresh_until = float("-inf")

    def runs(self) -> dict[str, ListedRun]:
        """By id. Our own training run with the newest window comes first."""
        with self._lock:
            start = time.monotonic()
            if start >= self._fresh_until:
                found = [run for root in self.roots for run in _scan(root)]
                found.sort(key=lambda run: place(run.windows.values()))
                self._runs = {digest(run.root.folder, run.name): run for run in found}
                end = time.monotonic()
                rest = max(_MIN_SECONDS_BETWEEN_SCANS, _REST_PER_SECOND_OF_SCAN * (end - start))
                self._fresh_until = end + rest
            return self._runs

    def find(self, window_id: str) -> tuple[ListedRun, StoredWindow] | None:
        for run in self.runs().values():
            if window_id in run.windows:
                # A file may have been replaced by a link since the scan.
                window = run.root.confine(run.windows[window_id])
                return (run, window) if window.recordings else None
        return None


def _each_trace(window: StoredWindow) -> list[StoredWindow]:
    """Another tool's traces in one folder may be ranks of one window, or be unrelated."""
    if window.name or len(window.recordings) == 1:
        return [window]
    singles = [replace(window, recordings=(each,)) for each in reversed(window.recordings)]
    numbers = {each: window.rank_of(each) for each in window.latest}
    has_ranks = 0 in numbers.values()
    latest = [each for each, rank in numbers.items() if each.is_stamped or (has_ranks and rank is not None)]
    ranks = tuple(sorted(latest, key=lambda each: -each.stamp))
    if len(ranks) < 2:
        return singles
    return [*singles, replace(window, recordings=ranks)]


def _scan(root: LogFolder) -> list[ListedRun]:
    by_run: dict[tuple[tuple[str, int], bool], dict[str, StoredWindow]] = {}
    for found in root.windows(by_any_name=True):
        for window in _each_trace(found):
            files = () if window.name else [each.path for each in window.recordings]
            windows = by_run.setdefault((window.run, bool(window.name)), {})
            windows[digest(window.run_folder, window.name, files)] = window
    runs = []
    for (run, is_ours), windows in by_run.items():
        ordered = list(windows.values())
        name = run_title(ordered[0], root.name_of(ordered[0].run_folder))
        if not is_ours and (run, True) in by_run:
            name += " (other files)"
        # Only recent windows are still being written to.
        revision = digest(ordered, *map(fingerprint, ordered[-2:]))
        runs.append(ListedRun(name, root, windows, revision))
    return runs
