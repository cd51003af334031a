"""The derivative of a solution with respect to the data, from its optimality condition.

At a minimum the gradient g(θ, d) vanishes in every parameter that no bound holds, whatever the data
d. So H dθ = -(∂g/∂d) dd, where H is the full Hessian: no step of the solver is differentiated. Each
scale or level s that is estimated adds one equation, s = m(θ, s, d).

A failed fit has no such condition, nor has one that rests on a corner of the cost. Its derivative
is NaN, by a product that a zero cancels, and its tangents are cut off at their source, so that
nothing of it reaches an input that others share. The condition does not fix an undetermined
parameter, whose derivative is NaN too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, with_slope
from jaxlsq.noise.weights import readmitted, slight_weight
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.algebra import Algebra
from jaxlsq.solvers.conclusion import Solution, reported, whole_cost
from jaxlsq.solvers.errors import last_floor, scaled_covariance, with_noise
from jaxlsq.solvers.factors import SMALL, UNROLLED, dot, lengths, solve_positive
from jaxlsq.solvers.iterative import solve_hessian
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.settling import estimated
from jaxlsq.solvers.whole import Whole
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import allows, derivative_mode, has_corners, is_plain
from jaxlsq.tracing.guarded import product

LEVEL = 1e-5
"""A slope of so many variances per standard error is zero, at any tolerance of a traced fit."""
REACH, FURTHER = 0.03, 4
"""A corner is looked for within so many standard errors. Over a span that is `FURTHER` times as
long a smooth slope changes in proportion, and one that jumps does not."""
JUMP = 1.6
"""The slope has jumped if it changes by so many times its proportion."""


def undefined(tangents: list[Array], where: Array) -> Array:
    """NaN `where` that is true, if any of the tangents is not zero; else zero. Linear in them."""
    total = sum(product(tangent, np.nan).sum() for tangent in tangents)
    return product(total, jnp.where(where, np.nan, 0).astype(jnp.result_type(total)))


class Sensitivity:
    """Tangents of one fit's `solution`; `tangents` has None or an array for each leaf of `data`.

    `stated(data)` gives the fit's objective, with the solution's settings, and its algebra. The
    `inverse` is that of `inverse_hessian`, if it has been found already.
    """

    def __init__(
        self,
        structure: Structure,
        stated: Callable[[Data], tuple[Whole, Algebra]],
        data: Data,
        tangents: list[Array | None],
        solution: Solution,
        inverse: Array | None = None,
    ) -> None:
        self.inverse = inverse
        self.structure, self.stated, self.mode = (
            structure,
            stated,
            derivative_mode(structure.program),
        )
        if self.mode == "differences":
            raise TypeError(
                "A fit of a black box cannot be differentiated: that needs exact second "
                "derivatives. Write the model with jax.numpy."
            )
        self.solution, self.good = solution, solution.status == Status.CONVERGED
        self.leaves, self.tree = jax.tree.flatten(data)
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        self.moving = list(given)
        self.primals = [self.leaves[i] for i in given]
        self.places = jax.tree.unflatten(self.tree, range(len(self.leaves)))
        """The number of each leaf of the data."""
        blocks = structure.options.blocks
        self.estimates = ["scale"] * bool(blocks.rescaled.any()) + ["level"] * blocks.is_balanced
        """The settings that depend on the fit. They move by shares of their values."""
        self.still = jnp.zeros(len(self.estimates) * len(blocks), solution.params.dtype)
        is_held, is_custom = False, not all(noise.is_expected for noise in blocks.noises)
        if solution.basis is not None and (is_custom or has_corners(structure.program)):
            is_held, is_elsewhere = self._corners()
            # The corner of a model stays where it is when y moves. That of a loss does not.
            self.good &= ~is_elsewhere & ~(is_held & is_custom)
        self.tangents = [jnp.where(self.good, tangent, 0) for tangent in given.values()]
        self.poison = undefined(list(given.values()), ~self.good)
        if inputs := [given[i] for i in self.places.inputs if i in given]:
            self.poison += undefined(inputs, jnp.asarray(is_held))

    def _corners(self) -> tuple[Array, Array]:
        """Whether a parameter is held at a corner, and whether the others rest on one."""
        solution, primals = lax.stop_gradient((self.solution, self.primals))
        objective, params = self._stated(self.still, primals)[0], solution.params
        blocks, eps = objective.options.blocks, float(jnp.finfo(params.dtype).eps)
        times = partial(objective.from_basis, solution.basis)
        cost, gradient = objective.cost_and_gradient(params)
        is_scaled = blocks.has_misfit and not blocks.is_balanced
        error = jnp.sqrt(abs(cost) / jnp.maximum(solution.dof, 1)) if is_scaled else 1.0
        slope = lengths(jax.linear_transpose(times, params)(gradient)[0])
        is_level = slope <= LEVEL * error + eps**0.75 * objective.sizes.magnitude

        # No corner lies along this direction, unless by chance.
        direction = times(jnp.sqrt(jnp.arange(2, 2 + len(params), dtype=params.dtype)) % 1 + 0.5)
        reach = REACH * error * direction / len(params) ** 0.5

        def along(share: Array) -> Array:
            at = jnp.clip(params + share * reach, objective.lower, objective.upper)
            return dot(objective.cost_and_gradient(at)[1], reach)

        slopes = lax.map(along, jnp.array([1, -1, FURTHER, -FURTHER], params.dtype))
        jumps = FURTHER * (slopes[0] - slopes[1]) > JUMP * (slopes[2] - slopes[3])
        is_held = (solution.roles == Role.FREE) & (direction == 0) & (gradient != 0)
        return is_held.any(), jumps & ~is_level

    def _stated(self, growth: Array, primals: list[Array]) -> tuple[Whole, Algebra]:
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.moving, primals, strict=True))
        objective, algebra = self.stated(jax.tree.unflatten(self.tree, leaves.values()))
        each = zip(
            self.estimates, growth.reshape(-1, len(self.structure.options.blocks)), strict=True
        )
        # They are the solution's and not the data's, so a second derivative sees them move.
        settled = self.structure.options.blocks.settings(jnp.atleast_2d(self.solution.settings)[0])
        grown = {k: getattr(settled, k) * (1 + by) for k, by in each}
        return objective.weighed("derivative", **grown), algebra

    def _push(self, function: Callable[[Whole, Algebra, Array], Array], **tangents: Any) -> Array:
        """The tangent `(k,)` of `function(objective, algebra, params)` along `tangents`."""
        if "data" not in tangents or self.places.weight not in self.moving:
            return self._push_from(self.primals, function, tangents)
        # A point with no weight is in no sum, but its weight may grow.
        place = self.moving.index(self.places.weight)
        weight, objective = self.primals[place], self._stated(self.still, self.primals)[0]
        is_wild = objective.each(_is_wild, objective.split(self.solution.params))
        chosen = (weight == 0) & ~is_wild.reshape(-1, *weight.shape).any(axis=0)
        rest = list(tangents["data"])
        rest[place] = jnp.where(weight == 0, 0, rest[place])
        found = self._push_from(self.primals, function, tangents | {"data": rest})
        primals, only = list(self.primals), [jnp.zeros_like(a) for a in self.primals]
        primals[place], only[place] = jax.jvp(
            partial(readmitted, chosen=chosen, slight=slight_weight(weight)),
            (weight,),
            (jnp.where(chosen, tangents["data"][place], 0),),
        )
        return found + self._push_from(primals, function, {"data": only})

    def _push_from(
        self, primals: list[Array], function: Callable[..., Array], tangents: dict[str, Any]
    ) -> Array:
        point = {"params": self.solution.params, "growth": self.still, "data": primals}
        tangents = {k: v for k, v in tangents.items() if k != "growth" or self.estimates}

        def evaluate(moved: dict[str, Any]) -> Array:
            at = point | moved
            return function(*self._stated(at["growth"], at["data"]), at["params"])

        moved = {name: point[name] for name in tangents}
        if self.mode == "forward" and allows(self.structure.program, "reverse"):
            return jax.jvp(evaluate, (moved,), (tangents,))[1]
        # The caller may need either mode and the model has one. So the Jacobian is formed, and only
        # its product with the tangents is left to be transposed.
        jacobians = (
            jax.jacfwd(evaluate)(moved) if self.mode == "forward" else _by_rows(evaluate, moved)
        )
        pairs = zip(jax.tree.leaves(jacobians), jax.tree.leaves(tangents), strict=True)
        return sum(product(j.reshape(len(j), -1), t.ravel()).sum(axis=1) for j, t in pairs)

    def _inverse_hessian(self) -> Callable[[Array], Array]:
        """v ↦ H⁻¹ v over the parameters that are free to move, and zero in the others."""
        solution, (objective, algebra) = self.solution, self._stated(self.still, self.primals)

        def hessian(direction: Array) -> Array:
            return self._push(_gradient, params=direction)

        if solution.basis is None:
            local = lax.stop_gradient(algebra.evaluate(objective, solution.params))
            moves = self.good & (solution.roles != Role.FIXED) & (solution.roles != Role.AT_BOUND)
            nearly = algebra.preconditioner(local, moves)  # type: ignore[attr-defined]
            within = partial(jnp.where, moves)
            return lambda v: solve_hessian(
                lambda u: within(hessian(within(u, 0)), 0), within(v, 0), nearly
            )

        # In this basis JᵀJ is the identity, so H is well conditioned; null vectors are left out.
        basis = lax.stop_gradient(jnp.where(self.good, solution.basis, 0))
        if basis.ndim > 2:
            times = partial(objective.from_basis, basis)
            transposed = jax.linear_transpose(times, solution.params)
            return lambda v: times(
                solve_hessian(lambda u: transposed(hessian(times(u)))[0], transposed(v)[0])
            )
        basis = basis.T
        if (inverse := self.inverse) is None:
            is_small = len(basis) <= UNROLLED and is_plain(self.structure.program)
            images = jnp.stack([*map(hessian, basis)]) if is_small else jax.vmap(hessian)(basis)
            inverse = _inverse_within(basis, dot(basis[:, None], jnp.where(self.good, images, 0)))
        inverse = jnp.where(self.good, inverse, 0)
        return lambda v: dot(basis.T, dot(inverse, dot(basis, jnp.where(self.good, v, 0))))

    def of_minimum(self) -> tuple[Array, Array]:
        """The tangents of the parameters `(p,)`, and the growth of the estimated settings."""
        solution, solve = self.solution, self._inverse_hessian()

        def limits(objective: Whole, _: Algebra, params: Array) -> Array:
            limit = jnp.where(params <= objective.lower, objective.lower, objective.upper)
            return jnp.where(
                (solution.roles == Role.AT_BOUND) | (solution.roles == Role.FIXED), limit, 0
            )

        # A parameter on a bound moves with it.
        if self.places.lower in self.moving or self.places.upper in self.moving:
            held = self._push(limits, data=self.tangents)
            params = held - solve(self._push(_gradient, params=held, data=self.tangents))
        else:
            params = -solve(self._push(_gradient, data=self.tangents))
        if not self.estimates:
            return params + self.poison, self.still

        def estimates(objective: Whole, algebra: Algebra, params: Array) -> Array:
            found = estimated(objective, algebra, params, None)
            return jnp.log(jnp.concatenate([getattr(found, name) for name in self.estimates]))

        def response(growth: Array) -> tuple[Array, Array]:
            moved = -solve(self._push(_gradient, growth=growth))
            return moved, self._push(estimates, params=moved, growth=growth)

        # A setting that is given, or that of a known noise, follows nothing.
        blocks, identity = (
            self.structure.options.blocks,
            jnp.eye(len(self.still), dtype=params.dtype),
        )
        follows = {"scale": blocks.rescaled, "level": ~blocks.known}
        follows = self.good & jnp.concatenate([follows[name] for name in self.estimates])
        moves, feedback = jax.vmap(response)(identity)
        matrix = identity - jnp.where(follows & follows[:, None], feedback, 0)
        direct = jnp.where(follows, self._push(estimates, params=params, data=self.tangents), 0)
        growth = dot(_inverse(matrix @ matrix.T), dot(matrix, direct))
        return params + dot(moves.T, growth) + self.poison, growth

    def of_params(self, params: Array) -> Array:
        """The tangents of the minimum, but for those that depend on the way taken to it."""
        return params + undefined(self.tangents, self.solution.roles == Role.UNDETERMINED)

    def of_statistics(self, params: Array, growth: Array) -> dict[str, Array]:
        """The tangents of the solution's other fields, given those of the minimum."""
        solution, fitted = self.solution, self.solution.roles != Role.FIXED
        names = ["sse", "cost", "settings", *["cov_root"] * (solution.cov_root is not None)]

        def statistics(objective: Whole, algebra: Algebra, params: Array) -> Array:
            objective, cov_root = objective.weighed("levels"), None
            if objective.options.blocks.is_balanced:
                objective = objective.weighed(dof=estimated(objective, algebra, params, None).dof)
            each, penalty = objective.each(_misfits, objective.split(params))
            sse, cost = reported(objective, each, whole_cost(objective, each, penalty))
            objective = with_noise(
                objective, tally := objective.summed(each), jnp.maximum(solution.dof, 1)
            )
            if solution.cov_root is not None:
                if objective.options.blocks.has_wall:
                    objective = objective.weighed(floor=last_floor(objective, algebra, params))
                cov_root = algebra.covariance(algebra.evaluate(objective, params), fitted).cov_root
                cov_root = scaled_covariance(objective, algebra, params, tally, cov_root, fitted)
            found = sse, cost, objective.packed(), cov_root
            return jnp.concatenate([array.ravel() for array in found if array is not None])

        params, growth = (jnp.where(self.good, tangent, 0) for tangent in (params, growth))
        flat = self._push(statistics, params=params, growth=growth, data=self.tangents)
        like = [getattr(solution, name) for name in names]
        parts = jnp.split(
            jnp.where(self.good, flat, 0) + self.poison, np.cumsum([a.size for a in like])
        )
        return {k: part.reshape(a.shape) for k, part, a in zip(names, parts, like, strict=False)}


