"""`lt-modprof run` leaves a command as it is. These commands need no torch, and so are quick."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest
from launching import RUN, finished, launched, our_lines, started

PYTHON = sys.executable
SEES = """
import json, sys
print(json.dumps([sys.argv, __name__, sys.stdin.read(), sys.path[1:], "torch" in sys.modules]))
print("to errors", file=sys.stderr)
sys.exit(7)
"""
COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.7)
print(len(got))
"""


@pytest.mark.parametrize("form", ["script", "module", "shell"])
def test_arguments_streams_path_and_status_are_the_jobs_own(tmp_path, form):
    (tmp_path / "job.py").write_text(SEES)
    command = {
        "script": [PYTHON, "job.py"],
        "module": [PYTHON, "-m", "job"],
        "shell": ["sh", "-c", f'{PYTHON} job.py "$@"; exit $?', "sh"],
    }[form] + ["--wait", "a b", "--", "-h"]
    alone, with_us = finished(command, tmp_path, "typed"), launched(tmp_path, *command, given="typed")
    assert (with_us.returncode, with_us.stdout) == (7, alone.stdout)
    assert json.loads(with_us.stdout)[-1] is False
    first, second = with_us.stderr.splitlines()
    assert first == "to errors" and second.endswith(
        "nothing was recorded: the command failed before it trained."
    )
    assert not (tmp_path / "modprof").exists()


def test_a_command_that_does_not_train(tmp_path):
    (line,) = our_lines(launched(tmp_path, "true"))
    assert line.startswith("lt-modprof: nothing was recorded: no process of the command ran a backward pass")


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import sys; MARK = 'mine'; sys.it_ran = True")
    program = "import sys; print(sys.it_ran); import sitecustomize; print(sitecustomize.MARK)"
    path = os.pathsep.join(filter(None, [str(tmp_path / "own"), os.environ.get("PYTHONPATH")]))
    assert launched(tmp_path, PYTHON, "-c", program, PYTHONPATH=path).stdout == "True\nmine\n"


def test_a_python_without_our_package_runs_with_one_line(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "torch.py").write_text("print('a torch')")
    without_ours = 'PYTHONPATH="${PYTHONPATH%%:*}"'  # where the tests run from a checkout
    command = f"{without_ours} bare/bin/python -c 'import torch'"
    result = launched(tmp_path, "sh", "-c", command)
    assert (result.returncode, result.stdout) == (0, "a torch\n")
    (line,) = result.stderr.splitlines()
    assert "bare/bin/python does not have the package lt-modprof" in line


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the launcher", "to the group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_job_once(tmp_path, number, send):
    with started([*RUN, "--", PYTHON, "-c", COUNTS_SIGNALS, int(number)], tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, number)
        assert (process.communicate(timeout=120)[0], process.returncode) == ("1\n", 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_a_job_that_a_signal_ends_ends_the_launcher_alike(tmp_path, number):
    result = launched(tmp_path, PYTHON, "-c", f"import os; os.kill(os.getpid(), {int(number)})")
    assert result.returncode == -number


def test_a_signal_that_was_ignored_reaches_a_job_that_wants_it(tmp_path):
    shell = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"]
    with started([*shell, *RUN, "--", PYTHON, "-c", COUNTS_SIGNALS, int(signal.SIGHUP)], tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGHUP)
        assert process.communicate(timeout=120)[0] == "1\n"


def test_an_ignored_signal_and_an_open_descriptor_are_inherited(tmp_path):
    program = (
        "import os, signal; os.write(3, str(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN).encode())"
    )
    shell = ["sh", "-c", 'trap "" HUP; exec "$@" 3>third', "sh"]
    finished([*shell, *RUN, "--", PYTHON, "-c", program], tmp_path)
    assert (tmp_path / "third").read_text() == "True"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--active", "0"], "active must be at least 1"),
        (["--wait", "soon"], "'soon' is not a whole number"),
        (["--ranks", "0,one"], "each of ranks"),
        (["--stages", "fit"], "each of stages"),
        (["--every-n-epochs", "2", "--every-n-train-steps", "5"], "exclude each other"),
        (["--alerts", '{"module": "*"}'], "above_ms"),
        (["--alerts", "{"], "not JSON"),
        (["--baseline", "nowhere"], "baseline: "),
        (["--top"], "unrecognized arguments"),
    ],
)
def test_a_bad_flag_fails_before_the_job_starts(tmp_path, flags, message):
    result = launched(tmp_path, "touch", "started", flags=flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "started").exists()


def test_a_command_that_is_missing_or_cannot_be_run(tmp_path):
    assert "run needs a command" in finished(RUN, tmp_path).stderr
    missing = launched(tmp_path, "no-such-program")
    assert (missing.returncode, our_lines(missing)) == (
        127,
        ["lt-modprof: cannot run no-such-program: No such file or directory"],
    )


def test_the_launcher_loads_no_analysis(tmp_path):
    program = "import sys; from lt_modprof import cli; cli.main(['run', '--', 'true']); print(*sys.modules)"
    loaded = subprocess.check_output(
        [PYTHON, "-c", program], cwd=tmp_path, text=True, stderr=subprocess.DEVNULL
    )
    assert "launcher" in loaded and "lt_modprof.analysis" not in loaded and "torch" not in loaded
