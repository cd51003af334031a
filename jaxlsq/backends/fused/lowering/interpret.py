"""Runs a jaxpr over `Lazy` arrays of nodes. Models and the solver both go through this."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxlsq.backends.fused.ir.graph import BOOL, I32, Graph, Node, select
from jaxlsq.backends.fused.lowering import cuts, moves, scalars
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Shape,
    UnsupportedError,
    flat_index,
    indices,
    plain,
)
from jaxlsq.backends.fused.math.complexes import choose
from jaxlsq.tracing.program import CALLS, scan_operands

_OTHERS = ("select_n", "iota", "dot_general", "scan", "cond", "argmax", "argmin")
PRIMITIVES = scalars.ELEMENTWISE.union(moves.REARRANGEMENTS, moves.REDUCTIONS, CALLS, _OTHERS)
"""Those that a model may use."""


class Interpreter:
    """A primitive `name` is run by the method `_name` if there is one, and else from a table."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.before_cuts: set[int] = set()
        """The ids of the equations whose complex operands keep their zeros."""

    def is_eager(self, shape: tuple[int, ...]) -> bool:
        """Whether entries are made at once, which keeps the recursion shallow."""
        return math.prod(shape) == 1

    def fixed(self, value: Any, dtype: np.dtype) -> Lazy:
        """An array whose values are part of the jaxpr."""
        array = np.asarray(value)
        if not array.ndim:
            return Lazy.of((), [scalars.constant(self.graph, array.item(), dtype)])

        def at(index: Any) -> Any:
            entry = array.item(plain(flat_index(index, array.shape)))
            return scalars.constant(self.graph, entry, dtype)

        return Lazy(array.shape, at)

    def position(self, index: Any, dtype: np.dtype) -> Any:
        """An index as a value."""
        return scalars.constant(self.graph, plain(index), dtype)

    def run(self, closed: Any, args: Sequence[Lazy]) -> list[Lazy]:
        jaxpr = closed.jaxpr
        pairs = zip(jaxpr.constvars, closed.consts, strict=True)
        return self.run_open(jaxpr, [self.fixed(c, var.aval.dtype) for var, c in pairs], args)

    def run_open(self, jaxpr: Any, consts: Sequence[Lazy], args: Sequence[Lazy]) -> list[Lazy]:
        scope = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

        def read(atom: Any) -> Lazy:
            is_fixed: Any = type(atom) is Literal
            return self.fixed(atom.val, atom.aval.dtype) if is_fixed else scope[atom]

        for eqn in jaxpr.eqns:
            scope.update(zip(eqn.outvars, self._apply(eqn, [*map(read, eqn.invars)]), strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, args: list[Lazy]) -> list[Lazy]:
        name, params = eqn.primitive.name, eqn.params
        shapes = [var.aval.shape for var in eqn.outvars]
        if hasattr(self, f"_{name}"):
            return getattr(self, f"_{name}")(eqn, *args)
        if name in scalars.ELEMENTWISE:
            function = scalars.rule(name, eqn.invars[0].aval.dtype, params)
            if name == "pow":
                args[1] = self._converted(args[1], eqn.invars[0].aval.dtype)
            if id(eqn) in self.before_cuts and all(map(cuts.is_complex, eqn.invars)):
                args = [*map(cuts.with_signed_zeros, args)]
            entries = [_broadcast(arg, shapes[0]) for arg in args]
            return [self._computed(shapes[0], lambda i: function(*[at(i) for at in entries]))]
        if name in moves.REARRANGEMENTS:
            found = moves.REARRANGEMENTS[name](shapes, *args, **params)
            return list(map(Lazy, shapes, found if isinstance(found, list) else [found]))
        if name in moves.REDUCTIONS:
            fold = partial(
                self.fold, scalars.rule(moves.REDUCTIONS[name], eqn.invars[0].aval.dtype, {})
            )
            at = moves.reduction(name, args[0], params["axes"], fold)
            return [self.reduced(eqn, at)]
        if name in CALLS:
            return self.run(params[CALLS[name]], args)
        raise UnsupportedError("a kernel has no form of it", name)

    def fold(self, combine: Any, name: str, index: Any, extent: Shape, term: moves.Entry) -> Any:
        moves.check_unrolled(math.prod(extent), name)
        return reduce(combine, map(term, indices(extent)))

    def reduced(self, eqn: Any, at: Callable[[Any], Any]) -> Lazy:
        return self._computed(eqn.outvars[0].aval.shape, at)

    def _computed(self, shape: tuple[int, ...], at: Callable[[Any], Any]) -> Lazy:
        return Lazy(shape, at).settled() if self.is_eager(shape) else Lazy.remembered(shape, at)

    def _converted(self, array: Lazy, dtype: np.dtype) -> Lazy:
        return Lazy(array.shape, lambda index: scalars.converted(array.at(index), dtype))

    def _choice(self, which: Lazy, cases: Sequence[Lazy], shape: tuple[int, ...]) -> Lazy:
        """A case that a constant rules out is never made."""
        which_at, *entries = (_broadcast(array, shape) for array in (which, *cases))

        def at(index: Any) -> Any:
            number: Node = which_at(index)
            if number.is_constant():
                return entries[number.attr](index)
            found = entries[0](index)
            for i, entry in enumerate(entries[1:], 1):
                found = choose(number if number.type == BOOL else number >= i, entry(index), found)
            return found

        return self._computed(shape, at)

    def _select_n(self, eqn: Any, which: Lazy, *cases: Lazy) -> list[Lazy]:
        return [self._choice(which, cases, eqn.outvars[0].aval.shape)]

    def _cond(self, eqn: Any, which: Lazy, *args: Lazy) -> list[Lazy]:
        sides = zip(*(self.run(branch, args) for branch in eqn.params["branches"]), strict=True)
        return [self._choice(which, cases, cases[0].shape) for cases in sides]

    def _argmax(self, eqn: Any, array: Lazy) -> list[Lazy]:
        """The first of equals, as `select` and `piecewise` need; a NaN beats any number."""
        name, aval, dtype = eqn.primitive.name, eqn.outvars[0].aval, eqn.invars[0].aval.dtype
        if dtype.kind not in "bif":
            raise UnsupportedError(f"a kernel has no form of it for {dtype}", name)

        def first_best(_: str, index: Any, extent: Shape, term: moves.Entry) -> Node:
            moves.check_unrolled(extent[0], name)
            values = [term((i,)) for i in range(extent[0])]
            best, *others = (v.convert(I32) if v.type == BOOL else v for v in values)
            place = scalars.constant(self.graph, 0, aval.dtype)
            for i, value in enumerate(others, 1):
                wins = ~(value <= best if name == "argmax" else value >= best) & best.eq(best)
                best, place = select(wins, value, best), select(wins, i, place)
            return place

        return [self.reduced(eqn, moves.reduction(name, array, eqn.params["axes"], first_best))]

    _argmin = _argmax

    def _iota(self, eqn: Any) -> list[Lazy]:
        axis, aval = eqn.params["dimension"], eqn.outvars[0].aval
        return [Lazy(aval.shape, lambda index: self.position(index[axis], aval.dtype))]

    def _dot_general(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        aval = eqn.outvars[0].aval
        fold = partial(self.fold, scalars.rule("add", aval.dtype, {}))
        left, right = (
            array if var.aval.dtype == aval.dtype else self._converted(array, aval.dtype)
            for var, array in zip(eqn.invars, args, strict=True)
        )
        at = moves.dot_general(left, right, eqn.params["dimension_numbers"], fold)
        return [self._computed(aval.shape, at)]

    def _scan(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        if not 0 < length <= moves.MOST_UNROLLED:
            raise UnsupportedError(
                f"it has {length:,} steps, where a kernel takes {moves.MOST_UNROLLED}", "scan"
            )
        inner = (each.params["length"] for each in body.jaxpr.eqns if each.primitive.name == "scan")
        moves.check_unrolled(length * max(sum(inner), 1), "scan", moves.MOST_NESTED)
        consts, carry, scanned = scan_operands(eqn, args)
        rows = [[Lazy(a.shape[1:], at) for at in moves.unstack(None, a, axis=0)] for a in scanned]
        steps: list[Any] = [None] * length
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            found = self.run(body, [*consts, *carry, *(row[i] for row in rows)])
            carry, steps[i] = found[: len(carry)], found[len(carry) :]
        stacks = zip(*steps, strict=True)
        return [
            *carry,
            *(Lazy((length, *s[0].shape), moves.stack(None, *s, axis=0)) for s in stacks),
        ]


def _broadcast(array: Lazy, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """An elementwise primitive stretches scalars, and axes of one entry."""
    if array.shape == shape:
        return array.at
    if not array.shape:
        return lambda _: array.at(())
    sizes = array.shape
    return lambda index: array.at(
        tuple([0 if n == 1 else i for i, n in zip(index, sizes, strict=True)])
    )
