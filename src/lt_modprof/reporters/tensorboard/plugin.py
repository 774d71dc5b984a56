"""The tab's routes. They answer with the same views that the HTML report embeds."""

import json
import logging
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from typing import Any

import msgspec
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug import Request, Response
from werkzeug.wsgi import wrap_file

from lt_modprof.analysis.profile_reader import load_window
from lt_modprof.errors import InputError, describe, traceback_of
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.html import assets
from lt_modprof.reporters.html.diff_view import diff_view
from lt_modprof.reporters.html.window_view import window_view
from lt_modprof.reporters.sections.sources import source_of
from lt_modprof.reporters.sections.trend import MAX_WINDOWS, TrendPoint, read_point, window_label
from lt_modprof.reporters.sections.values import told_apart
from lt_modprof.reporters.tensorboard.catalog import Catalog, ListedRun, digest, fingerprint, roots
from lt_modprof.storage import filesystem
from lt_modprof.storage.layout import StoredWindow

_PROFILES_KEPT = 4
_RUN_LABEL_LENGTH = 48
_RANK = re.compile(r"-rank(\d+)(?:-v\d+)?$")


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
        revision = digest(*(run.revision for run in runs.values()))
        if request.args.get("known") == revision:
            return _json(request, {"revision": revision})
        labels = told_apart((run.name for run in runs.values()), _RUN_LABEL_LENGTH)
        listed = [
            {
                "id": run_id,
                "name": _text(run.name),
                "label": _text(labels[run.name]),
                "revision": run.revision,
                "windows": [
                    {
                        "id": window_id,
                        "name": _text(window.name or window_label(window)),
                        "label": _text(window_label(window)),
                        "step": window.step,
                        "traces": _traces(window),
                    }
                    for window_id, window in run.windows.items()
                ],
            }
            for run_id, run in runs.items()
        ]
        return _json(request, {"revision": revision, "runs": listed})

    def _report(self, request: Request) -> Any:
        run, window = self._find(request, "window")

        def point(other: StoredWindow) -> TrendPoint:
            other = run.root.confine(other)
            if not other.recordings:
                raise InputError("it is gone")
            return self._point(other, fingerprint(other))

        with self._analysing:
            profile = self._load(window)
            view = window_view(profile, run.name, window, list(run.windows.values()), point)
        return _json(request, {"view": view})

    def _diff(self, request: Request) -> Any:
        sides = {side: self._find(request, side.lower()) for side in ("Before", "After")}
        with self._analysing:
            before, after = profiles = [self._load(window) for _, window in sides.values()]
            sources = [
                source_of(profile, run.name, window, side)
                for profile, (side, (run, window)) in zip(profiles, sides.items(), strict=True)
            ]
            view = diff_view(before, after, sources)
        return _json(request, {"view": view})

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

    def _load(self, window: StoredWindow) -> ProfileData:
        return self._profile(window, fingerprint(window))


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


def _traces(window: StoredWindow) -> list[dict[str, str]]:
    found = []
    for recording in window.recordings:
        if recording.trace:
            rank = _RANK.search(recording.folder) if window.name else None
            label = f"rank {rank[1]}" if rank else _text(window.file_name(recording.trace))
            found.append({"id": digest(recording.trace), "label": label})
    return sorted(found, key=lambda trace: (len(trace["label"]), trace["label"]))
