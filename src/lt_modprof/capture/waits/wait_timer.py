"""Adds up a step's waits for other ranks. The rank that comes last waits least.

On a GPU the host does not wait, the stream does. So there a wait lasts from one mark in the stream to
another, and is read once the GPU has passed both.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from lt_modprof.capture import torch_internals
from lt_modprof.capture.gpu_stream import GpuStream, Mark
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.waits.collection_timer import CollectionTimer
from lt_modprof.errors import describe, warn

_MOST_WAITS = 1024  # in a step


@dataclass(slots=True)
class StepWaits:
    host_s: list[float] = field(default_factory=list)
    marks: list[tuple[Mark, Mark]] = field(default_factory=list)
    collection_s: float = 0.0  # of garbage, between the last wait of an earlier step and this one's last
    collectives: int = 0  # of all ranks, in the process so far. So it is the same number on each
    aligns_ranks: bool = False  # after its last backward pass, every rank has waited for every other
    is_comparable: bool = True  # it holds no wait for only some of the ranks

    def __len__(self) -> int:
        return len(self.host_s) + len(self.marks)

    def seconds(self) -> Sequence[float] | None:
        """Each wait. None unless the GPU has got past them all."""
        if not all(start.query() and end.query() for start, end in self.marks):
            return None
        return self.host_s + [max(start.elapsed_time(end), 0.0) / 1e3 for start, end in self.marks]


class WaitTimer:
    """`collective_calls.py` tells it what happens, while `is_on`."""

    def __init__(self) -> None:
        self.is_on = False
        self._is_wanted = self._is_held = False
        self._has_failed = False
        self._gpu: GpuStream | None = None
        self._stream: int | None = None  # the address of the one that trains
        self._thread = 0
        self._world_size = 0
        self._groups: list[weakref.ref[Any]] = []  # of all ranks. One that we kept would outlive its end
        self._collections = CollectionTimer()
        self._collected_s = 0.0  # before the latest wait
        self._while_on = Patches()
        self._step = StepWaits()
        self._began: float | Mark | None = None  # the running wait
        self._has_side_collective = False  # on another stream, in this step
        self._backward: tuple[Any, int] | None = None  # our hook, and the collectives before the pass

    def switch_on(self, gpu: GpuStream | None) -> None:
        """Between two steps, on the training thread."""
        if self._has_failed or not dist.is_initialized():
            return
        try:
            self._prepare(gpu)
        except Exception as error:
            self.fail(error)

    def _prepare(self, gpu: GpuStream | None) -> None:
        self._gpu = gpu
        self._stream = gpu.address() if gpu else None
        self._thread = get_ident()
        self._world_size = dist.get_world_size()
        self._groups = [weakref.ref(group) for group in torch_internals.counting_groups(self._world_size)]
        self._step = StepWaits()
        self._collected_s = self._collections.total_s
        self._collections.install(self._while_on)
        self._is_wanted = True
        self.is_on = not self._is_held

    def hold(self, is_held: bool) -> None:
        """While the profiler is open, whose trace would show our marks as the user's."""
        self._is_held = is_held
        self.is_on = self._is_wanted and not is_held

    def switch_off(self) -> None:
        self.is_on = self._is_wanted = False
        self._while_on.undo()
        self._forget_backward()
        self._began = None

    def fail(self, error: Exception) -> None:
        self._has_failed = True
        self.switch_off()
        warn(f"stopped looking for a straggler ({describe(error)}). Training goes on.")

    def end_step(self) -> StepWaits:
        self.backward_ended()  # `lt-modprof run` may end a step from inside that call
        step, self._step = self._step, StepWaits()
        step.collectives = self._collectives()
        self._has_side_collective = False
        return step

    # Calls that may wait. Each of these returns whether it has begun to time one.

    def collective_began(self, group: Any, aligns_ranks: bool) -> bool:
        """A backend may queue it on the current stream, or only start it. `Work.wait` then follows."""
        ranks = group.size()
        if ranks == 1 or not self._is_training():
            return False
        self._step.is_comparable &= ranks == self._world_size
        self._step.aligns_ranks |= aligns_ranks
        if self._gpu is None:
            return False
        self._has_side_collective |= self._gpu.address() != self._stream
        return self.wait_began()

    def blocking_collective_began(self, group: Any) -> bool:
        return self.collective_began(group, aligns_ranks=False) or self.wait_began()

    def exchange_began(self) -> bool:
        """With one other rank, as between a pipeline's stages. They differ in their work by design."""
        if self._is_training():
            self._step.is_comparable = False
        return False

    def stream_wait_began(self, stream: torch.cuda.Stream) -> bool:
        """FSDP's collectives overlap with compute, and cost only what the training stream waits for them."""
        return self._has_side_collective and stream.cuda_stream == self._stream and self.wait_began()

    def wait_began(self) -> bool:
        if self._began is not None or not self._is_training() or len(self._step) == _MOST_WAITS:
            return False
        if self._gpu is None:
            self._began = perf_counter()
        elif self._gpu.address() == self._stream and not self._gpu.is_capturing():
            self._began = self._gpu.mark()
        return self._began is not None

    def wait_ended(self, has_waited: bool = True) -> None:
        began, self._began = self._began, None
        if began is None or not has_waited:
            return
        if isinstance(began, float):
            self._step.host_s.append(perf_counter() - began)
        elif self._gpu is not None:
            self._step.marks.append((began, self._gpu.mark()))
        self._step.collection_s += self._collections.total_s - self._collected_s
        self._collected_s = self._collections.total_s

    # DDP waits in C++, in a callback at the end of backward. Ours is queued first, so it runs just before.

    def backward_began(self, outputs: Sequence[object], first_hook: object) -> bool:
        """`first_hook` must queue a callback that calls `wait_began`."""
        if self._backward is not None or get_ident() != self._thread:
            return False
        self._step.aligns_ranks = False
        node: Any = getattr(outputs[0], "grad_fn", None)
        # Compiled autograd would trace the hook, and a graph's capture runs nothing.
        if node is None or torch_internals.autograd_is_compiled() or (self._gpu and self._gpu.is_capturing()):
            return False
        if self._gpu is not None:
            self._stream = self._gpu.address()
        self._backward = node.register_prehook(first_hook), self._collectives()
        return True

    def backward_ended(self) -> None:
        if self._backward is None:
            return
        has_waited = self._began is not None and self._collectives() != self._backward[1]
        self.wait_ended(has_waited)
        self._step.aligns_ranks |= has_waited
        self._forget_backward()

    def _forget_backward(self) -> None:
        if self._backward is not None:
            self._backward[0].remove()
            self._backward = None

    def _is_training(self) -> bool:
        """As opposed to a thread that writes a checkpoint, say. A GPU's backward pass has its own thread."""
        if get_ident() == self._thread:
            return True
        return self._backward is not None and torch_internals.running_backward_pass() != -1

    def _collectives(self) -> int:
        count = 0
        for reference in self._groups:
            if (group := reference()) is not None:
                count += torch_internals.collectives_so_far(group)
        return count