def inverse_hessian(curve: Objective, params: Array, basis: Array, settings: Array) -> Array:
    """`(p, p)`: that of the cost in a solution's `basis`, by one sum over the points.

    The noise's score must have a derivative, and the priors must be linear.
    """
    curve, basis = curve.weighed("derivative", settings=curve.blocks.settings(settings)), basis.T

    def sums(part: Objective) -> tuple[Array, Array]:
        values, columns, _ = part.differentiate(params)
        score, slope = with_slope(lambda values: part.weigh(params, values).score, values)
        columns, points = dot(basis[:, None], columns.T), part.data.points(values)
        products = dot(columns[:, None], columns * (slope * points.sigma))
        return products, part.curvature(params, points.weighted(score))

    matrix, curvature = curve.total(sums)
    matrix += dot(basis[:, None], dot(basis[:, None], curvature))
    if curve.blocks.priors:
        columns = dot(basis[:, None], curve.prior_columns(params)[:-1].T)
        matrix += dot(columns[:, None], columns)
    return _inverse_within(basis, matrix)


def _inverse_within(basis: Array, matrix: Array) -> Array:
    """Null vectors of the basis are left out."""
    return _inverse(matrix + jnp.eye(len(basis), dtype=basis.dtype) * ~(basis != 0).any(axis=1))


