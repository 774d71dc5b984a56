"""The callback that the launcher gives to a Lightning Trainer."""

from functools import cache
from importlib import import_module
from typing import Any

from lt_modprof.errors import describe
from lt_modprof.integrations.launch.launched import Launched
from lt_modprof.integrations.lightning.lightning_hooks import LightningHooks


class LaunchedHooks(Launched, LightningHooks):
    package: str

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """What is an error for a callback that the user has added must not end this job."""
        try:
            super().setup(trainer, pl_module, stage)
        except ValueError as error:
            self._reports.gave_up(describe(error).removeprefix("ValueError: "))
            trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def state_dict(self) -> dict[str, Any]:
        """Lightning warns if a checkpoint has the state of a callback that a later run lacks."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.package,), self.__getstate__()


def new_callback(package: str, settings: dict[str, Any]) -> LaunchedHooks:
    return _callback_class(package).from_settings(settings)


@cache
def _callback_class(package: str) -> type[LaunchedHooks]:
    """For the one of Lightning's two packages that the job uses: the other takes a second to import."""
    return type("ModuleProfiler", (LaunchedHooks, import_module(package).Callback), {"package": package})


def _blank(package: str) -> LaunchedHooks:
    return object.__new__(_callback_class(package))
