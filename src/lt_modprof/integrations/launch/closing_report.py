"""What the launcher says when the command has ended."""

import shlex
from collections.abc import Sequence

from lt_modprof.integrations.launch.job_notes import Note

_NO_TRAINING = (
    "no process of the command ran a backward pass, an optimizer step or a Trainer. "
    "One in a container, or under python -I, -E or -S, is out of sight"
)


def closing_report(notes: Sequence[Note], top_k: int, status: int) -> str:
    summaries = {note.dirpath: note.text for note in notes if note.kind == "summary"}
    started = [note for note in notes if note.kind == "started" and note.rank == 0]
    if not summaries:
        summaries = {note.dirpath: text for note in started if (text := _from_files(note, top_k))}
    if summaries:
        return "\n".join(summaries.values())
    if not started and any(note.kind == "elsewhere" for note in notes):
        return "lt-modprof: the summary is printed where rank 0 runs."
    reasons = [note.text for note in notes if note.kind == "reason"]
    if reasons:
        reason = reasons[-1]
    elif started:
        reason = "the job was killed before its first window had been saved"
    elif status:
        reason = "the command failed before it trained"
    else:
        reason = _NO_TRAINING
    return f"lt-modprof: nothing was recorded: {reason}."


def _from_files(started: Note, top_k: int) -> str | None:
    """For a process that a signal has ended. The folder may also hold the files of earlier runs."""
    from lt_modprof.analysis.profile_reader import load_path
    from lt_modprof.errors import InputError
    from lt_modprof.reporters.text import summary, with_notes
    from lt_modprof.storage import filesystem

    try:
        profile, choice = load_path(started.dirpath)
    except (InputError, OSError):
        return None
    if not (choice.window and any(started.text in each.worker for each in choice.window.recordings)):
        return None
    command = f"lt-modprof report {shlex.quote(filesystem.shortest(started.dirpath))}"
    return f"\n{with_notes(summary(profile, top_k), choice.passed_over)}\n\nDetails: {command}"
