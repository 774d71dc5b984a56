"""The options are declared once, and each way in spells out the same."""

import inspect
import re
from dataclasses import asdict

import pytest
from training import blocks

from lt_modprof import ModuleProfiler, profile
from lt_modprof.options import Options

DEFAULTS = asdict(Options())
OBJECTS = {"alerts", "baseline"}  # `RunState` takes these


def defaults(function):
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def test_the_callback_has_every_option_and_explains_it():
    arguments = defaults(ModuleProfiler)
    assert {name: value for name, value in arguments.items() if name not in OBJECTS} == DEFAULTS
    assert set(re.findall(r"^ +(\w+): ", ModuleProfiler.__init__.__doc__, re.MULTILINE)) == set(arguments)


def test_profile_has_all_but_the_stages():
    arguments = defaults(profile) | {"stages": ("train",)}
    assert {name: arguments.pop(name) for name in DEFAULTS} == DEFAULTS
    assert set(arguments) == {"model", "log", *OBJECTS}


@pytest.mark.parametrize("name", DEFAULTS)
def test_each_is_checked_wherever_it_is_taken(name):
    with pytest.raises((TypeError, ValueError), match=name):
        ModuleProfiler(**{name: 0.5})
    with pytest.raises(TypeError, match=name):
        profile(blocks(), **{name: 0.5})
