"""Notes the objects of torch's that a window must know of, as the user's code makes or uses them."""

from lt_modprof.capture.gpu_graphs import watch_gpu_graphs
from lt_modprof.capture.optimizers import watch_optimizers
from lt_modprof.capture.other_profilers import watch_other_profilers
from lt_modprof.capture.patches import Patches


def watch_objects_in_use(patches: Patches, finds_optimizers: bool) -> None:
    """Call as a run begins. `finds_optimizers` is for a loop that cannot name its own."""
    watch_other_profilers(patches)
    watch_gpu_graphs(patches)
    if finds_optimizers:
        watch_optimizers(patches)
