"""The "Modules" tab in TensorBoard.

An error in a plugin's entry point stops TensorBoard altogether, so this module imports nothing of ours.
"""

import logging
from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class ModulesTabLoader(TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        try:
            from lt_modprof.reporters.tensorboard.plugin import ModulesTab

            return ModulesTab(context)
        except Exception:
            logging.getLogger("tensorboard").exception("lt_modprof: the Modules tab could not be loaded")
            return None
