"""Stored profiles of earlier releases, brought up to date."""

from pathlib import Path

import pytest
from built_windows import window
from msgspec.structs import replace

from lt_modprof import load
from lt_modprof.profiles.upgrade import upgrade

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("path", sorted(FORMATS.glob("profile-*")), ids=lambda path: path.name)
def test_each_device_and_rank_gets_an_account_that_adds_up(path):
    profile = load(path)
    for totals in (profile.totals, *(row.totals for row in profile.ranks)):
        assert (totals.cuda_account or totals.cpu_account).wall_ms == pytest.approx(totals.wall_ms)
        assert totals.cpu_account and bool(totals.cuda_account) == bool(totals.cuda)
    assert upgrade(profile) == profile


@pytest.mark.parametrize("gpu", [True, False])
def test_a_profile_of_this_release_stays_as_it_is(tmp_path, gpu):
    profile = window(gpu=gpu).load(tmp_path)
    assert upgrade(profile) == profile


def test_gains_that_were_never_replayed_become_bounds():
    assert {each.up_to for each in load(FORMATS / "profile-v1-cuda-ranks.json.gz").findings} == {True}


def test_a_launch_is_not_taken_for_the_time_of_its_flops(tmp_path):
    profile = window(gpu=False).load(tmp_path)
    modules = tuple(replace(row, flops=1e9, flops_ms=0.01) for row in profile.modules)
    replace(profile, modules=modules, run=replace(profile.run, gpu_in_use=True)).save(tmp_path / "old.json")
    assert {(row.flops, row.flops_ms) for row in load(tmp_path / "old.json").modules} == {(1e9, None)}
