"""The callback for Hugging Face's `Trainer`. It has a module of its own, since transformers is optional."""

from lt_modprof.integrations.huggingface.trainer_callback import ModuleProfilerCallback

__all__ = ["ModuleProfilerCallback"]
