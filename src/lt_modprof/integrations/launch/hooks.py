"""What boot/sitecustomize.py calls as the job imports its libraries. It loads as little as it can."""

from types import ModuleType

from lt_modprof.capture.live_models import note_new_modules
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process
from lt_modprof.capture.training_signs import TrainingSigns
from lt_modprof.integrations.launch import job_notes
from lt_modprof.integrations.launch.loop_watch import LoopWatch
from lt_modprof.integrations.launch.trainer_hooks import (
    give_hugging_face_a_callback,
    give_lightning_a_callback,
)

_settings = job_notes.settings()  # now, since the job may clear its environment
_watch = LoopWatch(_settings)


def after_import(module: ModuleType) -> None:
    if module.__name__ == "torch":
        once_for_the_process(Patch.NEW_MODULES, note_new_modules)
        once_for_the_process(Patch.TRAINING_SIGNS, TrainingSigns(_watch).install)
        _watch.torch_was_imported()
    elif module.__name__ == "transformers.trainer":
        give_hugging_face_a_callback(Patches(), module.Trainer, _settings, _watch.stand_aside)
    else:
        package = module.__name__.removesuffix(".trainer.trainer")
        give_lightning_a_callback(Patches(), module.Trainer, package, _settings, _watch.stand_aside)
