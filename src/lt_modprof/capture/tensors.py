"""Metric values in the form that Lightning's callbacks expect."""

import torch


def as_tensors(metrics: dict[str, float]) -> dict[str, torch.Tensor]:
    # The user may have changed the default device or dtype.
    return {key: torch.tensor(value, dtype=torch.float32, device="cpu") for key, value in metrics.items()}
