"""The HTML page: one renderer for report files, notebooks and the TensorBoard tab."""

import base64
import hashlib
from functools import cache

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lt_modprof.reporters import text
from lt_modprof.reporters.html import assets
from lt_modprof.reporters.html.comparison import diff_view
from lt_modprof.reporters.html.report import report_view
from lt_modprof.reporters.html.trend import trend
from lt_modprof.reporters.html.view import View
from lt_modprof.schema import ProfileData
from lt_modprof.trace import layout, storage

__all__ = ["diff_html", "notebook_html", "report_html"]

_START = 'mount(document.querySelector("main"), JSON.parse(document.getElementById("view").textContent));'


def report_html(profile: ProfileData, path: str) -> str:
    """One self-contained file. If `path` is a folder, with the trend over its newest run."""
    found = layout.find_windows(path) if storage.is_folder(path) else []
    windows = [window for window in found if window.stage == profile.run.stage]
    if not windows:
        return _document(report_view(profile), text.report(profile))
    # Training may have added a window since the profile was loaded.
    step = f"step{profile.run.step or 0:06d}"
    run = [window for window in windows if window.run_folder == windows[-1].run_folder]
    current = next((window for window in run[::-1] if step in window.name.split("-")), run[-1])
    return _document(report_view(profile, *trend(profile, current, run)), text.report(profile))


def diff_html(before: ProfileData, after: ProfileData) -> str:
    view = diff_view(before, after)
    return _document(view, "\n".join(each.message for each in view.advice) or "No significant slowdown.")


def notebook_html(profile: ProfileData) -> str:
    """A frame of its own keeps each page's styles, ids and scripts away from the notebook's."""
    summary = text.report(profile)
    document = _document(report_view(profile), summary)
    return _templates().get_template("notebook.html").render(document=document, summary=summary)


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("lt_modprof.reporters.html"), autoescape=True, undefined=StrictUndefined
    )


def _document(view: View, summary: str) -> str:
    script = f'"use strict";\n{assets.script()}\n{_START}'
    # Without "<", no name can end the element that holds the data.
    data = msgspec.json.encode(view).decode().replace("<", "\\u003c")
    template = _templates().get_template("page.html")
    return template.render(
        title=view.title,
        summary=summary,
        data=Markup(data),
        style=Markup(assets.style()),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
