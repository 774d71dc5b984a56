"""What is profiled, as an integration describes it. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Target:
    model: "torch.nn.Module"
    wrapper: "torch.nn.Module | None" = None  # what a trainer has put around the model to distribute it
    holders: Sequence[object] = ()  # of modules beside the model: the trainer, and then its callbacks
    device: "torch.device | None" = None  # where it computes, if the model's parameters may not tell
    optimizers: Sequence[object] | None = None  # None if the loop does not tell
    marks_root: bool = False  # the integration puts the root module's range around its own step function
