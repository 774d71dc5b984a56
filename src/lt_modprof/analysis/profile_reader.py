"""From a path to a profile: the way that `load`, the command line and the Modules tab all take."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import attribute
from lt_modprof.analysis.findings import with_account, with_findings
from lt_modprof.analysis.job_reader import job_of, with_job
from lt_modprof.analysis.summary import summarise
from lt_modprof.collector import keep_for_exit, without_gc
from lt_modprof.errors import InputError, NotATrace
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.schema import ProfileData, Run, Stage
from lt_modprof.storage import filesystem, layout
from lt_modprof.storage.window_choice import WindowChoice, read_newest
from lt_modprof.trace import document
from lt_modprof.trace.content import DEFAULT_MAX_BYTES, TraceSource
from lt_modprof.trace.pieces import TraceFile
from lt_modprof.trace.reader import Trace, read_trace

Progress = Callable[[str], None]
# A comparison and a history begin alike, but have a verdict.
_PROFILE_START = re.compile(rb'\A\s*\{\s*"schema_version":\s*(\d{1,9})\s*,(?![^{]*"verdict")')
_PROFILE_SCALE = 16  # most profiles then come in one chunk. Joining several costs as much as unpacking them
_SAME_WINDOW_NS = 3600 * 10**9  # generous, since the clocks of hosts differ


def _silent(activity: str) -> None:
    pass


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        with without_gc():
            yield
    except InputError as error:
        named = type(error)(f"{path}: {error}")
        named.path = path
        raise named from None


def load_file(path: str, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent) -> ProfileData:
    name = filesystem.shown_name(path)
    with reading(path):
        progress(f"reading {name}")
        keep_for_exit(None)  # never two traces at once
        found = TraceFile(TraceSource(path, max_bytes)).read(_trace_or_profile)
        if not isinstance(found, Trace):
            return with_account(found)
        progress(f"analysing {found.event_count:,} events of {name}")
        attribution = attribute(found)
        keep_for_exit(attribution)
        return with_findings(summarise(attribution))


def load_saved(path: str, max_bytes: int = DEFAULT_MAX_BYTES) -> ProfileData:
    """A saved profile without its operators and stacks. Raises NotATrace for any other kind of file."""
    with reading(path):
        chunks = TraceSource(path, max_bytes).chunks(_PROFILE_SCALE)
        start = next(filter(bytes.strip, chunks), b"")
        version = _PROFILE_START.search(start)
        if version is None and path.endswith(layout.PROFILE_SUFFIX):
            raise InputError("it is a damaged profile (it has no schema_version)")
        if version is None:
            raise NotATrace("it is not a saved profile")
        return document.decode_profile(b"".join([start, *chunks]), int(version[1]), with_details=False)


def _trace_or_profile(pieces: Iterator[document.Piece]) -> Trace | ProfileData:
    first = next(pieces)
    if first.events is None:
        return document.decode_profile(first.text, first.document.schema_version or 0)
    return read_trace(chain([first], pieces))


def load_window(
    window: layout.StoredWindow, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent
) -> ProfileData:
    """Merge the ranks, holding one trace at a time."""

    profiles = _profiles(window, max_bytes, progress)
    path, newest = next(profiles)
    if newest.ranks:  # merged already
        return newest
    if not window.name and newest.run.world_size == 1:
        return _by_file_names(window, path, newest, profiles)

    def identity(run: Run) -> tuple[object, ...]:
        return run.world_size, run.expected_ranks, run.step, run.torch_version

    def ranks() -> Iterator[ProfileData]:
        seen = {newest.run.rank}
        yield newest
        while len(seen) < newest.run.world_size and (found := next(profiles, None)):
            profile = found[1]
            if (
                not profile.ranks
                and profile.run.rank not in seen
                and identity(profile.run) == identity(newest.run)
            ):
                seen.add(profile.run.rank)
                yield profile

    merged = merge(ranks())
    return with_findings(merged) if merged.ranks else merged


def load_ranks(window: layout.StoredWindow, ranks: Sequence[int]) -> Iterator[ProfileData]:
    """Some ranks' own profiles. Files whose names show them to be of other ranks are not read."""
    wanted = set(ranks)
    for recording in window.recordings:
        named = window.rank_of(recording)
        if wanted and named in (None, *wanted):
            try:
                profile = _load_recording(recording, DEFAULT_MAX_BYTES, _silent)
            except NotATrace:  # such as a config.json
                continue
            rank = profile.run.rank if profile.run.world_size > 1 else named
            if rank in wanted and not profile.ranks:  # a merged profile is no rank's own
                wanted.remove(rank)
                yield replace(
                    profile, run=replace(profile.run, rank=rank, world_size=max(profile.run.world_size, 2))
                )


