"""The loops that can be profiled. Apart from the saved data, so that the launcher need not load that."""

from typing import Literal

Stage = Literal["train", "validate", "test", "predict"]
