"""What a callback says when a trainer's call has ended."""

import shlex
import sys
from collections.abc import Sequence

from lt_modprof.errors import warn
from lt_modprof.recording import late
from lt_modprof.recording.session import Session
from lt_modprof.storage import filesystem


def warn_of_unrecorded_stages(session: Session) -> None:
    for stage in session.unrecorded_stages():
        what = "training" if stage == "train" else f"the {stage} loop"
        warn(f"{what} ended before the first window began, so nothing was recorded. Lower wait or warmup.")


def summary(session: Session, top_k: int, log_folders: Sequence[str]) -> str:
    """Of the outermost loop that has a profile. `log_folders` hold the run's curves and its sibling runs."""
    profiles, dirpath = session.last_profiles(), session.job.dirpath
    lines = ["", late.text.summary(profiles[0], top_k), ""]
    for profile in profiles:
        flag = "" if profile.run.stage == "train" else f" --stage {profile.run.stage}"
        lines.append(f"Details: lt-modprof report {shlex.quote(filesystem.shortest(dirpath))}{flag}")
    lines.append(f"Charts:  {tensorboard_command(dirpath, log_folders)}  # the Modules tab")
    return "\n".join(lines)


def print_text(content: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(content.encode(encoding, "backslashreplace").decode(encoding))


def tensorboard_command(dirpath: str, log_folders: Sequence[str]) -> str:
    """One folder: under --logdir_spec, torch-tb-profiler's tab scans the working directory instead."""
    around = [folder for folder in log_folders if dirpath.startswith(filesystem.join(folder, ""))]
    outermost = min([*around, dirpath], key=len)
    return f"tensorboard --logdir {shlex.quote(filesystem.shortest(outermost))}"
