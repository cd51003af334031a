"""The rates as straight-line code, in which switches and pulses can be found wherever they are.

The turns of a scan are laid side by side, each with the carry that it is given. Every branch of a
`cond` is taken, and a function with its own derivative rule is written out. Only the finders read
this form; the steps are taken with the rates as they were written.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jaxlsq.arrays import Array
from jaxlsq.tracing.dependence import before
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.program import Literal, Op, Program, called_by, scan_operands
from jaxlsq.tracing.reach import is_library

CARRIED = "carried"
"""The operation that gives one of a scan's carries before each turn."""
_OURS = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class _Function:
    """In the place of a primitive, for an operation that the finders do not look into."""

    name: str
    bind: Callable[..., Array]
    multiple_results = False
    get_bind_params = dict


def inlined(program: Program, *, with_first_turns: bool = False) -> Program:
    """`with_first_turns`, each `while` is followed by its first turn, which nothing reads."""
    if not any([*jaxprs_in_params(op.params)] for op in program.ops):
        return program
    inliner = _Inliner(program, with_first_turns)
    with jax.enable_x64(inliner.dtype == np.float64):
        outputs = inliner.copy(program, {})
    return replace(program, ops=tuple(inliner.ops), types=tuple(inliner.types), outputs=outputs)


class _Inliner:
    def __init__(self, program: Program, with_first_turns: bool) -> None:
        self.with_first_turns, self.types = with_first_turns, [*program.types]
        self.ops: list[Op] = []
        self.moving, self.dtype = set[Any](program.params), program.types[program.params[0]][1]

    def copy(self, program: Program, names: dict[Any, Any]) -> tuple[Any, ...]:
        """Its outputs, once its operations are added with these `names` for its variables."""
        for op in program.ops:
            args = tuple(names.get(v, v) for v in op.args)
            found = None if self.moving.isdisjoint(args) else self._opened(op, program, args)
            if found is None:
                found = self._added(op, args, [program.types[v] for v in op.outs])
            names.update(zip(op.outs, found, strict=True))
        return tuple(names.get(v, v) for v in program.outputs)

    def _added(self, op: Op, args: Sequence[Any], types: Sequence[Any]) -> tuple[int, ...]:
        outs = tuple(range(len(self.types), len(self.types) + len(types)))
        self.types += types
        self.ops.append(op._replace(args=tuple(args), outs=outs))
        self.moving.update(() if self.moving.isdisjoint(args) else outs)
        return outs

    def _opaque(self, name: str, function: Any, args: Sequence[Any], like: Any) -> int:
        primitive: Any = _Function(name, function)
        return self._added(Op(primitive, {}, (), ()), args, [like])[0]

    def _like(self, operand: Any) -> Any:
        kind = ((), operand.dtype) if isinstance(operand, Literal) else self.types[operand]
        return jax.ShapeDtypeStruct(*kind)

    def _called(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, ...]:
        closed = jax.make_jaxpr(function)(*map(self._like, args))
        inner, (floats, *arrays) = lift(closed, len(args), self.dtype, may_roll=False)
        names = dict(zip(inner.params, args, strict=True))
        for variable, value in zip(inner.floats + inner.inputs, [*floats, *arrays], strict=True):
            like = inner.types[variable]
            names[variable] = self._opaque("constant", partial(jnp.asarray, value), (), like)
        return self.copy(inner, names)

    def _opened(self, op: Op, program: Program, args: tuple[Any, ...]) -> Sequence[Any] | None:
        name, params, inner = op.primitive.name, op.params, [*jaxprs_in_params(op.params)]
        if not inner:
            return None
        home = inner[-1].debug_info.func_filename or ""
        if name in ("scan", "while"):
            # A library's search of a table is accounted for by the index that it finds.
            if is_library(home) and all(program.types[v][1].kind in "iu" for v in op.outs):
                return None
            if name == "scan":
                return self._scan(op, program, args) if params["length"] else None
            # A library's own loop sums a series or iterates, as for a special function.
            if self.with_first_turns and not is_library(home):
                self._called(jaxpr_as_fun(params["body_jaxpr"]), args[params["cond_nconsts"] :])
            return None
        if name == "cond":
            return self._called(partial(_every_branch, params["branches"]), args)
        if home.startswith(_OURS):
            # The pieces of a special function meet smoothly.
            return None
        if name == "custom_vjp_call":
            return self._called(jaxpr_as_fun(params["call_jaxpr"]), args)
        call = called_by(SimpleNamespace(primitive=op.primitive, params=params, invars=args))
        return call and self._called(jaxpr_as_fun(call[0]), [args[i] for i in call[1]])

    def _scan(self, op: Op, program: Program, args: tuple[Any, ...]) -> Sequence[Any]:
        params, length = op.params, op.params["length"]
        invars, outvars = (
            [SimpleNamespace(aval=SimpleNamespace(shape=program.shape(v))) for v in group]
            for group in (op.args, op.outs)
        )
        eqn = SimpleNamespace(params=params, invars=invars, outvars=outvars)
        consts, carry, scanned = scan_operands(eqn, range(len(args)))
        body = lift(params["jaxpr"], len(args), self.dtype, may_roll=False)[0]
        turn, likes = jaxpr_as_fun(params["jaxpr"]), [*map(self._like, args)]

        def sources(place: int) -> list[int]:
            """The operands that a carry is made from. A counter is not made from the time."""
            found, known = {place}, set[int]()
            while found != known:
                known = set(found)
                read = before(body, [body.outputs[i - len(consts)] for i in known if i in carry])
                found |= {i for i, variable in enumerate(body.params) if variable in read}
            return sorted(found)

        def before_each(place: int, read: list[int], *values: Array) -> Array:
            given = dict(zip(read, values, strict=True))
            fixed, first, rows = (
                [given[i] if i in given else jnp.zeros_like(likes[i]) for i in group]
                for group in (consts, carry, scanned)
            )

            def step(last: Any, row: Any) -> tuple[Any, Array]:
                pairs = zip(carry, turn(*fixed, *last, *row), last, strict=False)
                return [new if i in given else old for i, new, old in pairs], last[place - carry[0]]

            return lax.scan(step, first, rows, length, params["reverse"])[1]

        def side_by_side(*values: Array) -> list[Array]:
            axes = (*[None] * len(consts), *[0] * (len(args) - len(consts)))
            found = jax.vmap(turn, axes, axis_size=length)(*values)
            last = 0 if params["reverse"] else length - 1
            return [each[last] for each in found[: len(carry)]] + found[len(carry) :]

        operands = [*args]
        for place in carry:
            read, like = sources(place), ((length, *likes[place].shape), likes[place].dtype)
            function = partial(before_each, place, read)
            operands[place] = self._opaque(CARRIED, function, [args[i] for i in read], like)
        return self._called(side_by_side, operands)


def _every_branch(branches: Any, which: Array, *args: Array) -> list[Array]:
    sides = zip(*(jaxpr_as_fun(branch)(*args) for branch in branches), strict=True)
    return [lax.select_n(which, *each) for each in sides]
