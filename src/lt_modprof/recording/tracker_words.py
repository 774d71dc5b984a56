"""What the trackers get besides numbers: the verdict with the findings, and the HTML report."""

from functools import cache, partial

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording import late
from lt_modprof.recording.protocols import Sink


class TrackerWords:
    """For rank 0. Nothing is written unless a tracker asks for it."""

    def __init__(self, sink: Sink, logs_report: bool) -> None:
        self._sink = sink
        self._logs_report = logs_report
        self._sent: ProfileData | None = None

    def window_published(self, profile: ProfileData) -> None:
        """Only news is sent, since each text may be a request to a server."""
        if self._sent is None or _gist(profile) != _gist(self._sent):
            self._send_findings(profile)

    def draft_logged(self, draft: ProfileData) -> None:
        """The run, or its tracker, may not live to the end of its first epoch."""
        if self._sent is None:
            self._sink.send_findings(
                draft.run.stage,
                cache(lambda: late.text.verdict_and_findings(late.findings.with_findings(draft))),
            )

    def run_ended(self, newest: ProfileData) -> None:
        if self._sent is None or self._sent.run != newest.run:
            self._send_findings(newest)
        if self._logs_report:
            self._sink.send_report(newest.run.stage, cache(partial(_page, newest)))

    def _send_findings(self, profile: ProfileData) -> None:
        self._sent = profile
        self._sink.send_findings(profile.run.stage, cache(partial(late.text.verdict_and_findings, profile)))


def _gist(profile: ProfileData) -> tuple[object, ...]:
    return profile.bound, {(finding.code, finding.module) for finding in profile.findings}


def _page(profile: ProfileData) -> str:
    from lt_modprof.reporters import html  # Jinja2 is slow to import

    return html.profile_html(profile)
