"""Which of a program's variables depend on which."""

from collections.abc import Collection, Iterable
from typing import Any

from jaxlsq.tracing.program import Program


def after(program: Program, variables: Iterable[Any], not_by: Collection[str] = ()) -> set[Any]:
    """These, and all that are made from them by other primitives than those named."""
    found = set(variables)
    for op in program.ops:
        if not found.isdisjoint(op.args) and op.primitive.name not in not_by:
            found.update(op.outs)
    return found


def before(program: Program, variables: Iterable[Any]) -> set[Any]:
    """These, and all that they are made from."""
    found = set(variables)
    for op in reversed(program.ops):
        if not found.isdisjoint(op.outs):
            found.update(op.args)
    return found


def is_real(program: Program, variable: Any) -> bool:
    return type(variable) is int and program.types[variable][1].kind == "f"
