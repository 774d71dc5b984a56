"""Real s3fs, against a moto server on loopback."""
# ruff: noqa: F811 - fixtures are imported

import os
import threading
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from mock_s3 import bucket, endpoint, s3  # noqa: F401
from training import At, fit, our_warnings

from lt_modprof import load
from lt_modprof.storage import filesystem


@pytest.mark.parametrize("name", ["plain", "dims=[64,64]", "what?", "a*b c"])
def test_any_name_is_taken_literally(tmp_path, bucket, name):
    s3().pipe_file(f"{bucket}/dims=6/other.txt", b"what a glob would match")
    with our_warnings() as warned:
        profiler, _ = fit(tmp_path, trainer={"max_epochs": 3}, dirpath=f"{bucket}/{name}", keep_last=1)
    assert not warned
    stored = [path.split(".", 2)[-1] for path in s3().find(bucket)]
    assert sorted(stored) == ["0.status"] + ["modprof.json.gz"] * 3 + ["pt.trace.json.gz", "txt"]
    assert load(f"{bucket}/{name}") == profiler.last_profile


def test_a_reader_sees_what_another_process_has_written_since(tmp_path, bucket):
    first = fit(tmp_path, dirpath=f"{bucket}/run")[0].last_profile
    assert load(f"{bucket}/run") == first
    (old,) = [path for path in s3().find(bucket) if "modprof.json" in path]
    fsspec.filesystem("s3").ls(os.path.dirname(old))
    fit(tmp_path, active=2)[0].last_profile.save(tmp_path / "new.gz")
    s3().rm_file(old)
    s3().put_file(tmp_path / "new.gz", f"{os.path.dirname(old)}/host_1.{time.time_ns()}.modprof.json.gz")
    assert load(f"{bucket}/run").steps == 2


def test_a_mistyped_bucket_is_not_created(tmp_path, bucket):
    with our_warnings() as warned:
        profiler, _ = fit(tmp_path, dirpath=f"{bucket}-typo/run")
    assert profiler.last_profile.steps == 3
    of_windows = [text for text in warned if "could not write the job's status" not in text]
    assert len(warned) - 1 == len(of_windows) > 0
    assert all(f"could not write to {bucket}-typo/run" in text for text in of_windows)
    assert not s3().exists(f"{bucket}-typo")


def test_a_file_url(tmp_path):
    fit(tmp_path, dirpath=f"file://{tmp_path}/dims=[64,64]")
    assert load(tmp_path / "dims=[64,64]").steps == 3


def test_a_file_system_whose_writes_show_at_once_gets_whole_files_only(tmp_path):
    class Failing(LocalFileSystem):
        protocol = "failing"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("failing://")

        def pipe_file(self, path, value):
            super().pipe_file(path, value[:2] if value == b"fails" else value)
            if value == b"fails":
                raise OSError

    fsspec.register_implementation("failing", Failing, clobber=True)
    with filesystem.write_whole(f"failing://{tmp_path}/a/good") as file:
        file.write(b"whole")
    with pytest.raises(OSError), filesystem.write_whole(f"failing://{tmp_path}/a/bad") as file:
        file.write(b"fails")
    assert {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()} == {"good": b"whole"}


def test_a_slow_folder_holds_up_no_step_and_no_metric(tmp_path, monkeypatch):
    released, write_whole = threading.Event(), filesystem.write_whole
    monkeypatch.setattr(filesystem, "write_whole", lambda *args: released.wait(600) and write_whole(*args))

    def release(trainer, model):
        if trainer.current_epoch == 6:
            assert trainer.callbacks[0].last_profile.run.epoch == 5
            released.set()

    with pytest.warns(UserWarning, match="dropped a trace"):
        fit(tmp_path, callbacks=[At(release, 0)], trainer={"max_epochs": 7}, every_n_epochs=1)
    assert len(list(tmp_path.rglob("*.modprof.json.gz"))) == 7


def test_the_users_other_listings_stay_cached(tmp_path, bucket):
    import fsspec

    theirs, data = fsspec.filesystem("s3"), f"{bucket.removeprefix('s3://')}/data"
    theirs.pipe_file(f"{data}/shard", b"1")
    theirs.ls(data)
    fit(tmp_path, dirpath=f"s3://{bucket.removeprefix('s3://')}/runs")
    assert data in theirs.dircache
