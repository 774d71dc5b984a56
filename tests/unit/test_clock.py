"""The every-step clock, on a fake time."""

import pytest

from lt_modprof.recording.timing import clock


@pytest.fixture
def run():
    def summary(steps_ms, cycle=1):
        """Half of each step is spent waiting for data."""
        now = [0.0]
        timer = clock.StepClock(lambda: now[0])
        timer.start()
        for number, ms in enumerate(steps_ms):
            timer.begin_fetch()
            now[0] += ms / 2000
            timer.end_fetch()
            now[0] += ms / 2000
            timer.lap(number)
        assert len(timer._stretch.rows) < 4096 and len(timer._stretch.new) < 512
        return timer.summary(cycle)

    return summary


@pytest.mark.parametrize(
    ("steps_ms", "cycle", "typical"),
    [
        ([999] + [10] * 5 + [500] + [10] * 6, 1, 10),
        ([999] + [2, 2, 2, 194] * 20, 1, 50),
        ([999] + [1, 1, 1, 37] * 2, 4, 10),
        ([999] + [2, 2, 2, 194] * 5000, 1, 50),
    ],
    ids=["one hiccup", "batches in bursts", "accumulation", "a long epoch"],
)
def test_the_typical_step(run, steps_ms, cycle, typical):
    result = run(steps_ms, cycle)
    assert (result.wall_ms, result.data_wait_ms) == pytest.approx((typical, typical / 2))
    assert result.steps == len(steps_ms) - 1


def test_a_cold_step_or_part_of_a_cycle_is_no_measure(run):
    assert run([2000]) is None
    assert run([2000, 1, 1], cycle=4) is None
