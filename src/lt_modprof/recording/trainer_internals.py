"""Every private name of Lightning's that we use, each with what happens where it is missing."""

from collections.abc import Callable
from typing import Any

from lt_modprof.capture.patches import Patches, Preceded


def _epoch_loop(trainer: Any) -> Any:
    return getattr(trainer.fit_loop, "epoch_loop", None)


def on_fetch(trainer: Any, patches: Patches, begin: Callable[[], None], end: Callable[[], None]) -> None:
    """Without it, a step after a pause begins at `on_train_batch_start`, and data wait is the window's."""
    loop = _epoch_loop(trainer)
    hooks = {"_on_before_fetch": begin, "_on_after_fetch": end}
    if all(hasattr(loop, name) for name in hooks):
        for name, ours in hooks.items():
            patches.set(loop, name, Preceded(getattr(loop, name), ours))


def before_validation(trainer: Any, patches: Patches, pause: Callable[[], None]) -> None:
    """Validation starts its workers before any callback hears of it. Without this, `on_validation_start`."""
    loop = getattr(_epoch_loop(trainer), "val_loop", None)
    if loop is not None and hasattr(loop, "run"):
        patches.set(loop, "run", Preceded(loop.run, pause))


def finished_batches(trainer: Any) -> tuple[int, int]:
    """In this epoch, and in the whole run. Without it, a resumed run counts from zero."""
    progress = getattr(_epoch_loop(trainer), "batch_progress", None)
    return (0, 0) if progress is None else (progress.current.processed, progress.total.processed)


def logging_step(trainer: Any, after_batch: bool) -> int:
    """The step under which Lightning logs the user's own metrics at this point."""
    stepped = getattr(_epoch_loop(trainer), "_batches_that_stepped", None)
    if stepped is None:
        return max(int(trainer.global_step) - 1, 0)
    return max(int(stepped) - (not after_batch), 0)
