"""What a callback says when a trainer's call has ended."""

import shlex
import sys
from collections.abc import Sequence

from lt_modprof.errors import warn
from lt_modprof.recording.session import Session
from lt_modprof.reporters import text
from lt_modprof.storage import filesystem


def warn_of_unrecorded_stages(session: Session) -> None:
    for stage in session.unrecorded_stages():
        what = "training" if stage == "train" else f"the {stage} loop"
        warn(f"{what} ended before the first window began, so nothing was recorded. Lower wait or warmup.")


def summary(session: Session, top_k: int, log_folders: Sequence[str]) -> str:
    """Of the outermost loop that has a profile. `log_folders` hold the run's curves and its sibling runs."""
    profiles, dirpath = session.last_profiles(), session.job.dirpath
    lines = ["", text.summary(profiles[0], top_k), ""]
    for profile in profiles:
        flag = "" if profile.run.stage == "train" else f" --stage {profile.run.stage}"
        lines.append(f"Details: lt-modprof report {shlex.quote(filesystem.shortest(dirpath))}{flag}")
    lines.append(f"Charts:  {_tensorboard_command([*log_folders, dirpath])}  # the Modules tab")
    return "\n".join(lines)


def print_text(content: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(content.encode(encoding, "backslashreplace").decode(encoding))


def _tensorboard_command(folders: Sequence[str]) -> str:
    def lies_in_another(folder: str) -> bool:
        return any(folder != other and folder.startswith(filesystem.join(other, "")) for other in folders)

    outermost = [filesystem.shortest(each) for each in dict.fromkeys(folders) if not lies_in_another(each)]
    if len(outermost) == 1:
        return f"tensorboard --logdir {shlex.quote(outermost[0])}"
    return f"tensorboard --logdir_spec {shlex.quote(','.join(outermost))}"
