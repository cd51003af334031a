"""The errors of fits that have no dense Jacobian, which are worked out when they are asked for."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.backends.xla.blocks import CPU_BLOCK, InBlocks
from jaxlsq.backends.xla.stepwise import of_fit
from jaxlsq.portable import xp
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.algebra import Local, Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.errors import FLOOR_ROUNDS, floored, for_errors, with_noise
from jaxlsq.solvers.implicit import undefined
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.solve import LOOSEST_ALONE, WITHOUT_FACTOR, algebra_of
from jaxlsq.solvers.state import State
from jaxlsq.status import Status

JACOBIANS, SQUARES = 4, 10
"""How many copies of the Jacobian, and of a p×p matrix, are held at once to form a covariance."""


def bytes_for_covariance(structure: Structure) -> int:
    rows = min(structure.points, CPU_BLOCK) if structure.is_divisible else structure.points
    return structure.dtype.itemsize * structure.size * (JACOBIANS * rows + SQUARES * structure.size)


def _each_fit(function: Callable[..., Any], problem: Problem, *arrays: Any) -> Any:
    """`function(objective, params, *rows)` of every fit, one at a time."""
    structure, rows = problem.structure, (problem.start, *arrays)
    compiled = _compiled(function, structure)

    def one(i: Any) -> Any:
        own = jax.tree.map(lambda array: xp.asarray(array)[i], rows)
        if function is not _concluded and algebra_of(structure) == "sparse" and not is_staging():
            return function(of_fit(problem, i), *own)
        return compiled(structure.map_per_fit(lambda a: xp.asarray(a)[i], problem.data), *own)

    if is_staging():
        return jax.lax.map(one, jnp.arange(problem.count))
    with np.errstate(all="ignore"):
        return jax.tree.map(lambda *a: np.array(a), *map(one, range(problem.count)))


@lru_cache(maxsize=8)
def _compiled(function: Callable[..., Any], structure: Structure) -> Callable[..., Any]:
    kind = InBlocks if structure.is_divisible and function is _concluded else Objective
    return jax.jit(lambda data, *rows: function(kind(structure, data), *rows))


def with_covariance(problem: Problem) -> Solution:
    """What the dense solver would have concluded of a `settled` problem."""
    return _each_fit(_concluded, problem)


def errors_along(
    problem: Problem, dof: Array, gradients: Any, *, is_crossed: bool = False
) -> Array:
    """`(B, k)`: the errors of quantities with gradients `(B, k, p)`.

    A sparse fit also takes None, for those of all its parameters; and if it `is_crossed` gives
    their covariance `(B, k, k)` instead. The derivative of any is NaN.
    """
    if not problem.structure.options.has_plain_errors:
        raise ValueError(
            "HC errors, and those of this likelihood, need the whole covariance, which does not "
            "fit in memory."
        )

    @jax.custom_jvp
    def errors(data: Data, start: Array, *rows: Any) -> Array:
        return _each_fit(
            _products if is_crossed else _errors, Problem(problem.structure, data, start), *rows
        )

    @errors.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        found = errors(*primals)
        moving = [t for t in jax.tree.leaves(tangents) if t.dtype == found.dtype]
        return found, undefined(moving, jnp.ones(found.shape, bool))

    return (errors if is_staging() else errors.fun)(problem.data, problem.start, dof, gradients)


def _concluded(objective: Objective, params: Array) -> Solution:
    minimiser = Minimiser(objective, Orthogonal(), LOOSEST_ALONE)
    local, state = minimiser.algebra.evaluate(objective, params), State.first(params)
    state = state._replace(
        peak=local.norms, steps=state.steps + 1, verdict=jnp.full_like(local.cost, Status.CONVERGED)
    )
    return conclude(minimiser, state, local)[0]


def _informed(objective: Any, params: Array, dof: Array) -> tuple[Any, Local, Array]:
    """The algebra, the linear model from which the errors come, and what multiplies them."""
    blocks, kind = objective.blocks, WITHOUT_FACTOR[algebra_of(objective.structure)]
    local = kind(objective := objective.weighed("levels")).evaluate(objective, params)
    tally = objective.tally(params, local.cost)
    algebra = kind(objective := for_errors(with_noise(objective, tally, dof)))
    if blocks.robust.any() or blocks.is_balanced:
        local = algebra.evaluate(objective, params)
    if blocks.has_wall and algebra.exact:
        rounds = xp.where(tally.faint.sum() > 0, FLOOR_ROUNDS, xp.zeros_like(local.cost))
        local = floored(objective, algebra, params, local, rounds)[1]
    return algebra, local, 1 if blocks.is_balanced else objective.settings.noise[0]


def _errors(objective: Any, params: Array, dof: Array, gradients: Any) -> Array:
    algebra, local, noise = _informed(objective, params, dof)
    return xp.sqrt(algebra.variances(local, objective.lower < objective.upper, gradients)) * noise


def _products(objective: Any, params: Array, dof: Array, gradients: Array) -> Array:
    algebra, local, noise = _informed(objective, params, dof)
    times = algebra.preconditioner(local, objective.lower < objective.upper)
    return gradients @ times(gradients.T) * noise**2
