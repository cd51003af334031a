"""A jaxpr becomes a `Program`, with what it closed over lifted out as inputs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxlsq.arrays import Array, is_traced, private_copy
from jaxlsq.tracing import loops, matrices
from jaxlsq.tracing.interpolation import without_search
from jaxlsq.tracing.program import Literal, Op, Program
from jaxlsq.tracing.reach import is_library
from jaxlsq.tracing.signed_zeros import promoted

QUICK_EXPONENTS = (0.5, *range(-2, 5))
"""These powers have fast forms, so they stay in the program. Any other exponent is an input."""
_COMPOSITES = ("SearchSorted", "Einsum")
"""Newer versions of JAX keep these as one primitive each. They are written out in plain ones."""


def lift(
    closed: Any, leaves: int, dtype: np.dtype, *, may_roll: bool = True
) -> tuple[Program, list[Array]]:
    """Turn a closed jaxpr whose first `leaves` arguments are parameters into a `Program`.

    Also returns the values that were lifted out: the vector of floats, then the arrays. The
    program's inputs are the jaxpr's remaining arguments followed by those arrays.
    """
    types: list[tuple[tuple[int, ...], np.dtype]] = []
    ops: list[Op] = []
    floats: dict[int, float] = {}
    arrays: dict[int, Array] = {}

    def declare(aval: Any) -> int:
        types.append((getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(object))))
        return len(types) - 1

    def constant(value: Array, aval: Any) -> int:
        variable = declare(aval)
        # A copy, so that JAX forgets the precision in which it saw the caller's array.
        arrays[variable] = private_copy(value) if isinstance(value, np.ndarray) else value
        return variable

    def inline(
        closed: Any, args: Iterable[int | Literal], source: Any = None
    ) -> list[int | Literal]:
        jaxpr = closed.jaxpr
        scope: dict[Any, int | Literal] = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            scope[var] = constant(value, var.aval)

        def operand(atom: Any, is_exponent: bool = False) -> int | Literal:
            if not isinstance(atom, core.Literal):
                return scope[atom]
            aval: Any = atom.aval
            if aval.shape or is_traced(atom.val):
                return constant(atom.val, aval)
            value = np.asarray(atom.val).item()
            if (is_exponent and value in QUICK_EXPONENTS) or aval.dtype != dtype:
                return Literal(value, aval.dtype)
            floats[declare(atom.aval)] = value
            return len(types) - 1

        for eqn in jaxpr.eqns:
            name, where = eqn.primitive.name, source or eqn.source_info.traceback
            used = [operand(atom, name == "pow" and i == 1) for i, atom in enumerate(eqn.invars)]
            if name == "jit":
                # A solve inside another of JAX's functions is seldom all that a kernel lacks.
                called = eqn.params["jaxpr"] if source else matrices.written_out(eqn)
                if eqn.params["name"] == "_interp" and len(used) > 2:
                    called = without_search(eqn, arrays.get(used[1])) or called  # type: ignore[arg-type]
                # The user's own lines keep their places, and a library's take that of its call.
                home = eqn.params["jaxpr"].jaxpr.debug_info.func_filename
                outs = inline(called, used, None if home and not is_library(home) else where)
            elif type(eqn.params.get("_prim")).__name__ in _COMPOSITES:
                expand = partial(eqn.primitive.to_lojax, **eqn.params)
                outs = inline(jax.make_jaxpr(expand)(*(a.aval for a in eqn.invars)), used, where)
            else:
                made = tuple(declare(var.aval) for var in eqn.outvars)
                ops.append(Op(eqn.primitive, eqn.params, tuple(used), made, where))
                outs = list(made)
            scope.update(zip(eqn.outvars, outs, strict=True))
        return [operand(atom) for atom in jaxpr.outvars]

    args = tuple(declare(var.aval) for var in closed.jaxpr.invars)
    outputs = tuple(inline(closed, args))
    inputs = args[leaves:] + tuple(arrays)
    ops = [*promoted(ops, types, Literal)]
    program = Program(tuple(ops), tuple(types), args[:leaves], tuple(floats), inputs, outputs)
    lifted = [np.array(list(floats.values()), dtype), *arrays.values()]
    shorter = loops.rolled(program, lifted) if may_roll else None
    return (program, lifted) if shorter is None else lift(shorter, leaves, dtype)
