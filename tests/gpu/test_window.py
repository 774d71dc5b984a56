"""A window shows the step as it is without the profiler."""

import pytest
from gpu import Busy, after_a_linear, fit_on_gpu, gpusim, pinned_loader, run_script, simulated
from training import At, our_warnings

from lt_modprof import load

pytestmark = pytest.mark.gpu


def codes(result):
    return [finding.code for finding in result.findings]


def test_loading_still_overlaps_the_step_before(tmp_path):
    result = fit_on_gpu(tmp_path, after_a_linear(Busy(80, 120)), pinned_loader(9, load_ms=240))[
        0
    ].last_profile
    totals = result.totals
    # The host is the slower, so it sets the pace, and all the kernels hide behind it.
    assert totals.wall_ms == pytest.approx(totals.cpu.total_ms, abs=25)
    assert totals.gpu_idle.total_ms == pytest.approx(totals.wall_ms - totals.cuda_ms, abs=0.01)
    assert totals.no_launch_cuda_ms == 0
    assert "incomplete-trace" not in codes(result)


@pytest.mark.parametrize(("step_ms", "warmup"), [(50, 0), (500, 1)])
def test_wall_time_is_the_gpus_when_the_host_runs_ahead(tmp_path, step_ms, warmup):
    model = after_a_linear(Busy(0.4 * step_ms, 0.6 * step_ms))
    with our_warnings() as warned:
        result = fit_on_gpu(tmp_path, model, pinned_loader(6), wait=2, warmup=warmup)[0].last_profile
    assert result.totals.cuda_ms == pytest.approx(step_ms, rel=0.05)
    assert all(row.wall_ms >= row.phases.total_ms for row in result.step_rows)
    # Earlier steps' kernels ran inside the window too. They are neither counted nor complained about.
    assert result.totals.no_launch_cuda_ms == 0
    assert not warned
    if step_ms == 500:  # a loaded host could not keep ahead of shorter ones
        assert [row.wall_ms for row in result.step_rows] == pytest.approx([step_ms] * 3, rel=0.05)
        assert result.totals.gpu_idle.total_ms < 0.02 * step_ms
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    assert load(trace).step_rows == result.step_rows


@simulated
def test_the_host_first_waits_when_the_window_ends(tmp_path):
    tags = [At(lambda *_, batch=batch: gpusim.set_tag(f"batch {batch}"), batch) for batch in (1, 7)]
    with gpusim.record() as ledger, gpusim.tag(""):
        fit_on_gpu(tmp_path, after_a_linear(Busy(5, 5)), callbacks=tags)
    assert {sync.tag for sync in ledger.syncs} - {""} == {"batch 7"}


def test_a_cpu_fit_makes_no_cuda_context_and_leaves_kernels_to_be_recorded(tmp_path):
    script = """
        import torch
        from gpu import Busy, after_a_linear, fit_on_gpu, report
        from training import Model, fit

        class WithSgd(Model):  # Adam makes a context of its own
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        on_cpu = fit("cpu", WithSgd(), trainer={"devices": 1})[0].last_profile
        has_context = torch._C._cuda_hasPrimaryContext(0)
        on_gpu = fit_on_gpu("gpu", after_a_linear(Busy(2, 3)))[0].last_profile
        report([on_cpu.device, on_cpu.run.gpu_in_use, has_context, on_gpu.totals.cuda_ms])
    """
    assert run_script(tmp_path, script) == [["cpu", False, False, pytest.approx(5, rel=0.2)]]
