"""Errors of a fit that was too large to form its Jacobian. They are worked out when asked for."""

import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.xla.blocks import CPU_BLOCK, InBlocks
from jaxlsq.inference.covariance import noise
from jaxlsq.problem.problem import Data, Form, Problem
from jaxlsq.solvers.algebra import Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.errors import ResidualSums
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import Minimiser, State
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.solve import LOOSEST_ALONE
from jaxlsq.status import Status

JACOBIANS, SQUARES = 4, 10
"""How many copies of the Jacobian, and of a p×p matrix, are held at once to form a covariance."""
UNKNOWN_MEMORY = 2**33


def memory_for_covariance() -> int:
    """Half of the machine's, in bytes."""
    if not hasattr(os, "sysconf"):
        return UNKNOWN_MEMORY // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def bytes_for_covariance(form: Form) -> int:
    rows = min(form.points, CPU_BLOCK) if form.is_divisible else form.points
    return form.dtype.itemsize * form.size * (JACOBIANS * rows + SQUARES * form.size)


def _each_fit(function: Callable[..., Any], problem: Problem, *arrays: Array) -> Any:
    def one(i: int) -> Any:
        data = problem.form.map_own(lambda a: a[i], problem.data)
        return function(data, problem.start[i], *(a[i] for a in arrays))

    return jax.tree.map(lambda *a: np.array(a), *map(one, range(problem.count)))


def with_covariance(problem: Problem, loss_scale: Array) -> Solution:
    """What the dense solver would have concluded at `problem.start`."""
    return _each_fit(_compiled(_concluded, problem.form), problem, loss_scale)


def errors_along(problem: Problem, loss_scale: Array, dof: Array, gradients: Array) -> Array:
    """`(B, k)`: the errors of quantities with gradients `(B, k, p)`, by an iterative solve each."""
    if problem.form.options.cov != "classical":
        raise ValueError("HC errors need the whole covariance, which does not fit in memory.")
    return _each_fit(_compiled(_solved, problem.form), problem, loss_scale, dof, gradients)


@lru_cache(maxsize=8)
def _compiled(function: Callable[..., Any], form: Form) -> Callable[..., Any]:
    return jax.jit(partial(function, form))


def _concluded(form: Form, data: Data, params: Array, scale: Array) -> Solution:
    objective = (InBlocks if form.is_divisible else Objective)(form, data).with_loss(scale=scale)
    minimiser = Minimiser(objective, Orthogonal(repair=False), LOOSEST_ALONE)
    local, state = minimiser.algebra.evaluate(objective, params), State.first(params)
    state = state._replace(
        peak=local.norms, steps=state.steps + 1, verdict=jnp.full_like(scale, Status.CONVERGED)
    )
    return conclude(minimiser, state, local)[0]


def _solved(
    form: Form, data: Data, params: Array, scale: Array, dof: Array, gradients: Array
) -> Array:
    objective, options = Objective(form, data).with_loss(scale=scale), form.options
    sums = ResidualSums.at(objective, params, objective.cost(params))
    plain = objective if options.loss == "poisson" else objective.with_loss(loss="squared")
    algebra = Iterative(plain)
    variance = partial(algebra.variance, algebra.evaluate(plain, params), data.lower < data.upper)
    spread = sums.gain(options.loss, objective.sizes.count, dof) * noise(sums.scores, dof)
    return jnp.sqrt(jax.lax.map(variance, gradients)) * (1 if options.absolute_sigma else spread)
