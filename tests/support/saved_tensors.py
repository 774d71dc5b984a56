"""What each module keeps for backward, by torch's own `saved_tensors_hooks`."""

from collections import Counter

import torch


def saved_by_hooks(model, forward, given=()):
    """Bytes by module, with children. A storage counts for the first module that saves it.

    Parameters, buffers and the `given` tensors do not count: they would be there anyway.
    """
    running, saved, handles = [], Counter(), []
    seen = {each.untyped_storage().data_ptr() for each in (*model.parameters(), *model.buffers(), *given)}
    for name, module in model.named_modules():
        handles.append(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
        handles.append(module.register_forward_hook(lambda *_: running.__delitem__(-1)))

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            saved.update(dict.fromkeys(running, storage.nbytes()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for handle in handles:
        handle.remove()
    return saved
