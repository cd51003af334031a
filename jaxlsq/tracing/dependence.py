"""Which of a program's variables depend on which."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from jaxlsq.tracing.program import Op, Program


def after(program: Program, variables: Iterable[Any], by: Callable[[Op], bool] = bool) -> set[Any]:
    """These, and all that are made from them `by` certain operations, or by any."""
    found = set(variables)
    for op in program.ops:
        if not found.isdisjoint(op.args) and by(op):
            found.update(op.outs)
    return found


def before(program: Program, variables: Iterable[Any]) -> set[Any]:
    """These, and all that they are made from."""
    found = set(variables)
    for op in reversed(program.ops):
        if not found.isdisjoint(op.outs):
            found.update(op.args)
    return found


def giving(program: Program, outputs: Iterable[Any]) -> Program:
    """The part of it that makes these."""
    needed = before(program, outputs := tuple(outputs))
    ops = tuple(op for op in program.ops if not needed.isdisjoint(op.outs))
    return replace(program, ops=ops, outputs=outputs)


def is_real(program: Program, variable: Any) -> bool:
    return type(variable) is int and program.types[variable][1].kind == "f"
