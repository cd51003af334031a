"""The solver's `Objective` as a kernel sees it, with one point at a time and an opaque model.

So the solver's jaxpr does not depend on the model or on the number of points, and models of one
size share its trace.
"""

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.base import Points
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.solve import solve
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import State
from jaxlsq.tracing.guarded import product

CACHED_TRACES = 64


def _primitive(name: str) -> Primitive:
    """One that is only ever interpreted, and is told the shapes of its results."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results, **__: list(results))
    return primitive


_PRIMITIVES = {
    name: _primitive(name) for name in ("model", "total", "gram", "triangle", "ranked", "record")
}


class SolverSpec(NamedTuple):
    """All that the solver's jaxpr knows of a problem."""

    options: Options
    dtype: np.dtype
    linear: tuple[bool, ...]
    rows: int
    is_smooth: bool
    is_weighted: bool
    is_integrated: bool = False


class PointObjective(Objective):
    mode = "forward"
    before: "PointObjective | None" = None
    gap: Array = None
    is_earlier = False
    """Whether it is the `before` of the point that the loop is at."""

    def __init__(
        self, solver: SolverSpec, lower: Array, upper: Array, settings: Array, prior: Array = None
    ) -> None:
        self.solver, self.options, self.is_smooth = solver, solver.options, solver.is_smooth
        self.linear, self.is_integrated = np.array(solver.linear), solver.is_integrated
        self._take(Data(None, None, lower, upper, settings, (), None, prior))

    def _aval(self, *shape: int) -> Any:
        return jax.core.ShapedArray(shape, self.solver.dtype)

    def at_point(self, y: Array, weight: Array, block: Array, *link: Array) -> "PointObjective":
        """A `link` is the y and the weight of the point before, and the gap."""
        point, weight = copy.copy(self), weight if self.solver.is_weighted else 1.0
        point.data = self.data._replace(
            y=y, weight=weight, block=block if len(self.blocks) > 1 else None
        )
        if link:
            point.before, point.gap = self.at_point(*link[:2], block), link[2]
            point.before.is_earlier = True
        return point

    def points_with(self, params: Array, values: Array, *, has_slopes: bool = False) -> Points:
        if (before := self.before) is None:
            return self.data.points(values)
        earlier = before.linearize(params)[0] if has_slopes else before.predict(params)
        return self.data.points(values)._replace(link=(before.data.points(earlier), self.gap))

    def earlier_columns(self, params: Array, columns: Array) -> Array:
        assert self.before
        return self.before.differentiate(params)[1]

    def _model_at(self, params: Array, *results: Any) -> Any:
        # y ties the operation to its point.
        return _PRIMITIVES["model"].bind(
            params, self.data.y, results=results, is_earlier=self.is_earlier
        )

    def _reduced(self, name: str, function: Callable[[Objective], Any], *args: Array) -> Any:
        """A primitive that holds the jaxpr of a function of one point."""
        row = jax.ShapeDtypeStruct((self.solver.rows,), self.solver.dtype)
        trace = jax.make_jaxpr(lambda *point: function(self.at_point(*point)), return_shape=True)
        closed, like = trace(*[row] * (6 if self.blocks.is_serial else 3))
        results = list(closed.out_avals)
        if name != "total":
            results[0] = self._aval(2) if name == "ranked" else self._aval(*[len(like[0])] * 2)
        body = _Body(closed.jaxpr)
        found = _PRIMITIVES[name].bind(*args, *closed.consts, body=body, results=tuple(results))
        return jax.tree.unflatten(jax.tree.structure(like), found)

    def total(self, sums: Callable[[Objective], Any]) -> Any:
        return self._reduced("total", sums)

    def gram(self, rows: Callable[[Objective], tuple[Array, Any]]) -> tuple[Array, Any]:
        return self._reduced("gram", rows)

    def triangle(self, rows: Callable[[Objective], tuple[Array, Any]]) -> tuple[Array, Any]:
        return self._reduced("triangle", rows)

    def ranked(self, sizes: Callable[[Objective], Array], ranks: Array, near: Array) -> Array:
        return self._reduced("ranked", sizes, ranks, near)

    def blank_history(self, params: Array) -> Array:
        """Rows go straight to the output, so this only keeps their order."""
        return jnp.zeros_like(params[0])

    def recorded(self, history: Array, step: Array, row: Array) -> Array:
        return _PRIMITIVES["record"].bind(history, step, row, results=(self._aval(),))[0]

    def linearize(self, params: Array) -> tuple[Array, Array]:
        rows = self.solver.rows
        values, columns = self._model_at(params, self._aval(rows), self._aval(len(params), rows))
        return values, columns

    def curvature(self, params: Array, weights: Array) -> Array:
        size, rows = len(params), self.solver.rows
        results = [self._aval(*shape, rows) for shape in ((), (size,), (size * (size + 1) // 2,))]
        lower = self._model_at(params, *results)[2]
        sums, order = product(lower, weights).sum(axis=1), np.arange(size)
        high, low = np.maximum.outer(order, order), np.minimum.outer(order, order)
        return jnp.stack(
            [jnp.stack([sums[int(i)] for i in row]) for row in high * (high + 1) // 2 + low]
        )

    def predict(self, params: Array) -> Array:
        return self._model_at(params, self._aval(self.solver.rows))[0]


class _Body:
    """Keeps a jaxpr, whose constants are the primitive's operands, from JAX's own checks."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr


def _jaxpr(solver: SolverSpec, run: Callable[..., Any], length: int) -> Any:
    """That of `run(objective, vector)`, from `(vector, lower, upper, settings)` and any prior."""
    size, blocks = len(solver.linear), solver.options.blocks
    shapes = [(length,), (size,), (size,), (blocks.settings_length,)]
    shapes += [(blocks.priors.length,)] * bool(blocks.priors)
    trace = jax.make_jaxpr(lambda vector, *limits: run(PointObjective(solver, *limits), vector))
    with jax.enable_x64(solver.dtype == np.float64):
        return trace(*(jax.ShapeDtypeStruct(shape, solver.dtype) for shape in shapes))


class Reduction(NamedTuple):
    """`function(objective, *arrays)`, whose arrays have this structure and these shapes."""

    function: Callable[..., Any]
    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, function: Callable[..., Any], arrays: Any) -> "Reduction":
        """For a tuple of pytrees of arrays with an axis over the fits."""
        leaves, tree = jax.tree.flatten(arrays)
        return cls(function, tree, tuple(leaf.shape[1:] for leaf in leaves))

    @staticmethod
    def packed(arrays: Any, dtype: np.dtype) -> Array:
        """Those arrays as one row for each fit."""
        leaves = jax.tree.leaves(arrays)
        rows = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
        return namespace(*rows).concatenate(rows, axis=1, dtype=dtype)

    @staticmethod
    def unpacked(like: Any, rows: Array) -> Any:
        """Each fit's results, from its row and the shapes and types of what the function gives."""
        leaves, tree = jax.tree.flatten(like)
        ends = np.cumsum([leaf.size for leaf in leaves])
        parts = (
            rows[:, end - a.size : end].reshape(len(rows), *a.shape).astype(a.dtype, copy=False)
            for a, end in zip(leaves, ends, strict=True)
        )
        return jax.tree.unflatten(tree, parts)

    def flat(self, objective: Objective, row: Array) -> tuple[Array, Any]:
        """One fit's row of results from its row of arguments; and the results as they were."""
        ends = np.cumsum([*map(math.prod, self.shapes)])
        arrays = map(jnp.reshape, jnp.split(row, ends[:-1]), self.shapes)
        found = self.function(objective, *self.tree.unflatten(arrays))
        return jnp.hstack([a.astype(row.dtype).ravel() for a in jax.tree.leaves(found)]), found

    @lru_cache(maxsize=CACHED_TRACES)  # noqa: B019
    def traced(self, solver: SolverSpec) -> tuple[Any, Any]:
        """Its jaxpr, which takes and gives one vector; and the shapes of what it returns."""
        like = []

        def run(objective: Objective, vector: Array) -> Array:
            row, found = self.flat(objective, vector)
            like.append(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), found))
            return row

        return _jaxpr(solver, run, sum(map(math.prod, self.shapes))), like[0]


@lru_cache(maxsize=CACHED_TRACES)
def trace_task(solver: SolverSpec, task: Stage | Reduction) -> Any:
    """A stage takes a start or a state, and gives the fields of a `Solution` and the state."""
    if isinstance(task, Reduction):
        return task.traced(solver)[0]

    def run(objective: Objective, begin: Array) -> Any:
        state = State.first(begin) if task.first else State.unpacked(begin)
        solution, state = solve(objective, task, state)
        return solution, *[state.packed()] * (not task.last)

    size = len(solver.linear)
    return _jaxpr(solver, run, size if task.first else State.length(size))
