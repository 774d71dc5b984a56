"""The table of patches, and that neither the code nor the manual can differ from it."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process

REPOSITORY = Path(__file__).parents[2]
LIFETIMES = {"A run": "run", "A window": "window", "The process": "process"}


def documented_rows():
    """The lifetime, the code that the text names, and the entries of each row."""
    text = (REPOSITORY / "docs/production.md").read_text()
    table = text.partition("| Lasts for | What is changed | Name |\n|---|---|---|\n")[2].partition("\n\n")[0]
    for line in table.splitlines():
        lifetime, what, names = (cell.strip() for cell in line.strip("|").split("|"))
        yield LIFETIMES[lifetime], re.findall("`(.+?)`", what), re.findall("`(.+?)`", names)


def test_the_manual_lists_each_entry_once_with_its_lifetime():
    documented = [(name, lifetime) for lifetime, _, names in documented_rows() for name in names]
    assert sorted(documented) == sorted((patch.name, patch.value.lifetime) for patch in Patch)


def test_what_the_manual_names_is_a_target_of_that_row():
    for _, mentions, names in documented_rows():
        targets = [f".{target}." for name in names for target in Patch[name].value.targets]
        for mention in mentions:
            assert any(f".{mention}." in target for target in targets), mention


def test_the_code_uses_every_entry():
    source = "".join(path.read_text() for path in (REPOSITORY / "src").rglob("*.py"))
    assert set(re.findall(r"\bPatch\.([A-Z_]+)\b", source)) == {patch.name for patch in Patch}


def test_what_an_entry_does_not_declare_is_refused():
    logger, patches = SimpleNamespace(finalize=print), Patches()
    for attempt in (
        lambda: patches.set(Patch.LOGGER_METHODS, logger, "finalize", len),
        lambda: patches.wrap(Patch.LOGGER_METHODS, logger, "finalize", lambda original: len),
        lambda: patches.add(Patch.LOGGER_METHODS, "finalize", print),
        lambda: once_for_the_process(Patch.LOGGER_METHODS, print),
    ):
        with pytest.raises(LookupError, match="LOGGER_METHODS"):
            attempt()
    assert vars(logger) == {"finalize": print}


def test_changes_are_taken_back_last_first_and_only_once():
    class Logger:
        save = "original"

    logger, undone = Logger(), []
    with Patches() as patches:
        patches.set(Patch.LOGGER_METHODS, Logger, "save", "first")
        patches.add(Patch.LOGGER_METHODS, "save", lambda: undone.append(Logger.save))
        patches.wrap(Patch.LOGGER_METHODS, Logger, "save", str.upper)
        patches.wrap(Patch.LOGGER_METHODS, logger, "save", lambda original: f"{original}!")
        patches.wrap(Patch.LOGGER_METHODS, logger, "log_metrics", str.upper)  # it is missing
        assert vars(logger) == {"save": "FIRST!"}
    patches.undo()
    assert (Logger.save, vars(logger), undone) == ("original", {}, ["first"])


def test_what_the_user_has_set_since_stays():
    logger = SimpleNamespace(save="original")
    with Patches() as patches:
        patches.set(Patch.LOGGER_METHODS, logger, "save", "ours")
        logger.save = "theirs"
    assert logger.save == "theirs"


def test_patches_need_no_torch():
    code = "import sys, lt_modprof.capture.patches; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
