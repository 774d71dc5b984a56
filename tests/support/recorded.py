"""The real GPU traces, which live beside the checkout and are never copied into it."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from lt_modprof import load

FOLDER = Path(os.environ.get("LT_MODPROF_TRACES", Path(__file__).parents[3] / "shared" / "traces"))


def unavailable(reason):
    """Skip on a developer's machine. In CI everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def trace_path(prefix):
    if not FOLDER.is_dir():
        unavailable(f"the recorded GPU traces are not in {FOLDER}; set LT_MODPROF_TRACES")
    (path,) = FOLDER.glob(f"{prefix}*.json.gz")
    return path


def expected(prefix):
    return json.loads((trace_path(prefix).parent / "expected.json").read_text())[trace_path(prefix).name]


@cache
def recorded_profile(prefix):
    return load(trace_path(prefix))


TRACES = [
    "a100_compile_graphs",
    "a100_ddp",
    "a100_event_sync",
    "a100_triton",
    "cuda_resnet50_legacy",
    "h100_bert",
    "h100_vgg13",
    "mi250_toy",
    "mi300_norms",
    "mi300_resnet_ckpt",
    "rocm_vllm",
    "v100_dlrm_rank0",
    "v100_dlrm_rank1",
    "v100_memory",
]
