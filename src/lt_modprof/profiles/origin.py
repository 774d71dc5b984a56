"""Where a profile came from. It holds no remote URL, environment, command line or user name."""

from msgspec import Struct

_SHORT_COMMIT = 7


class Origin(Struct, frozen=True, kw_only=True):
    """As it was when the run began. What may differ from window to window is in `Run`."""

    started: str | None = None  # in UTC, as ISO 8601
    commit: str | None = None  # of the script's git repository. In a notebook, the working directory's
    dirty: bool | None = None  # a tracked file had changed, or the script was not tracked
    framework_version: str | None = None


def commit_label(commit: str | None, dirty: bool | None) -> str | None:
    """As `git describe --dirty` writes it."""
    if commit is None:
        return None
    return commit[:_SHORT_COMMIT] + ("-dirty" if dirty else "")
