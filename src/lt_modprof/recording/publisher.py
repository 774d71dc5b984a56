"""Completes a window's profile, once, and hands it on: to the files, the sink and the alerts' actions."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.profiles.job_status import PastAlert
from lt_modprof.profiles.merging import highest, most_recompiles
from lt_modprof.profiles.schema import BudgetRow, ProfileData, Run
from lt_modprof.recording import late
from lt_modprof.recording.distributed.ranks import Timing
from lt_modprof.recording.job import Shared
from lt_modprof.recording.job_log import KEPT
from lt_modprof.recording.monitor import Monitor, Review
from lt_modprof.recording.pipeline.window_files import WindowFiles
from lt_modprof.recording.protocols import Measurement, Sink
from lt_modprof.recording.tracker_words import TrackerWords
from lt_modprof.recording.window import Window
from lt_modprof.regression import slowdown
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.reporters.sections.notes import COLD
from lt_modprof.reporters.sections.values import printable


@dataclass(frozen=True)
class Published:
    profile: ProfileData  # with its ranks merged
    wants_stop: bool = False


class Publisher:
    """Every rank reviews the same figures."""

    def __init__(
        self, shared: Shared, files: WindowFiles, sink: Sink, monitor: Monitor, logs_report: bool
    ) -> None:
        self.last_profile: ProfileData | None = None
        self._shared = shared
        self._files = files
        self._sink = sink
        self._monitor = monitor
        self._words = TrackerWords(sink, logs_report)
        self._warned: set[str] = set()
        self._newest_own: tuple[ProfileData, Run] | None = None

    def publish(self, window: Window, own_timing: Timing) -> Published | None:
        """Takes a window that is ready. None if no rank has a profile of it."""
        timing = own_timing
        if window.agreed_timing is not None and window.agreed_timing.done():
            timing = window.agreed_timing.result() or own_timing
        # A rank that does not record has met the rest of the cost in collectives, and may decide on the pace.
        unseen_ms = timing.overhead_ms - own_timing.overhead_ms - window.waited_ms
        self._shared.budget.caused_seconds += max(unseen_ms, 0.0) / 1e3

        logged_step = self._sink.logging_step()
        profile = self.save(window, own_timing, logged_step)
        if profile is not None:
            self._warn_of_doubts(profile)
        merged = window.merged_profile
        if merged is None:
            return None
        if profile is None or merged is not window.own_profile:
            profile = self._complete(merged, timing, logged_step)
        # On a busy CPU no window is good, and a slowdown that the clock has shown is told all the same.
        usual = self._monitor.last_good or self.last_profile
        self.keep(profile)
        self._note_in_job_log(window, profile)
        if not window.is_usual:  # its times would make a step in every curve
            return Published(profile)
        return Published(profile, self._review(window, profile, usual).stop)

    def save(self, window: Window, timing: Timing, logged_step: int | None = None) -> ProfileData | None:
        """Writes this rank's own profile beside its trace."""
        own = window.own_profile
        if own is None or window.run is None:
            return None
        profile = self._complete(own, timing, logged_step)
        self._files.add_profile(profile, window.run)
        self._newest_own = profile, window.run
        return profile

    def keep(self, profile: ProfileData) -> None:
        self.last_profile = profile
        self._shared.state.keep(profile)

    def draft(self, profile: ProfileData, timing: Timing) -> ProfileData:
        """For a look before publication. It has no findings, which neither metrics nor alerts need."""
        return late.findings.with_account(self._with_run_facts(profile, timing))

    def show_draft(self, window: Window, draft: ProfileData) -> None:
        """To other callbacks, with nothing logged or remembered."""
        if window.is_usual:
            _show(self._sink, window, draft, self._monitor.preview(draft))

    def log_draft(self, window: Window, profile: ProfileData, timing: Timing) -> None:
        self._note_in_job_log(window, profile)
        if window.is_usual:
            draft = self.draft(profile, timing)
            self._sink.log_early(self._monitor.unjudged_metrics(draft))
            if self._shared.job.rank.number == 0:
                self._words.draft_logged(draft)

    def finish(self) -> None:
        """No window is to come, and the trackers are still open."""
        if self.last_profile and self._shared.job.rank.number == 0:
            with self._shared.budget.profiler:
                self._words.run_ended(self._for_whole_run(self.last_profile, self._shared.budget.rows()))

    def close(self) -> None:
        """The newest profile stands for the run, so it gets the whole run's budget."""
        rows = self._shared.budget.rows()
        if self.last_profile:
            self.keep(self._for_whole_run(self.last_profile, rows))
        if self._newest_own:
            profile, run = self._newest_own
            self._files.add_profile(self._for_whole_run(profile, rows), run)

    def _for_whole_run(self, profile: ProfileData, rows: tuple[BudgetRow, ...]) -> ProfileData:
        return late.findings.with_budget(
            replace(profile, job=self._shared.log.facts()), rows, self._shared.budget.steps
        )

    def _note_in_job_log(self, window: Window, profile: ProfileData) -> None:
        if profile.run.stage == "train":
            self._shared.log.newest_window = profile, window.ended_at

    def _complete(self, profile: ProfileData, timing: Timing, logged_step: int | None) -> ProfileData:
        return late.findings.with_findings(
            replace(self._with_run_facts(profile, timing), logged_step=logged_step)
        )

    def _with_run_facts(self, profile: ProfileData, timing: Timing) -> ProfileData:
        """Adds what no trace can hold."""
        budget = self._shared.budget
        return replace(
            profile,
            job=self._shared.log.facts(),
            clock=timing.clock,
            overhead_ms=timing.overhead_ms,
            recompiles=most_recompiles([timing.recompiles, profile.recompiles]),
            peak_memory_bytes=highest([timing.peak_memory_bytes, profile.peak_memory_bytes]),
            budget=budget.rows(),
            budget_steps=budget.steps,
            budget_is_resumed=budget.is_resumed,
        )

    def _warn_of_doubts(self, own: ProfileData) -> None:
        doubts = [
            finding.message
            for finding in own.findings
            if finding.code == late.findings.incomplete_trace.RULE.code
        ]
        if own.run.cold:
            doubts.append(f"{COLD} More batches, or a larger wait, would avoid that.")
        for doubt in doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                warn(doubt)

    def _review(self, window: Window, profile: ProfileData, usual: ProfileData | None) -> Review:
        sink, log = self._sink, self._shared.log
        slower = window.change if "slowdown" in window.reasons else None
        review = self._monitor.review(
            profile,
            is_extra=window.reason in ("slowdown", "capture"),
            is_confirming=window.is_confirming,
            is_scheduled=window.is_scheduled,
        )
        _show(sink, window, profile, review)
        sink.log(review.metrics)
        events: list[tuple[Alert | None, AlertEvent]] = [*review.events]
        if slower and usual:
            events.append((None, slowdown.explain(usual, profile, slower)))
        if self._shared.job.rank.number == 0:
            told = dict.fromkeys(PastAlert(event.step, event.message) for _, event in events)
            log.alerts = (*log.alerts, *told)[-KEPT:]
            _announce(sink, events)
            self._words.window_published(profile)
            if review.warning:
                warn(review.warning)
        return review


def _show(sink: Sink, window: Window, profile: ProfileData, review: Review) -> None:
    window.was_shown = True
    sink.show(Measurement(window.label, profile.run.epoch, review.metrics, review.shown, _is_whole(profile)))


def _is_whole(profile: ProfileData) -> bool:
    """Whether its metrics have all the usual keys."""
    if profile.lacks_kernels or any(row.is_in_doubt for row in profile.modules):
        return False
    return profile.device == "cuda" or not profile.run.gpu_in_use


def run_action(rule: Alert, event: AlertEvent) -> None:
    if callable(rule.action):
        with warn_on_failure(f"run the action for the alert '{printable(event.message)}'"):
            rule.action(event)


def _announce(sink: Sink, events: Sequence[tuple[Alert | None, AlertEvent]]) -> None:
    for rule, event in events:
        action = rule.action if rule else "warn"
        if rule and callable(action):
            run_action(rule, event)
        else:
            ending = " Stopping training." if action == "stop" else ""
            warn(f"alert at step {event.step}: {printable(event.message)}{ending}")
    distinct = dict.fromkeys(event for _, event in events)  # two rules may find the same
    sink.send_alerts(list(distinct))
