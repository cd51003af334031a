"""The errors of fits that have no dense Jacobian, which are worked out when they are asked for."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxlsq.arrays import Array, is_staging
from jaxlsq.backends.xla.blocks import CPU_BLOCK, InBlocks
from jaxlsq.backends.xla.stepwise import of_fit
from jaxlsq.inference.delta import unfolded
from jaxlsq.portable import xp
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.quota import memory_for_matrices
from jaxlsq.solvers.algebra import Local, Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.errors import FLOOR_ROUNDS, floored, for_errors, score_ratios, with_noise
from jaxlsq.solvers.implicit import undefined
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.solve import WITHOUT_FACTOR
from jaxlsq.solvers.sparse.algebra import Sparse, sparse_jacobian
from jaxlsq.solvers.sparse.inverse import FEW_SOLVES
from jaxlsq.solvers.stages import LOOSEST_ALONE, algebra_of
from jaxlsq.solvers.state import State
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import allows
from jaxlsq.tracing.composing import flat_real
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.sparsity.slopes import sparsity_of

JACOBIANS, SQUARES = 4, 10
"""How many copies of the Jacobian, and of a p×p matrix, are held at once to form a covariance."""
REWEIGHING = 3e-3
"""The most by which the weight of a block changes in the central difference for a sandwich."""


def bytes_for_covariance(structure: Structure) -> int:
    rows = min(structure.points, CPU_BLOCK) if structure.is_divisible else structure.points
    return structure.dtype.itemsize * structure.size * (JACOBIANS * rows + SQUARES * structure.size)


def _is_stepwise(structure: Structure) -> bool:
    return algebra_of(structure) == "sparse" and not is_staging()


def _each_fit(function: Callable[..., Any], problem: Problem, *arrays: Any) -> Any:
    """`function(objective, params, *rows)` of every fit, one at a time."""
    structure, rows = problem.structure, (problem.start, *arrays)
    compiled = _compiled(function, structure)

    def one(i: Any) -> Any:
        own = jax.tree.map(lambda array: xp.asarray(array)[i], rows)
        if function is not _concluded and _is_stepwise(structure):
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


class Quantities(NamedTuple):
    """Functions of the fitted parameters: the flat outputs of a program."""

    program: Program
    inputs: tuple[Array, ...]
    per_fit: tuple[bool, ...]


class Information:
    """What the errors of a `settled` problem come from. One sparse fit keeps its factor."""

    def __init__(self, problem: Problem, dof: Array) -> None:
        if not problem.structure.options.has_plain_errors:
            raise ValueError(
                "HC errors, and those of this likelihood, need the whole covariance, which does "
                "not fit in memory."
            )
        self.problem, self.dof, self._lock = problem, dof, threading.Lock()

    @cached_property
    def _of_first(self) -> "_Informed":
        return _informed(of_fit(self.problem, 0), np.asarray(self.problem.start)[0], self.dof[0])

    @property
    def is_quick(self) -> bool:
        """Whether all of a sparse fit's errors take about as long as the fit did."""
        with self._lock, np.errstate(all="ignore"):
            _, algebra, local = self._of_first.terms[0]
            free = algebra.objective.lower < algebra.objective.upper
            return bool(algebra.has_needed_factor(local, free))

    def errors(
        self,
        quantities: Quantities | None = None,
        nudge: Array | None = None,
        *,
        is_crossed: bool = False,
        is_rough: bool = False,
    ) -> Array:
        """`(B, k)`: those of these, or of a sparse fit's parameters. Their derivative is NaN.

        A `nudge` `(B, p)` shows folds. If it `is_crossed`, a sparse fit gives the covariance.
        If it `is_rough`, the parameters' errors do not wait for a factor that is dear.
        """
        problem, count = self.problem, self.problem.count
        inputs, function = [], _Errors(quantities and quantities.program, is_crossed, is_rough)
        for array, is_own in zip(*quantities[1:], strict=True) if quantities else ():
            inputs.append(array if is_own else xp.broadcast_to(array, (count, *array.shape)))
        if count == 1 and _is_stepwise(problem.structure):
            own = jax.tree.map(lambda array: np.asarray(array)[0], (problem.start, inputs, nudge))
            with self._lock, np.errstate(all="ignore"):
                return function.given(self._of_first, *own)[None]

        @jax.custom_jvp
        def errors(data: Data, start: Array, *rows: Any) -> Array:
            return _each_fit(function, Problem(problem.structure, data, start), *rows)

        @errors.defjvp
        def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
            found = errors(*primals)
            moving = [t for t in jax.tree.leaves(tangents) if t.dtype == found.dtype]
            return found, undefined(moving, jnp.ones(found.shape, bool))

        given = problem.data, problem.start, self.dof, inputs, nudge
        return (errors if is_staging() else errors.fun)(*given)


def projected(problem: Problem, root: Array, targets: Array) -> tuple[Array, Array]:
    """`(B, n + k)`: for a sparse fit's points and priors, the leverages and the fit to `targets`.

    The model's slopes are multiplied by the `root`, in place of their weights.
    """
    return _each_fit(_projected, problem, root, targets)


def _projected(objective: Any, params: Array, root: Array, targets: Array) -> tuple[Array, Array]:
    algebra = Sparse(objective := objective.weighed("levels"))
    local, free = algebra.evaluate(objective, params), objective.lower < objective.upper
    return algebra.projected(local, free, root[: objective.structure.points], targets)


