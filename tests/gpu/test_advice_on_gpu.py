"""The rules on what torch's CUDA build really launches. The GPU's times dwarf those of a loaded host."""

import pytest
import torch
from gpu import Busy, gpusim, simulated
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lt_modprof import profile

pytestmark = [pytest.mark.gpu, simulated]


class Does(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.busy = action, Busy(40, 0)
        self.weight = nn.Parameter(torch.ones(1, device="cuda"))

    def forward(self):
        return self.action(self.busy(self.weight))


def train(model, steps=1, after_step=lambda: None):
    for _ in range(steps):
        model().sum().backward()
        after_step()


def finding_of(code, action, folder):
    model = Does(action)
    with profile(model, folder, wait=0, warmup=2, active=2) as session:
        train(model, 4, session.step)
    return next((each for each in session.last_profile.findings if each.code == code), None)


def gpu_ms(action):
    with gpusim.record() as ledger:
        train(Does(action))
        torch.cuda.synchronize()
    return sum(entry.ms for entry in ledger.work)


def copies(weight, fixed):
    x = torch.empty(8192, 8192, device="cuda").T
    for _ in range(30):
        _ = x if fixed else x.contiguous()
    return weight


def attention(weight, fixed):
    query = (weight.expand(4, 8, 4096, 64) + 1).bfloat16()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if fixed else SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(query, query, query)


def products(weight, fixed):
    x = weight.expand(6144, 6144) + 1
    with torch.autocast("cuda", torch.bfloat16, enabled=fixed):
        return x @ x


@pytest.mark.parametrize(
    ("code", "action"),
    [("needless-copy", copies), ("attention-fallback", attention), ("mixed-precision", products)],
)
def test_a_fix_saves_what_was_promised_and_ends_the_finding(tmp_path, code, action):
    planted, mended = (lambda weight: action(weight, False)), (lambda weight: action(weight, True))
    finding, saved = finding_of(code, planted, tmp_path / "planted"), gpu_ms(planted) - gpu_ms(mended)
    assert (finding.up_to, finding.cost_ms) == (True, pytest.approx(saved, rel=0.25))
    assert finding_of(code, mended, tmp_path / "mended") is None


def test_the_allocators_retries_are_not_the_users_syncs(tmp_path):
    side = torch.cuda.Stream()

    def allocate(weight):
        torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
        with torch.cuda.stream(side):  # which cannot reuse that block
            torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
        return weight

    model = Does(allocate)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (450 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    try:
        with profile(model, tmp_path, wait=0, warmup=2, active=2) as session:
            train(model, 4, session.step)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    result = session.last_profile
    assert {(sync.source, sync.in_library) for sync in result.syncs} == {("torch's allocator", True)}
    (what_if,) = [each for each in result.what_ifs if each.code in ("allocator", "host-sync")]
    assert (what_if.code, "retries" in what_if.detail) == ("allocator", True)
