"""The runs that a script has opened through W&B's and MLflow's own global state."""

import sys
from typing import Any

from lt_modprof.integrations.tracker_pages import MlflowPage, TrackerPage, WandbPage


def open_wandb_page() -> TrackerPage | None:
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None else WandbPage(lambda: run)


def open_mlflow_page() -> TrackerPage | None:
    """It can be written to after the run has ended, too."""
    if "mlflow.tracking.fluent" not in sys.modules:  # so no run has begun, and importing it takes seconds
        return None
    mlflow: Any = sys.modules.get("mlflow")
    run = mlflow.active_run() if hasattr(mlflow, "active_run") else None
    return None if run is None else MlflowPage(lambda: (mlflow.MlflowClient(), run.info.run_id))
