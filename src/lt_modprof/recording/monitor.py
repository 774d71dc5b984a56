"""What is remembered from window to window: logged modules, the baseline, and alerts in progress."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lt_modprof.analysis.folding import fold
from lt_modprof.analysis.ranks import without_details
from lt_modprof.errors import warn
from lt_modprof.regression import alerts
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.regression.changes import Changes
from lt_modprof.regression.diff import caveats
from lt_modprof.reporters.metrics import REGRESSION_KEY, metrics, modules_to_log
from lt_modprof.schema import ProfileData
from lt_modprof.trace.document import decode_profile
from lt_modprof.trace.metadata import check_version

STATE_VERSION = 1
# The first windows, and not the latest: a slow creep must not become the norm.
BASELINE_WINDOWS = 3
_LOGGED_PER_TOP_K = 3
_EVENTS_PER_RULE = 3


class _State(msgspec.Struct):
    version: int = STATE_VERSION
    logged: list[str] = []
    baseline: list[str] = []  # profiles as JSON, so that `torch.load(weights_only=True)` takes them
    episodes: list[tuple[str, str | None]] = []


@dataclass
class Review:
    metrics: dict[str, float]
    events: list[tuple[Alert, AlertEvent]] = field(default_factory=list)  # of episodes that begin now
    stop: bool = False


class Monitor:
    def __init__(
        self, top_k: int, watch: Sequence[str], rules: Sequence[Alert], baseline: ProfileData | None
    ) -> None:
        self.watch = watch
        self.rules = rules
        self._top_k = top_k
        self._given_baseline = baseline and without_details(baseline)
        self.forget()

    def forget(self) -> None:
        self.last_good: ProfileData | None = None
        self._logged: list[str] = []
        self._baseline: list[ProfileData] = []
        self._episodes: set[tuple[str, str | None]] = set()

    def preview(self, profile: ProfileData) -> dict[str, float]:
        """The metrics of a review, with nothing remembered."""
        scratch = copy.copy(self)
        scratch._baseline = list(self._baseline)
        return scratch.review(profile).metrics

    def review(self, profile: ProfileData, is_extra: bool = False) -> Review:
        """An extra window is one that was opened because training slowed down."""
        baseline = self._baseline_for(profile)
        is_steady = not profile.run.cold and all(finding.code != "cold-step" for finding in profile.findings)
        changes = Changes(baseline, [profile]) if baseline and is_steady else None
        culprits = changes.culprits() if changes else []
        review = Review(metrics(profile, self._modules_to_log(profile), self.watch))
        review.metrics[REGRESSION_KEY] = max((change.increase_pct for change in culprits), default=0.0)
        self._check_rules(review, profile, changes, caveats(baseline[0], profile) if baseline else ())
        slower_step = changes is not None and any(change.significant for change in changes.step)
        if is_steady and not (is_extra or culprits or slower_step):
            self.last_good = profile
            if len(self._baseline) < BASELINE_WINDOWS:
                self._baseline.append(without_details(profile))
        return review

    def state_dict(self) -> dict[str, Any]:
        baseline = [msgspec.json.encode(profile).decode() for profile in self._baseline]
        state = _State(logged=self._logged, baseline=baseline, episodes=sorted(self._episodes, key=str))
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        check_version("callback state", stored["version"], STATE_VERSION)
        state = msgspec.convert(stored, _State)
        self._baseline = [decode_profile(text.encode()) for text in state.baseline]
        self._logged, self._episodes = state.logged, set(state.episodes)

    def _baseline_for(self, profile: ProfileData) -> list[ProfileData]:
        given = self._given_baseline
        if given is not None and given.device == profile.device:
            return [given]
        if given is not None:
            warn(
                f"baseline holds {given.device.upper()} time and this run {profile.device.upper()} time, "
                "which cannot be compared. The run's own first windows are used instead."
            )
        if self._baseline and self._baseline[0].device != profile.device:
            if profile.run.gpu_in_use and profile.device != "cuda":
                return []  # this window lost its kernels; the next may have them again
            self.forget()
        return list(self._baseline)

    def _modules_to_log(self, profile: ProfileData) -> list[str]:
        """A module once logged stays logged. Past the limit, the quickest of the former ones makes room."""
        current = modules_to_log(profile, self._top_k)
        times = {row.name: row.times.self_ms for row in fold(profile.modules)}
        former = sorted(set(self._logged) - set(current), key=lambda name: (-times.get(name, 0.0), name))
        self._logged = (current + former)[: _LOGGED_PER_TOP_K * self._top_k]
        return self._logged

    def _check_rules(
        self, review: Review, profile: ProfileData, changes: Changes | None, notes: Sequence[str]
    ) -> None:
        episodes: set[tuple[str, str | None]] = set()
        for rule in self.rules:
            action = rule.action if isinstance(rule.action, str) else getattr(rule.action, "__qualname__", "")
            identity = repr((rule.module, rule.step, rule.phase, rule.above_ms, rule.increase_pct, action))
            if changes is None and rule.increase_pct is not None:  # nothing is known, so nothing has ended
                episodes |= {episode for episode in self._episodes if episode[0] == identity}
            events = alerts.check(rule, profile, changes)
            episodes |= {(identity, event.module) for event in events}
            review.stop |= bool(events) and rule.action == "stop"
            new = [event for event in events if (identity, event.module) not in self._episodes]
            # A rule that stops the run always says why, also after a resume.
            for event in (new or events * (rule.action == "stop"))[:_EVENTS_PER_RULE]:
                review.events.append((rule, alerts.with_notes(event, notes)))
        self._episodes = episodes
