"""Learns how many batches make one step of an optimizer."""


class Period:
    """It takes the first gap for the rule, and later any that comes twice in a row.

    So an epoch's short last cycle and a step that GradScaler skips change nothing.
    """

    def __init__(self) -> None:
        self.length = 1
        self.position = 0  # batches since the last step
        self._last_gap: int | None = None

    def count_step(self) -> None:
        gap, self.position = self.position, 0
        if not gap:
            return
        if self._last_gap in (None, gap):
            self.length = gap
        self._last_gap = gap
