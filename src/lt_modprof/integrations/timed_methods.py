"""Gives a logger's or a callback's methods a line in the budget, and a range in windows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.wrapped_methods import wrap_in_class
from lt_modprof.profiles.schema import CallbackKind
from lt_modprof.recording.session import Session
from lt_modprof.trace import names


def time_methods(
    session: Session, patch: Patch, owner: object, methods: Sequence[str], kind: CallbackKind
) -> None:
    name = type(owner).__name__
    activity = session.budget.activity(kind, name)
    prefix = names.LOGGER_PREFIX if kind == "logger" else names.CALLBACK_PREFIX
    range_name = prefix + names.escape(name)

    def around(*args: object, **kwargs: object) -> AbstractContextManager[None]:
        return session.doing(activity, range_name)

    for method in methods:
        wrap_in_class(session.patches, patch, owner, method, around)
