"""`lt-modprof run` finds the right module times in scripts that know nothing of us."""

import json
import sys

import pytest
from gpu import simulated, two_gpus
from launching import JOBS, launched, our_lines
from ledger import module_ms

from lt_modprof import load

pytestmark = [pytest.mark.gpu, simulated]
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def run(folder, *command):
    """The profile, and the ledger's ms for one batch by `phase:module`."""
    ran = launched(folder, sys.executable, *command, JOB_LEDGER=folder / "ledger.json")
    assert (ran.returncode, our_lines(ran)) == (0, []), ran.stderr
    ledger = json.loads((folder / "ledger.json").read_text())
    in_modules = {tag.replace(":model.", ":"): ms for tag, ms in ledger.items() if "." in tag}
    assert len(in_modules) >= 10
    return load(folder / "modprof"), in_modules


@pytest.mark.parametrize(
    "command",
    [
        [JOBS / "language_job.py"],
        [JOBS / "gan_job.py"],
        [JOBS / "accelerate_job.py"],
        pytest.param([*TORCHRUN, JOBS / "detection_job.py"], marks=two_gpus),
    ],
    ids=["language", "gan", "accelerate", "detection"],
)
def test_module_times_are_the_ledgers(tmp_path, command):
    result, truth = run(tmp_path, *command)
    measured = module_ms(result)
    assert {tag: measured.get(tag) for tag in truth} == pytest.approx(truth, rel=0.02)
