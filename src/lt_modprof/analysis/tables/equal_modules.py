"""Folds the modules of another tool's trace, which tells nothing of their parameters.

There, modules are equal if they have the same class, run the same operators on the same shapes, and call
equal modules. Without shapes only blocks are folded: two Linears side by side may differ in any way.
"""

from collections import Counter, defaultdict

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.profiles.folding import group_names
from lt_modprof.trace.metadata import ModuleInfo
from lt_modprof.trace.names import Kind


def groups_by_behaviour(attribution: Attribution) -> dict[str, str]:
    infos = attribution.owners.modules
    if not infos:
        return {}
    children: dict[str | None, list[ModuleInfo]] = defaultdict(list)
    for info in infos.values():
        children[info.parent].append(info)
    operators: dict[str | None, set[tuple[str, bytes]]] = defaultdict(set)
    for span in attribution.timed:
        if span.kind is Kind.OPERATOR and span.operator is None and span.owner.phase == "forward":
            operators[span.owner.module].add((span.name, bytes(span.args.dims)))
    numbers: dict[object, int] = {}
    kinds: dict[str, int] = {}
    for info in reversed(infos.values()):
        below = tuple(kinds[child.name] for child in children[info.name])
        kinds[info.name] = numbers.setdefault(
            (info.type, frozenset(operators[info.name]), below), len(numbers)
        )

    def signature(info: ModuleInfo) -> str:
        is_known = children[info.name] or any(dims for _, dims in operators[info.name])
        return str(kinds[info.name]) if is_known else ""

    signed = [replace(info, signature=signature(info)) for info in infos.values()]
    return group_names(signed) if attribution.trace.has_module_paths else _group_labels(signed, children)


def _group_labels(infos: list[ModuleInfo], children: dict[str | None, list[ModuleInfo]]) -> dict[str, str]:
    """torch's labels are no paths. `Block_0` to `Block_9` become `Block_N`, with `Block_N.Linear_0` in it."""
    equals: dict[object, list[ModuleInfo]] = defaultdict(list)
    for info in infos:
        equals[info.parent, info.signature or (info.name,)].append(info)
    sets = Counter((members[0].parent, members[0].type) for members in equals.values() if len(members) > 1)
    groups: dict[str, str] = {}
    taken = {info.name for info in infos}
    like: dict[str, ModuleInfo] = {}  # the module in the same place of the first instance
    for members in equals.values():  # parents come first
        first = members[0]
        if first.name in like:
            groups |= {each.name: groups[like[each.name].name] for each in members}
        else:
            above = groups.get(first.parent or "", first.parent)
            prefix = "" if above == first.parent else f"{above}."
            name = first.name
            if len(members) > 1:
                name = f"{first.type}_N"
                if sets[first.parent, first.type] > 1 or prefix + name in taken:
                    name += f"-{first.name.rpartition('_')[2]}"
            taken.add(prefix + name)
            groups |= dict.fromkeys((each.name for each in members), prefix + name)
        for each in members:
            if (model := like.get(each.name, first)) is not each:
                like |= zip((child.name for child in children[each.name]), children[model.name], strict=True)
    return groups
