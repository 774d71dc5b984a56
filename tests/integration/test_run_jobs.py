"""`lt-modprof run` on training scripts that know nothing of us."""

import os
import signal
import sys
import textwrap
from collections import Counter

import pytest
from launching import JOBS, RUN, finished, launched, our_lines, started
from processes import until
from spending import budget
from training import owners_of, rows, saved_profiles

from lt_modprof import load
from lt_modprof.storage import job_files

PYTHON = sys.executable
LOOP = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters())

    def train(steps, model=model, optimizer=optimizer):
        for _ in range(steps):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
"""


def script(folder, *parts):
    (folder / "job.py").write_text("".join(map(textwrap.dedent, parts)))
    return PYTHON, "job.py"


def profile_of(folder, result):
    assert (result.returncode, our_lines(result)) == (0, []), result.stderr
    assert result.stderr.count("Details: lt-modprof report") == 1
    return load(folder)


def optimizers_share(result):
    """How often a step updates a parameter. `zero_grad` also counts as the optimizer's time."""
    calls = Counter()
    for op in result.operators:
        calls[op.phase, op.name] += op.calls
    updates = calls["optimizer", "aten::addcdiv_"] or calls["optimizer", "aten::add_"]  # Adam's, or SGD's
    return updates / calls["backward", "torch::autograd::AccumulateGrad"]


def test_a_compiled_language_model_with_accumulation_and_evaluation(tmp_path):
    command = PYTHON, JOBS / "language_job.py", "aot_eager"
    alone, with_us = finished(command, tmp_path), launched(tmp_path, *command)
    assert with_us.stdout == alone.stdout and "fingerprint" in alone.stdout  # also the compiled frames
    result = profile_of(tmp_path, with_us)
    assert (rows(result)[""].calls, optimizers_share(result)) == (1, pytest.approx(0.25))
    assert (result.budget_steps, result.data_wait_ms) == (48, None)
    assert budget(result)["validation", ""] > 0


def test_a_gan(tmp_path):
    result = profile_of(tmp_path, launched(tmp_path, PYTHON, JOBS / "gan_job.py"))
    calls = {name: rows(result)[name].calls for name in ("generator", "critic")}
    assert (calls, result.steps) == ({"generator": 1, "critic": 3}, 3)
    assert owners_of(result, "AddmmBackward0") == {f"{name}.{index}" for name in calls for index in (0, 2)}


def test_two_ranks_under_torchrun(tmp_path):
    torchrun = PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    flags = "--ranks", "all", "--dirpath", "mine", "--top-k", "2"
    ran = launched(tmp_path, *torchrun, "--nproc-per-node=2", JOBS / "detection_job.py", flags=flags)
    result = profile_of(tmp_path / "mine", ran)
    assert (len(result.ranks), rows(result)["backbone.layers.0"].calls, result.steps) == (2, 1, 3)
    assert "2 ranks" in ran.stderr and result.data_wait_ms > 0
    assert budget(result)["checkpoint", ""] > 0


def test_accelerate_launch(tmp_path):
    launch = PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"
    result = profile_of(tmp_path, launched(tmp_path, *launch, JOBS / "accelerate_job.py"))
    assert (rows(result)["0"].calls, optimizers_share(result)) == (1, pytest.approx(0.5))


def test_fabric_with_a_copied_model_and_workers(tmp_path):
    job = """
        import copy, lightning, torch
        fabric = lightning.Fabric(accelerator="cpu")
        model = copy.deepcopy(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()))
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
        for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.ones(12, 4), num_workers=1)):
            fabric.backward(model(batch).sum())
            optimizer.step()
    """
    result = profile_of(tmp_path, launched(tmp_path, *script(tmp_path, job), flags=["--dataloader-workers"]))
    assert (owners_of(result, "AddmmBackward0"), result.steps) == ({"0"}, 3)
    assert result.loader_ranges


