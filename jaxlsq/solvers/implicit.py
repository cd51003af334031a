"""The derivative of a solution with respect to the data, from its optimality condition.

At a minimum the gradient g(θ, d) vanishes in every parameter that no bound holds, whatever the data
d. So H dθ = -(∂g/∂d) dd, where H is the full Hessian: no step of the solver is differentiated. An
estimated scale s of a robust loss adds one equation, s = m(θ, d).

A failed fit has no such condition. Its derivative is NaN, by a product that a zero cancels, and its
tangents are cut off at their source, so that nothing of it reaches an input that others share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.algebra import Orthogonal
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.errors import ResidualSums, scaled_covariance
from jaxlsq.solvers.factors import SMALL, UNROLLED, dot, safe_inverse, solve_positive
from jaxlsq.solvers.iterative import Iterative, solve_hessian
from jaxlsq.solvers.objective import Objective, Spread
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import allows, derivative_mode, is_plain
from jaxlsq.tracing.guarded import product


class Sensitivity:
    """Tangents of one fit's `solution`; `tangents` has None or an array for each leaf of `data`."""

    def __init__(
        self, form: Structure, data: Data, tangents: list[Array | None], solution: Solution
    ) -> None:
        self.form, self.mode = form, derivative_mode(form.program)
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
        self.tangents = [jnp.where(self.good, tangent, 0) for tangent in given.values()]
        failed = jnp.where(self.good, 0, jnp.nan).astype(solution.params.dtype)
        self.poison = product(sum(tangent.sum() for tangent in given.values()), failed)

    def _objective(self, scale: Array, primals: list[Array]) -> Objective:
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.moving, primals, strict=True))
        objective = Objective(self.form, jax.tree.unflatten(self.tree, leaves.values()))
        return objective.with_loss(scale=scale) if self.form.options.estimate_scale else objective

    def _push(self, function: Callable[[Objective, Array], Array], **tangents: Any) -> Array:
        """The tangent `(k,)` of `function(objective, params)` along `params`, `scale`, `data`."""
        point = {
            "params": self.solution.params,
            "scale": self.solution.loss_scale,
            "data": self.primals,
        }

        def evaluate(moved: dict[str, Any]) -> Array:
            at = point | moved
            return function(self._objective(at["scale"], at["data"]), at["params"])

        moved = {name: point[name] for name in tangents}
        if self.mode == "forward" and allows(self.form.program, "reverse"):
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
        solution = self.solution

        def hessian(direction: Array) -> Array:
            return self._push(_gradient, params=direction)

        if solution.basis is None:
            objective = self._objective(solution.loss_scale, self.primals)
            norms = Iterative(objective).evaluate(objective, solution.params).norms
            scale = lax.stop_gradient(
                jnp.where(solution.roles == Role.FREE, safe_inverse(norms), 0)
            )
            return lambda v: scale * solve_hessian(lambda u: scale * hessian(scale * u), scale * v)

        # In this basis JᵀJ is the identity, so H is well conditioned; null vectors are left out.
        basis = lax.stop_gradient(jnp.where(self.good, solution.basis, 0)).T
        identity = jnp.eye(len(basis), dtype=basis.dtype)
        is_small = len(basis) <= UNROLLED and is_plain(self.form.program)
        images = jnp.stack([*map(hessian, basis)]) if is_small else jax.vmap(hessian)(basis)
        images = jnp.where(self.good, images, 0)
        matrix = dot(basis[:, None], images) + identity * ~basis.any(axis=1)
        if len(basis) > SMALL:
            inverse = jnp.linalg.inv(matrix)
        else:
            floor = jnp.full(len(basis), -jnp.inf, basis.dtype)
            inverse = jax.vmap(lambda unit: solve_positive(matrix, unit, floor))(identity)
        return lambda v: dot(basis.T, dot(inverse, dot(basis, jnp.where(self.good, v, 0))))

    def of_minimum(self) -> tuple[Array, Array]:
        """The tangents of the parameters `(p,)` and of the loss's scale."""
        solution, solve = self.solution, self._inverse_hessian()

        def limits(objective: Objective, params: Array) -> Array:
            limit = jnp.where(params <= objective.lower, objective.lower, objective.upper)
            return jnp.where(
                (solution.roles == Role.AT_BOUND) | (solution.roles == Role.FIXED), limit, 0
            )

        # A parameter on a bound moves with it.
        moving = jax.tree.unflatten(self.tree, [i in self.moving for i in range(len(self.leaves))])
        if moving.lower or moving.upper:
            held = self._push(limits, data=self.tangents)
            params = held - solve(self._push(_gradient, params=held, data=self.tangents))
        else:
            params = -solve(self._push(_gradient, data=self.tangents))
        scale = jnp.zeros_like(solution.loss_scale)
        if self.form.options.estimate_scale:
            per_scale = -solve(self._push(_gradient, scale=scale + 1))
            feedback = jnp.where(self.good, self._push(_scale, params=per_scale)[0], 0)
            direct = self._push(_scale, params=params, data=self.tangents)[0]
            scale = jnp.where(self.good, direct, 0) / (1 - feedback)
            params += per_scale * scale
        return params + self.poison, scale

    def of_statistics(self, params: Array, scale: Array) -> tuple[Array, Array, Array | None]:
        """The tangents of sse, cost and the covariance's factor, given those of the minimum."""
        solution, algebra = self.solution, Orthogonal(repair=False)
        fitted = solution.roles != Role.FIXED

        def statistics(objective: Objective, params: Array) -> Array:
            cost = objective.with_prior(objective.cost(params), params)
            cov_root, dof = None, jnp.maximum(solution.dof, 1)
            sums = ResidualSums.at(objective, params, cost)
            if solution.cov_root is not None:
                known = lax.stop_gradient(jnp.where(self.good, solution.cov_root, 0))
                objective = objective.with_loss(spread=Spread(known, 0.0))
                cov_root = algebra.covariance(algebra.evaluate(objective, params), fitted).cov_root
            cov_root, sse = (
                scaled_covariance(objective, algebra, params, sums, cov_root, fitted, dof),
                sums.sse,
            )
            return jnp.hstack([sse, cost] if cov_root is None else [sse, cost, cov_root.ravel()])

        params, scale = (jnp.where(self.good, tangent, 0) for tangent in (params, scale))
        flat = self._push(statistics, params=params, scale=scale, data=self.tangents)
        flat = jnp.where(self.good, flat, 0) + self.poison
        cov_root = None if solution.cov_root is None else flat[2:].reshape(solution.cov_root.shape)
        return flat[0], flat[1], cov_root


