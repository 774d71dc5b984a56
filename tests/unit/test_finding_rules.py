"""The one list of rules, and what their properties decide."""

import importlib
import pkgutil

import pytest
from device_model import record
from msgspec.structs import replace

from lt_modprof.analysis import findings
from lt_modprof.analysis.findings import RULES, is_caveat, with_budget, with_findings
from lt_modprof.profiles.schema import BudgetRow, Finding

STEPS = 100


def budget(kind, name=""):
    """Half of the run, and 1 s for each step."""
    return BudgetRow(kind="train", name="", seconds=100), BudgetRow(kind=kind, name=name, seconds=100)


def codes(profile):
    return [finding.code for finding in profile.findings]


@pytest.fixture
def idling(tmp_path):
    """The host is too slow everywhere, and nowhere enough for a cause to be named."""

    def program(device):
        for index in range(15):
            with device.module(f"part{index}"):
                device.kernel(1, host_ms=4)

    profile = record(program).load(tmp_path)
    return replace(profile, what_ifs=())


@pytest.fixture
def slow_in_one_place(tmp_path):
    def program(device):
        with device.module("net"):
            device.kernel(10)
            with device.range("Plotter"):
                device.work(80)
            device.kernel(10)

    return record(program).load(tmp_path)


def test_each_rule_is_listed_once_and_has_a_file_named_for_it():
    names = [module.name for module in pkgutil.iter_modules(findings.__path__)]
    files = {name: importlib.import_module(f"{findings.__name__}.{name}") for name in names}
    in_files = {name.replace("_", "-"): file.RULE for name, file in files.items() if hasattr(file, "RULE")}
    assert in_files == {rule.code: rule for rule in RULES}
    assert len(in_files) == len(RULES)


def test_a_gain_from_the_budget_explains_no_idle_time(idling):
    profile = with_findings(replace(idling, budget=budget("validation"), budget_steps=STEPS))
    assert codes(profile) == ["outside-model", "idle-gpu"]
    assert profile.findings[0].cost_ms == 1000


def test_a_slow_callback_is_told_once_and_still_explains_the_idle_time(slow_in_one_place):
    assert codes(slow_in_one_place) == ["slow-host"]
    assert codes(with_budget(slow_in_one_place, budget("callback", "Plotter"), STEPS)) == ["outside-model"]


@pytest.mark.parametrize("window", ["idling", "slow_in_one_place"])
def test_adding_a_budget_later_gives_the_findings_of_having_it_from_the_start(request, window):
    profile = request.getfixturevalue(window)
    budgets = [(), budget("validation"), budget("callback", "Plotter"), budget("data"), budget("other")]
    for earlier in budgets:
        published = with_budget(with_findings(profile), earlier, STEPS)
        for rows in budgets:
            expected = with_findings(replace(profile, budget=rows, budget_steps=STEPS))
            assert with_budget(published, rows, STEPS) == expected


@pytest.mark.parametrize(("code", "expected"), [("cold-step", True), ("host-sync", False), ("newer", False)])
def test_only_findings_about_the_measurement_are_caveats(code, expected):
    assert is_caveat(Finding(code=code, cost_ms=0.0, message="")) is expected
