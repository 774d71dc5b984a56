"""The stages of `torch.distributed.pipelining` that run in this process during a window."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class PipelineStages:
    def __init__(self, names: ModuleNames) -> None:
        self.indices: set[int] = set()
        self.length = 0  # of the whole pipeline
        self._names = names

    def install(self, patches: Patches) -> None:
        def noting(original: Callable[..., Any]) -> Callable[..., Any]:
            def forward_one_chunk(stage: Any, *args: Any, **kwargs: Any) -> Any:
                with suppress(Exception):
                    self._note(stage.submod, int(stage.stage_index), int(stage.num_stages))
                return original(stage, *args, **kwargs)

            return forward_one_chunk

        kind = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)
        patches.wrap(Patch.PIPELINE_STAGES, kind, "forward_one_chunk", noting)

    def _note(self, module: nn.Module, index: int, length: int) -> None:
        self.indices.add(index)
        self.length = length
        # A traced stage is a copy of the model's part, and a rank may have more stages than it profiles.
        self._names.name_as(module, f"stage{index}")
