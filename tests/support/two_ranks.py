"""Trains on two gloo ranks, and has each write down what it saw: two_ranks.py FOLDER SCENARIO..."""

import json
import os
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning
import torch
from internals import recorder_of, session_of
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from training import WIDTH, At, Block, Model, Planted, loader, new_trainer

from lt_modprof import Alert, ModuleProfiler
from lt_modprof.capture.stage_capture import StageCapture
from lt_modprof.errors import ProfilerBusy
from lt_modprof.profiles.job_status import CaptureRequest
from lt_modprof.recording import pacer, recorder
from lt_modprof.recording.delivery import Delivery
from lt_modprof.recording.window import Request, Window
from lt_modprof.recording.window_runner import WindowRunner

KEY = "modprof/cpu_ms/net.N.fc"
STOP = [Alert(step="wall", above_ms=0, action="stop")]


def rank():
    return int(os.environ.get("LOCAL_RANK", "0"))


class Uneven(Model):
    """Rank 1 is slow in one module, from a given batch on."""

    def __init__(self, slow_from=0, seconds=0.2):
        super().__init__(nn.Sequential(Block(), Block(), Planted()))
        self.slow_from, self.seconds = slow_from, seconds

    def on_train_batch_start(self, batch, batch_idx):
        is_slow = self.global_rank == 1 and batch_idx >= self.slow_from
        self.net[2].seconds["forward"] = self.seconds * is_slow


