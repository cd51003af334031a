"""The linear algebra for very many parameters: products with J and Jᵀ, and conjugate gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.portable import flow, xp
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.solvers.algebra import Algebra, Covariance, Local
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.objective import Objective

PROBES = 8
"""Random products that estimate the columns' lengths, to about 25%: enough to scale by."""
MOST_TO_STEP, MOST_TO_SOLVE = 500, 20_000
"""Turns. A step need only go downhill, but an answer must be solved for."""
DAMPED_ACCURACY = 1e-3
UNDAMPED_ACCURACY = 1e-6
"""How far the gradient of the linear problem must fall. The undamped step decides convergence."""
TRACE_ACCURACY = 1e-5
"""That for a leverage, whose error is the square of this."""
SOLVED_POWER = 0.6
"""That for an answer is eps to this."""
NULL_POWER = 0.45
"""A share of a unit null vector under eps to this is rounding."""
LOST_POWER, NULL_REFINEMENTS = 0.4, 3
"""A normal probe has over eps to this in any null vector: in float32, all but once in 700 times.
What it has in directions that are only soft is gone after so many more solves."""


class _Descent(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    size: Array
    count: Array


def conjugate_gradients(
    matrix: Callable[[Array], Array],
    rhs: Array,
    accuracy: Array,
    most: Any,
    precondition: Callable[[Array], Array] = lambda residual: residual,
    noise: float = 0.0,
) -> tuple[Array, Array]:
    """Solve a positive definite system, and say whether that took under the `most` turns.

    The residual must fall by this `accuracy`, or its square to the `noise`, both as the
    preconditioner weighs it.
    """
    direction = precondition(rhs)
    enough = accuracy**2 * (first := xp.sum(rhs * direction)) + noise

    def iterate(cg: _Descent) -> _Descent:
        image = matrix(cg.direction)
        length = cg.size * safe_inverse(xp.sum(cg.direction * image))
        residual = cg.residual - length * image
        size = xp.sum(residual * (downhill := precondition(residual)))
        direction = downhill + size * safe_inverse(cg.size) * cg.direction
        return _Descent(cg.step + length * cg.direction, residual, direction, size, cg.count + 1)

    start = _Descent(xp.zeros_like(rhs), rhs, direction, first, xp.array(0))
    end = flow.while_loop(lambda cg: (cg.size > enough) & (cg.count < most), iterate, start)
    return end.step, (end.size <= enough) | ~rhs.any()


def solve_hessian(hessian: Callable[[Array], Array], rhs: Array, *precondition: Any) -> Array:
    """H⁻¹ rhs to nearly full precision or else NaN, as an operation that can be transposed."""
    accuracy = float(jnp.finfo(rhs.dtype).eps) ** SOLVED_POWER

    def solve(hessian: Callable[[Array], Array], rhs: Array) -> Array:
        found, is_solved = conjugate_gradients(hessian, rhs, accuracy, MOST_TO_SOLVE, *precondition)
        return jnp.where(is_solved, found, jnp.nan)

    return lax.custom_linear_solve(hessian, rhs, solve, symmetric=True)


class Products(NamedTuple):
    """v ↦ J v and u ↦ Jᵀ u, where J has the rows of the priors after those of the points."""

    times: Callable[[Array], Array]
    transpose: Callable[[Array], Array]

    @classmethod
    def of(cls, objective: Objective, params: Array) -> "Products":
        factor = objective.weigh(params, objective.predict(params)).factor

        def model(params: Array) -> Array:
            rows = objective.whiten(objective.predict(params)) * factor
            if not objective.blocks.priors:
                return rows
            return jnp.concatenate([rows, objective.prior_residuals(params)])

        values, pull = jax.vjp(model, params)
        if objective.mode == "forward":
            return cls(jax.linearize(model, params)[1], lambda u: pull(u)[0])
        # The transpose of the transpose, for a model that has only a reverse rule.
        push = jax.vjp(pull, values)[1]
        return cls(lambda v: push((v,))[0], lambda u: pull(u)[0])

    def normal(self, scale: Array) -> Callable[[Array], Array]:
        """v ↦ JᵀJ v, once the columns of J are multiplied by this `scale`."""
        return lambda direction: scale * self.transpose(self.times(scale * direction))


class Iterative(Algebra):
    """Holds only the point, and linearises the model there when it needs a product."""

    exact = has_factor = False

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def blank(self, params: Array) -> Local:
        zeros = jnp.zeros_like(params)
        return Local(zeros[0], zeros, zeros, params)

    def evaluate(self, objective: Objective, params: Array) -> Local:
        cost, gradient = objective.cost_and_gradient(params)
        transpose, rows = Products.of(objective, params).transpose, _rows(objective)

        def probe(i: Array, squares: Array) -> Array:
            noise = jax.random.normal(jax.random.key(i), (rows,), params.dtype)
            return squares + transpose(noise) ** 2

        squares = lax.fori_loop(0, PROBES, probe, jnp.zeros_like(params))
        return Local(cost, gradient, jnp.sqrt(squares / PROBES), params)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        return self.checked_step(local, ridge, free, shift, False)

    def checked_step(
        self, local: Local, ridge: Array, free: Array, shift: Array | None, is_decisive: Any
    ) -> Array:
        times, transpose = Products.of(self.objective, local.matrix)
        gradient = local.gradient if shift is None else local.gradient + transpose(times(shift))
        scale = jnp.where(free, safe_inverse(jnp.hypot(local.norms, ridge)), 0)
        accuracy = jnp.where(ridge.any(), DAMPED_ACCURACY, UNDAMPED_ACCURACY)

        def normal(direction: Array) -> Array:
            move = scale * direction
            return scale * (transpose(times(move)) + ridge**2 * move)

        most = jnp.where(is_decisive, MOST_TO_SOLVE, MOST_TO_STEP)
        found, is_solved = conjugate_gradients(normal, -scale * gradient, accuracy, most)
        return jnp.where(is_decisive & ~is_solved, jnp.nan, scale * found)

    def preconditioner(self, local: Local, free: Array) -> Callable[[Array], Array]:
        return partial(jnp.multiply, jnp.where(free, safe_inverse(local.norms) ** 2, 0))

    def variances(self, local: Local, free: Array, gradients: Array) -> Array:
        return lax.map(partial(self._variance, local, free), gradients)

    def _variance(self, local: Local, free: Array, gradient: Array) -> Array:
        """gᵀ(JᵀJ)⁻¹g; infinite if no solution is found, as for what the data do not determine."""
        scale = jnp.where(free, safe_inverse(local.norms), 0)
        normal = Products.of(self.objective, local.matrix).normal(scale)
        found = solve_hessian(normal, rhs := scale * gradient)
        accuracy = float(jnp.finfo(rhs.dtype).eps) ** 0.3
        is_solved = jnp.linalg.norm(normal(found) - rhs) <= accuracy * jnp.linalg.norm(rhs)
        is_blind = (free & (scale == 0) & (gradient != 0)).any()
        return jnp.where(is_solved & ~is_blind, found @ rhs, jnp.inf)

    def leverages(self, objective: Any, params: Array, local: Local, fitted: Array) -> Array:
        """By Hutchinson's estimate of a trace; but exactly for a few priors."""
        blocks, norms = objective.blocks, lax.stop_gradient(local.norms)
        times, transpose = products = Products.of(objective, params)
        scale, rows = jnp.where(fitted, safe_inverse(norms), 0), _rows(objective)
        points, count = len(objective.data.y), blocks.priors.count

        def quadratic(probe: Array) -> Array:
            def normal(direction: Array) -> Array:
                return lax.stop_gradient(products.normal(scale)(direction))

            side = scale * transpose(probe)
            found, is_solved = conjugate_gradients(
                normal, lax.stop_gradient(side), TRACE_ACCURACY, MOST_TO_SOLVE
            )
            # This is stationary in what was found, so it has the right derivative too.
            return jnp.where(
                is_solved, 2 * side @ found - jnp.sum(times(scale * found) ** 2), jnp.nan
            )

        def trace(is_in: Array) -> Array:
            signs = jax.random.rademacher(jax.random.key(0), (PROBES, rows), params.dtype)
            return lax.map(quadratic, signs * is_in).mean()

        left = jnp.sum(fitted, dtype=params.dtype)
        if count > PROBES:
            left -= trace(jnp.arange(rows) >= points)
        elif count:
            left -= lax.map(quadratic, jnp.eye(count, rows, points, params.dtype)).sum()
        if len(blocks) == 1:
            return left[None]
        number = jnp.pad(objective.data.block, (0, rows - points), constant_values=-1)
        shares = lax.map(lambda block: trace(number == block), jnp.arange(len(blocks)))
        return left * shares / shares.sum()

    def image(self, local: Local, step: Array) -> Array:
        return jnp.sum(Products.of(self.objective, local.matrix).times(step) ** 2)

    def covariance(self, local: Local, free: Array) -> Covariance:
        """There is none, but probes find the rank and the parameters that are undetermined.

        Up to `PROBES` null vectors are counted, and more are estimated: the mean square of what a
        probe loses is the number of those that are yet to be found.
        """
        scale = jnp.where(free, safe_inverse(local.norms), 0)
        products, eps = Products.of(self.objective, local.matrix), np.finfo(scale.dtype).eps
        # A first-order fit is chosen to save passes over the data.
        most = MOST_TO_SOLVE if self.objective.options.method in SECOND_ORDER else MOST_TO_STEP

        def one_more(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            null, count, total, _ = carry
            probe = jax.random.normal(jax.random.key(PROBES + count), scale.shape, scale.dtype)
            probe = jnp.where(scale > 0, probe, 0)
            lost = _null_part(products, scale, probe, null, most)
            size = jnp.linalg.norm(lost)
            null = null.at[count].set(lost * safe_inverse(size))
            return null, count + (size > 0), total + size**2 + count, size > 0

        blank = jnp.zeros((PROBES, len(scale)), scale.dtype)
        null, count, total, has_more = lax.while_loop(
            lambda carry: carry[3] & (carry[1] < PROBES),
            one_more,
            (blank, jnp.array(0), blank[0, 0], jnp.array(True)),
        )
        nullity = jnp.where(has_more, jnp.maximum(jnp.round(total / PROBES), PROBES), count)
        rank = jnp.clip(jnp.sum(free) - nullity, 0, _rows(self.objective))
        return Covariance(None, abs(null).max(axis=0) > eps**NULL_POWER, rank.astype(scale.dtype))


def _null_part(products: Products, scale: Array, probe: Array, null: Array, most: int) -> Array:
    """What solves cannot bring back of a `probe`, less its part in the `null` vectors `(k, p)`.

    It is zero unless J itself shows that it is null.
    """
    eps, normal = float(np.finfo(probe.dtype).eps), products.normal(scale)

    def refined(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        lost, count, *_ = carry
        found, is_solved = conjugate_gradients(normal, normal(lost), eps**SOLVED_POWER, most)
        lost -= found
        size = jnp.linalg.norm(lost := lost - null @ lost @ null)
        is_left = size > eps**LOST_POWER
        is_null = jnp.linalg.norm(products.times(scale * lost)) <= rank_cut(lost.dtype) * size
        goes_on = is_solved & is_left & ~is_null & (count < NULL_REFINEMENTS)
        return lost, count + 1, is_left & is_null, goes_on

    first = probe, jnp.array(0), jnp.array(False), jnp.array(True)
    lost, _, is_null, _ = lax.while_loop(lambda carry: carry[3], refined, first)
    return jnp.where(is_null, lost, 0)


def _rows(objective: Objective) -> int:
    return len(objective.data.y) + objective.blocks.priors.count + objective.blocks.priors.walls
