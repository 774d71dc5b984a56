"""Completes a window's profile, once, and hands it on: to the files, the sink and the alerts' actions."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from lt_modprof.analysis.findings import incomplete_trace, with_account, with_budget, with_findings
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.profiles.merging import highest, most_recompiles
from lt_modprof.profiles.schema import ProfileData, Run
from lt_modprof.recording.distributed.ranks import Timing
from lt_modprof.recording.job import Shared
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
        return with_account(self._with_run_facts(profile, timing))

    def show_draft(self, window: Window, draft: ProfileData) -> None:
        """To other callbacks, with nothing logged or remembered."""
        _show(self._sink, window, draft, self._monitor.preview(draft))

    def log_draft(self, profile: ProfileData, timing: Timing) -> None:
        self._sink.log_early(self._monitor.unjudged_metrics(self.draft(profile, timing)))

    def finish(self) -> None:
        """No window is to come, and the trackers are still open."""
        budget = self._shared.budget
        if self.last_profile and self._shared.job.rank.number == 0:
            with budget.profiler:
                self._words.run_ended(with_budget(self.last_profile, budget.rows(), budget.steps))

    def close(self) -> None:
        """The newest profile stands for the run, so it gets the whole run's budget."""
        rows, steps = self._shared.budget.rows(), self._shared.budget.steps
        if self.last_profile:
            self.keep(with_budget(self.last_profile, rows, steps))
        if self._newest_own:
            profile, run = self._newest_own
            self._files.add_profile(with_budget(profile, rows, steps), run)

    def _complete(self, profile: ProfileData, timing: Timing, logged_step: int | None) -> ProfileData:
        return with_findings(replace(self._with_run_facts(profile, timing), logged_step=logged_step))

    def _with_run_facts(self, profile: ProfileData, timing: Timing) -> ProfileData:
        """Adds what no trace can hold."""
        budget = self._shared.budget
        return replace(
            profile,
            origin=self._shared.origin_reader.origin,
            clock=timing.clock,
            overhead_ms=timing.overhead_ms,
            recompiles=most_recompiles([timing.recompiles, profile.recompiles]),
            peak_memory_bytes=highest([timing.peak_memory_bytes, profile.peak_memory_bytes]),
            budget=budget.rows(),
            budget_steps=budget.steps,
        )

    def _warn_of_doubts(self, own: ProfileData) -> None:
        doubts = [finding.message for finding in own.findings if finding.code == incomplete_trace.RULE.code]
        if own.run.cold:
            doubts.append(f"{COLD} More batches, or a larger wait, would avoid that.")
        for doubt in doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                warn(doubt)

    def _review(self, window: Window, profile: ProfileData, usual: ProfileData | None) -> Review:
        sink, slower = self._sink, window.slowdown
        review = self._monitor.review(
            profile,
            is_extra=slower is not None,
            is_confirming=window.is_confirming,
            is_scheduled=window.is_scheduled,
        )
        _show(sink, window, profile, review)
        sink.log(review.metrics)
        events: list[tuple[Alert | None, AlertEvent]] = [*review.events]
        if slower and usual:
            events.append((None, slowdown.explain(usual, profile, slower.usual_ms, slower.slow_ms)))
        if self._shared.job.rank.number == 0:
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


def _announce(sink: Sink, events: Sequence[tuple[Alert | None, AlertEvent]]) -> None:
    for rule, event in events:
        action = rule.action if rule else "warn"
        if callable(action):
            with warn_on_failure(f"run the action for the alert '{printable(event.message)}'"):
                action(event)
        else:
            ending = " Stopping training." if action == "stop" else ""
            warn(f"alert at step {event.step}: {printable(event.message)}{ending}")
    distinct = dict.fromkeys(event for _, event in events)  # two rules may find the same
    sink.send_alerts(list(distinct))
