"""The modules inside compiled graphs: an owner for each call site, and shares of fused kernels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import TypeVar

from msgspec import Struct

from lt_modprof.analysis.attribution.graph_kernels import possible_sites
from lt_modprof.analysis.attribution.owners import Call, Owner, Owners, call_chain
from lt_modprof.analysis.intervals import enclosing, start_of
from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import OpaqueReason, OpaqueRegion, Phase
from lt_modprof.trace.graphs import ENTRY, CompiledCode, Graph, GraphRoot, RootCandidate, Site
from lt_modprof.trace.names import Kind, index_in, is_compiled_region, is_graph_launch
from lt_modprof.trace.reader import KernelShare, Span, Trace

_Weights = dict[Owner, float]
_T = TypeVar("_T")


class _GraphCall(Struct, eq=False):
    graph: Graph
    region: Owner
    members: Sequence[Call | None] = ()  # none if the graph is opaque


class CompiledGraphs:
    """Fed graph and site ranges in order of start, so that backward finds its forward graph."""

    def __init__(self, trace: Trace, owners: Owners) -> None:
        self._code = (trace.metadata and trace.metadata.compiled) or CompiledCode()
        self._owners = owners
        self._graph_calls: dict[Span, _GraphCall] = {}
        self._forward_calls: dict[Span | None, _GraphCall] = {}  # by the autograd function around them
        self._sites: dict[Span, tuple[_GraphCall, Site]] = {}
        self._opaque: dict[tuple[str | None, OpaqueReason], None] = {}
        self._matches: dict[tuple[int, str, tuple[str, ...]], list[range] | None] = {}
        self.unmatched_ns: dict[Span, int] = {}  # by launch, the replays whose kernels have no known sites
        self.module_calls: list[tuple[str, int]] = []  # forward calls inside graphs, with their step
        self.regions: dict[
            Call, str | None
        ] = {}  # for each call inside a graph, the module that ran the graph

    def owner_of(self, span: Span, inherited: Owner) -> Owner:
        if inherited.phase not in ("forward", "backward", "recompute"):
            return inherited  # a compiled optimizer, or a transform of the data
        if span.kind is Kind.GRAPH:
            return self._enter(span, inherited).region
        call = self._graph_calls.get(enclosing(span, Kind.GRAPH) or span)
        if call is None or not call.members:
            return inherited
        self._sites[span] = call, _item(call.graph.sites, index_in(span.name))
        return self._common_owner(call, self._weights(*self._sites[span]))

    def cut_host_kernels(self, timed: list[Span]) -> list[Span]:
        """A C++ kernel leaves no event. Add one for each of its owners, inside the site's range."""
        if not self._sites:
            return timed
        spans = []
        for span in timed:
            spans.append(span)
            if span in self._sites and span.self_ns == span.end - span.start:
                call, site = self._sites[span]
                kernel = Span(span.start, span.end, Kind.OPERATOR, site.name, thread=span.thread, parent=span)
                kernel.step, span.self_ns = span.step, 0
                spans += _cut(kernel, site.name, self._weights(call, site))
        return spans

    def cut_gpu_kernels(self, launched: list[Span]) -> list[Span]:
        """The GPU's events in order of start, with fused kernels in pieces and those of replays owned."""
        if not self._graph_calls:
            return launched
        pieces: dict[Span, list[Span]] = {}
        by_launch: dict[Span, list[Span]] = defaultdict(list)
        for event in launched:
            if event.parent is not None and event.owner is event.parent.owner:
                by_launch[event.parent].append(event)
        for launch, events in by_launch.items():
            call, site = self._source_of(launch)
            if call is None:
                continue
            if is_graph_launch(launch.name) and (site is None or site.runs):
                pieces.update(self._replayed(call, (site and site.runs) or ENTRY, launch, events))
            elif site is not None and len(weights := self._weights(call, site)) > 1:
                pieces.update((event, _cut(event, site.name, weights)) for event in events)
        return sorted((p for event in launched for p in pieces.get(event, [event])), key=start_of)

    def calls_served_by(self, launch: Span) -> Sequence[Call | None]:
        """The modules inside a graph that a launch's kernels may belong to."""
        call, site = self._source_of(launch)
        if call is None:
            return ()
        if site is None or site.runs:
            return call.members
        return [owner.call for owner in self._weights(call, site)]

    def modules_around(self, call: Call | None) -> list[str]:
        """Those that have no range since they are inside a graph, outermost first."""
        return [each.module for each in takewhile(self.regions.__contains__, call_chain(call))][::-1]

    def opaque_regions(self, spans: Iterable[Span]) -> tuple[OpaqueRegion, ...]:
        found = dict(self._opaque)
        if self._code.failure and not self._graph_calls:
            found |= {(span.owner.module, "failed"): None for span in spans if is_compiled_region(span.name)}
        return tuple(
            OpaqueRegion(
                module=module, reason=reason, error=self._code.failure if reason == "failed" else None
            )
            for module, reason in found
        )

    def _source_of(self, launch: Span) -> tuple[_GraphCall | None, Site | None]:
        """The graph that made a launch, if we see inside it, and the statement."""
        around = enclosing(launch, Kind.SITE, Kind.GRAPH) or launch
        call, site = self._sites.get(around) or (self._graph_calls.get(around), None)
        if call is None or not call.members or launch.owner is not around.owner:
            return None, None
        return call, site

    def _enter(self, span: Span, region: Owner) -> _GraphCall:
        graph = _item(self._code.graphs, index_in(span.name))
        if graph.members and region.phase == "backward":  # a compiled function is checkpointed as a whole
            region = self._owners.get(region.call, "recompute")
        call = self._graph_calls[span] = _GraphCall(graph, region)
        if graph.opaque:
            self._opaque[region.module, graph.opaque] = None
        elif graph.backward:
            node = enclosing(span, Kind.NODE)
            forward = self._forward_calls.get(node.forward) if node and node.forward else None
            if forward is not None and forward.graph.structure == graph.structure:
                call.members = forward.members
            elif forward is not None:
                self._opaque[region.module, "cached"] = None
        else:
            call.members = self._place_members(graph, region, span.step)
            around = span.parent
            while around is not None and around.kind is Kind.OPERATOR and around.args.sequence is None:
                around = around.parent
            self._forward_calls[around] = call
        return call

    def _place_members(self, graph: Graph, region: Owner, step: int) -> list[Call | None]:
        """The call of each member, and last the region's own. A member with no place counts as its caller."""
        paths: dict[int, str] = {}
        taken: set[str] = set()
        for root in sorted(graph.roots, key=lambda root: root.borrowed):
            fitting = self._placements(root, region.module, taken)
            if len(fitting) == 1:
                taken.add(fitting[0].root)
                paths.update(zip(root.members, fitting[0].modules, strict=False))
            elif fitting:
                self._opaque[region.module, "ambiguous"] = None
        calls: list[Call | None] = []
        for index, member in enumerate(graph.members):
            caller = region.call if member.caller is None else _item(calls, member.caller)
            known = paths.get(index) in self._owners.modules
            call = self._owners.enter(caller, paths[index]) if known else caller
            calls.append(call)
            if call is not None and call is not caller:
                self.regions.setdefault(call, region.module)
                if not member.continued and region.phase == "forward":
                    self.module_calls.append((call.module, step))
        return [*calls, region.call]

    def _placements(self, root: GraphRoot, region: str | None, taken: set[str]) -> list[RootCandidate]:
        """The module that is being called, if it fits. Else those below it that fit, else all that do."""
        free = [each for each in root.placements if each.root not in taken]
        called = [each for each in free if each.root == region]
        free = [each for each in free if not each.only_if_called]
        if root.borrowed:  # so the place of the call says nothing of which it is
            return [] if root.foreign else free
        if called or root.foreign:
            return called
        return [each for each in free if region and each.root.startswith(f"{region}.")] or free

    def _weights(self, call: _GraphCall, site: Site) -> _Weights:
        weights: _Weights = defaultdict(float)
        for share in site.shares:
            member = call.members[-1] if share.member is None else _item(call.members, share.member)
            phase: Phase = "recompute" if share.recomputed and member else call.region.phase
            weights[self._owners.get(member, phase)] += max(share.weight, 0.0)
        return weights or {call.region: 1.0}

    def _common_owner(self, call: _GraphCall, owners: Iterable[Owner]) -> Owner:
        """The nearest module whose call holds them all."""
        first, *others = owners
        chain = call_chain(first.call)
        for other in others:
            around = call_chain(other.call)
            chain = [each for each in chain if each in around]
        same_phase = chain and all(other.phase == first.phase for other in others)
        return self._owners.get(chain[0] if chain else None, first.phase if same_phase else call.region.phase)

    def _replayed(
        self, call: _GraphCall, function: str, launch: Span, events: list[Span]
    ) -> Iterator[tuple[Span, list[Span]]]:
        sites = [site for site in call.graph.sites if site.function == function]
        key = id(call.graph), function, tuple(event.name for event in events)
        if key not in self._matches:
            names = [site.name for site in sites]
            self._matches[key] = possible_sites(names, key[2]) if call.graph.one_stream else None
        match = self._matches[key]
        if match is None:
            self._opaque[call.region.module, "unmatched"] = None
            self.unmatched_ns[launch] = sum(event.end - event.start for event in events)
            return
        previous: tuple[str, _Weights] | None = None
        for index, (event, possible) in enumerate(zip(events, match, strict=True)):
            options = [(sites[each].name, self._weights(call, sites[each])) for each in possible]
            if options and all(option == options[0] for option in options):
                name, weights = options[0]
            else:
                owners = [owner for _, weights in options for owner in weights] or [call.region]
                name, weights = event.name, {self._common_owner(call, owners): 1.0}
            # An operator is called once, however many kernels it launches.
            goes_on = (
                previous == (name, weights) and match[index - 1].stop > possible.start and name != event.name
            )
            previous = name, weights
            yield event, _cut(event, name, weights, calls=0 if goes_on else 1)