def _misfits(curve: Objective, params: Array) -> tuple[Any, Array]:
    return curve.own_tally(params), curve.penalty(params)


def _is_wild(curve: Objective, params: Array) -> Array:
    """`(n,)`: the points that would make the cost infinite or NaN if they had any weight."""
    y = curve.data.y
    return (y == y) & ~jnp.isfinite((curve.predict(params) - y) ** 2)


def _inverse(matrix: Array) -> Array:
    """Of a symmetric one."""
    if len(matrix) > SMALL:
        return jnp.linalg.inv(matrix)
    floor = jnp.full(len(matrix), -jnp.inf, matrix.dtype)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.vmap(lambda unit: solve_positive(matrix, unit, floor))(identity)


def _by_rows(function: Callable[[Any], Array], point: Any) -> Any:
    try:
        return jax.jacrev(function)(point)
    except ValueError as error:
        raise TypeError(
            "Differentiating a fit needs the model's second derivatives, and its custom_vjp has "
            "none. If it uses diffrax, pass adjoint=diffrax.ForwardMode() to diffeqsolve."
        ) from error


def _gradient(objective: Whole, _: Algebra, params: Array) -> Array:
    return objective.cost_and_gradient(params)[1]


def implicit_solution(
    equations: Callable[[Array], Array], solution: Array, solve: Callable[[Any, Array], Array]
) -> Array:
    """The `solution` of `equations` = 0, with its derivative by all that they close over.

    `solve(linear, b)` inverts their linearisation. `Sensitivity` is this rule for one fit, written
    out so that it can reuse the fit's factor and keep a failed fit from spoiling others.
    """
    return lax.custom_root(equations, solution, lambda _, found: found, solve)