def test_skipped_steps_are_left_out_and_later_windows_stay_within_their_share(tmp_path):
    job = """
        import time
        from lt_modprof.integrations import this_machine
        this_machine.perf_counter = lambda: time.perf_counter() + waited
        scaler, waited = torch.amp.GradScaler("cpu"), 0
        for step in range(400):
            waited += 1
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).sum() * (float("inf") if step in (0, 1, 6) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    result = profile_of(tmp_path, launched(tmp_path, *script(tmp_path, LOOP, job)))
    windows = saved_profiles(tmp_path)
    assert all(each.steps == 3 and optimizers_share(each) == pytest.approx(1) for each in windows)
    assert (windows[0].run.step, len(windows) > 1, result.budget_steps) == (9, True, 400)
    assert budget(result)["profiler", ""] < 0.01 * sum(budget(result).values())


def test_a_compiled_step_with_its_optimizer_and_a_second_model_after_the_first(tmp_path):
    job = """
        import gc, weakref

        @torch.compile(backend="eager")
        def step(model, optimizer):
            model(torch.ones(4)).sum().backward()
            optimizer.step()

        for _ in range(12):
            step(model, optimizer)
        print(torch._dynamo.utils.counters["frames"]["total"])
        other = torch.nn.Linear(4, 4)
        train(30, other, torch.optim.SGD(other.parameters()))
        gone, other = weakref.ref(other), None
        gc.collect()
        print(gone())
    """
    command = script(tmp_path, LOOP, job)
    alone, with_us = finished(command, tmp_path), launched(tmp_path, *command)
    assert with_us.stdout == alone.stdout and alone.stdout.endswith("None\n")
    profile_of(tmp_path, with_us)
    first = saved_profiles(tmp_path)[0]  # a slow machine may leave time for one of the second model
    # Dynamo drops the optimizer's range, so its update of the two parameters shows as operators alone.
    updates = sum(op.calls for op in first.operators if op.name == "aten::add_")
    assert (first.run.step, first.steps, updates) == (5, 3, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_is_stopped_still_gets_its_summary(tmp_path, number):
    command = script(tmp_path, LOOP, "train(12); import time; time.sleep(600)")
    with started([*RUN, "--", *command], tmp_path) as process:
        until(lambda: list(tmp_path.glob("modprof/*/*.gz")))
        os.killpg(process.pid, number)
        _, errors = process.communicate(timeout=120)
    assert process.returncode == -number
    assert "Linear" in errors and "Details: lt-modprof report" in errors


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("train(3)", "training ended after 3 batches, before the first window began"),
        (
            "from lt_modprof import profile\nwith profile(model, 'own', wait=0, warmup=1, active=1) as p:"
            "\n    for _ in range(9): train(1); p.step()",
            "the job has a profiler of ours already",
        ),
    ],
)
def test_it_says_why_nothing_was_recorded(tmp_path, job, reason):
    result = launched(tmp_path, *script(tmp_path, LOOP, job))
    assert result.returncode == 0
    assert [reason in line for line in our_lines(result)] == [True]


@pytest.mark.parametrize(
    ("job", "error"),
    [("train(3); sys.exit(4)", "SystemExit"), ("sys.exit(train(3) or 4)", "exit status 4 of the command")],
)
def test_a_script_that_gives_up_has_failed(tmp_path, job, error):
    result = launched(tmp_path, *script(tmp_path, LOOP, f"import sys; {job}"))
    ((_, status),) = job_files.find_jobs(str(tmp_path))
    assert (result.returncode, status.state, status.error, status.step) == (4, "failed", error, 3)


def test_a_thread_that_trains_may_end_inside_the_window(tmp_path):
    command = script(tmp_path, LOOP, "import threading; threading.Thread(target=train, args=[7]).start()")
    assert profile_of(tmp_path, launched(tmp_path, *command)).steps == 2


def test_trainers_get_our_callback_unless_they_have_one(tmp_path):
    job = """
        import importlib, lightning, torch
        from lora import lora_trainer
        from lt_modprof import ModuleProfiler

        def fit(package, folder, **options):
            class Model(package.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.fc = torch.nn.Linear(4, 4)

                def training_step(self, batch):
                    return self.fc(batch).sum()

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters())

            quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            trainer = package.Trainer(max_epochs=3, default_root_dir=folder, **quiet, **options)
            trainer.fit(Model(), torch.ones(10, 1, 4))
            return trainer

        saved = torch.load(fit(lightning, "one").checkpoint_callback.best_model_path, weights_only=False)
        assert not [key for key in saved["callbacks"] if "Profiler" in key]
        fit(importlib.import_module("pytorch_lightning"), "other")
        fit(lightning, "theirs", profiler="pytorch")
        assert len(fit(lightning, "own", callbacks=[ModuleProfiler()]).callbacks) == 2
        from pathlib import Path
        lora_trainer(Path("hf")).train()
    """
    path = os.pathsep.join(filter(None, [str(JOBS.parent), os.environ.get("PYTHONPATH")]))
    result = launched(tmp_path, *script(tmp_path, job), PYTHONPATH=path)
    assert (result.returncode, our_lines(result)) == (0, []), result.stderr
    details = [line.split()[-1] for line in result.stderr.splitlines() if line.startswith("Details: ")]
    assert details == ["one/modprof", "other/modprof", "hf/modprof"]
    assert result.stdout.count("Details: ") == 1  # the user's own callback prints as ever
    assert [len(saved_profiles(tmp_path / name)) for name in ("one", "theirs", "own")] == [1, 0, 3]
    assert load(tmp_path / "hf").run.framework == "huggingface" and not (tmp_path / "modprof").exists()
