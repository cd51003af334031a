"""Variable projection: a ready model's best weights for given shapes, and steps in the shapes."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.models.curve import Curve, Values
from jaxlsq.portable import xp
from jaxlsq.problem.options import Options
from jaxlsq.solvers.algebra import Local, NormalEquations
from jaxlsq.solvers.factors import solve_positive
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.state import State
from jaxlsq.solvers.whole import Sizes

SETTLING = Options(max_steps=5)
"""Enough steps to rank places, not to converge."""
SETTLED = 0.3
"""In standard errors."""
RIDGE = 100
"""In units of rounding. It lets columns coincide, as those of parts not yet placed do."""
DIFFERENCE = 1e-7
"""NumPy's slopes are differences over this share of a shape's range."""


class Trial(NamedTuple):
    shape: Array
    """`(q,)`, NaN for a part that is not placed."""
    weights: Array
    residual: Array
    """Weighted."""
    sse: Array


def regress(columns: Array, targets: Array) -> Array:
    """The `(k, m)` weights of `(m, n)` columns for `(k, n)` targets."""
    return solved(columns @ columns.T, targets @ columns.T)


def solved(gram: Array, sides: Array) -> Array:
    """The normal equations `(m, m)`, scaled, for `(k, m)` right-hand sides."""
    norms = xp.sqrt(xp.diagonal(gram))
    norms = xp.where(norms > 0, norms, 1)
    ridge = xp.eye(len(norms)) * (RIDGE * xp.finfo(gram.dtype).eps)
    gram, sides = gram / norms / norms[:, None] + ridge, sides / norms
    if not is_staging():
        return np.linalg.solve(gram, sides.T).T / norms
    # Mapped over a batch of such small systems, this is faster than LAPACK.
    return jax.vmap(lambda side: solve_positive(gram, side, 0 * norms))(sides) / norms


class Projection:
    """The `parts` are those with shape parameters. y is the data over `size`."""

    def __init__(self, model: Any, curve: Curve, parts: list[Any], size: Array) -> None:
        self.curve, self.y = curve, curve.y * curve.weight
        self.names = [name for part in parts for name in part.shape_names]
        self.positive = np.array([name in model.natural_bounds for name in self.names], bool)
        sensible = xp.array([pair for part in parts for pair in part.limits(curve)]).reshape(-1, 2)
        asked = np.array([curve.range_of(name) for name in self.names], float).reshape(-1, 2)
        if curve.windows:
            asked = xp.array([curve.windows.get(name, curve.range_of(name)) for name in self.names])
        self.low, self.high = xp.clip(sensible, asked[:, :1], asked[:, 1:]).T
        self.places_by_term = [
            np.flatnonzero([name in term.param_names for name in self.names])
            for term in curve.terms
        ]
        """For each term, where its shape parameters stand."""
        self.blocks = [self._block(i, self.low) for i in range(len(curve.terms))]
        """Each term's columns. Those of a term that has no shape serve for good."""
        self._shapes = [b""] * len(curve.terms)
        pairs = zip(curve.terms, self.blocks, strict=True)
        held = [weight for term, block in pairs for weight in term._held(curve, len(block))]
        self.is_free, self.held = np.isnan(held)[:, None], np.nan_to_num(held) / size
        self.ends = np.cumsum([0, *map(len, self.blocks)])

    def named(self, shape: Array) -> Values:
        return dict(zip(self.names, shape, strict=True))

    def _block(self, term: int, shape: Array) -> Array:
        named = {self.names[i]: shape[i] for i in self.places_by_term[term]}
        columns = xp.stack(self.curve.terms[term]._columns(self.curve, named))
        return xp.where(self.curve.used, columns, 0) * self.curve.weight

    def columns(self, shape: Array) -> Array:
        """`(m, n)`, weighted. NumPy makes again only those whose shape has changed."""
        if is_staging():
            pairs = enumerate(zip(self.places_by_term, self.blocks, strict=True))
            return xp.concatenate([self._block(i, shape) if len(o) else b for i, (o, b) in pairs])
        for i, places in enumerate(self.places_by_term):
            if (key := shape[places].tobytes()) != self._shapes[i]:
                self.blocks[i], self._shapes[i] = self._block(i, shape), key
        return np.concatenate(self.blocks)

    def solve(self, shape: Array) -> Trial:
        columns = self.columns(shape)
        rest = self.y - self.held @ columns
        weights = self.held + regress(columns * self.is_free, rest[None])[0]
        residual = self.y - weights @ columns
        sse = residual @ residual
        return Trial(shape, weights, residual, xp.where(sse < np.inf, sse, np.inf))

    def slopes(self, shape: Array, weights: Array) -> Array:
        """`(q, n)`: those of the weighted model by each shape parameter."""
        found: dict[Any, Array] = {}
        for term, places in enumerate(self.places_by_term):

            def values(shape: Array, term: int = term) -> Array:
                return weights[self.ends[term] : self.ends[term + 1]] @ self._block(term, shape)

            here = None if is_staging() or not len(places) else values(shape)
            for i in places:
                unit = np.eye(len(shape), dtype=shape.dtype)[i]
                if here is None:
                    found[i] = jax.jvp(values, (shape,), (unit,))[1]
                else:
                    step = DIFFERENCE * (
                        shape[i] if self.positive[i] else self.high[i] - self.low[i]
                    )
                    found[i] = (values(shape + step * unit) - here) / step
        slopes = xp.stack([found[i] for i in range(len(shape))])
        return xp.where(xp.isfinite(slopes), slopes, 0)

    def settle(self, shape: Array, high: Array) -> Trial:
        """A few steps of Levenberg-Marquardt in the shapes that are placed."""
        problem = _Shapes(self, shape, high)
        minimiser = Minimiser(problem, problem, SETTLED)  # type: ignore[arg-type]
        return self.solve(problem.shape_at(minimiser.run(State.first(problem.start))[0].params))


class _Shapes(NormalEquations):
    """The objective and the algebra of the shapes alone. A positive one goes by its logarithm."""

    options = SETTLING

    def __init__(self, projection: Projection, shape: Array, high: Array) -> None:
        self.projection, self.shape = projection, shape
        self.moves = (projection.low < high) & (shape == shape)
        self.is_log = projection.positive & (projection.low > 0)
        self.start, self.lower, self.upper = (
            xp.where(self.moves, xp.where(self.is_log, xp.log(each), each), 0)
            for each in (shape, projection.low, high)
        )
        self.linear = np.zeros(len(shape), bool)
        count = xp.sum(projection.curve.used, dtype=shape.dtype)
        self.sizes = Sizes(xp.maximum(count, len(shape) + 1), xp.linalg.norm(projection.y))

    def shape_at(self, params: Array) -> Array:
        return xp.where(self.moves, xp.where(self.is_log, xp.exp(params), params), self.shape)

    def evaluate(self, objective: Any, params: Array) -> Local:
        """What the weights can make up for is taken out of the slopes (Kaufman, 1975)."""
        projection, shape = self.projection, self.shape_at(params)
        trial, columns = projection.solve(shape), projection.columns(shape) * projection.is_free
        factor = xp.where(self.moves, xp.where(self.is_log, shape, 1), 0)
        slopes = projection.slopes(shape, trial.weights) * factor[:, None]
        slopes -= regress(columns, slopes) @ columns
        matrix = slopes @ slopes.T
        return Local(trial.sse, -slopes @ trial.residual, xp.sqrt(xp.diagonal(matrix)), matrix)
