"""Which code this process trains with."""

import os
import sys
import sysconfig

_INSTALLED = {"site-packages", "dist-packages"}


def training_script() -> str | None:
    """Its path. For a notebook or an installed program, the working directory stands in."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    try:
        if isinstance(script, str) and os.path.isfile(script) and not _is_installed(script):
            return os.path.abspath(script)
        return os.getcwd()
    except OSError:  # the working directory has been removed
        return None


def _is_installed(script: str) -> bool:
    folders = [os.path.join(sysconfig.get_path(name), "") for name in ("scripts", "stdlib")]
    return script.startswith(tuple(folders)) or not _INSTALLED.isdisjoint(script.split(os.sep))
