"""The package as users get it, and the examples."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def run(*command, cwd=None):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(tmp_path, source):
    requirement = f"git+{PROJECT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, PROJECT)  # by way of the source archive
        (requirement,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:  # so neither the simulator nor the tests
            assert all(name.startswith("lt_modprof") and "gpusim" not in name for name in wheel.namelist())
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # Borrow the dependencies. A path added this way does not bring the editable install with it.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import lt_modprof; print(lt_modprof.__file__)").startswith(str(packages))
    assert (packages / "lt_modprof/py.typed").exists()

    shutil.copy(PROJECT / "examples/demo.py", tmp_path)
    output = run(python, "demo.py", "--epochs", 1, cwd=tmp_path)
    assert re.search(r"layers\.N\.mlp\.fc1 +Linear +4 ", output)
    report = re.search(r"Details: lt-modprof (.*)", output)[1].split()
    assert "layers.N.mlp.fc1" in run(
        tmp_path / "env/bin/lt-modprof", *report, "--format", "html", cwd=tmp_path
    )


def test_distilgpt2_is_almost_wholly_attributed(tmp_path):
    output = run(sys.executable, PROJECT / "examples/distilgpt2.py", "--logdir", tmp_path)
    assert float(re.search(r"([\d.]+)% of forward and backward", output)[1]) >= 95
    assert "gpt.transformer." in output  # the prefix, shown once
    assert re.search(r"\n\*h\.N\.mlp\.c_fc +Conv1D +6 ", output)
