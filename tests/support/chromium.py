"""A real browser, whose pages fail their test on any console error or outside request.

It is Chromium, or with LT_MODPROF_FIREFOX set to its path, Firefox.
"""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from builder import training_trace
from playwright.sync_api import expect, sync_playwright
from recorded import unavailable

from lt_modprof import load
from lt_modprof.analysis.profile_reader import load_path
from lt_modprof.reporters.html import report_html
from lt_modprof.storage import layout

_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

_OFFLINE_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
FIREFOX = os.environ.get("LT_MODPROF_FIREFOX")

# Forward and backward in ms. The two layers fold into `layers.N.fc`.
MODEL = {"embed": (1, 1), "layers.0.fc": (2, 4), "layers.1.fc": (3, 5), "head": (4, 6)}


@pytest.fixture(scope="module")
def chromium():
    path = FIREFOX or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        unavailable("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if FIREFOX:  # this channel drives a stock build, over WebDriver BiDi
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=_OFFLINE_PREFERENCES
            )
        else:
            browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE_FLAGS)
        yield browser
        browser.close()


def watch(page):
    """A list that collects what must not happen in the page or its frames."""
    problems = []

    def on_error(text):
        # Under --path_prefix, TensorBoard's own page asks for its fonts without the prefix.
        if "/font-roboto/" not in text:
            problems.append(text)

    def on_console(message):
        if message.type == "error":
            on_error(f"error at {message.location['url']}: {message.text}")

    def on_request(request):
        address = urlsplit(request.url)
        is_the_file = address.scheme == "file" and request.is_navigation_request()
        if not (is_the_file or address.scheme in ("data", "blob") or address.hostname == "127.0.0.1"):
            problems.append(f"outside request: {request.url}")

    page.on("console", on_console)
    page.on("request", on_request)
    page.on("pageerror", lambda error: on_error(f"uncaught: {error.stack}"))
    return problems


@pytest.fixture
def page(chromium):
    context = chromium.new_context(viewport={"width": 1400, "height": 900}, color_scheme="light")
    page = context.new_page()
    problems = watch(page)
    yield page
    context.close()
    assert not problems, "\n".join(problems)


@pytest.fixture
def show(page, tmp_path):
    """Opens HTML as a file."""

    def open_html(html):
        path = tmp_path / "shown.html"
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    return open_html


def open_tab(page, server, address=""):
    page.goto(f"{server.url}/#lt_modprof{address}")
    return page.frame_locator("iframe[src*=lt_modprof]")


def pick(tab, picker, label):
    tab.get_by_label(picker, exact=True).select_option(label=label)


def folder_html(folder):
    """The page that `lt-modprof report` writes of a folder."""
    profile, choice = load_path(str(folder))
    return report_html(profile, str(folder), window=choice.window)


def row(page, name):
    """A row of the module table, by the module's full name."""
    return page.locator(".rows .row").filter(has=page.get_by_title(name, exact=True))


def names(page):
    return page.locator(".rows .module").evaluate_all("cells => cells.map(cell => cell.title)")


def save_window(run_folder, epoch, model=MODEL, rank=0, keep_trace=True, **options):
    """Write a window as the callback does, and return the path of its saved profile."""
    step = 10 * epoch + 5
    stem = run_folder / f"epoch{epoch:04d}-step{step:06d}-rank{rank}" / f"host_{rank + 1}.{1000 + epoch}"
    built = training_trace([model] * 3, epoch=epoch, step=step, rank=rank, **options)
    trace = built.save(stem.with_name(stem.name + layout.RAW_TRACE_SUFFIX))
    saved = stem.with_name(stem.name + layout.PROFILE_SUFFIX)
    load(trace).save(saved)
    if not keep_trace:
        trace.unlink()
    return saved