def _cut(kernel: Span, operator: str, weights: _Weights, calls: int = 1) -> list[Span]:
    """Consecutive pieces that add up to the kernel exactly, one for each owner."""
    total = sum(weights.values())
    parts = [weight / total if total else 1 / len(weights) for weight in weights.values()]
    ends = [kernel.start + round((kernel.end - kernel.start) * part) for part in accumulate(parts)]
    ends[-1] = kernel.end
    modules = tuple(dict.fromkeys(owner.module for owner in weights))
    pieces = []
    for owner, part, start, end in zip(weights, parts, [kernel.start, *ends], ends, strict=False):
        piece = Span(start, end, kernel.kind, kernel.name, thread=kernel.thread)
        piece.parent, piece.self_ns, piece.step, piece.owner = kernel.parent, end - start, kernel.step, owner
        piece.share = KernelShare(operator, calls, part, modules if len(modules) > 1 else ())
        if kernel.doubt_ns is not None:
            piece.doubt_ns = round(kernel.doubt_ns * part)
        pieces.append(piece)
    return pieces


def _item(items: Sequence[_T], index: int) -> _T:
    if not 0 <= index < len(items):
        raise InputError(
            "its modprof metadata is damaged (it does not describe the compiled graphs that ran)"
        )
    return items[index]