def _by_rows(function: Callable[[Any], Array], point: Any) -> Any:
    try:
        return jax.jacrev(function)(point)
    except ValueError as error:
        raise TypeError(
            "Differentiating a fit needs the model's second derivatives, and its custom_vjp has "
            "none. If it uses diffrax, pass adjoint=diffrax.ForwardMode() to diffeqsolve."
        ) from error


def _gradient(objective: Objective, params: Array) -> Array:
    return with_prior_gradient(objective, *objective.cost_and_gradient(params), params)


def with_prior_gradient(objective: Any, cost: Array, gradient: Array, params: Array) -> Array:
    """The data's `gradient`, of one fit or each curve of a global one, with the priors' added."""
    if not objective.options.priors:
        return gradient
    (_, ours, theirs), columns = objective.balance(cost, params)
    return ours * gradient + theirs * dot(columns[..., :-1, :], columns[..., -1:, :])


def implicit_solution(
    equations: Callable[[Array], Array], solution: Array, solve: Callable[[Any, Array], Array]
) -> Array:
    """The `solution` of `equations` = 0, with its derivative by all that they close over.

    `solve(linear, b)` inverts their linearisation. `Sensitivity` is this rule for one fit, written
    out so that it can reuse the fit's factor and keep a failed fit from spoiling others.
    """
    return lax.custom_root(equations, solution, lambda _, found: found, solve)


def _scale(objective: Objective, params: Array) -> Array:
    return objective.estimated_scale(params)[None]
