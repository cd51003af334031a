"""The residuals of one fit and their Jacobian, with weights, gaps, noise and priors applied."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, with_columns
from jaxlsq.noise.base import Points, Tally, Weighted
from jaxlsq.noise.blocks import Settings
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import NoiseValues, Row, SummedScores
from jaxlsq.portable import xp
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers import factors
from jaxlsq.solvers.differences import difference_columns
from jaxlsq.solvers.examples import by_examples, of_one_example
from jaxlsq.solvers.factors import SMALL, dot, scaled_triangle
from jaxlsq.solvers.whole import Moments, Weighing, Whole
from jaxlsq.tracing import analysis
from jaxlsq.tracing.composing import flat_real
from jaxlsq.tracing.guarded import product

RIGID_POWER = 0.2
"""For a derivative, a wall that a value rests on is narrower by eps to this."""


class Objective(Whole):
    """One curve of n points, with p parameters.

    The solver reaches the points only through `total`, `gram`, `triangle` and `ranked`.
    Each takes a function of some of the points, which are an `Objective` too. Here those are all
    of them. A back end overrides these to go through the points in its own way.
    """

    is_wide = False
    """Whether its matrices are LAPACK's to factorise. A kernel has its own loops at any size."""

    def __init__(self, structure: Structure, data: Data) -> None:
        self.is_wide = structure.size > SMALL
        self.structure, self.options, self.linear = structure, structure.options, structure.linear
        self.mode = analysis.derivative_mode(structure.program)
        self.is_smooth = analysis.is_smooth(structure.program)
        self.is_integrated = analysis.integrates(structure.program)
        self._take(structure.widened(data))

    def _take(self, data: Data) -> None:
        self.data, self.lower, self.upper = data, data.lower, data.upper
        self.blocks = self.options.blocks
        self.weighing = Weighing(self.blocks.settings(data.settings))

    def over(self, structure: Structure, data: Data) -> "Objective":
        """Other points, which are weighed as these are."""
        found = Objective(structure, data).weighed(self.purpose, **self.weighing._asdict())
        return found.in_coordinates() if self.is_stepped else found

    # One curve is its own whole.

    def each(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        return function(self, *arrays, **static)

    def summed(self, found: Any) -> Any:
        return found

    def split(self, flat: Array) -> Array:
        return flat

    def join(self, each: Array, how: Any = "sum") -> Array:
        return each

    def meat(self, roots: Array) -> Array:
        return roots

    def inverse_factor(self, excess: Array) -> Array:
        identity = xp.eye(len(excess), dtype=excess.dtype)
        if self.is_wide:
            return factors.solve_lower(factors.cholesky(identity - excess), identity).T
        return factors.inverse_factor(identity - excess)

    # Reductions over the points.

    def total(self, sums: Callable[["Objective"], Any]) -> Any:
        """The sum over the points of a pytree of arrays."""
        return sums(self)

    def gram(self, rows: Callable[["Objective"], tuple[Array, Any]]) -> tuple[Array, Any]:
        """For k columns `(k, n)` and sums over the points: their inner products, and totals."""

        def products(part: Objective) -> tuple[Array, Any]:
            columns, sums = rows(part)
            return columns @ columns.T, sums

        return self.total(products)

    def triangle(self, rows: Callable[["Objective"], tuple[Array, Any]]) -> tuple[Array, Any]:
        """Likewise the columns of R in their QR factorisation, and totals."""
        columns, sums = rows(self)
        return scaled_triangle(columns), sums

    def ranked(self, sizes: Callable[["Objective"], Array], ranks: Array, near: Array) -> Array:
        """The entries at two equal or consecutive `ranks` among sizes that are not negative."""
        return xp.sort(sizes(self))[ranks.astype(int)]

    # The model.

    def _model(self, leaves: Sequence[Array]) -> Array:
        return flat_real(self.structure.program(leaves, self.data.inputs), self.data.y.dtype)

    def predict(self, params: Array) -> Array:
        """`(n,)`: the model's values, flat and real."""
        return self._model(self.structure.program.leaves(params))

    def linearize(self, params: Array) -> tuple[Array, Array]:
        """The model's values, and the columns `(p, n)` of their Jacobian, by autodiff."""
        if len(params) > SMALL and of_one_example(self.structure.program):
            return by_examples(self.structure.program, params, self.data.inputs)
        if self.mode == "reverse":
            values, pull = jax.vjp(self.predict, params)
            return values, jax.vmap(pull, out_axes=1)(jnp.eye(len(values), dtype=values.dtype))[0]
        if len(params) > SMALL or not analysis.is_plain(self.structure.program):
            return with_columns(self.predict, params)
        # One leaf at a time, so that each column is only the arithmetic that depends on it.
        leaves, columns = self.structure.program.leaves(params), []
        for i, leaf in enumerate(leaves):

            def along(leaf: Array, i: int = i) -> Array:
                return self._model([*leaves[:i], leaf, *leaves[i + 1 :]])

            for unit in np.eye(leaf.size, dtype=leaf.dtype):
                columns.append(jax.jvp(along, (leaf,), (unit.reshape(leaf.shape),))[1])
        return self._model(leaves), jnp.stack(columns)

    def curvature(self, params: Array, weights: Array) -> Array:
        """`(p, p)`: the second derivatives of the model's values, summed with these weights."""
        return jax.hessian(lambda params: product(self.predict(params), weights).sum())(params)

    def differentiate(
        self, params: Array, *, differences: bool = False, checked: bool = True
    ) -> tuple[Array, Array, Array]:
        """The model's values, its weighted columns `(p, n)`, and their relative error.

        With `differences`, entries that are not finite are found again by those. Unless `checked`,
        a smooth model's are not even looked at, which spares a batch's first stage the test.
        """

        def differenced(values: Array) -> tuple[Array, Array]:
            def weighted(params: Array) -> Array:
                return self.whiten(self.predict(params))

            return difference_columns(weighted, params, self.whiten(values), self.lower, self.upper)

        if self.mode == "differences":
            values = self.predict(params)
            return values, *differenced(values)
        values, columns = self.linearize(params)
        columns, exact = self.whiten(columns), jnp.zeros((), params.dtype)
        if self.is_smooth:
            # Its value is finite but its slope is not only where a factor near overflow meets one
            # that has underflowed. The product is zero there, and so is its slope.
            return (
                values,
                jnp.where(jnp.isfinite(columns), columns, 0) if checked else columns,
                exact,
            )
        # A parameter between equal bounds does not move, whatever its derivative.
        held = (self.lower >= self.upper)[:, None] & ~jnp.isfinite(columns)
        columns = jnp.where(held, 0, columns)
        if not differences:
            return values, columns, exact
        broken = ~jnp.isfinite(columns).all() & jnp.isfinite(self.whiten(values)).all()

        def by_differences(_: tuple[Array, Array]) -> tuple[Array, Array]:
            found = differenced(values)[0]
            return jnp.array(False), jnp.where(jnp.isfinite(columns), columns, found)

        # A loop of no or one turn, because under vmap a cond would always run both branches.
        return values, lax.while_loop(lambda c: c[0], by_differences, (broken, columns))[1], exact

    # The points.

    def whiten(self, values: Array) -> Array:
        return self.data.points(values).weighted(values)

    def points_at(self, params: Array) -> Points:
        return self.points_with(params, self.predict(params))

    def points_with(self, params: Array, values: Array, *, has_slopes: bool = False) -> Points:
        """With their links. A kernel needs the `params` for those, and shares work with slopes."""
        return self.data.points(values)

    def earlier_columns(self, params: Array, columns: Array) -> Array:
        """The weighted `columns` at the point before each."""
        return self.data.earlier(columns)

    def own_values(self, params: Array) -> NoiseValues:
        return self.blocks.own_values(params, self.data.prior, is_stepped=self.is_stepped)

    def settings_at(self, params: Array) -> Settings:
        """With the parameters of the noises."""
        if not self.blocks.parameters:
            return self.settings
        return self.settings._replace(own=self.own_values(params).values)

    def weigh(self, params: Array, values: Array, columns: Array | None = None) -> Weighted:
        """Apply the noise to the model's `values`. A `floor` needs their weighted `columns`."""
        floor: Any = self.weighing.floor
        if floor is not None and floor.cov_root.ndim > 1 and columns is None:
            floor = None
        elif floor is not None and floor.cov_root.ndim > 1:
            squares = jnp.sum((floor.cov_root.T @ columns) ** 2, axis=0)
            errors = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
            floor = errors, floor.least
        found = self.blocks.weigh(
            self.data.block,
            self.points_with(params, values, has_slopes=columns is not None),
            self.settings_at(params),
            floor=floor,
            is_slow=self.weighing.is_slow,
            for_errors=self.purpose == "errors",
        )
        if (draws := self.weighing.draws) is None:
            return found
        return found.scaled(jnp.sqrt(draws[: len(values)]))

    def rows(self, params: Array, columns: Array, weighted: Weighted) -> Array:
        """`(p, n)`: the model's weighted `columns`, reweighted, and with the noise's own slopes."""
        found = columns * weighted.factor
        if weighted.lags:
            found += self.earlier_columns(params, columns) * sum(weighted.lags)
        return self.own_values(params).added(found, weighted.cross) if weighted.own else found

    def further_rows(self, params: Array, columns: Array, weighted: Weighted) -> list[Array]:
        """Likewise any other rows that the points have, with the residual last `(p + 1, n)`."""

        def of(row: Row) -> Array:
            found = columns * row.factor + self.earlier_columns(params, columns) * row.lag
            return jnp.vstack([self.own_values(params).added(found, row.cross), row.residual])

        return [*map(of, weighted.further)]

    def system(
        self, params: Array, **how: bool
    ) -> tuple[Array, Array, Array, tuple[SummedScores, ...]]:
        """Those rows with the residual last `(p + 1, n)`, the cost, their error, and the rest."""
        values, columns, error = self.differentiate(params, **how)
        weighted = self.weigh(params, values, columns)
        further = self.further_rows(params, columns, weighted)
        columns = jnp.concatenate([self.rows(params, columns, weighted), weighted.residual[None]])
        columns = jnp.concatenate([columns, *further], axis=1) if further else columns
        rests = tuple(own.summed(weighted.residual) for own in weighted.own)
        return columns, weighted.terms.sum(), error, rests

    def basis(self, params: Array, fitted: Array, cov_root: Array) -> tuple[Array, Weighted]:
        """Those rows `(p, n)` in the basis of a covariance's factor, and how they were weighed."""
        values, columns, _ = self.differentiate(params)
        weighted = self.weigh(params, values, columns)
        return in_basis(self.rows(params, columns, weighted), fitted, cov_root), weighted

    def own_columns(self, params: Array, entries: Sequence[Array]) -> Array:
        """`(p, m)`, from `entries` `(m,)` for each of the noises' parameters."""
        blank = jnp.zeros((len(params), len(entries[0])), params.dtype)
        return self.own_values(params).added(blank, entries)

    # The priors.

    def prior_residuals(self, params: Array) -> Array:
        """Those of the priors and the walls. A bound is no knowledge, so only a step has walls."""
        priors, flat, (force, width) = self.blocks.priors, self.data.prior, self.settings[-2:]
        params = self.from_coordinates(params)
        parts = [priors.residuals(flat, params)] if priors.count else []
        if priors.walls and self.purpose in ("errors", "levels"):
            parts.append(jnp.zeros(priors.walls, params.dtype))
        elif priors.walls and self.purpose == "derivative":
            arrays, width = (
                priors.unpacked(flat),
                width * float(jnp.finfo(params.dtype).eps) ** RIGID_POWER,
            )
            limit = jnp.where(force > 0, arrays.high, jnp.where(force < 0, arrays.low, 0))
            gap = priors.tied_values(flat, params)[priors.tied :] - limit
            parts.append(
                jnp.where(force != 0, (gap - lax.stop_gradient(gap)) / width, 0) + force * width
            )
        elif priors.walls:
            parts.append(priors.overshoot(flat, params, force * width**2) / width)
        found, weighing = jnp.concatenate(parts), self.weighing
        if weighing.curves is not None and any(priors.is_shared):
            found *= priors.shares(weighing.curves)
        return found if weighing.prior_share is None else found * jnp.sqrt(weighing.prior_share)

    def prior_columns(self, params: Array) -> Array:
        """`(p + 1, k)`: as `system` has for the points."""
        residuals, columns = with_columns(self.prior_residuals, params)
        return jnp.concatenate([columns, residuals[None]])

    def prior_basis(self, params: Array, fitted: Array, cov_root: Array) -> Array:
        return in_basis(self.prior_columns(params)[:-1], fitted, cov_root)

    def penalty(self, params: Array) -> Array:
        if not self.blocks.priors:
            return jnp.zeros((), params.dtype)
        return jnp.sum(self.prior_residuals(params) ** 2)

    # Points and priors together.

    def _further(
        self, params: Array, rests: tuple[SummedScores, ...]
    ) -> tuple[Array | None, Array]:
        """The columns `(p + 1, k)` of the rows that are of no one point; and the priors' cost."""
        parts, cost = [self.own_values(params).rows(rests, len(params))] if rests else [], 0.0
        if self.blocks.priors:
            parts.append(columns := self.prior_columns(params))
            cost = dot(columns[-1], columns[-1])
        return xp.concatenate(parts, axis=1) if parts else None, cost

    def normal_equations(
        self, params: Array, chosen: Any = None, **how: bool
    ) -> tuple[Array, Array]:
        """The inner products of the `system`'s columns, or of those `chosen`; and the cost."""

        def rows(part: Objective) -> tuple[Array, Any]:
            columns, cost, _, rests = part.system(params, **how)
            return _picked(columns, chosen), (cost, rests)

        gram, (cost, rests) = self.gram(rows)
        columns, penalty = self._further(params, rests)
        if columns is None:
            return gram, cost
        columns = _picked(columns, chosen)
        more = columns @ columns.T if self.is_wide else dot(columns[:, None], columns)
        return gram + more, cost + penalty

    def factorized(
        self, params: Array, order: Any = None, differences: bool = False
    ) -> tuple[Array, Array, Array]:
        """The triangle of the `system`'s columns in this `order`, the cost, and their error."""

        def rows(part: Objective) -> tuple[Array, Any]:
            columns, *sums = part.system(params, differences=differences)
            return _picked(columns, order), tuple(sums)

        r, (cost, error, rests) = self.triangle(rows)
        columns, penalty = self._further(params, rests)
        if columns is None:
            return r, cost, error
        return scaled_triangle(xp.hstack([r, _picked(columns, order)])), cost + penalty, error

    def own_cost(self, params: Array) -> Array:
        cost = self.total(lambda part: part.weigh(params, part.predict(params)).terms.sum())
        return cost + self.penalty(params) if self.blocks.priors else cost

    def own_gradient(self, params: Array) -> tuple[Array, Array]:
        def whitened(params: Array) -> tuple[Array, Array]:
            values = self.predict(params)
            return self.whiten(values), values

        if analysis.allows(self.structure.program, "reverse"):
            _, pull, values = jax.vjp(whitened, params, has_aux=True)
            gradient = pull(self.data.score(weighted := self.weigh(params, values)))[0]
        else:
            values, columns, _ = self.differentiate(params)
            gradient = columns @ self.data.score(weighted := self.weigh(params, values))
        if scores := [each.sum(keepdims=True) for own in weighted.own for each in own.score]:
            gradient += self.own_columns(params, scores)[:, 0]
        if not self.blocks.priors:
            return weighted.terms.sum(), gradient
        residuals, pull = jax.vjp(self.prior_residuals, params)
        return weighted.terms.sum() + residuals @ residuals, gradient + pull(residuals)[0]

    def slope(self, params: Array) -> tuple[Array, Array, Array]:
        """As a kernel can: half the gradient, each block's cost `(K,)`, and that of the priors."""

        def sums(part: Objective) -> tuple[Array, Array, list[Array]]:
            values, columns, _ = part.differentiate(params, checked=False)
            weighted = part.weigh(params, values, columns if self.blocks.is_serial else None)
            own = [each.sum(keepdims=True) for own in weighted.own for each in own.score]
            terms = part.blocks.summed(part.data.block, weighted.terms)
            (here, before), found = weighted.scores, 0.0
            if weighted.lags:
                found = dot(part.earlier_columns(params, columns), before)
            return found + dot(columns, here), terms, own

        gradient, terms, own = self.total(sums)
        gradient += self.own_columns(params, own)[:, 0] if own else 0
        if not self.blocks.priors:
            return gradient, terms, 0.0
        columns = self.prior_columns(params)
        return gradient + dot(columns[:-1], columns[-1]), terms, dot(columns[-1], columns[-1])

    def own_tally(self, params: Array) -> Tally:
        blocks, settings = self.blocks, self.settings_at(params)
        return self.total(lambda p: blocks.tally(p.data.block, p.points_at(params), settings))

    def tally(self, params: Array, cost: Array | None = None) -> Tally:
        is_normal = isinstance(self.blocks.noises[0], Normal) and not self.blocks.priors
        if cost is not None and len(self.blocks) == 1 and is_normal:
            # Its likelihood need not be worked out again.
            noise: Any = self.blocks.given(self.settings)[0]
            dtype = cost.dtype

            def sums(part: Objective) -> tuple[Array, Array]:
                points = part.data.points(part.predict(params))
                return noise.squares(points).sum(), noise.is_censored(points).sum(dtype=dtype)

            sse, censored = self.total(sums)
            blank = Tally._make([xp.zeros(1, dtype)] * len(Tally._fields))
            return blank._replace(sse=sse[None], cost=cost[None], censored=censored[None])
        if cost is None or len(self.blocks) > 1 or not self.blocks.is_least_squares:
            return self.own_tally(params)
        if self.blocks.priors:
            cost = xp.maximum(cost - self.penalty(params), 0) * self.blocks.unit(self.settings)
        return Tally(*[cost[None]] * 3, *[xp.zeros(1, cost.dtype)] * 7)

    @cached_property
    def moments(self) -> Moments:  # type: ignore[override]
        """Found once, so they must first be asked for outside any loop."""

        def sums(part: Objective) -> Moments:
            points, number = part.data.points(part.data.y), part.data.block
            sizes = self.blocks.each(number, points, lambda noise, points: noise.size(points))
            weights = points.weighted(points.weight)
            terms = points.used.astype(sizes.dtype), sizes**2, sizes, weights
            values = points.weighted(points.y) * points.weight
            return Moments._make(self.blocks.summed(number, each) for each in (*terms, values))

        return self.total(sums)

    def _sizes(self, params: Array | None, block: int) -> Array:
        mean = None if params is None else self.predict(params)
        return self.data.sizes_in(self.blocks, block, mean)

    def ranked_sizes(self, params: Array | None, block: int, ranks: Array, near: Array) -> Array:
        return self.ranked(lambda part: part._sizes(params, block), ranks, near)

    def count_sizes(self, params: Array | None, block: int, sizes: Array) -> Array:
        return self.total(
            lambda part: xp.sum(part._sizes(params, block) == sizes[:, None], 1, sizes.dtype)
        )

    def linear_step(self, params: Array) -> tuple[Array, Array]:
        return self.step_in(tuple(np.flatnonzero(self.linear)), params)

    def step_in(self, places: tuple[int, ...], params: Array) -> tuple[Array, Array]:
        """The Gauss-Newton step in these parameters alone, and the cost before it."""
        gram, cost = self.normal_equations(params, (*places, len(params)))
        matrix, gradient = gram[:-1, :-1], gram[-1, :-1]
        value, lower, upper = (_picked(each, places) for each in (params, self.lower, self.upper))
        held = (value <= lower) & (gradient >= 0) | (value >= upper) & (gradient <= 0)
        squares = jnp.stack([matrix[i, i] for i in range(len(places))])
        step = factors.solve_positive(matrix, -gradient, factors.pivot_floor(squares, ~held))
        return dot(np.eye(len(params), dtype=params.dtype)[:, places], step), cost


def in_basis(columns: Array, fitted: Array, cov_root: Array) -> Array:
    """Columns `(p, m)` in the basis of a covariance's factor, which is of the `fitted` ones."""
    return cov_root.T @ jnp.where(fitted[:, None] != 0, columns, 0)


def _picked(array: Array, places: Any) -> Array:
    if places is None:
        return array
    return (
        xp.stack([array[int(i)] for i in places])
        if len(places) <= SMALL + 1
        else array[np.array(places)]
    )
