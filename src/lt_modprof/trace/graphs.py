"""What a trace says about the compiled graphs that ran in it: which modules each of their kernels serves.

A graph's call is a range `modprof::graph <index>`. Inside it, each statement of the generated code that
may run a kernel (a call site) is a range `modprof::site <index>`.
"""

from msgspec import Struct

from lt_modprof.profiles.schema import OpaqueReason

ENTRY = "call"  # the generated function that runs the whole graph


class Share(Struct, frozen=True, array_like=True):
    member: int | None  # in the forward graph's `members`. None is the compiled function's own code
    recomputed: bool
    weight: float  # relative to the site's other shares


class Site(Struct, frozen=True, array_like=True):
    function: str  # the generated function that it stands in
    name: str  # of the kernel or operator
    shares: tuple[Share, ...] = ()  # none if its owners are unknown
    runs: str | None = None  # the generated function that it calls, or replays as a CUDA graph


class Member(Struct, frozen=True, array_like=True):
    """A call of a module that was compiled into the graph."""

    caller: int | None  # an earlier member
    continued: bool = False  # an earlier graph holds the start of this call (DDP splits graphs)


class RootCandidate(Struct, frozen=True, array_like=True):
    root: str
    modules: tuple[str, ...]  # the path of each of the root's members
    only_if_called: bool = False  # it is held in quite another way than the module that was compiled


class GraphRoot(Struct, frozen=True):
    """A module that the compiled function was given. Equal blocks share a graph, so any of them may be it."""

    members: tuple[int, ...]  # those that were reached through it
    placements: tuple[RootCandidate, ...]  # one for each module of the model that it could be
    foreign: bool = False  # when compiled, it was a module that is not part of the model
    borrowed: bool = False  # when compiled, it lay outside the calling module, or was another of its class


class Graph(Struct, frozen=True, kw_only=True, omit_defaults=True):
    structure: str = ""  # equal for a forward graph and the backward graph that shares its members
    backward: bool = False
    members: tuple[Member, ...] = ()
    roots: tuple[GraphRoot, ...] = ()
    sites: tuple[Site, ...] = ()  # in the order of the code
    one_stream: bool = True  # so that a replay's kernels start in that order
    opaque: OpaqueReason | None = None


class CompiledCode(Struct, frozen=True):
    graphs: tuple[Graph, ...] = ()
    failure: str | None = None  # what went wrong with Inductor's internals
