"""What can be told of a model after memory has run out."""

from dataclasses import dataclass

from lt_modprof.capture.model_state import measure_state
from lt_modprof.capture.module_tree import walk
from lt_modprof.capture.oom_site import OomSite, find_place
from lt_modprof.capture.target import Target
from lt_modprof.profiles.folding import group_names
from lt_modprof.trace.metadata import HOST


@dataclass(frozen=True)
class MemoryFacts:
    place: OomSite
    module_type: str | None
    batch: str | None
    holders: dict[str, list[int]]  # by folded module: parameters with buffers, gradients, optimizer state
    has_optimizer: bool


def gather(error: BaseException, target: Target, batch: str | None) -> MemoryFacts:
    tree = walk(target.model)
    place = find_place(error, target.model, tree.paths)
    groups = group_names(tree.infos)
    state = measure_state(target.model, tree.paths, target.optimizers, gradients="present")
    devices = {row.device for row in state.modules}
    full_devices = devices - {HOST} or devices
    if place.allocation:
        full_devices = {place.allocation.gpu}
    holders: dict[str, list[int]] = {}
    for row in state.modules:
        if row.device in full_devices:
            sums = holders.setdefault(groups[row.module], [0, 0, 0])
            sums[0] += row.parameter_bytes + row.buffer_bytes
            sums[1] += row.gradient_bytes
            sums[2] += row.optimizer_bytes
    module_type = next((info.type for info in tree.infos if info.name == place.module), None)
    return MemoryFacts(place, module_type, batch, holders, state.has_optimizer)
