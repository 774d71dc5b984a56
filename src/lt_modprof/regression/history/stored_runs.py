"""From paths to runs. A saved profile is read without its operators, and no trace beside it is opened."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from lt_modprof.analysis.profile_reader import Progress, check_stage, load_file, load_saved, load_window
from lt_modprof.errors import InputError, NotATrace
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.origin import Origin
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.regression.history.history_data import Skipped
from lt_modprof.storage import filesystem, layout


class ReadWindow(NamedTuple):
    profile: ProfileData
    path: str  # as `report` and `diff` take it
    stamp: int  # in ns: when it was written
    load_whole: Callable[[], ProfileData]


class StoredRun(NamedTuple):
    path: str
    windows: list[ReadWindow]  # oldest first


def origin_of(profile: ProfileData) -> Origin | None:
    """A trace has none, and only the first of the recording ranks has asked git."""
    first_rank = min(profile.run.expected_ranks or (0,))
    return profile.origin if profile.run.rank == first_rank else None


def _measurement(profile: ProfileData) -> object:
    """Equal for the copies of one window."""
    origin = origin_of(profile)
    return origin and origin.started, profile.run.step, round(profile.wall_ms, 4)


class RunReader:
    """It gives one run at a time, since a thousand would not fit in memory."""

    def __init__(
        self,
        stage: Stage,
        max_bytes: int,
        progress: Progress,
        find_windows: Callable[[str], list[layout.StoredWindow]] = layout.find_windows,
        find_json_files: Callable[[str], list[str]] = layout.other_json_files,
    ) -> None:
        self._find_windows = find_windows
        self._find_json_files = find_json_files
        self.skipped: list[Skipped] = []
        self._stage = stage
        self._max_bytes = max_bytes
        self._progress = progress
        self._canonical = cache(filesystem.canonical)
        self._seen: set[str] = set()  # paths may overlap
        self._measurements: set[object] = set()  # a saved profile may be a copy of a window

    def runs_in(self, path: str) -> Iterator[StoredRun]:
        """Raises InputError if there is no such path."""
        try:
            is_folder = filesystem.is_folder(path)
            if not (is_folder or filesystem.is_file(path)):
                raise InputError(f"{path}: no such file or folder")
            windows = self._find_windows(path) if is_folder else []
            json_files = self._find_json_files(path) if is_folder else []
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error}") from None
        if not is_folder:
            yield from self._run_of_file(path)
            return
        by_folder: dict[str, list[layout.StoredWindow]] = defaultdict(list)
        for window in windows:
            if window.stage == self._stage or not window.name:
                by_folder[window.folder].append(window)
        for folder, found in by_folder.items():
            self._progress(f"reading {filesystem.shortest(folder)}")
            yield from self._our_runs(folder, [window for window in found if window.name], path)
            for window in found:
                if not window.name:
                    yield from self._loose_runs(window)
        has_saved = False
        for file in json_files:
            with suppress(NotATrace):  # such as a config.json
                if filesystem.is_file(file) and self._is_new(file):
                    yield from self._run_of_saved(file, skips_copy=True)
                    has_saved = True
        if not (by_folder or has_saved):
            lacks = f"window of the stage {self._stage}" if windows else "traces or saved profiles"
            self.skipped.append(Skipped(path, f"it holds no {lacks}"))

    def _is_new(self, path: str, folder: str = "") -> bool:
        """The `folder` that it lies below is resolved only once."""
        place = self._canonical(folder) + path.removeprefix(folder) if folder else self._canonical(path)
        is_new = place not in self._seen
        self._seen.add(place)
        return is_new

    def skip(self, path: str, error: InputError) -> None:
        self.skipped.append(Skipped(path, str(error).removeprefix(f"{path}: ")))

    def _run_of_file(self, path: str) -> Iterator[StoredRun]:
        if not self._is_new(path):
            return
        load = partial(load_file, path, self._max_bytes)
        try:
            profile = load()
            check_stage(path, profile, self._stage)
        except InputError as error:
            self.skip(path, error)
            return
        yield StoredRun(path, [ReadWindow(profile, path, layout.stamp_of(path), load)])

    def _our_runs(
        self, folder: str, windows: Sequence[layout.StoredWindow], given: str
    ) -> Iterator[StoredRun]:
        """Runs are told apart by their start, so a resumed part is one: it may be of another commit."""
        runs: dict[str | int, list[ReadWindow]] = defaultdict(list)
        starts: dict[int, str | None] = {}
        for window in windows:
            newest = window.recordings[0]
            if not self._is_new(newest.path, folder):
                continue
            profile = self._without_operators(window)
            if profile is None:
                continue
            self._measurements.add(_measurement(profile))
            load = partial(load_window, window, self._max_bytes)
            if origin := origin_of(profile):
                starts[window.fit] = origin.started
            first_rank = min(window.recordings, key=lambda each: window.rank_of(each) or 0)
            runs[starts.get(window.fit) or window.fit].append(
                ReadWindow(profile, first_rank.folder, newest.stamp, load)
            )
        has_one_run = len({window.fit for window in windows}) == 1 and len(runs) == 1
        for read in runs.values():
            is_whole_folder = has_one_run and self._canonical(read[-1].path) != self._canonical(given)
            yield StoredRun(folder if is_whole_folder else read[-1].path, read)

    def _without_operators(self, window: layout.StoredWindow) -> ProfileData | None:
        """None if it is skipped."""
        saved = [each.profile for each in window.recordings if each.profile]
        path, ranks = window.recordings[0].path, []
        try:
            if not saved:
                return load_window(window, self._max_bytes)
            for path in saved:
                ranks.append(load_saved(path, self._max_bytes))
        except InputError as error:
            self.skip(path, error)
            return None
        return merge(ranks)

    def _loose_runs(self, window: layout.StoredWindow) -> Iterator[StoredRun]:
        """Each profile that someone has saved there is a run. Another tool's traces together are one."""
        has_traces = has_profiles = False
        for recording in reversed(window.recordings):
            if not self._is_new(recording.path):
                continue
            try:
                for run in self._run_of_saved(recording.path):
                    has_profiles = True
                    yield run
            except NotATrace:  # it is no profile, and may be a trace
                has_traces = True
        if has_traces and not has_profiles:
            yield from self._run_of_traces(window)

    def _run_of_saved(self, path: str, skips_copy: bool = False) -> Iterator[StoredRun]:
        """Raises NotATrace if the file is no saved profile."""
        try:
            profile = load_saved(path, self._max_bytes)
            check_stage(path, profile, self._stage)
        except NotATrace:
            raise
        except InputError as error:
            self.skip(path, error)
            return
        if skips_copy and _measurement(profile) in self._measurements:
            self.skipped.append(Skipped(path, "it is a copy of a window that is read already"))
            return
        self._measurements.add(_measurement(profile))
        load = partial(load_file, path, self._max_bytes)
        yield StoredRun(path, [ReadWindow(profile, path, layout.stamp_of(path), load)])

    def _run_of_traces(self, window: layout.StoredWindow) -> Iterator[StoredRun]:
        folder, load = window.run_folder, partial(load_window, window, self._max_bytes)
        try:
            profile = load()
            check_stage(folder, profile, self._stage)
        except InputError as error:
            self.skip(folder, error)
            return
        yield StoredRun(folder, [ReadWindow(profile, folder, window.recordings[0].stamp, load)])
