"""The callback that the launcher gives to Hugging Face's Trainer."""

from typing import Any

from lt_modprof.errors import describe
from lt_modprof.integrations.huggingface.trainer_callback import ModuleProfilerCallback
from lt_modprof.integrations.launch.launched import Launched


class LaunchedTrainerCallback(Launched, ModuleProfilerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """What is an error for a callback that the user has added must not end this job."""
        try:
            super().on_train_begin(args, state, control, **kwargs)
        except ValueError as error:
            self._reports.gave_up(describe(error).removeprefix("ValueError: "))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            super().on_prediction_step(args, state, control, **kwargs)
        except ValueError as error:
            self._is_unfollowed = True
            self._reports.gave_up(describe(error).removeprefix("ValueError: "))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The job's checkpoints stay as they are."""
