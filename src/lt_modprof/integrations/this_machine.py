"""The real clock, torch and worker process, for a session."""

from time import perf_counter

from lt_modprof.capture.distributed import connect_to_store, rank_and_world_size
from lt_modprof.capture.stage_capture import StageCapture
from lt_modprof.integrations.training_script import training_script
from lt_modprof.options import Options
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.machine import Capture, Machine
from lt_modprof.recording.pipeline.worker import Worker
from lt_modprof.recording.protocols import Loop


def this_machine() -> Machine:
    return Machine(
        now=perf_counter, new_capture=_new_capture, new_analyser=Worker, code_path=training_script()
    )


def rank_in_trainer(number: int, world_size: int) -> Rank:
    """A trainer that works alone may still be in a process group, and then exchanges nothing."""
    is_connected = world_size > 1 and rank_and_world_size()[1] == world_size
    return Rank(number, world_size, connect_to_store if is_connected else None)


def _new_capture(loop: Loop, options: Options) -> Capture:
    return StageCapture(loop.target, loop.is_running, options)