def _concluded(objective: Objective, params: Array) -> Solution:
    minimiser = Minimiser(objective, Orthogonal(), LOOSEST_ALONE)
    local, state = minimiser.algebra.evaluate(objective, params), State.first(params)
    state = state._replace(
        peak=local.norms, steps=state.steps + 1, verdict=jnp.full_like(local.cost, Status.CONVERGED)
    )
    return conclude(minimiser, state, local)[0]


class _Informed(NamedTuple):
    """The covariance is `noise`² times a sum of inverses of JᵀJ."""

    terms: list[tuple[Array, Any, Local]]
    """The coefficient of each, its algebra and its linear model."""
    noise: Array


def _informed(objective: Any, params: Array, dof: Array) -> _Informed:
    """The sandwich A⁻¹ (A + D) A⁻¹ is A⁻¹ less the slope of (A + t D)⁻¹, so it needs no product."""
    blocks, kind = objective.blocks, WITHOUT_FACTOR[algebra_of(objective.structure)]
    local = kind(objective := objective.weighed("levels")).evaluate(objective, params)
    tally = objective.tally(params, local.cost)
    algebra = kind(objective := for_errors(with_noise(objective, tally, dof)))

    def model(algebra: Any, local: Local) -> tuple[Any, Local]:
        if blocks.robust.any() or blocks.is_balanced:
            local = algebra.evaluate(algebra.objective, params)
        if blocks.has_wall and algebra.exact:
            rounds = xp.where(tally.faint.sum() > 0, FLOOR_ROUNDS, xp.zeros_like(local.cost))
            local = floored(algebra.objective, algebra, params, local, rounds)[1]
        return algebra, local

    local, noise = model(algebra, local)[1], objective.settings.noise[0]
    terms = [(1.0, algebra, local)]
    if objective.options.has_block_sandwich:
        fitted = (objective.lower < objective.upper) & (local.norms > 0)
        excess = score_ratios(objective, tally, algebra.leverages(objective, params, local, fitted))
        excess, terms = excess - 1, []
        for sign in 1, -1:
            step = sign * REWEIGHING / xp.maximum(abs(excess).max(), 1)
            level = objective.settings.level / xp.sqrt(1 + step * excess)
            terms.append(((1 - 1 / step) / 2, *model(kind(objective.weighed(level=level)), local)))
    return _Informed(terms, 1 if blocks.is_balanced else noise)


@dataclass(frozen=True)
class _Errors:
    program: Program | None
    is_crossed: bool
    is_rough: bool

    def __call__(self, objective: Any, params: Array, dof: Array, inputs: Any, nudge: Any) -> Array:
        return self.given(_informed(objective, params, dof), params, inputs, nudge)

    def given(self, informed: _Informed, params: Array, inputs: Any, nudge: Any) -> Array:
        rows: Any = self.program and _slopes(self.program, params, inputs, nudge)

        def inverse(algebra: Any, local: Local) -> Array:
            free = algebra.objective.lower < algebra.objective.upper
            if self.is_rough:
                return algebra.rough_variances(local, free)
            if not self.is_crossed:
                return algebra.variances(local, free, rows)
            sides = rows.T.toarray() if sparse.issparse(rows) else rows.T
            return rows @ algebra.preconditioner(local, free)(sides)

        each = [(share, inverse(*model)) for share, *model in informed.terms]
        found = sum(share * part for share, part in each)
        if self.is_crossed:
            return found * informed.noise**2
        found = xp.where(each[0][1] == np.inf, np.inf, xp.maximum(found, 0))
        return xp.sqrt(found) * informed.noise


def _slopes(program: Program, params: Array, inputs: Any, nudge: Array | None) -> Any:
    """`(k, p)`, with chords at folds. Outside a trace, many are a sparse matrix if they can be."""
    count = sum(math.prod(shape) * (1 + (kind.kind == "c")) for shape, kind in program.output_types)
    may_be_sparse = count > FEW_SOLVES and not is_staging() and allows(program, "forward")
    sparsity = sparsity_of(program) if may_be_sparse else None
    if not sparsity and JACOBIANS * params.itemsize * count * len(params) > memory_for_matrices():
        raise ValueError(
            f"The slopes of {count:,} values by {len(params):,} parameters do not fit in memory. "
            "Ask for fewer at a time."
        )

    @cache
    def at(nudges: int) -> Any:
        moved = params + nudges * nudge if nudges else params  # type: ignore[operator]
        if sparsity:
            return sparse_jacobian(sparsity, moved, inputs)
        return xp.asarray(_jacobian(program, count < len(params))(moved, inputs))

    if nudge is None or not sparsity:
        return at(0) if nudge is None else unfolded(at, nudge)
    found = at(0).copy()
    places = found.tocoo().coords
    found.data = unfolded(lambda nudges: at(nudges)[places], nudge[found.indices])
    return found


@lru_cache(maxsize=8)
def _jacobian(program: Program, is_wide: bool) -> Callable[..., Array]:
    def values(params: Array, inputs: Any) -> Array:
        return flat_real(program(program.leaves(params), inputs), params.dtype)

    goes_back = allows(program, "reverse") and (is_wide or not allows(program, "forward"))
    return jax.jit((jax.jacrev if goes_back else jax.jacfwd)(values))
