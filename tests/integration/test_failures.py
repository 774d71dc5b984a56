"""A failure of ours costs a warning, never the run."""

import errno
import gc
import os
import re
import resource
import signal
import sys
import threading
import warnings
from contextlib import contextmanager
from functools import partial

import fsspec
import pytest
import torch
from builder import training_trace
from internals import worker_process
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from processes import until
from training import At, Model, export_instead, fit, loader, new_trainer, our_warnings

from lt_modprof import ModuleProfiler, load
from lt_modprof.integrations.lightning.fit_loop import FitLoop
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.pipeline import worker
from lt_modprof.recording.publisher import Publisher
from lt_modprof.storage import filesystem


def files(folder):
    return sorted(
        path.name.split(".", 2)[-1]
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".status"
    )


def survives(folder, warning, **options):
    with our_warnings() as warned:
        profiler, trainer = fit(folder, **options)
    assert trainer.global_step == 10 * trainer.max_epochs
    assert [text for text in warned if re.search(warning, text)], warned
    return profiler.last_profile


def test_a_disk_that_fills_in_mid_file(tmp_path, monkeypatch):
    write_whole = filesystem.write_whole

    @contextmanager
    def with_room_for_the_profile_only(path, partial):
        with write_whole(path, partial) as file:
            if "trace" in path:
                file.write(b"half")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield file

    monkeypatch.setattr(filesystem, "write_whole", with_room_for_the_profile_only)
    assert survives(tmp_path, "No space left on device").steps == 3
    assert files(tmp_path) == ["modprof.json.gz"]


