"""What has happened in a job, as the report, the summary and the status all say it."""

from collections.abc import Sequence

from lt_modprof.profiles.job_facts import JobFacts, Stall, StepTimeChange, main_change
from lt_modprof.profiles.labels import figure
from lt_modprof.reporters.sections.stall_words import place_of
from lt_modprof.reporters.sections.values import duration, listed

_AS_BEFORE = 0.1


def job_sentences(job: JobFacts | None) -> list[str]:
    if job is None:
        return []
    return [text for text in (change_sentence(job.changes), stall_sentence(job.stalls)) if text]


def state_sentence(job: JobFacts | None) -> str:
    if job is None or job.state is None or job.step is None:
        return ""
    step = f"step {job.step:,}"
    return {
        "running": f"The job is running, at {step}.",
        "stalled": f"The job is stalled at {step}.",
        "finished": f"The job finished at {step}.",
        "failed": f"The job failed after {step}, with {job.error}.",
        "silent": f"The job went silent after {step}: it was killed, is suspended, or cannot write here.",
    }[job.state]


def change_sentence(changes: Sequence[StepTimeChange]) -> str:
    if not changes:
        return ""
    main, last = main_change(changes), changes[-1]
    before, now = figure(main.before_ms), figure(last.after_ms)
    if main is not last and abs(last.after_ms - main.before_ms) < _AS_BEFORE * main.before_ms:
        told = [main, last]
        sentence = (
            f"From step {main.step:,} on, steps took {figure(main.after_ms)} ms. Since step {last.step:,} "
            f"they take {now} ms, about as before."
        )
    else:
        told = [main]
        way = "slower" if last.after_ms > main.before_ms else "quicker"
        sentence = f"Steps are {way} since step {main.step:,}: {now} ms, against {before} ms before."
    if others := [f"{each.step:,}" for each in changes if each not in told]:
        sentence += f" They also changed at {'step' if len(others) == 1 else 'steps'} {listed(others, 3)}."
    return sentence


def stall_sentence(stalls: Sequence[Stall]) -> str:
    """Of the one that goes on, or else of the longest."""
    if not stalls:
        return ""
    stall = max(stalls, key=lambda each: (not each.is_over, each.seconds))
    sentence = f"No progress for {duration(stall.seconds)}. {stall.message}"
    if stall.is_over:
        who = "" if stall.rank is None else f", waiting for rank {stall.rank}"
        where = f" ({place_of(stall)})" if stall.phase else ""
        sentence = f"Training stood still for {duration(stall.seconds)} at step {stall.step:,}{who}{where}."
    if len(stalls) > 1:
        sentence += f" That is one of {len(stalls)} stalls."
    return sentence
