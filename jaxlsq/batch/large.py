"""Fits that do not form their Jacobian, and their errors, which are worked out when asked for."""

import math
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend
from jaxlsq.backends.xla.blocks import CPU_BLOCK, InBlocks
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.algebra import Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.errors import for_errors, with_noise
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.solve import LOOSEST_ALONE, is_matrix_free
from jaxlsq.solvers.state import State
from jaxlsq.status import Role, Status

JACOBIANS, SQUARES = 4, 10
"""How many copies of the Jacobian, and of a p×p matrix, are held at once to form a covariance."""
UNKNOWN_MEMORY = 2**33
FEWEST_SPARSE, SPARSE_WORK = 400, 1 / 4
"""From so many parameters, a model is sparse if its arrays have this share of J's entries."""
SPARSE_STEPS = 50
"""A fit that takes more is too ill-conditioned for conjugate gradients."""


def solved_as_sparse(problem: Problem) -> tuple[Solution, Backend] | None:
    """One fit by conjugate gradients, if it has many parameters that each touch few residuals.

    None if it is no such fit; or if it needs QR after all, to converge or to find its rank.
    """
    structure, options = problem.structure, problem.structure.options
    is_plain = options.method == "lm" and options.cov == "classical" and not options.history
    if not (is_plain and FEWEST_SPARSE <= structure.size <= structure.points) or is_matrix_free(
        structure
    ):
        return None
    work = sum(math.prod(shape) for shape, _ in structure.program.types)
    problem = problem.with_options(matrix_free=True, max_steps=min(options.max_steps, SPARSE_STEPS))
    if work > SPARSE_WORK * structure.size * structure.points or not is_matrix_free(
        problem.structure
    ):
        return None
    solution, backend = solve_eagerly(problem, alone=True)
    if solution.status[0] != Status.CONVERGED or (solution.roles == Role.UNDETERMINED).any():
        return None
    # A random combination of the parameters has an error only if they are all determined.
    mixed = np.random.default_rng(0).normal(size=(1, 1, structure.size)).astype(structure.dtype)
    at = problem.settled(solution.params, solution.settings)
    is_determined = np.isfinite(errors_along(at, solution.dof, mixed)).all()
    return (solution, backend) if is_determined else None


def memory_for_covariance() -> int:
    """Half of the machine's, in bytes."""
    if not hasattr(os, "sysconf"):
        return UNKNOWN_MEMORY // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def bytes_for_covariance(structure: Structure) -> int:
    rows = min(structure.points, CPU_BLOCK) if structure.is_divisible else structure.points
    return structure.dtype.itemsize * structure.size * (JACOBIANS * rows + SQUARES * structure.size)


def _each_fit(function: Callable[..., Any], problem: Problem, *arrays: Array) -> Any:
    def one(i: int) -> Any:
        data = problem.structure.map_per_fit(lambda a: a[i], problem.data)
        return function(data, problem.start[i], *(a[i] for a in arrays))

    return jax.tree.map(lambda *a: np.array(a), *map(one, range(problem.count)))


def with_covariance(problem: Problem) -> Solution:
    """What the dense solver would have concluded of a `settled` problem."""
    return _each_fit(_compiled(_concluded, problem.structure), problem)


def errors_along(problem: Problem, dof: Array, gradients: Array) -> Array:
    """`(B, k)`: the errors of quantities with gradients `(B, k, p)`, by an iterative solve each."""
    if problem.structure.options.cov != "classical":
        raise ValueError("HC errors need the whole covariance, which does not fit in memory.")
    return _each_fit(_compiled(_solved, problem.structure), problem, dof, gradients)


@lru_cache(maxsize=8)
def _compiled(function: Callable[..., Any], structure: Structure) -> Callable[..., Any]:
    return jax.jit(partial(function, structure))


def _concluded(structure: Structure, data: Data, params: Array) -> Solution:
    objective = (InBlocks if structure.is_divisible else Objective)(structure, data)
    minimiser = Minimiser(objective, Orthogonal(), LOOSEST_ALONE)
    local, state = minimiser.algebra.evaluate(objective, params), State.first(params)
    state = state._replace(
        peak=local.norms, steps=state.steps + 1, verdict=jnp.full_like(local.cost, Status.CONVERGED)
    )
    return conclude(minimiser, state, local)[0]


def _solved(structure: Structure, data: Data, params: Array, dof: Array, gradients: Array) -> Array:
    objective: Any = Objective(structure, data)
    objective = for_errors(with_noise(objective, objective.tally(params), dof))
    algebra = Iterative(objective)  # type: ignore[arg-type]
    variance = partial(
        algebra.variance, algebra.evaluate(objective, params), data.lower < data.upper
    )  # type: ignore[arg-type]
    noise = 1 if structure.options.blocks.is_balanced else objective.settings.noise[0]
    return jnp.sqrt(jax.lax.map(variance, gradients)) * noise
