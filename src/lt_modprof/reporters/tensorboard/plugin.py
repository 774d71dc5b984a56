"""The tab's routes. They answer with the same views that the HTML report embeds."""

import json
import logging
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug import Request, Response
from werkzeug.wsgi import wrap_file

from lt_modprof.analysis.job_reader import job_of, with_job
from lt_modprof.analysis.profile_reader import load_window
from lt_modprof.errors import InputError, describe, traceback_of
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import without_secrets
from lt_modprof.regression.history.stored_runs import RunReader
from lt_modprof.reporters.html import assets, history_html
from lt_modprof.reporters.html.diff_view import diff_view
from lt_modprof.reporters.html.window_view import window_view
from lt_modprof.reporters.sections.job_words import stall_sentence, state_sentence
from lt_modprof.reporters.sections.sources import source_of
from lt_modprof.reporters.sections.trend import MAX_WINDOWS, TrendPoint, read_point, window_label
from lt_modprof.reporters.sections.values import told_apart
from lt_modprof.reporters.tensorboard.catalog import Catalog, ListedRun, digest, fingerprint, roots
from lt_modprof.storage import filesystem
from lt_modprof.storage.layout import StoredWindow
from lt_modprof.trace.content import DEFAULT_MAX_BYTES

_PROFILES_KEPT = 4
_HISTORY_MODULES = 10
_RUN_LABEL_LENGTH = 48


class _NotFoundError(Exception):
    pass


class ModulesTab(TBPlugin):  # type: ignore[misc]
    plugin_name = "lt_modprof"

    def __init__(self, context: Any) -> None:
        logdir = getattr(context.flags, "logdir", context.logdir)
        self._catalog = Catalog(roots(logdir, getattr(context.flags, "logdir_spec", None)))
        # One analysis at a time: a trace without a saved profile can take gigabytes.
        self._analysing = threading.Lock()
        self._profile = lru_cache(_PROFILES_KEPT)(lambda window, fingerprint: load_window(window))
        self._point = lru_cache(2 * MAX_WINDOWS)(lambda window, fingerprint: read_point(window))
        # Only reading a window tells whether it can be read. By id: its fingerprint then, and the error.
        self._failures: dict[str, tuple[str, str]] = {}

    def is_active(self) -> bool:
        """Also with nothing to show: the empty tab says how to record, and fills once training starts."""
        return True

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Modules", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/index.js": _route(self._script),
            "/runs": _route(self._runs),
            "/report": _route(self._report),
            "/diff": _route(self._diff),
            "/job": _route(self._job),
            "/history": _route(self._history),
            "/trace": _route(self._trace),
        }

    def _script(self, request: Request) -> Any:
        own = files("lt_modprof.reporters.tensorboard")
        style = assets.style() + own.joinpath("tab.css").read_text(encoding="utf-8")
        parts = [assets.script(), f"const STYLE = {json.dumps(style)};"]
        parts.append(own.joinpath("tab.js").read_text(encoding="utf-8"))
        return Respond(request, "\n".join(parts), "text/javascript")

    def _runs(self, request: Request) -> Any:
        runs = self._catalog.runs()
        problems = self._problems()
        revision = digest(problems, *(run.revision for run in runs.values()))
        if request.args.get("known") == revision:
            return _json(request, {"revision": revision})
        labels = told_apart((run.name for run in runs.values()), _RUN_LABEL_LENGTH)
        listed = [
            {
                "id": run_id,
                "name": _text(run.name),
                "label": _text(labels[run.name] + _continuation(run)),
                "revision": run.revision,
                "windows": [
                    {
                        "id": window_id,
                        "name": _text(window.name or window_label(window)),
                        "folder": _text(_folder_name(run, window)),
                        "label": _text(window_label(window)),
                        "is_capture": window.is_capture,
                        "problem": problems.get(window_id),
                        "step": window.step,
                        "traces": _traces(window),
                    }
                    for window_id, window in run.windows.items()
                ],
            }
            for run_id, run in runs.items()
        ]
        return _json(request, {"revision": revision, "runs": listed})

    def _problems(self) -> dict[str, str]:
        """Of the windows that failed, and have not changed since."""
        problems = {}
        for window_id, (failed_as, problem) in self._failures.copy().items():
            found = self._catalog.find(window_id)
            if found and fingerprint(found[1]) == failed_as:
                problems[window_id] = problem
            else:
                self._failures.pop(window_id, None)
        return problems

    def _job(self, request: Request) -> Any:
        """What the job that wrote a window is doing. `revision` changes when its report should."""
        _, window = self._find(request, "window")
        job = job_of(window)
        if job is None:
            return _json(request, {})
        stalls = [stall for stall in job.stalls if not stall.is_over]
        text = " ".join(filter(None, [state_sentence(job), stall_sentence(stalls)]))
        late = job.straggler and (job.straggler.rank, job.straggler.cause)
        revision = digest(job.changes, len(job.stalls) - len(stalls), late)
        return _json(request, {"state": job.state, "text": _text(text), "revision": revision})

    def _report(self, request: Request) -> Any:
        run, window = self._find(request, "window")

        def point(other: StoredWindow) -> TrendPoint:
            other = run.root.confine(other)
            if not other.recordings:
                raise InputError("it is gone")
            return self._point(other, fingerprint(other))

        with self._analysing:
            profile = self._load(request.args["window"], window)
            if request.args.get("with_job"):
                profile = with_job(profile, job_of(window))
            windows = list(run.windows.values())
            view = window_view(_without_state(profile), _folder_name(run, window), window, windows, point)
        return _json(request, {"view": view})

    def _diff(self, request: Request) -> Any:
        sides = {side: self._find(request, side.lower()) for side in ("Before", "After")}
        with self._analysing:
            before, after = profiles = [
                self._load(request.args[side.lower()], window) for side, (_, window) in sides.items()
            ]
            sources = [
                source_of(profile, _folder_name(run, window), window, side)
                for profile, (side, (run, window)) in zip(profiles, sides.items(), strict=True)
            ]
            view = diff_view(before, after, sources)
        return _json(request, {"view": view})

    def _history(self, request: Request) -> Any:
        from lt_modprof.regression.history.build import read_history  # it loads scipy

        roots = {root.folder: root for root in self._catalog.roots}
        reader = RunReader(
            "train",
            DEFAULT_MAX_BYTES,
            lambda activity: None,
            lambda folder: roots[folder].windows(by_any_name=False),
            lambda folder: roots[folder].json_files(),
        )
        try:
            with self._analysing:
                history = read_history(reader, list(roots), _HISTORY_MODULES, without_secrets)
        except InputError as error:
            return Respond(request, _text(describe(error)), "text/plain")
        return Respond(request, history_html(history), "text/html")

    def _trace(self, request: Request) -> Any:
        _, window = self._find(request, "window")
        paths = {digest(each.trace): each.trace for each in window.recordings if each.trace}
        path = paths.get(request.args.get("trace", ""))
        if path is None:
            raise _NotFoundError
        try:
            file = filesystem.open_file(path)
        except OSError:
            raise _NotFoundError from None
        name = re.sub(r"[^\w.-]", "_", filesystem.shown_name(path), flags=re.ASCII)
        return Response(
            wrap_file(request.environ, file, 1 << 20),
            content_type="application/octet-stream",
            headers={
                "Content-Disposition": f'attachment; filename="{name}"',
                "X-Content-Type-Options": "nosniff",
            },
            direct_passthrough=True,
        )

    def _find(self, request: Request, argument: str) -> tuple[ListedRun, StoredWindow]:
        found = self._catalog.find(request.args.get(argument, ""))
        if found is None:
            raise _NotFoundError
        return found

    def _load(self, window_id: str, window: StoredWindow) -> ProfileData:
        as_it_is = fingerprint(window)
        try:
            profile = self._profile(window, as_it_is)
        except Exception as error:
            self._failures[window_id] = as_it_is, _text(describe(error))
            raise
        self._failures.pop(window_id, None)
        return profile


