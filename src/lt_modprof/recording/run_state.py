"""What outlives a session: the newest profile, the baselines, and which files are the run's own."""

from collections.abc import Sequence
from typing import Any

from lt_modprof.errors import InputError, warn, warn_on_failure
from lt_modprof.options import Options, optional_path
from lt_modprof.profiles.folding import select
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording import late
from lt_modprof.recording.distributed.run_identity import RunIdentity
from lt_modprof.recording.monitor import Monitor
from lt_modprof.regression.alerts import Alert, as_rules


class RunState:
    """It goes from one call of a trainer to the next, and into checkpoints."""

    def __init__(
        self, options: Options, rules: Sequence[Alert] = (), baseline: ProfileData | None = None
    ) -> None:
        self.last_profile: late.api.Profile | None = None
        self.identity = RunIdentity()
        self.monitors: dict[Stage, Monitor] = {
            "train": Monitor(options.top_k, options.watch, rules, baseline)
        }
        for stage in options.stages:
            self.monitors.setdefault(stage, Monitor(options.top_k, options.watch, (), None))
        self.pattern_warnings: list[tuple[str, str]] = []  # for each pattern that may match no row
        self._model_ids: dict[Stage, int] = {}

    @classmethod
    def checked(cls, options: Options, alerts: object, baseline: object) -> "RunState":
        """From what the user has passed. Each error names the argument."""
        rules = as_rules(alerts)
        if "train" not in options.stages and (rules or baseline is not None):
            raise ValueError("alerts and baseline are for training: add 'train' to stages")
        return cls(options, rules, _load_baseline(baseline))

    def begin_anew(self) -> None:
        """For another run with the same arguments."""
        self.last_profile = None
        self.identity = RunIdentity()
        for monitor in self.monitors.values():
            monitor.forget()

    def follow_model(self, stage: Stage, model: object) -> None:
        """Another model begins anew, by stage: testing a copy must not cost training its baseline."""
        if self._model_ids.get(stage) == id(model):
            return
        self._model_ids[stage] = id(model)
        self.monitors[stage].forget()
        if stage == "train":
            self.identity = RunIdentity()

    def keep(self, profile: ProfileData) -> None:
        """Training's profile gives way to no other stage's."""
        last = self.last_profile
        if profile.run.stage == "train" or last is None or last.run.stage != "train":
            self.last_profile = late.api.as_profile(profile)
        for pattern, warning in self.pattern_warnings:
            if not select(profile.modules, pattern):
                warn(warning)
        self.pattern_warnings = []

    def state_dict(self) -> dict[str, Any]:
        with warn_on_failure("save the baseline in the checkpoint"):
            stages = {stage: monitor.state_dict() for stage, monitor in self.monitors.items()}
            state = stages.pop("train") | {"run": self.identity.state()}
            if stages:
                state["stages"] = stages
            return state
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with warn_on_failure("tell from the checkpoint which traces are this run's"):
            if "run" in state:
                self.identity.restore(state["run"])
        with warn_on_failure("restore the baseline from the checkpoint"):
            for stage, stored in {"train": state, **state.get("stages", {})}.items():
                if stage in self.monitors:
                    self.monitors[stage].load_state_dict(stored)


def _load_baseline(baseline: object) -> ProfileData | None:
    if baseline is not None and isinstance(baseline, late.api.Profile):  # None must import nothing
        return baseline
    path = optional_path("baseline", baseline)
    try:
        return None if path is None else late.api.load(path)
    except InputError as error:
        raise ValueError(f"baseline: {error}") from None
