"""The page's scripts and styles. The scripts are joined into one scope, so there is no build step."""

from functools import cache
from importlib.resources import files

_SCRIPTS = (
    "dom",
    "format",
    "theme",
    "store",
    "summary",
    "icicle",
    "columns",
    "tree",
    "charts",
    "details",
    "sections",
    "roofline",
    "memory",
    "address",
    "app",
)
_STYLES = ("base", "summary", "icicle", "modules")


def _read(folder: str, name: str) -> str:
    return files("lt_modprof.reporters.html").joinpath(folder).joinpath(name).read_text(encoding="utf-8")


@cache
def script() -> str:
    """Defines `mount` and `mountPage`, and the helpers that it is built from."""
    # The library's licences ask that they travel with every copy, and a report is one.
    licences = " ".join(_read("vendor", "LICENSES.txt").split()).replace("*/", "* /")
    ours = [_read("static", f"{name}.js") for name in _SCRIPTS]
    return "\n".join([f"/* {licences} */", _read("vendor", "flamegraph.min.js"), *ours])


@cache
def style() -> str:
    return "\n".join(_read("static", f"{name}.css") for name in _STYLES)


def history_style() -> str:
    """That page has no script to choose the theme, so the system's choice does."""
    base = _read("static", "base.css")
    _, found, rest = base.partition(':root[data-theme="dark"]')
    assert found
    dark = f"@media (prefers-color-scheme: dark) {{ :root{rest.partition('}')[0]}}} }}"
    return "\n".join([base, dark, _read("static", "history.css")])
