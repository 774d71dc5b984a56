"""A twin of a generated function: the same statements, with a profiler range around those that do work."""

import ast
from collections.abc import Callable
from types import CodeType, FunctionType

_BLOCKS = ("body", "orelse", "finalbody")


def definition_of(function: FunctionType, source_lines: list[str]) -> ast.FunctionDef:
    """Parses that function alone: most of its file is the text of kernels."""
    code = function.__code__
    first, last = code.co_firstlineno, max(line or 0 for _, _, line in code.co_lines())
    indent = _indent(source_lines[first - 1])
    while last < len(source_lines) and _indent(source_lines[last]) > indent:
        last += 1
    text = "\n" * (first - 1) + "\n".join(line[indent:] for line in source_lines[first - 1 : last])
    definition = ast.parse(text).body[0]
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name or code.co_freevars:
        raise ValueError(f"the generated function {code.co_name} is not where its source says")
    return definition


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def marked_twin(
    function: FunctionType, definition: ast.FunctionDef, range_of: Callable[[ast.stmt], str | None]
) -> CodeType:
    """`range_of` gets each simple statement in order, and gives the expression of its range, if any."""
    _mark(definition.body, range_of)
    running = function.__code__
    module = compile(ast.Module([definition], []), running.co_filename, "exec", dont_inherit=True)
    twin = next(each for each in module.co_consts if isinstance(each, CodeType))
    if twin.co_varnames != running.co_varnames or not set(running.co_names) <= set(twin.co_names):
        raise ValueError(f"the generated function {running.co_name} differs from its source")
    return twin


def _mark(block: list[ast.stmt], range_of: Callable[[ast.stmt], str | None]) -> None:
    for index, statement in enumerate(block):
        if hasattr(statement, "body"):
            for name in _BLOCKS:
                _mark(getattr(statement, name, []), range_of)
            continue
        expression = range_of(statement)
        if expression is not None:
            opened = ast.parse(expression, mode="eval").body
            for node in ast.walk(opened):
                ast.copy_location(node, statement)
            block[index] = ast.copy_location(ast.With([ast.withitem(opened)], [statement]), statement)
