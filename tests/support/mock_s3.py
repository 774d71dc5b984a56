"""Fixtures: a moto server on loopback, and a bucket in it."""

import json
import os

import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    """Its URL. With keys at hand, botocore asks no other host for any."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(settings))  # for other processes
    name = f"runs{os.urandom(4).hex()}"
    s3().mkdir(name)
    return f"s3://{name}"


def s3():
    return s3fs.S3FileSystem(skip_instance_cache=True)