class Annotated(Model):
    def training_step(self, batch):
        with torch.profiler.record_function("my loss"):
            return super().training_step(batch)


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (*self.net, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Witness(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.by_epoch = folder, []

    def setup(self, trainer, model, stage):
        self.collectives = collectives()

    def on_train_epoch_end(self, trainer, model):
        self.by_epoch.append({key: float(value) for key, value in trainer.callback_metrics.items()})

    def on_fit_end(self, trainer, model):
        self.folder.mkdir(exist_ok=True)
        for profiler in trainer.callbacks:
            if isinstance(profiler, ModuleProfiler) and profiler.last_profile:
                profiler.last_profile.save(self.folder / f"profile{trainer.global_rank}")
        seen = {
            "metrics": {key: float(value) for key, value in trainer.callback_metrics.items()},
            "by_epoch": self.by_epoch,
            "epochs": trainer.current_epoch,
            "steps": trainer.global_step,
            "collectives": collectives() - self.collectives,
        }
        (self.folder / f"seen{trainer.global_rank}").write_text(json.dumps(seen))


def collectives():
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


class Pacemaker(lightning.Callback):
    """Sets a steady pace until the model slows down."""

    def __init__(self, until=10**9, seconds=0.03):
        self.until, self.seconds = until, seconds

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        time.sleep(self.seconds * (batch_idx < self.until))


def train(folder, profiler, model=None, batches=10, callbacks=(), validation=None, **options):
    """`batches` for each rank, or a pair of such counts."""
    count = batches[rank()] if isinstance(batches, tuple) else batches
    options = {"strategy": DDPStrategy(timeout=timedelta(seconds=120)), "max_epochs": 2} | options
    callbacks = [*filter(None, [profiler]), *callbacks, Witness(folder)]
    trainer = new_trainer(folder, *callbacks, devices=2, use_distributed_sampler=False, **options)
    # Batches of varying size, which differ between the ranks too.
    data = [torch.ones(1 + (index + rank()) % 3, WIDTH) for index in range(count)]
    trainer.fit(model or Model(), torch.utils.data.DataLoader(data, batch_size=None), validation)


def straggler(folder):
    profiler = ModuleProfiler(folder / f"host{rank()}", ranks="all")  # as on hosts that share no disk
    monitors = [EarlyStopping(KEY, min_delta=1e9, patience=1), ModelCheckpoint(folder / "best", monitor=KEY)]
    train(folder, profiler, Uneven(), callbacks=monitors, max_epochs=9, enable_checkpointing=True)


def spawn(folder):
    profiler = ModuleProfiler(alerts=STOP)
    train(folder, profiler, strategy="ddp_spawn", logger=True)
    profiler.last_profile.save(folder / "parent")


def fsdp2(folder):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    train(folder, ModuleProfiler(ranks="all"), Sharded(), strategy=strategy)


def compiled(folder):
    model = Model()
    model.net = torch.compile(model.net, backend="aot_eager")
    train(folder, ModuleProfiler(ranks="all"), model)


def without_us(folder):
    train(folder, None, validation=loader(2), val_check_interval=5)


def with_everything(folder):
    rules = [Alert("*", increase_pct=20)]
    options = {"every_n_train_steps": 5, "profile_slowdowns": True, "stages": ("train", "validate")}
    profiler = ModuleProfiler(ranks="all", alerts=rules, **options)
    options = {"validation": loader(2), "val_check_interval": 5}
    train(folder, profiler, Annotated(), callbacks=[Pacemaker(seconds=0.01 + 0.02 * rank())], **options)


def only_rank_1_records(folder):
    train(folder, ModuleProfiler(ranks=[1]), logger=True)


def timed_validation(folder, *more_stages):
    class Late(Model):
        def on_train_batch_end(self, *_):
            time.sleep(0.02 + 0.08 * self.global_rank)

    profiler = ModuleProfiler(ranks="all", wait=0, warmup=1, stages=("train", *more_stages))
    train(folder, profiler, Late(), 25, validation=loader(1), val_check_interval={"seconds": 1})


def uneven_epochs(folder, batches=(20, 23), ranks="all"):
    saver = ModelCheckpoint(folder, every_n_train_steps=25)
    options = {"max_steps": 50, "max_epochs": -1, "enable_checkpointing": True}
    train(folder, ModuleProfiler(ranks=ranks), batches=batches, callbacks=[saver], **options)


def very_uneven_epochs(folder):
    uneven_epochs(folder, (40, 6), (0,))


def stop_in_mid_epoch(folder):
    profiler = ModuleProfiler(every_n_train_steps=500, alerts=STOP)
    train(folder, profiler, batches=2000, callbacks=[Pacemaker(seconds=0.02 + 0.02 * rank())])


def failure_after_an_agreed_stop(folder, broken_rank):
    class Saboteur(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            ours = recorder_of(trainer.callbacks[0])
            for votes in list(ours.parts.agreement._voted.values()):
                channel, key = ours.parts.pipeline.channel, f"outcome/{votes[0][0]}"
                if rank() == int(broken_rank) and channel.get(key) == b"yes":  # it waits for the last vote
                    ours.loop.end_batch = lambda: 1 / 0

    profiler = ModuleProfiler(every_n_train_steps=500, alerts=STOP)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(folder, profiler, batches=2000, callbacks=[Pacemaker(), Saboteur()])
    assert any("ZeroDivisionError" in str(each.message) for each in caught) == (rank() == int(broken_rank))


def stop_after_uneven_epochs(folder):
    train(
        folder,
        ModuleProfiler(alerts=STOP),
        batches=(10, 13),
        callbacks=[Pacemaker()],
        max_epochs=-1,
        max_steps=2000,
    )


def slowdown(folder):
    profiler = ModuleProfiler(ranks="all", profile_slowdowns=True)
    train(folder, profiler, Uneven(110, 0.1), 200, [Pacemaker(110)], max_epochs=1)


def broken_export(folder):
    with (
        mock.patch.object(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
        if rank() == 0
        else mock.MagicMock()
    ):
        train(folder, ModuleProfiler(ranks="all", every_n_train_steps=10))


def short_epochs(folder):
    """By its own clock, each rank would record in other epochs."""
    wanted = {0: lambda epochs: epochs % 4 == 0, 1: lambda epochs: epochs % 3 == 0}[rank()]
    profiler = ModuleProfiler(ranks="all", stages=("train", "validate"))
    saver = ModelCheckpoint(folder / "best", monitor=KEY, save_top_k=2, save_on_train_epoch_end=True)
    monitors = [EarlyStopping(KEY, patience=99), saver]
    options = {"validation": loader(1), "check_val_every_n_epoch": 4, "enable_checkpointing": True}
    with (
        mock.patch.object(pacer.Pacer, "_can_afford_a_window", lambda self, _: wanted(self._epochs)),
        mock.patch.object(pacer, "_MOST_EPOCHS_OF_REST", 2),
    ):
        train(folder, profiler, batches=1, callbacks=monitors, max_epochs=40, **options)


def costly_windows(folder):
    """Rank 0 exports in mid-epoch, so that rank 1 waits for it in a collective."""
    export = torch.profiler.profile.export_chrome_trace

    def note_cost(trainer, _):
        costs.append(session_of(trainer.callbacks[0]).budget.own_seconds)

    def slow_export(*arguments):
        time.sleep(0.5)
        export(*arguments)

    costs = []
    with mock.patch.object(torch.profiler.profile, "export_chrome_trace", slow_export):
        train(folder, ModuleProfiler(), callbacks=[At(note_cost, 0)], max_epochs=4)
    (folder / f"cost{rank()}").write_text(str(costs[-1] - costs[1]))


def monitors_on_a_broken_rank(folder, broken_rank, method):
    """From the second epoch on, or from the start, only one rank has measurements."""
    original = getattr(recorder.Recorder, method)

    def raising(self, *arguments):
        if rank() == int(broken_rank) and (method == "__init__" or self.step):
            raise ZeroDivisionError
        return original(self, *arguments)

    monitors = [
        EarlyStopping(KEY, patience=99),
        ModelCheckpoint(folder / "by_epoch", monitor=KEY, save_top_k=9),
        ModelCheckpoint(folder / "by_step", monitor=KEY, save_top_k=9, every_n_train_steps=3, save_last=True),
    ]
    with mock.patch.object(recorder.Recorder, method, raising):
        train(folder, ModuleProfiler(), callbacks=monitors, max_epochs=3, enable_checkpointing=True)
    ranked = [sorted(map(float, each.best_k_models.values())) for each in monitors[1:]]
    (folder / f"ranked{rank()}").write_text(json.dumps([ranked, float(monitors[0].best_score)]))


def stopped_rank(folder, place):
    """Rank 1 gets SIGSTOP in the second epoch's window, in a step or in the export."""
    export = torch.profiler.profile.export_chrome_trace
    stops = []

    def stop_once_warm():
        stops.append(place)
        if rank() == 1 and len(stops) == 2:
            subprocess.run(["sh", "-c", f"kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}"])

    def stopping_export(*arguments):
        if place == "export":
            stop_once_warm()
        export(*arguments)

    callbacks = [At(lambda *_: stop_once_warm())] if place == "step" else []
    with mock.patch.object(torch.profiler.profile, "export_chrome_trace", stopping_export):
        train(folder, ModuleProfiler(ranks="all"), batches=8, callbacks=callbacks)


def restarted(folder):
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(rank())):
        train(folder, ModuleProfiler(), max_epochs=1)


def fault(folder, broken_rank, place):
    """Raises once on one rank: at a transition ("WAITING-WARMING_UP"), or in a method."""
    name = "move_to" if "-" in place else place
    owners = {"move_to": Window, "end_step": WindowRunner, "settle": Delivery}
    owner = (owners | {"export": StageCapture, "close": StageCapture}).get(name, recorder.Recorder)
    original, raised = getattr(owner, name), []

    def raising(self, *args, **kwargs):
        here = name != "move_to" or place == f"{self.state.name}-{args[0].name}"
        if here and rank() == int(broken_rank) and not raised:
            raised.append(place)
            raise ZeroDivisionError(place)
        return original(self, *args, **kwargs)

    # The batch at which the recorder is in a state, and what then leads it to another.
    before, _, after = place.partition("-")
    batch = {"WAITING": 0, "WARMING_UP": 1, "RECORDING": 2}.get(before)

    class Disturber(lightning.Callback):
        def on_train_batch_start(self, trainer, model, _, batch_idx):
            if batch_idx == batch and after == "WAITING":
                session_of(trainer.callbacks[0]).pause()
            elif batch_idx == 0 and after == "REQUESTED":
                asked = CaptureRequest(id="1", attempt="1", asked_at=0, timeout_s=60)
                recorder_of(trainer.callbacks[0]).parts.schedule.request(
                    Request("capture", capture=asked), ""
                )
            elif batch_idx == batch and after == "SKIPPING" and batch:
                with torch.profiler.profile():
                    pass
            elif batch_idx == batch and after == "SKIPPING":
                recorder_of(trainer.callbacks[0]).parts.runner.skip(ProfilerBusy())
            elif batch_idx == batch and after == "ENDED" and before != "RECORDING":
                trainer.should_stop = True

    ranks = [1 - int(broken_rank)] if before == "SKIPPING" or place == "REQUESTED-SKIPPING" else "all"
    profiler = ModuleProfiler(
        ranks=ranks,
        wait=4 if after == "REQUESTED" else 1 + (place == "WAITING-ENDED"),
        warmup=1 + (place == "WARMING_UP-ENDED"),
        active=2,
    )
    monitors = [EarlyStopping("modprof/step/wall_ms", patience=99), Disturber()]
    with mock.patch.object(owner, name, raising), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(folder, profiler, batches=8 if after == "REQUESTED" else 6, callbacks=monitors, max_epochs=1)
    if rank() == int(broken_rank):
        assert [each for each in caught if f"ZeroDivisionError: {place}" in str(each.message)], place


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        print(f"scenario {scenario}", flush=True)
        name, *arguments = scenario.split(":")
        globals()[name](Path(sys.argv[1], scenario.replace(":", "_")), *arguments)
