"""Which modules each kernel call of a graph serves, as one string on Inductor's compiled graph.

Inductor's cache stores the string with the graph, and a run without us ignores it.
"""

import msgspec

from lt_modprof.trace.graphs import Share

# A new name makes each cache compile once more. Change it when the same graph would get better notes.
_ATTRIBUTE = "_lt_modprof_notes_v2"

Shares = tuple[Share, ...]
Calls = dict[str, dict[str, list[Shares]]]  # by generated function and by callee, in order


class GraphNotes(msgspec.Struct):
    structure: str  # of the members that the shares refer to
    calls: Calls | None  # None if we could not follow its compilation


def attach_notes(compiled: object, notes: GraphNotes) -> None:
    setattr(compiled, _ATTRIBUTE, msgspec.json.encode(notes).decode())


def read_notes(compiled: object, structure: str) -> GraphNotes | None:
    """The cache knows nothing of modules, so an entry's notes may be those of another model's."""
    text = getattr(compiled, _ATTRIBUTE, None)
    if text is None:
        return None
    notes = msgspec.json.decode(text, type=GraphNotes)
    return notes if notes.structure == structure else None
