"""Who holds a job up, and where."""

from collections.abc import Sequence

from lt_modprof.profiles.job_facts import Stall
from lt_modprof.profiles.job_status import RankStatus
from lt_modprof.profiles.labels import label
from lt_modprof.reporters.sections.values import rank_list

_DESCRIBED = 2


def stall_sentences(
    blockers: Sequence[RankStatus],
    waiting: Sequence[RankStatus],
    world_size: int,
    unheard: Sequence[int] = (),
) -> str:
    """`blockers` wait for no other rank that has been heard from."""
    sentences = [_position(each, world_size) for each in (blockers or waiting)[:_DESCRIBED]]
    if more := blockers[_DESCRIBED:]:
        sentences.append(
            f"{_subject([each.rank for each in more])} {'stands' if len(more) == 1 else 'stand'} still too."
        )
    if waiting:
        verb = "waits" if len(waiting) == 1 else "wait"
        whom = "" if not blockers else " for it" if len(blockers) == 1 else " for them"
        sentences.append(f"{_subject([each.rank for each in waiting])} {verb}{whom} in a collective.")
    elif len(blockers) > 1:
        sentences.append("No rank has issued more collectives than another.")
    if unheard:
        sentences.append(f"The cause may lie with {_subject(unheard).lower()}, from which nothing is heard.")
    return " ".join(sentences)


def place_of(rank: RankStatus | Stall) -> str:
    if rank.module is None:
        return rank.phase
    joint = "of" if rank.phase in ("forward", "backward", "recompute") else "inside"
    return f"{rank.phase} {joint} {label(rank.module)}"


def _position(rank: RankStatus, world_size: int) -> str:
    who = f"Rank {rank.rank} on {rank.host}" if world_size > 1 else "Training"
    if rank.state == "silent":
        return (
            f"{who} has been silent since step {rank.step}: it is dead, suspended, or in native code "
            "that holds Python's lock."
        )
    return f"{who} is at step {rank.step} ({place_of(rank)})."


def _subject(ranks: Sequence[int]) -> str:
    return f"{'Rank' if len(ranks) == 1 else 'Ranks'} {rank_list(ranks)}"
