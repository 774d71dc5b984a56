"""Moves a stage's ended windows on to their publication, at the points of the loop that allow it."""

from dataclasses import replace

from lt_modprof.errors import warn_on_failure
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.ended_windows import EndedWindows
from lt_modprof.recording.follow_ups import FollowUps
from lt_modprof.recording.publisher import Published, Publisher
from lt_modprof.recording.timing.own_work import OwnWork
from lt_modprof.recording.window import State, Window

_EARLY_LOG_AFTER_S = 1.0  # a window that is due sooner is logged only once


class Delivery:
    """The methods that publish return what they have published. There, `wants_stop` means at once."""

    def __init__(
        self, ended: EndedWindows, publisher: Publisher, follow_ups: FollowUps, own_work: OwnWork
    ) -> None:
        self._ended = ended
        self._publisher = publisher
        self._follow_ups = follow_ups
        self._own_work = own_work

    @property
    def needs_polling(self) -> bool:
        """After every batch. Otherwise now and then will do."""
        return any(each.state is not State.ENDED or not each.was_logged for each in self._ended.pending)

    @property
    def is_empty(self) -> bool:
        return not self._ended.pending

    @property
    def has_unshown_window(self) -> bool:
        return not self.is_empty and not self._ended.pending[-1].was_shown

    def add(self, window: Window, is_due: bool) -> None:
        """One that is not due yet waits for `settle`, so that its clock covers the steps until then."""
        self._ended.add(window)
        self._follow_ups.window_ended(window)
        if is_due:
            self._ended.mark_due(reset_clock=not window.only_confirms)

    def poll(self, step: int) -> list[Published]:
        """Call after each batch. It never waits."""
        self._ended.count_lasting_cost()
        self._follow_ups.look_at_clock(step)
        if self.is_empty:
            return []
        oldest = self._ended.pending[0]
        if oldest.state is State.ENDED and self._follow_ups.wants_early_look(oldest):
            self._look_early(oldest)
        return self._publish(wait=False, place=None)

    def log_early(self) -> None:
        """Logs a window that is analysed and not yet due, since the run may not live to its epoch's end."""
        if self.is_empty:
            return
        window = self._ended.pending[-1]
        if window.was_logged or window.state is not State.ENDED or not window.merged.done():
            return
        if window.since_end.passed(_EARLY_LOG_AFTER_S):
            with self._own_work.on(window):
                self._log_draft(window)

    def settle(self, place: str | None, reset_clock: bool = True) -> list[Published]:
        """Waits for every window that has ended. `place` names this point of the run, if it may stop here."""
        with self._own_work.between_steps():
            self._ended.wait_for_all()
            self._ended.count_lasting_cost()
            self._ended.mark_due(reset_clock)  # only now, since the GPU has finished more steps meanwhile
            return self._publish(wait=True, place=place)

    def preview(self, step: int) -> ProfileData | None:
        """Waits for the newest window and shows it as it stands, without publishing it."""
        if self.is_empty:
            return None
        window = self._ended.pending[-1]
        merged = self._ended.wait_for(window)
        if merged is None:
            return None
        draft = self._publisher.draft(merged, self._ended.agreed_timing_so_far(window, step))
        self._publisher.show_draft(window, draft)
        return draft

    def close(self, logs_the_rest: bool) -> None:
        """Windows that were never published are saved, each with this rank's own profile."""
        is_unpublished = self._publisher.last_profile is None
        try:
            for window in self._ended.drop_all():
                saved = self._publisher.save(window, self._ended.own_timing(window))
                if saved and (logs_the_rest or is_unpublished):
                    self._publisher.keep(saved)
                if logs_the_rest and not window.was_logged:
                    self._log_draft(window)
        finally:
            self._publisher.close()

    def _publish(self, wait: bool, place: str | None) -> list[Published]:
        results = []
        for window in self._ended.take(wait):
            published = None
            with self._own_work.between_steps(), warn_on_failure("log the profile"):
                timing = self._ended.own_timing(window)
                if window.state is State.DROPPED:
                    self._publisher.save(window, timing)
                elif published := self._publisher.publish(window, timing):
                    stops_now = self._follow_ups.after_publication(published, place)
                    results.append(replace(published, wants_stop=stops_now))
            window.published.set_result(published.profile if published else None)
        return results

    def _look_early(self, window: Window) -> None:
        merged = window.merged_profile
        if merged is None:
            return
        window.was_examined = True
        with self._own_work.on(window), warn_on_failure("compare the profile with the baseline"):
            self._follow_ups.look_at_draft(self._publisher.draft(merged, self._ended.timing_so_far(window)))

    def _log_draft(self, window: Window) -> None:
        """With this rank's own clock: the ranks do not get here together."""
        window.was_logged = True
        profile = window.merged_profile if window.merged.done() else window.own_profile
        if profile is not None:
            with warn_on_failure("log the profile"):
                self._publisher.log_draft(window, profile, self._ended.timing_so_far(window))
