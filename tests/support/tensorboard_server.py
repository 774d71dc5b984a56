"""A real TensorBoard process on loopback."""

import gzip
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener


def wait_for(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


class Server:
    def __init__(self, url):
        self.url = url.rstrip("/")

    def fetch(self, route, **query):
        """The status and the body."""
        try:
            with build_opener(ProxyHandler({})).open(
                f"{self.url}/{route}?{urlencode(query)}", timeout=60
            ) as reply:
                is_packed = reply.headers.get("Content-Encoding") == "gzip"
                return reply.status, gzip.decompress(reply.read()) if is_packed else reply.read()
        except HTTPError as error:
            return error.code, error.read()

    def json(self, route, **query):
        status, body = self.fetch(route, **query)
        assert status == 200, body
        return json.loads(body)


@contextmanager
def tensorboard(logdir, *flags):
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir), "--load_fast=false"]
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", "0", *flags], stdout=log, stderr=log
        )

        def address():
            output = Path(log.name).read_text()
            assert process.poll() is None, output
            return re.search(r"http://127\.0\.0\.1:\d+\S*(?= )", output)

        try:
            yield Server(wait_for(address)[0])
        finally:
            process.terminate()
            process.wait()
