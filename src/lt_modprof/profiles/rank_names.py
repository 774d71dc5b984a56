"""Tells apart modules that have one name on several ranks, and are not the same module.

A pipeline's stages often each number their layers from 0. Those become `0-stage0` and `0-stage1`. Outside a
known pipeline only a different class shows it, and they become `0-Linear` and `0-Conv2d`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from lt_modprof.profiles.labels import is_numbered
from lt_modprof.profiles.schema import ModuleRow, ProfileData

Rename = Callable[[Any], Any]  # takes a module's name, a folded name or None
_TABLES = ("syncs", "ranges", "idle", "findings", "start_ups", "opaque_regions", "what_ifs", "operators")


def stage_tags(profile: ProfileData) -> dict[str, str]:
    """Of one rank's modules."""
    stages = profile.run.pipeline_stages
    tag = "stage" + "_".join(map(str, stages))
    return {row.name: tag for row in _interchangeable(profile)} if stages else {}


def class_tags(profile: ProfileData) -> dict[str, str]:
    """With folded names: blocks fold across ranks, but only those of one class."""
    folded = {row.group: row.type for row in profile.modules if is_numbered(row.group)}
    return folded | {row.name: row.type for row in _interchangeable(profile)}


def _interchangeable(profile: ProfileData) -> list[ModuleRow]:
    """A named module with children, like `model`, may wrap any stage. It keeps its name for their sake."""
    parents = {row.parent for row in profile.modules}
    return [row for row in profile.modules if row.name and (is_numbered(row.name) or row.name not in parents)]


def renaming(tags: Mapping[str, str]) -> Rename:
    """Adds its tag to each of these modules. Those below one follow it, and need no tag of their own."""

    def rename(name: str | None) -> str | None:
        segments = name.split(".") if name else []
        for depth in range(1, len(segments) + 1):
            if (above := ".".join(segments[:depth])) in tags:
                return ".".join([f"{above}-{tags[above]}", *segments[depth:]])
        return name

    return rename


def renamed(profile: ProfileData, rename: Rename) -> ProfileData:
    tables = {}
    for table in _TABLES:
        rows = getattr(profile, table)
        if rows:
            tables[table] = tuple(replace(row, module=rename(row.module)) for row in rows)
    tables["operators"] = tuple(
        replace(
            row,
            fuses=tuple(map(rename, row.fuses)),
            ranges=tuple((rename(module), name) for module, name in row.ranges),
        )
        for row in tables.get("operators", ())
    )
    modules = tuple(
        replace(row, name=rename(row.name), parent=rename(row.parent), group=rename(row.group))
        for row in profile.modules
    )
    return replace(profile, modules=modules, **tables)
