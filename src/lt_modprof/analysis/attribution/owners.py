"""Who can be charged for time: a module as reached through its callers, in one phase."""

from msgspec import Struct, field

from lt_modprof.profiles.schema import ROOT, CallbackKind, Phase
from lt_modprof.trace.metadata import ModuleInfo
from lt_modprof.trace.reader import Trace

Callback = tuple[CallbackKind, str]


class Call(Struct, eq=False):
    """A module under one chain of callers. A shared module has one for each place it is called from."""

    module: str
    above: "Call | None"  # the caller, or a container (a ModuleList) between the two
    caller: "Call | None"
    recursive: bool  # the same module is further up, and already counts this time as its own


def call_chain(call: Call | None) -> list[Call]:
    """Itself, its caller, and so on."""
    chain = []
    while call is not None:
        chain.append(call)
        call = call.caller
    return chain


class Owner(Struct, eq=False, gc=False):
    call: Call | None
    module: str | None  # that of the call
    phase: Phase
    cpu_ns: list[int]  # by step
    cuda_ns: list[int]
    idle_ns: list[int]
    callback: Callback | None = None  # only with no call, and in the phase "other"
    kernels: float = 0.0
    # Means per step of its estimated shares of fused kernels.
    fused_cpu_ns: float = 0.0
    fused_cuda_ns: float = 0.0


class Owners(Struct):
    """Makes each call and each owner once."""

    step_count: int
    modules: dict[str, ModuleInfo]  # parents before children
    calls: dict[tuple[Call | None, str], Call] = field(default_factory=dict)  # callers first
    all: dict[tuple[Call | None, Phase, Callback | None], Owner] = field(default_factory=dict)
    _first_calls: dict[str, Call] = field(default_factory=dict)
    _types: dict[str, str] = field(default_factory=dict)

    @classmethod
    def for_trace(cls, trace: Trace, step_count: int) -> "Owners":
        modules: dict[str, ModuleInfo] = {}
        described = trace.metadata.modules if trace.metadata else ()
        for info in described:
            if info.name not in modules and (info.parent is None or info.parent in modules):
                modules[info.name] = info
        paths = list(trace.module_types) if trace.has_module_paths else []
        for name in paths:
            segments = name.split(".")
            parent = None
            for depth in range(len(segments) + 1):
                path = ".".join(segments[:depth])
                if path not in modules:
                    modules[path] = ModuleInfo(path, trace.module_types.get(path, ""), parent)
                parent = path
        return cls(step_count, modules, _types=trace.module_types)

    def get(self, call: Call | None, phase: Phase, callback: Callback | None = None) -> Owner:
        owner = self.all.get((call, phase, callback))
        if owner is None:
            zeros = [0] * self.step_count
            module = call.module if call else None
            owner = Owner(call, module, phase, zeros, zeros.copy(), zeros.copy(), callback)
            self.all[call, phase, callback] = owner
        return owner

    def enter(self, caller: Call | None, module: str) -> Call:
        """The call of `module` from `caller`."""
        if caller is not None and caller.module == module:
            return caller  # a wrapper and what it wraps
        if module not in self.modules:  # torch's labels say nothing of the tree, so the first call does
            self.modules[module] = ModuleInfo(module, self._types[module], caller.module if caller else None)
        above = caller
        for name in (*self._containers(caller, module), module):
            call = self.calls.get((above, name))
            if call is None:
                call = self.calls[above, name] = Call(name, above, caller, _is_within(above, name))
            above = call
        assert above is not None
        self._first_calls.setdefault(module, above)
        return above

    def reenter(self, module: str) -> Call:
        """A call from inside backward, where the callers are not on the stack."""
        return self._first_calls.get(module) or self.enter(None, module)

    def caller_of(self, module: str) -> Call | None:
        """A root that only holds several models is never called, so no code is its own."""
        call = self.reenter(module)
        return call.caller or (self.enter(None, ROOT) if ROOT in self._types else None)

    def _containers(self, caller: Call | None, module: str) -> list[str]:
        """The ancestors between a module and its caller; none if the caller only borrows it."""
        between: list[str] = []
        parent = self.modules[module].parent
        stop = caller.module if caller else None
        while parent != stop:
            if parent is None:
                return []
            between.append(parent)
            parent = self.modules[parent].parent
        return between[::-1]


def _is_within(call: Call | None, module: str) -> bool:
    while call is not None and call.module != module:
        call = call.above
    return call is not None
