"""Every Python process of `lt-modprof run`'s command imports this first, through PYTHONPATH.

It may be any Python 3, with or without lt_modprof. So this file imports nothing of ours by itself.
"""

import importlib.util
import json
import os
import sys

TYPE_CHECKING = False  # typing takes some milliseconds to import
if TYPE_CHECKING:
    from typing import Any

_HOOKS = "lt_modprof.integrations.launch.hooks"
_WATCHED = (
    "torch",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "transformers.trainer",
)


class _AfterImport:
    """A finder that finds nothing itself, and tells our hooks when a watched module has been loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _WATCHED:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _TellingLoader(spec.loader)
        return spec


class _TellingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        try:
            importlib.import_module(_HOOKS).after_import(module)
        except Exception as error:
            _note("lt_modprof could not start in " + sys.executable + " (" + repr(error) + ")")


def _note(reason: str) -> None:
    """As job_notes.py does."""
    try:
        descriptor = os.open(json.loads(os.environ["LT_MODPROF_RUN"])["notes"], os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, (json.dumps({"kind": "reason", "text": reason}) + "\n").encode())
        os.close(descriptor)
    except (KeyError, OSError):
        pass


def _run_the_users_own() -> None:
    """This file has hidden it."""
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours  # the import that is under way expects an entry
    else:
        importlib.import_module(__name__)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _here]
try:
    _run_the_users_own()
finally:
    if importlib.util.find_spec("lt_modprof") is None:
        _note(sys.executable + " does not have the package lt-modprof. Install it there")
    elif "LT_MODPROF_RUN" in os.environ:
        sys.meta_path.insert(0, _AfterImport())
