"""`lt-modprof run`. Its flags follow from `Options`."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any

from lt_modprof.errors import InputError
from lt_modprof.integrations.launch import job_notes, launcher
from lt_modprof.integrations.launch.closing_report import closing_report
from lt_modprof.options import BASELINE_HELP, Options
from lt_modprof.redaction import without_secrets
from lt_modprof.storage import filesystem

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell has them
_RECORDING_S = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.allow_abbrev = False
    parser.argument_default = argparse.SUPPRESS
    for option in fields(Options):
        _add_flag(parser, option)
    parser.add_argument(
        "--alerts",
        type=_json,
        metavar="JSON",
        help='Rules, such as \'[{"module": "*", "increase_pct": 20}]\'.',
    )
    parser.add_argument("--baseline", metavar="PATH", help=BASELINE_HELP)
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError("run needs a command, as in: lt-modprof run -- python train.py")
    arguments = _checked({name: value for name, value in vars(options).items() if name in _names()})
    with tempfile.TemporaryDirectory(prefix="lt_modprof-") as folder:
        notes_file = os.path.join(folder, "notes")
        open(notes_file, "x").close()
        settings = job_notes.encode_settings(arguments, os.path.abspath("modprof"), notes_file)
        began_at = time.time()
        try:
            status = launcher.run_command(command, settings)
        except OSError as error:
            _say(f"lt-modprof: cannot run {command[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if status:
            _record_failure(notes_file, status, began_at)
        with suppress(Exception, KeyboardInterrupt):  # the exit status is the command's, whatever we meet
            _say(closing_report(job_notes.read(notes_file), arguments.get("top_k", Options.top_k), status))
    return launcher.exit_like(status)


def _record_failure(notes_file: str, status: int, began_at: float) -> None:
    """The job may have failed because its storage hangs, and a scheduler waits for our exit."""
    with suppress(Exception, KeyboardInterrupt):
        # Only now, since they would delay the start.
        from lt_modprof.integrations.launch.failed_command import record_failure
        from lt_modprof.recording.pipeline.background import Background

        def record() -> None:
            record_failure(job_notes.read(notes_file), status, began_at)

        # Its problems go untold: the job has warned of a folder that cannot be written.
        Background().call("record the failure", record, _RECORDING_S)


def _names() -> set[str]:
    return {"alerts", "baseline", *(option.name for option in fields(Options))}


def _add_flag(parser: argparse.ArgumentParser, option: "Field[Any]") -> None:
    flag, text = "--" + option.name.replace("_", "-"), option.metadata["help"].replace("%", "%%")
    if option.type is bool:
        parser.add_argument(
            flag, action=argparse.BooleanOptionalAction if option.default else "store_true", help=text
        )
    elif option.type in (int, int | None):
        default = "" if option.default is None else f" Default: {option.default}."
        parser.add_argument(flag, type=_number, metavar="N", help=text + default)
    elif isinstance(option.default, tuple):
        parser.add_argument(flag, type=_commas, action="extend", metavar="A,B", help=text)
    else:
        parser.add_argument(flag, metavar="DIR", help=text)


def _number(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON ({error})") from None


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """As the callback takes them. Paths are absolute, since the job may change its folder."""
    if given.get("ranks") == ["all"]:
        given["ranks"] = "all"
    elif "ranks" in given:
        given["ranks"] = [int(each) if each.isdecimal() else each for each in given["ranks"]]
    if isinstance(given.get("alerts"), dict):
        given["alerts"] = [given["alerts"]]
    try:
        options = Options.checked(given)
        if "alerts" in given or "baseline" in given:
            _check_alerts_and_baseline(options, given)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    for name in given.keys() & {"dirpath", "baseline"}:
        given[name] = filesystem.absolute(os.path.expanduser(given[name]))
    return given


def _check_alerts_and_baseline(options: Options, given: dict[str, Any]) -> None:
    from lt_modprof.recording.run_state import RunState  # it takes a tenth of a second to import
    from lt_modprof.regression.alerts import Alert

    rules = given.get("alerts", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise TypeError("alerts must be a JSON list of objects, each with the arguments of an Alert")
    RunState.checked(options, [Alert(**rule) for rule in rules], given.get("baseline"))


def _say(text: str) -> None:
    print(without_secrets(text), file=sys.stderr, flush=True)
