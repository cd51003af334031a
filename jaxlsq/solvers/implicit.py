"""The derivative of a solution with respect to the data, from its optimality condition.

At a minimum the gradient g(θ, d) vanishes in every parameter that no bound holds, whatever the data
d. So H dθ = -(∂g/∂d) dd, where H is the full Hessian: no step of the solver is differentiated. An
estimated scale s of a robust loss adds one equation, s = m(θ, d).

A failed fit has no such condition. Its derivative is NaN, by a product that a zero cancels, and its
tangents are cut off at their source, so that nothing of it reaches an input that others share.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.platforms import matrix_by_matrix
from jaxlsq.problem.analysis import allows
from jaxlsq.problem.guarded import product
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import lanes
from jaxlsq.solvers.algebra import Orthogonal, safe_inverse
from jaxlsq.solvers.conclusion import Solution, spread
from jaxlsq.solvers.iterative import Iterative, solve_hessian
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status


class Sensitivity:
    """Tangents of a tile's `solution`; `tangents` has None or an array for each leaf of `data`."""

    def __init__(
        self, form: Form, data: Data, tangents: list[Array | None], solution: Solution
    ) -> None:
        self.solution, self.good = solution, solution.status == Status.CONVERGED
        self.leaves, self.tree = jax.tree.flatten(data)
        own = jax.tree.leaves(form.per_fit)
        self.moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

        def per_lane(i: int, array: Array) -> Array:
            return (
                array
                if own[i]
                else jnp.broadcast_to(array[..., None], (*array.shape, len(self.good)))
            )

        self.primals = [per_lane(i, self.leaves[i]) for i in self.moving]
        given = [per_lane(i, tangents[i]) for i in self.moving]
        self.tangents = [jnp.where(self.good, tangent, 0) for tangent in given]
        failed = jnp.where(self.good, 0, jnp.nan).astype(solution.params.dtype)
        self.poison = product(sum(t.reshape(-1, len(failed)).sum(axis=0) for t in given), failed)
        flags = [flag or i in self.moving for i, flag in enumerate(own)]
        self.form = dataclasses.replace(form, per_fit=jax.tree.unflatten(self.tree, flags))
        self.mode = self._objective(solution.loss_scale, self.primals).mode
        if self.mode == "differences":
            raise TypeError(
                "A fit of a black box cannot be differentiated: that needs exact second "
                "derivatives. Write the model with jax.numpy."
            )

    def _objective(self, scale: Array, primals: list[Array]) -> Objective:
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.moving, primals, strict=True))
        objective = Objective(self.form, jax.tree.unflatten(self.tree, leaves.values()))
        return objective.with_loss_scale(scale) if self.form.options.estimate_scale else objective

    def _push(self, function: Callable[[Objective, Array], Array], **tangents: Any) -> Array:
        """The tangent `(k, T)` of `function(objective, params)` along `params`, `scale`, `data`."""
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
        jacobians = (_by_columns if self.mode == "forward" else _by_rows)(evaluate, moved)
        pairs = zip(jacobians, jax.tree.leaves(tangents), strict=True)
        return sum(product(j, t.reshape(-1, t.shape[-1])).sum(axis=1) for j, t in pairs)

    def _inverse_hessian(self) -> Callable[[Array], Array]:
        """v ↦ H⁻¹ v over the parameters that are free to move, and zero in the others."""
        solution = self.solution

        def hessian(direction: Array) -> Array:
            return self._push(_gradient, params=direction)

        if solution.basis is None:
            objective = self._objective(solution.loss_scale, self.primals)
            norms = Iterative(objective).evaluate(solution.params).norms
            scale = lax.stop_gradient(
                jnp.where(solution.roles == Role.FREE, safe_inverse(norms), 0)
            )
            return lambda v: scale * solve_hessian(lambda u: scale * hessian(scale * u), scale * v)

        # In this basis JᵀJ is the identity, so H is well conditioned; null vectors are left out.
        basis = lax.stop_gradient(jnp.where(self.good, solution.basis, 0)).swapaxes(0, 1)
        size = len(basis)
        images = jnp.where(self.good, jax.vmap(hessian)(basis), 0)
        matrix = jnp.sum(basis[:, None] * images, axis=2)
        identity = lanes.units(matrix[0])
        absent = identity * ~basis.any(axis=1)
        if size <= lanes.UNROLLED:
            inverse = lanes.solve_normal(matrix + absent, identity, jnp.full(size, -jnp.inf))
        else:
            inverse = matrix_by_matrix(jnp.linalg.inv, (matrix + absent).T).T

        def solve(v: Array) -> Array:
            reduced = jnp.sum(basis * jnp.where(self.good, v, 0), axis=1)
            return jnp.sum(basis * jnp.sum(inverse * reduced, axis=1)[:, None], axis=0)

        return solve

    def of_minimum(self) -> tuple[Array, Array]:
        """The tangents of the parameters `(p, T)` and of the loss's scale `(T,)`."""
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
        solution = self.solution
        free = (solution.roles == Role.FREE) | (solution.roles == Role.UNDETERMINED)

        def statistics(objective: Objective, params: Array) -> Array:
            cost, root = objective.weigh(objective.predict(params)).cost, None
            if solution.root is not None:
                algebra = Orthogonal(objective)
                root = algebra.covariance(algebra.evaluate(params, repair=False), free).root
            root, sse = spread(objective, params, cost, root, free, jnp.maximum(solution.dof, 1))
            return jnp.stack([sse, cost]) if root is None else jnp.vstack([sse, cost, *root])

        params, scale = (jnp.where(self.good, tangent, 0) for tangent in (params, scale))
        flat = self._push(statistics, params=params, scale=scale, data=self.tangents)
        flat = jnp.where(self.good, flat, 0) + self.poison
        return (
            flat[0],
            flat[1],
            None if solution.root is None else flat[2:].reshape(solution.root.shape),
        )


def _by_columns(function: Callable[[Any], Array], point: Any) -> list[Array]:
    """The Jacobian `(k, entries, T)` of `function` by each leaf of `point`, in forward mode."""
    leaves, tree = jax.tree.flatten(point)

    def by_leaf(i: int) -> Array:
        def along(flat: Array) -> Array:
            changed = [*leaves[:i], flat.reshape(leaves[i].shape), *leaves[i + 1 :]]
            return function(jax.tree.unflatten(tree, changed))

        flat = leaves[i].reshape(-1, leaves[i].shape[-1])
        return jax.vmap(lambda unit: jax.jvp(along, (flat,), (unit,))[1], 0, 1)(lanes.units(flat))

    return [by_leaf(i) for i in range(len(leaves))]


def _by_rows(function: Callable[[Any], Array], point: Any) -> list[Array]:
    """The same in reverse mode."""
    try:
        out, pull = jax.vjp(function, point)
        rows = jax.vmap(pull)(lanes.units(out))
    except ValueError as error:
        raise TypeError(
            "Differentiating a fit needs the model's second derivatives, and its custom_vjp has "
            "none. If it uses diffrax, pass adjoint=diffrax.ForwardMode() to diffeqsolve."
        ) from error
    return [leaf.reshape(len(out), -1, out.shape[-1]) for leaf in jax.tree.leaves(rows)]


def _gradient(objective: Objective, params: Array) -> Array:
    return objective.cost_and_gradient(params)[1]


def _scale(objective: Objective, params: Array) -> Array:
    return objective.estimated_scale(params)[None]
