"""Whose waits for a core count as the step's."""

import threading
from types import SimpleNamespace

import pytest

from lt_modprof.capture import step_facts

TRAINING = threading.get_native_id()
OURS, STORE, FIRST_HELPER, SECOND_HELPER = range(TRAINING + 1, TRAINING + 5)
# In a step: ms on a core, and ms in the queue for one.
SPENT = {TRAINING: (5, 0.25), OURS: (3, 4), STORE: (0.1, 2), FIRST_HELPER: (4, 1), SECOND_HELPER: (0, 5)}


@pytest.mark.parametrize(("torch_threads", "others_ms"), [(1, None), (3, 6)])
def test_only_the_threads_that_run_operators_count(monkeypatch, torch_threads, others_ms):
    steps = 1

    def scheduled(thread):
        return step_facts._Scheduled(*(round(ms * 1e6 * steps) for ms in SPENT[int(thread)]))

    pythons = SimpleNamespace(
        get_native_id=lambda: TRAINING, enumerate=lambda: [SimpleNamespace(native_id=OURS)]
    )
    monkeypatch.setattr(step_facts, "_scheduled", scheduled)
    monkeypatch.setattr(step_facts, "threading", pythons)
    monkeypatch.setattr(step_facts, "os", SimpleNamespace(listdir=lambda _: list(map(str, SPENT))))
    monkeypatch.setattr(step_facts, "torch", SimpleNamespace(get_num_threads=lambda: torch_threads))
    log = step_facts.StepFactsLog(on_cpu=True)
    log.begin_step()
    steps += 1
    log.end_step()
    (facts,) = log.facts()
    assert (facts.host.queued_ms, facts.host.others_queued_ms) == (0.25, others_ms)
