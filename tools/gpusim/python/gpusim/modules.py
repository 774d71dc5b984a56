"""Tags work with the module that caused it, by hooks alone: it owes nothing to the profiler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gpusim.ledger import set_tag

ROOT = "(root)"
_CLAIMED = "gpusim"


@contextmanager
def tag_modules(model: nn.Module) -> Iterator[None]:
    """Tags are `forward:PATH`, `backward:PATH` and `recompute:PATH`, for the innermost module.

    A backward node belongs to the module that was running when it was made. Its tag stays until the
    next node's, so it covers the summing of its results too. Work outside `model` keeps the caller's tag.
    """
    calls: list[tuple[str, str]] = []  # the running modules, each with the tag that it replaced

    def enter(path, module, args, kwargs):
        _claim((args, kwargs), calls[-1][0] if calls else None)
        calls.append((path, set_tag(f"{'recompute' if _in_backward() else 'forward'}:{path}")))

    def leave(module, args, output):
        path, previous = calls.pop()
        _claim(output, path)
        set_tag(previous)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(enter, path or ROOT), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _claim(values: object, path: str | None) -> None:
    """Gives `path` every node behind these tensors that has no owner yet. None stands for the caller."""
    nodes = [value.grad_fn for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    while nodes:
        node = nodes.pop()
        if node is None or _CLAIMED in node.metadata or node.name() == "torch::autograd::AccumulateGrad":
            continue
        node.metadata[_CLAIMED] = True
        node.register_prehook(partial(_begin_node, path))
        nodes.extend(earlier for earlier, _ in node.next_functions)


_before_backward: dict[int, str] = {}  # by the id of each running backward pass


def _begin_node(path: str | None, gradients: object) -> None:
    task = torch._C._current_graph_task_id()
    if task not in _before_backward:
        _before_backward[task] = set_tag("")
        torch.autograd.Variable._execution_engine.queue_callback(partial(_end_backward, task))
    set_tag(_before_backward[task] if path is None else f"backward:{path}")


def _end_backward(task: int) -> None:
    set_tag(_before_backward.pop(task))