def test_a_full_temporary_disk(tmp_path, monkeypatch):
    export = torch.profiler.profile.export_chrome_trace

    def with_room_for_1000_bytes(self, path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            export(self, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", with_room_for_1000_bytes)
    # Some releases of torch leave half a file, others none, and others raise.
    assert survives(tmp_path, "cut off|is that disk full|Failed to save trace") is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder that even root cannot write to")
def test_a_read_only_folder_still_gives_metrics(tmp_path):
    assert (
        survives(tmp_path, "could not write to /proc/self/modprof", dirpath="/proc/self/modprof").steps == 3
    )


def sabotage(monkeypatch, code):
    """Has the worker run this first."""
    monkeypatch.setattr(worker, "_PROGRAM", worker._PROGRAM.replace("from lt_", f"{code}; from lt_"))


def test_a_worker_that_is_killed_leaves_the_raw_trace(tmp_path, monkeypatch):
    sabotage(
        monkeypatch,
        "import os, lt_modprof.recording.pipeline.trace_jobs as w; "
        "w.TraceJobs.analyse = lambda *_: os.kill(os.getpid(), 9)",
    )
    assert survives(tmp_path, "ended with status -9") is None
    assert files(tmp_path) == ["pt.trace.json"]
    assert load(tmp_path).steps == 3


def test_one_worker_serves_the_run_and_a_dead_one_is_replaced(tmp_path):
    seen = []

    def look(trainer, model):
        process = worker_process(trainer.callbacks[0])
        seen.append(process and process.pid)
        if trainer.current_epoch == 2:
            until(lambda: len(files(tmp_path)) == 4)  # it has nothing left to do
            process.kill()
            process.wait()

    with our_warnings() as warned:
        fit(tmp_path, callbacks=[At(look, 0)], trainer={"max_epochs": 4})
    assert not warned
    assert None is seen[0] != seen[1] == seen[2] != seen[3]
    assert files(tmp_path) == ["modprof.json.gz"] * 4 + ["pt.trace.json.gz"] * 4


def test_a_stuck_worker_is_ended(tmp_path, monkeypatch):
    sabotage(monkeypatch, "import time; time.sleep(3600)")
    monkeypatch.setenv("LT_MODPROF_TIMEOUT_S", "1")
    assert survives(tmp_path, "took over 1 s") is None
    assert load(tmp_path).steps == 3


def test_an_exception_keeps_the_raw_traces_of_both_stages_that_wait_for_one_worker(tmp_path, monkeypatch):
    class Failing(Model):
        def validation_step(self, batch, batch_idx):
            assert batch_idx < 9
            super().validation_step(batch)

    sabotage(monkeypatch, "import time; time.sleep(3600)")
    with our_warnings(), pytest.raises(AssertionError, match="9 < 9"):
        fit(tmp_path, Failing(), validation=loader(), stages=("train", "validate"))
    assert files(tmp_path) == ["pt.trace.json"] * 2


def test_a_worker_that_fails_after_answering(tmp_path, monkeypatch):
    sabotage(monkeypatch, "import lt_modprof.export.open_trace as o; o.write_trace = None")
    assert survives(tmp_path, "raw trace is kept").steps == 3
    assert files(tmp_path) == ["modprof.json.gz", "pt.trace.json"]


def test_a_worker_that_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    assert survives(tmp_path, "did not start") is None
    assert load(tmp_path).steps == 3


def test_a_worker_whose_python_prints_at_start_up(tmp_path, monkeypatch):
    sabotage(monkeypatch, "print('Welcome', end='', flush=True)")
    assert fit(tmp_path)[0].last_profile.steps == 3


def test_a_trace_arrives_whole_if_sendfile_gives_up_halfway(tmp_path, monkeypatch):
    def first_part_only(pipe, file, offset, count):
        if offset:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return os.write(pipe, os.pread(file, 1000, 0))

    monkeypatch.setattr(os, "sendfile", first_part_only, raising=False)
    assert fit(tmp_path)[0].last_profile.steps == 3


def test_a_frozen_application_is_not_launched_again(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(worker, "_launch", pytest.fail)
    assert fit(tmp_path)[0].last_profile.steps == 3
    assert files(tmp_path) == ["modprof.json.gz", "pt.trace.json.gz"]


def test_the_worker_has_low_priority_and_leaves_signals_to_the_trainer(tmp_path):
    def look(trainer, model):
        pid = until(lambda: worker_process(trainer.callbacks[0])).pid
        assert os.getsid(pid) == os.getsid(0)  # or Linux gives it a share of its own, whatever its niceness
        assert os.getpriority(os.PRIO_PROCESS, pid) == min(os.nice(0) + 10, 19)
        for name in ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP"):
            os.kill(pid, getattr(signal, name))
        seen.append(pid)

    seen = []
    fit(tmp_path, callbacks=[At(look, 9)], trainer={"max_epochs": 2})
    assert seen[0] == seen[1]


def test_the_worker_takes_no_core_from_the_first_windows_steps(tmp_path):
    def look(trainer, model):
        has_worker.append(worker_process(trainer.callbacks[0]) is not None)

    has_worker = []
    profiler, _ = fit(tmp_path, callbacks=[At(look, 7)])
    assert (profiler.last_profile.run.step, profiler.last_profile.steps, has_worker) == (5, 3, [False])


def test_corrupt_traces_are_kept_and_profiling_gives_up_after_three(tmp_path, monkeypatch):
    (tmp_path / "corrupt").write_text('{"traceEvents": [{"ph":')
    export_instead(monkeypatch, tmp_path / "corrupt")
    with our_warnings() as warned:
        fit(tmp_path / "run", trainer={"max_epochs": 5})
    assert [("cut off" in text, "records no more" in text) for text in warned] == [(True, False)] * 3 + [
        (False, True)
    ]
    assert [path.read_text() for path in tmp_path.glob("run/modprof/*/*")] == ['{"traceEvents": [{"ph":'] * 3


@pytest.mark.parametrize("method", ["prepare_trace", "add_metadata_json", "export_chrome_trace"])
def test_a_profiler_that_raises(tmp_path, monkeypatch, method):
    monkeypatch.setattr(torch.profiler.profile, method, lambda *_: 1 / 0)
    assert survives(tmp_path, "ZeroDivisionError") is None


@pytest.mark.parametrize(
    ("owner", "method"), [(FitLoop, "upcoming"), (FitLoop, "end_batch"), (Publisher, "publish")]
)
def test_a_bug_of_ours(tmp_path, monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    assert survives(tmp_path, "ZeroDivisionError") is None


def test_warnings_as_errors_do_not_end_the_run(tmp_path, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lt_modprof")
        _, trainer = fit(tmp_path, watch=["nothing"])
    assert trainer.global_step == 10
    assert "matches no module" in caplog.text


def test_other_profilers_are_refused_at_setup(tmp_path):
    with pytest.raises(ValueError, match="profiler='pytorch'"):
        fit(tmp_path, trainer={"profiler": "pytorch"})
    with pytest.raises((ValueError, RuntimeError), match="ModuleProfiler"):
        fit(tmp_path, callbacks=[ModuleProfiler()])


@pytest.mark.parametrize(
    "schedule",
    [(0, 0, 9), (0, 8, 1), (4, 1, 4), (6, 1, 2), (6, 0, 2)],
    ids=["recording", "warming up", "opens in our warmup", "opens in our recording", "starts at once"],
)
def test_the_users_own_profiler_wins(tmp_path, schedule):
    class Stepping(Model):
        def on_train_batch_end(self, *_):
            theirs.step()

    wait, warmup, active = schedule
    counts = []
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=1),
        on_trace_ready=lambda done: counts.append(sum(event.name == "aten::tanh" for event in done.events())),
    ) as theirs:
        result = survives(tmp_path, "another torch profiler", model=Stepping(), trainer={"max_epochs": 2})
    assert counts == [2 * active]
    assert result.run.epoch == 1


def test_a_profiler_opened_inside_forward(tmp_path):
    class Curious(Model):
        def training_step(self, batch):
            if self.global_step != 6:
                return super().training_step(batch)
            with torch.profiler.profile():
                return super().training_step(batch)

    assert survives(tmp_path, "another torch profiler", model=Curious()) is None


def test_keep_last_removes_only_our_old_traces(tmp_path):
    others = [
        "mine.1.pt.trace.json.gz",
        "saved/host_1.1.pt.trace.json.gz",
        "step000001-rank1/host_1.1.pt.trace.json.gz",
        "step000001-rank0/notes.pt.trace.json.gz",
        "step000002-rank0/another-run_1.1.pt.trace.json.gz",
    ]
    for name in others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    fit(tmp_path, trainer={"max_epochs": 4}, dirpath=tmp_path, keep_last=2)
    assert sorted(path.parent.name[:9] for path in tmp_path.glob("epoch*/*.pt.trace.json.gz")) == [
        "epoch0002",
        "epoch0003",
    ]
    assert len(list(tmp_path.glob("epoch*/*.modprof.json.gz"))) == 4
    assert all((tmp_path / name).exists() for name in others)


def test_keep_last_zero_keeps_profiles_only(tmp_path):
    fit(tmp_path, keep_last=0)
    assert files(tmp_path) == ["modprof.json.gz"]


def test_a_remote_folder(tmp_path):
    url = f"memory://{tmp_path.name}/modprof"
    profiler, _ = fit(tmp_path, trainer={"max_epochs": 3}, dirpath=url, keep_last=1)
    stored = fsspec.filesystem("memory").find(url)
    endings = sorted(path.split(".", 2)[-1] for path in stored)
    assert endings == ["0.status", *["modprof.json.gz"] * 3, "pt.trace.json.gz"]
    assert load(url) == profiler.last_profile
    assert files(tmp_path) == []


def test_200_epochs_stay_flat(tmp_path, request):
    # Coverage keeps a tracer for every thread that has ever run under it.
    request.addfinalizer(partial(threading.settrace, threading.gettrace()))
    threading.settrace(None)

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    gc.collect()
    readings, others = {}, sum(type(each) is ProfileData for each in gc.get_objects())

    def measure(trainer, model):
        if trainer.current_epoch in (40, 199):
            gc.collect()
            # When the baseline fills, and whether suspects' windows are held, depends on the load.
            assert sum(type(each) is ProfileData for each in gc.get_objects()) - others < 30
            trainer.callbacks[0]._state.monitors["train"].forget()
            gc.collect()
            traces = len(list(tmp_path.glob("modprof/*/*.pt.trace.json.gz")))
            readings[trainer.current_epoch] = (
                len(gc.get_objects()),
                resident(),
                len(os.listdir("/proc/self/fd")),
                traces,
            )

    profiler = ModuleProfiler(wait=1, warmup=0, every_n_epochs=1)
    new_trainer(tmp_path, profiler, At(measure, 0), max_epochs=200).fit(Model(), loader(4))
    objects, memory, descriptors, _ = (
        late - early for early, late in zip(readings[40], readings[199], strict=True)
    )
    assert objects < 159 * 3  # one profile alone is hundreds
    assert memory < 159 * 100_000  # one window's events are ten times that
    assert descriptors <= 4
    assert readings[199][-1] <= 6
    assert len(list(tmp_path.glob("modprof/*/*.modprof.json.gz"))) == 200


def test_emit_itt_entered_in_mid_window(tmp_path):
    def annotate(*_):
        with torch.autograd.profiler.emit_itt():
            pass

    assert survives(tmp_path, "another torch profiler", callbacks=[At(annotate)]) is None


def test_monitors_survive_a_failed_first_window(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
    monitors = [kind(monitor="modprof/step/wall_ms") for kind in (EarlyStopping, ModelCheckpoint)]
    options = {"max_epochs": 2, "enable_checkpointing": True}
    assert (
        survives(tmp_path, "ZeroDivisionError", validation=loader(1), callbacks=monitors, trainer=options)
        is None
    )


def test_failed_windows_cross_no_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
    monitors = [
        EarlyStopping("modprof/step/wall_ms", divergence_threshold=1e5 / 3, patience=9),
        EarlyStopping("modprof/step/samples_per_s", mode="max", divergence_threshold=0.1, patience=9),
    ]
    with our_warnings():
        assert fit(tmp_path, callbacks=monitors, trainer={"max_epochs": 2})[1].current_epoch == 2


def test_a_monitored_key_outlives_a_window_without_kernels_and_a_mistyped_one_is_told(tmp_path, monkeypatch):
    on_gpu = training_trace([{"net": (1, 2)}] * 3).save(tmp_path / "gpu.json")
    export_instead(
        monkeypatch, on_gpu, training_trace([{"other": (1, 2)}] * 3, gpu=False).save(tmp_path / "cpu.json")
    )
    with our_warnings():
        _, trainer = fit(
            tmp_path, callbacks=[EarlyStopping("modprof/cuda_ms/net")], trainer={"max_epochs": 2}
        )
    assert trainer.callback_metrics["modprof/cuda_ms/net"] == 3
    assert "modprof/forward_cuda_ms/net" not in trainer.callback_metrics
    with pytest.raises(RuntimeError, match="modprof/cpu_ms/typo"):
        fit(tmp_path, callbacks=[EarlyStopping("modprof/cpu_ms/typo")])


def test_an_answer_that_cannot_be_read_spoils_no_later_window(tmp_path, monkeypatch):
    answers, decode = [], worker.decode_profile
    monkeypatch.setattr(
        worker,
        "decode_profile",
        lambda text: answers.append(text) or decode(text[: -1 if len(answers) == 1 else None]),
    )
    with our_warnings() as warned:
        profiler, _ = fit(tmp_path, trainer={"max_epochs": 2})
    assert len(warned) == 1
    assert profiler.last_profile.run.epoch == 1


def test_with_no_traces_kept_a_profile_is_on_disk_before_the_epoch_ends(tmp_path):
    wait_for_it = At(
        lambda *_: seen.append(until(lambda: list(tmp_path.glob("**/*.modprof.json.gz")))), batch=9
    )
    seen = []
    fit(tmp_path, callbacks=[wait_for_it], keep_last=0)
    assert seen == [list(tmp_path.glob("**/*.gz"))]
