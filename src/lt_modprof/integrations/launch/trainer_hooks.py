"""Gives a Trainer our callback when it is called, unless it has one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.integrations.class_names import class_names
from lt_modprof.integrations.huggingface.running_calls import follow_calls
from lt_modprof.integrations.launch import job_notes

_HAS_ITS_OWN = "the Trainer has our callback already, which keeps its own files and arguments"


def give_lightning_a_callback(
    patches: Patches,
    trainer_class: type,
    package: str,
    settings: dict[str, Any],
    stand_aside: Callable[[], None],
) -> None:
    def add(trainer: Any) -> None:
        from lt_modprof.integrations.launch.launched_lightning import new_callback

        if not _has_ours(trainer.callbacks, settings):
            # Lightning keeps its checkpoints last, so that they see what the others have done.
            others = [each for each in trainer.callbacks if "Checkpoint" not in class_names(each)]
            checkpoints = [each for each in trainer.callbacks if "Checkpoint" in class_names(each)]
            trainer.callbacks = [*others, new_callback(package, settings), *checkpoints]

    entries = {"fit": "train", "validate": "validate", "test": "test", "predict": "predict"}
    _add_before(patches, trainer_class, entries, add, settings, stand_aside)


def give_hugging_face_a_callback(
    patches: Patches, trainer_class: type, settings: dict[str, Any], stand_aside: Callable[[], None]
) -> None:
    def add(trainer: Any) -> None:
        from lt_modprof.integrations.launch.launched_hugging_face import LaunchedTrainerCallback

        if not _has_ours(trainer.callback_handler.callbacks, settings):
            trainer.add_callback(LaunchedTrainerCallback.from_settings(settings))

    follow_calls(trainer_class)  # now, so that it lies inside ours and sees the very first call
    entries = {"train": "train", "evaluate": "validate", "predict": "predict"}
    _add_before(patches, trainer_class, entries, add, settings, stand_aside)


def _has_ours(callbacks: list[object], settings: dict[str, Any]) -> bool:
    kinds = [class_names(each) for each in callbacks if "CallbackBase" in class_names(each)]
    if any("Launched" not in each for each in kinds):
        job_notes.add(settings["notes"], job_notes.Note("reason", _HAS_ITS_OWN))
    return bool(kinds)


def _add_before(
    patches: Patches,
    trainer_class: type,
    entries: dict[str, str],
    add: Callable[[Any], None],
    settings: dict[str, Any],
    stand_aside: Callable[[], None],
) -> None:
    """`entries` are the Trainer's methods, each with its stage."""

    def adding(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def entry(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                stand_aside()
                add(self)
            except Exception as error:
                reason = f"our callback could not be added ({type(error).__name__}: {error})"
                job_notes.add(settings["notes"], job_notes.Note("reason", reason))
            return method(self, *args, **kwargs)

        return entry

    stages = settings["arguments"].get("stages", ())
    for name, stage in entries.items():
        if stage == "train" or stage in stages:
            patches.wrap(Patch.LAUNCHED_TRAINERS, trainer_class, name, adding)
