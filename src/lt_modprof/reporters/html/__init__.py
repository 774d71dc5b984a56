"""The HTML page: one renderer for report files, notebooks and the TensorBoard tab."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec.structs import replace

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import for_sharing
from lt_modprof.regression.diff import compare
from lt_modprof.regression.history.history_data import HistoryData
from lt_modprof.reporters import text
from lt_modprof.reporters.html import assets, history_chart
from lt_modprof.reporters.html.diff_view import diff_view
from lt_modprof.reporters.html.history_page import history_page
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.html.sharing import shareable_json
from lt_modprof.reporters.html.view import View
from lt_modprof.reporters.html.window_view import window_view
from lt_modprof.reporters.sections.module_groups import Grouping
from lt_modprof.reporters.sections.sources import run_title, source_of
from lt_modprof.reporters.sections.values import printable
from lt_modprof.storage import layout

__all__ = ["diff_html", "history_html", "notebook_html", "profile_html", "report_html"]

_START = 'mountPage(document.querySelector("main"), JSON.parse(document.getElementById("view").textContent));'


def report_html(
    profile: ProfileData,
    path: str,
    module: str | None = None,
    notes: Sequence[str] = (),
    grouping: Grouping = None,
    window: layout.StoredWindow | None = None,
) -> str:
    """One self-contained file, which opens on `module` or `grouping`.

    The `window` of the folder `path` that the profile was loaded from adds the ranks and the trend.
    """
    if window:
        others = layout.find_windows(path)
        view = window_view(profile, run_title(window, window.run_folder or path), window, others)
    else:
        view = replace(report_view(profile), sources=[source_of(profile, path, None)])
    if module is not None:
        view = replace(view, first_choice=module)
    if grouping == "type" and view.types:
        view = replace(view, first_choice=view.types[0].name if len(view.types) == 1 else view.types[1].name)
    if isinstance(grouping, int):
        view = replace(view, first_depth=str(grouping))
    view = replace(view, notes=[*notes, *view.notes])
    return _document(view, for_sharing(text.with_notes(text.report(profile, grouping=grouping), notes)))


def diff_html(
    before: ProfileData,
    after: ProfileData,
    paths: Sequence[str] = (),
    windows: Sequence[layout.StoredWindow | None] = (None, None),
    notes: Sequence[str] = (),
) -> str:
    sources = []
    for side, profile, path, window in zip(
        ("Before", "After"), (before, after), paths, windows, strict=False
    ):
        run_name = run_title(window, window.run_folder or path) if window else path
        sources.append(source_of(profile, run_name, window, side))
    view = diff_view(before, after, sources)
    view = replace(view, notes=[*notes, *view.notes])
    return _document(view, for_sharing(text.with_notes(text.diff_report(compare(before, after)), notes)))


def history_html(history: HistoryData) -> str:
    """One self-contained file without scripts."""
    template = _templates().overlay(finalize=_shareable).get_template("history.html")
    return template.render(
        page=history_page(history), size=history_chart, style=Markup(assets.history_style())
    )


def profile_html(profile: ProfileData) -> str:
    """Of a profile alone, for which no file is read."""
    return _document(report_view(profile), for_sharing(text.report(profile)))


def notebook_html(profile: ProfileData) -> str:
    """A frame of its own keeps each page's styles, ids and scripts away from the notebook's."""
    summary = for_sharing(text.report(profile))
    document = _document(report_view(profile), summary)
    return _templates().get_template("notebook.html").render(document=document, summary=summary)


def _shareable(value: object) -> object:
    """Numbers, and markup of our own, stay as they are."""
    return printable(for_sharing(value)) if type(value) is str else value


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("lt_modprof.reporters.html"), autoescape=True, undefined=StrictUndefined
    )


def _document(view: View, shareable_text: str) -> str:
    script = f'"use strict";\n{assets.script()}\n{_START}'
    # Without "<", no name can end the element that holds the data.
    data = shareable_json(view).replace("<", "\\u003c")
    template = _templates().get_template("page.html")
    return template.render(
        title=for_sharing(view.title),
        summary=shareable_text,
        data=Markup(data),
        style=Markup(assets.style()),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
