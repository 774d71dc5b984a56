"""What is remembered from window to window: logged modules, the baseline, and alerts in progress."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lt_modprof.errors import warn
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.merging import without_details
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression import alerts
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.regression.baseline import Baseline
from lt_modprof.regression.changes import Key
from lt_modprof.regression.diff import caveats
from lt_modprof.regression.evidence import Evidence
from lt_modprof.regression.judge import Judge, Judgement, why_not_judged
from lt_modprof.reporters.metrics import REGRESSION_KEY, key_in, metrics, modules_to_log
from lt_modprof.trace.document import decode_profile
from lt_modprof.trace.metadata import check_version

STATE_VERSION = 1
CONFIRMING_STEPS = 9  # of a confirming window, or `active` if that is more
# What bounds their cost: each takes this many credits, and each window of the schedule gives one.
CONFIRMING_PRICE, MAX_CREDITS = 3, 12
_LOGGED_PER_TOP_K = 3
_EVENTS_PER_RULE = 3
_UNJUDGED_BEFORE_WARNING = 4


class _State(msgspec.Struct):
    version: int = STATE_VERSION
    logged: list[str] = []
    baseline: list[str] = []  # profiles as JSON, so that `torch.load(weights_only=True)` takes them
    episodes: list[tuple[str, str | None]] = []
    suspects: list[tuple[Key, Evidence, bool]] = []  # and whether each is confirmed
    regression_pct: float = 0.0  # as last judged


@dataclass
class Review:
    metrics: dict[str, float]  # for the trackers
    shown: dict[str, float] = field(default_factory=dict)  # for `callback_metrics`, where no key goes missing
    warning: str | None = None
    events: list[tuple[Alert, AlertEvent]] = field(default_factory=list)  # of episodes that begin now
    stop: bool = False


class Monitor:
    """Turns each window into metrics and alerts. Given the same windows, all ranks get the same."""

    def __init__(
        self, top_k: int, watch: Sequence[str], rules: Sequence[Alert], baseline: ProfileData | None
    ) -> None:
        self.watch = watch
        self.rules = rules
        self._top_k = top_k
        self._given_baseline = baseline and without_details(baseline)
        self.forget()

    def forget(self) -> None:
        self.wants_confirmation = False  # of the last window, by a longer one soon
        self._judge = Judge()
        self._credits = MAX_CREDITS
        self._last_regression_pct = 0.0
        self._unjudged = 0  # windows in a row
        self._logged: list[str] = []
        self._episodes: set[tuple[str, str | None]] = set()

    @property
    def last_good(self) -> ProfileData | None:
        return self._judge.last_good

    def preview(self, profile: ProfileData) -> Review:
        """A review, with nothing remembered."""
        return self.fork().review(profile)

    def unjudged_metrics(self, profile: ProfileData) -> dict[str, float]:
        """All but the regression, which is costly to work out. Nothing is remembered."""
        return metrics(profile, self.fork()._modules_to_log(profile), self.watch)

    @property
    def can_confirm(self) -> bool:
        """Without a rule, a suspicion waits for the schedule's next window."""
        return any(rule.increase_pct is not None for rule in self.rules)

    def would_want_confirmation(self, profile: ProfileData) -> bool:
        scratch = self.fork()
        scratch.review(profile)
        return scratch.wants_confirmation

    def review(
        self,
        profile: ProfileData,
        is_extra: bool = False,
        is_confirming: bool = False,
        is_scheduled: bool = False,
    ) -> Review:
        """An extra window was opened because training slowed down. One of the schedule may also confirm."""
        baseline = self._baseline_for(profile)
        # The clock of a window that only confirms holds the very steps that raised the suspicion.
        judgement = self._judge.look_at(profile, baseline, with_clock=is_scheduled or not is_confirming)
        self._judge.remember(profile, judgement, may_join=not is_extra and self._may_join(profile))
        review = Review(metrics(profile, self._modules_to_log(profile), self.watch))
        key = key_in(profile.run.stage, REGRESSION_KEY)
        # A disturbed window may prove a slowdown, but its waits would be part of the figure.
        if judgement and not profile.was_disturbed and (worst := judgement.regression_pct) is not None:
            review.metrics[key] = self._last_regression_pct = worst
        review.shown = {**review.metrics, key: self._last_regression_pct}
        review.warning = self._warning_of_blindness(profile, judgement)
        notes = []
        if judgement:
            conditions = judgement.comparison.conditions
            notes = [*caveats(baseline[-1], profile), *conditions.doubts, *conditions.notes]
        self._check_rules(review, profile, judgement, notes)

        if is_confirming:
            self._credits -= CONFIRMING_PRICE
        else:
            self._credits = min(self._credits + 1, MAX_CREDITS)
        self.wants_confirmation = (
            judgement is not None
            and self._credits >= CONFIRMING_PRICE
            and any(alerts.may_fire(rule, judgement) for rule in self.rules)
        )
        return review

    def state_dict(self) -> dict[str, Any]:
        judge = self._judge
        state = _State(
            logged=self._logged,
            baseline=[msgspec.json.encode(profile).decode() for profile in judge.baseline.windows],
            episodes=sorted(self._episodes, key=str),
            suspects=[(key, evidence, key in judge.confirmed) for key, evidence in judge.suspects.items()],
            regression_pct=self._last_regression_pct,
        )
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        check_version("callback state", stored["version"], STATE_VERSION)
        state, judge = msgspec.convert(stored, _State), Judge()
        judge.baseline = Baseline([decode_profile(text.encode()) for text in state.baseline])
        judge.last_good = judge.baseline.windows[-1] if state.baseline else None
        judge.suspects = {key: evidence for key, evidence, _ in state.suspects}
        judge.confirmed = {key for key, _, is_confirmed in state.suspects if is_confirmed}
        self._judge, self._logged, self._episodes = judge, state.logged, set(state.episodes)
        self._last_regression_pct = state.regression_pct

    def fork(self) -> "Monitor":
        """A copy whose reviews leave this one as it is."""
        scratch = copy.copy(self)
        scratch._judge = copy.copy(self._judge)
        return scratch

    def _warning_of_blindness(self, profile: ProfileData, judgement: Judgement | None) -> str | None:
        """Whoever relies on alerts must hear when they cannot come."""
        reason = why_not_judged(profile)
        if profile.was_disturbed:
            reason = reason or "The machine is too busy."
        elif judgement and judgement.comparison.conditions.doubts:
            reason = judgement.comparison.conditions.doubts[0]
        self._unjudged = self._unjudged + 1 if reason else 0
        has_blind_rule = self.can_confirm or (bool(self.rules) and profile.has_host_times_only)
        if self._unjudged != _UNJUDGED_BEFORE_WARNING or not has_blind_rule:
            return None
        return f"alerts may miss a slowdown: {self._unjudged} windows in a row could not be judged. {reason}"

    def _may_join(self, profile: ProfileData) -> bool:
        return all(each.device == profile.device for each in self._judge.baseline.windows)

    def _baseline_for(self, profile: ProfileData) -> Sequence[ProfileData]:
        given, own = self._given_baseline, self._judge.baseline.windows
        if given is not None and given.lacks_kernels:
            warn(
                "baseline lost some of the GPU's records, so its times may be wrong. "
                "The run's own first windows are used instead."
            )
        elif given is not None and given.was_disturbed:
            warn("baseline was recorded on a busy machine. The run's own first windows are used instead.")
        elif given is not None and given.device == profile.device:
            return [given]
        elif given is not None:
            warn(
                f"baseline holds {given.device.upper()} time and this run {profile.device.upper()} time, "
                "which cannot be compared. The run's own first windows are used instead."
            )
        if own and own[0].device != profile.device:
            # A window on a GPU may have lost its kernels, and the next may have them again.
            if not (profile.run.gpu_in_use and profile.device != "cuda"):
                self.forget()
            return []
        return own

    def _modules_to_log(self, profile: ProfileData) -> list[str]:
        """A module once logged stays logged. Past the limit, the quickest of the former ones makes room."""
        if profile.is_cut_off:
            return []
        current = modules_to_log(profile, self._top_k)
        times = {row.name: row.times.self_ms for row in fold(profile.modules)}
        former = sorted(set(self._logged) - set(current), key=lambda name: (-times.get(name, 0.0), name))
        self._logged = (current + former)[: _LOGGED_PER_TOP_K * self._top_k]
        return self._logged

    def _check_rules(
        self, review: Review, profile: ProfileData, judgement: Judgement | None, notes: Sequence[str]
    ) -> None:
        episodes: set[tuple[str, str | None]] = set()
        for rule in self.rules:
            action = rule.action if isinstance(rule.action, str) else getattr(rule.action, "__qualname__", "")
            identity = repr((rule.module, rule.step, rule.phase, rule.above_ms, rule.increase_pct, action))
            if rule.increase_pct is not None:  # an episode lasts until the module is far below the limit
                lasting = alerts.still_slower(rule, self._judge.suspects)
                episodes |= {
                    (name, module)
                    for name, module in self._episodes
                    if name == identity and (judgement is None or module in lasting)
                }
            events = alerts.check(rule, profile, judgement)
            episodes |= {(identity, event.module) for event in events}
            review.stop |= bool(events) and rule.action == "stop"
            told = {module for name, module in self._episodes if name == identity}
            if rule.increase_pct is not None:  # one of several equal blocks is no news after all of them
                told |= {row.name for row in profile.modules if row.group in told}
            new = [event for event in events if event.module not in told]
            # A rule that stops the run always says why, also after a resume.
            if not new and rule.action == "stop":
                new = events
            for event in new[:_EVENTS_PER_RULE]:
                review.events.append((rule, alerts.with_notes(event, notes)))
        self._episodes = episodes