def _load_recording(recording: layout.Recording, max_bytes: int, progress: Progress) -> ProfileData:
    try:
        return load_file(recording.path, max_bytes, progress)
    except InputError as error:
        if not (recording.profile and recording.trace):
            raise
        try:
            profile = load_file(recording.trace, max_bytes, progress)
        except InputError:
            raise error from None
        return replace(profile, run=replace(profile.run, damaged_profile=True))


def _by_file_names(
    window: layout.StoredWindow, path: str, newest: ProfileData, others: Iterator[tuple[str, ProfileData]]
) -> ProfileData:
    """Of traces that do not say which rank they are. Names such as `rank1_trace.json` may."""
    numbers = {each.path: layout.rank_in_name(each.path) for each in window.latest}
    ranks = [rank for rank in numbers.values() if rank is not None]
    # With no rank 0, the word means something else, as in `lora_rank8.json`.
    if numbers[path] is None or 0 not in ranks or len(ranks) < 2 or len(set(ranks)) < len(ranks):
        unread = sorted(window.file_name(each) for each in numbers if each != path)
        return replace(newest, run=replace(newest.run, unread_files=tuple(unread)))

    def ranked() -> Iterator[ProfileData]:
        for each, profile in chain([(path, newest)], others):
            rank = numbers.get(each)
            if rank is not None and not profile.ranks:
                yield replace(profile, run=replace(profile.run, rank=rank, world_size=max(ranks) + 1))

    return with_findings(merge(ranked()))


def _profiles(
    window: layout.StoredWindow, max_bytes: int, progress: Progress
) -> Iterator[tuple[str, ProfileData]]:
    """The newest of each process with its path, newest first. There is at least one."""
    workers: set[tuple[str, str]] = set()
    newest: layout.Recording | None = None
    others: list[NotATrace] = []  # such as a config.json beside rank0.json
    for recording in window.recordings:
        is_stale = newest and recording.is_stamped and newest.stamp - recording.stamp > _SAME_WINDOW_NS
        if is_stale or (recording.folder, recording.worker) in workers:
            continue
        workers.add((recording.folder, recording.worker))
        try:
            profile = _load_recording(recording, max_bytes, progress)
        except NotATrace as error:
            if recording.is_stamped:
                raise
            others.append(error)
            continue
        newest = newest or recording
        yield recording.path, profile
    if newest is None:
        raise others[0]


def load_path(
    path: str, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent, stage: Stage | None = None
) -> tuple[ProfileData, WindowChoice]:
    try:
        windows = layout.find_windows(path) if filesystem.is_folder(path) else None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    if windows is None:
        profile, choice = load_file(path, max_bytes, progress), WindowChoice()
    else:
        profile, choice = read_newest(
            path, windows, stage, lambda each: load_window(each, max_bytes, progress)
        )
    check_stage(path, profile, stage)
    return (with_job(profile, job_of(choice.window)) if choice.window else profile), choice


def check_stage(name: str, profile: ProfileData, stage: Stage | None) -> None:
    if stage not in (None, profile.run.stage):
        raise InputError(f"{name}: it is of the stage {profile.run.stage}, not {stage}")
