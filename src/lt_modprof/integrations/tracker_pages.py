"""Each experiment tracker's own places for alerts, text and the HTML report."""

import hashlib
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from time import sleep
from typing import Any

from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.protocols import Sink
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.sections.values import cut_off, printable

_ALERT_KEY = "modprof/alert"
_WANDB_TITLE_LENGTH = 63
_MLFLOW_TAG_LENGTH = 5000
_MLFLOW_RETRIES = 25


class TrackerPage:
    """A run in a tracker."""

    takes_html = False

    def add_alert(self, message: str, step: int) -> None:
        raise NotImplementedError

    def add_text(self, key: str, text: str, step: int) -> None:
        raise NotImplementedError

    def add_html(self, key: str, html: str) -> None:
        raise NotImplementedError


class WandbPage(TrackerPage):
    takes_html = True

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run

    def add_alert(self, message: str, step: int) -> None:
        title = f"step {step}: {message}"
        if len(title) > _WANDB_TITLE_LENGTH:  # W&B drops an alert whose title it has just had
            ending = f"... #{hashlib.sha256(message.encode()).hexdigest()[:6]}"
            title = title[: _WANDB_TITLE_LENGTH - len(ending)] + ending
        self._run().alert(title=title, text=message, level="WARN")

    def add_text(self, key: str, text: str, step: int) -> None:
        self._run().summary[key] = text

    def add_html(self, key: str, html: str) -> None:
        panel = import_module("wandb").Html(html, inject=False)
        self._run().log({key: panel}, commit=False)  # a commit would move the user's own step on


class MlflowPage(TrackerPage):
    takes_html = True

    def __init__(self, client_and_run_id: Callable[[], tuple[Any, str]]) -> None:
        self._client_and_run_id = client_and_run_id

    def add_alert(self, message: str, step: int) -> None:
        client, run_id = self._client_and_run_id()
        client.set_tag(run_id, _ALERT_KEY, message)
        number = sum(key.startswith(f"{_ALERT_KEY}_") for key in _tags_of(client, run_id)) + 1
        client.set_tag(run_id, f"{_ALERT_KEY}_{number}", f"step {step}: {message}")

    def add_text(self, key: str, text: str, step: int) -> None:
        client, run_id = self._client_and_run_id()
        client.set_tag(run_id, key, cut_off(text, _MLFLOW_TAG_LENGTH))

    def add_html(self, key: str, html: str) -> None:
        client, run_id = self._client_and_run_id()
        client.log_text(run_id, html, f"{key}.html")


def _tags_of(client: Any, run_id: str) -> Iterable[str]:
    """MLflow's file store cannot read a run while its background thread is making a new metric's file."""
    for _ in range(_MLFLOW_RETRIES):
        with suppress(ValueError):
            return list(client.get_run(run_id).data.tags)
        sleep(0.02)
    return list(client.get_run(run_id).data.tags)


class TensorBoardPage(TrackerPage):
    def __init__(self, writer: Callable[[], Any]) -> None:
        self._writer = writer

    def add_alert(self, message: str, step: int) -> None:
        self.add_text(_ALERT_KEY, message, step)

    def add_text(self, key: str, text: str, step: int) -> None:
        self._writer().add_text(key, textwrap.indent(text, "    "), step)  # a code block, not Markdown


class TrackerSink(Sink):
    """One tracker's failure costs the others nothing."""

    def pages(self) -> list[tuple[str, TrackerPage]]:
        """Each with a name for warnings."""
        raise NotImplementedError

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        for event in events:
            for name, page in self.pages():
                with warn_on_failure(f"send an alert to {name}"):
                    page.add_alert(printable(event.message), self.logging_step() or 0)

    def send_findings(self, stage: Stage, text: Callable[[], str]) -> None:
        for name, page in self.pages():
            with warn_on_failure(f"send the findings to {name}"):
                page.add_text(_key(stage, "findings"), text(), self.logging_step() or 0)

    def send_report(self, stage: Stage, html: Callable[[], str]) -> None:
        pages = [(name, page) for name, page in self.pages() if page.takes_html]
        if not pages:
            warn("log_report found no open run of W&B or MLflow. Try `lt-modprof report --format html`.")
        for name, page in pages:
            with warn_on_failure(f"send the report to {name}"):
                page.add_html(_key(stage, "report"), html())


def _key(stage: Stage, name: str) -> str:
    return f"modprof/{name}" if stage == "train" else f"modprof/{stage}/{name}"
