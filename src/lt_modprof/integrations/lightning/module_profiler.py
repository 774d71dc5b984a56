"""The Lightning callback. Its hooks are in lightning_hooks.py."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback

from lt_modprof.integrations.lightning.lightning_hooks import LightningHooks

if TYPE_CHECKING:
    _Callback = Callback
else:
    try:
        from pytorch_lightning import Callback as _StandaloneCallback
    except Exception:  # it is optional, and a stale copy can fail in any way
        _Callback = Callback
    else:

        class _Callback(Callback, _StandaloneCallback):
            """Each of Lightning's two packages refuses the other's callbacks."""


class ModuleProfiler(LightningHooks, _Callback):
    """Profiles a few whole training steps in each epoch, and logs the slowest modules.

    Logged keys, where `<dev>` is `cuda` if GPU time was measured and `cpu` otherwise:

    - `modprof/<dev>_ms/<module>`: self time of the top modules; also `forward_<dev>_ms`, `backward_<dev>_ms`
    - `modprof/total_<dev>_ms/<module>`: time with children, for `watch`
    - `modprof/step/{wall,cuda,forward,backward,optimizer,communication,data_wait,preparation,other}_ms`
    - `modprof/step/{host_syncs,samples_per_s,tokens_per_s,peak_memory_mib}`
    - `modprof/epoch/<kind>_s`: the epoch's time in training, data, validation, checkpoints and so on
    - `modprof/overhead_ms`, `modprof/max_regression_pct`
    """
