"""Tells whether an optimizer has stepped, from the parameters' version counters.

A hook on the optimizer would make a step that is compiled already compile again.
"""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lt_modprof.capture.optimizers import seen_optimizers
from lt_modprof.capture.several_models import separate_models
from lt_modprof.capture.torch_internals import next_sequence_number

_WATCHED_PER_MODEL = 8


class WeightUpdates:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._watched: list[nn.Parameter] = []
        self._versions = 0
        self._sequence_number = next_sequence_number()
        self.choose_parameters()

    def happened(self) -> bool:
        """Since the last call."""
        earlier, self._versions = self._versions, self._sum_of_versions()
        return self._versions != earlier

    def has_differentiated(self) -> bool:
        """Whether autograd has recorded an operator on this thread since the last call."""
        earlier, self._sequence_number = self._sequence_number, next_sequence_number()
        return self._sequence_number != earlier

    def choose_parameters(self) -> None:
        """Again after the first step: a lazy or sharded model has its real ones only then."""
        self._watched = []
        for model in separate_models(self._root):
            trained = [each for each in model.parameters() if each.requires_grad and not is_lazy(each)]
            trained = [each for each in trained if not each.is_inference()]
            stride = max(len(trained) // _WATCHED_PER_MODEL, 1)
            self._watched += trained[::-stride][:_WATCHED_PER_MODEL]  # from the head, which is always trained
        self._versions = self._sum_of_versions()

    def _sum_of_versions(self) -> int:
        versions = sum([each._version for each in self._watched])
        for optimizer in seen_optimizers():
            if optimizer.defaults.get(
                "fused"
            ):  # its kernel leaves those as they are, but it counts its steps
                counts = [optimizer.state.get(each, {}).get("step") for each in self._watched]
                versions += sum([each._version for each in counts if isinstance(each, Tensor)])
        return versions
