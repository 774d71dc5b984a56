"""The `lt-modprof` program. Each command has a file, with `add_arguments` and `execute`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from lt_modprof.collector import leave_freeing_to_exit
from lt_modprof.errors import InputError, describe, traceback_of
from lt_modprof.redaction import remember_secrets, without_secrets

_COMMANDS = {
    "run": "profile a training command as it is",
    "status": "how a running job is doing",
    "capture": "have a running job record a window now",
    "report": "where the time of a step goes",
    "diff": "what changed between two runs",
    "history": "since which run and commit something is slower",
}


def run() -> None:
    """As a process of its own, which need not spend a tenth of its time on collecting garbage."""
    gc.disable()
    leave_freeing_to_exit()
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for argument in argv:
        remember_secrets(argument)
    options = _parser(argv[:1]).parse_args(argv)
    try:
        return int(options.execute(options))
    except InputError as error:
        problem = str(error)
    except OSError as error:
        target = getattr(options, "output", None) or "standard output"
        problem = f"cannot write {target}: {error.strerror or error}"
    except MemoryError:
        problem = "out of memory: reading a trace takes about twice its unpacked size"
    except Exception as error:  # Python would exit with 1, which means a regression
        with suppress(OSError, AttributeError):
            sys.stderr.write(traceback_of(error))
        problem = f"this is a fault of ours ({describe(error)})"
    return _fail(problem)


def _fail(problem: str) -> int:
    from lt_modprof.cli.output import FAILURE
    from lt_modprof.reporters.sections.values import printable

    with suppress(OSError, AttributeError):  # standard error may be closed too
        sys.stderr.write(f"lt-modprof: {printable(without_secrets(problem))}\n")
    return FAILURE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))  # it quotes the arguments that it does not know


def _parser(wanted: Sequence[str]) -> argparse.ArgumentParser:
    """Only the wanted commands are loaded, since `run` must start at once."""
    parser = _Parser("lt-modprof", description="Per-module times from torch.profiler traces.")
    commands = parser.add_subparsers(required=True)
    for name, text in _COMMANDS.items():
        subparser = commands.add_parser(name, help=text)
        if name in wanted:
            command = import_module(f"{__name__}.{name}_command")
            command.add_arguments(subparser)
            subparser.set_defaults(execute=command.execute)
    return parser