def _folder_name(run: ListedRun, window: StoredWindow) -> str:
    """A resumed run may go on in another folder than the one that it is named after."""
    return run.name if window.run_folder == window.run[0] else run.root.name_of(window.run_folder)


def _continuation(run: ListedRun) -> str:
    """Such as " → version_1", so that the reader finds the folder that a resumed run now writes to."""
    newest = next(reversed(run.windows.values()))
    first = Path(newest.run[0]).parts
    return "".join(
        f" → {part}" for part, old in zip(Path(newest.run_folder).parts, first, strict=True) if part != old
    )


def _without_state(profile: ProfileData) -> ProfileData:
    """The toolbar keeps up with that, while a page stays as it was drawn."""
    if profile.job is None:
        return profile
    past = tuple(stall for stall in profile.job.stalls if stall.is_over)
    return replace(profile, job=replace(profile.job, state=None, stalls=past))


def _route(handler: Callable[[Request], Any]) -> Any:
    def respond(request: Request) -> Any:
        try:
            return handler(request)
        except _NotFoundError:
            return _json(request, {"error": "The log folder has no such window or trace."}, 404)
        except Exception as error:
            if not isinstance(error, InputError):
                logging.getLogger("tensorboard").error(
                    "lt_modprof: %s failed\n%s", request.path, traceback_of(error)
                )
            # A damaged file is an answer about the log folder, and not a failure of the request.
            return _json(request, {"error": _text(describe(error))})

    return Request.application(respond)


def _json(request: Request, body: object, status: int = 200) -> Any:
    return Respond(request, msgspec.json.encode(body), "application/json", code=status)


def _text(name: str) -> str:
    """File names need not be valid UTF-8."""
    return name.encode(errors="replace").decode()


def _traces(window: StoredWindow) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for recording in window.recordings:
        if recording.trace:
            rank = window.rank_of(recording)
            label = f"rank {rank}" if window.name else _text(window.file_name(recording.trace))
            found.append({"id": digest(recording.trace), "label": label, "rank": rank})
    return sorted(found, key=lambda trace: (len(trace["label"]), trace["label"]))
