"""Integrates a model's differential equations only as finely as its data need.

Most of a fit's steps only approach the minimum, and a loose tolerance serves for those. So a few
fits are solved loosely, and then go on at a fine tolerance; and at the finest, if even that may
have moved an estimate.

In a large batch that is done for a sample. How far it moves their estimates gives the tolerance of
the whole batch. A fit whose errors turn out to be too small for that goes on likewise.

Unless a small value may count as much as a large one, the tails of decays are not followed at
first. They are in any fit that then goes astray, or moves far at the fine tolerance.

A global fit, one with a history and one under a transform are not pieced together so. They are
solved at the default tolerance, and again at the finest if their errors are too small for that.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.backends.fused.cpu import integrating  # noqa: F401 (it lowers the integrator)
from jaxlsq.backends.table import enter, enter_better
from jaxlsq.devices import resident_leaves
from jaxlsq.noise.base import Gaussian
from jaxlsq.noise.normal import Relative
from jaxlsq.ode.solve import RTOL
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import BATCH_TOLERANCE
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import MOVES, ODE
from jaxlsq.tracing.dependence import after
from jaxlsq.tracing.program import Program

LEAST_FITS, SAMPLE = 128, 16
LOOSE, FINE, FINEST = 1e-4, 1e-8, 1e-12
AMPLIFICATION = 3
"""Of the tolerance in an estimate's relative error, unless more is seen."""
AIM, MOST_SHIFT = 2e-3, 4e-3
"""In standard errors: for the worst of the sample, and for any fit as far as that tells."""
FEW_IN_DOUBT = 0.01
"""A loose tolerance makes the cost rough, which stalls the odd fit. Up to this share, or one fit,
begin again at the fine tolerance, which takes far less time than to compile a later stage."""
EVEN = 3
"""Weights within this factor of one another give a tail no special say."""
_HARMLESS = MOVES | {ODE, "add", "sub", "neg", "abs", "max", "min"}
_HARMLESS |= {"gather", "dynamic_slice", "select_n", "convert_element_type", "copy"}
"""These do not magnify the error of a small value."""
_PRODUCTS = ("mul", "div", "dot_general")
Solve = Callable[..., tuple[Solution, Any]]
"""`solve(problem, mask)`. With `again=True`, its work does not count as progress. If no more fits
than `may_leave` need a later stage, they are left as stalled."""


@lru_cache(maxsize=32)
def _places(program: Program, name: str = "rtol") -> list[int]:
    """Among its floats, those of this part of each `Control` that the user left to be chosen."""
    found = [
        getattr(op.params["system"].tree.unflatten(op.args).control, name)
        for op in program.ops
        if op.primitive.name == ODE and op.params["system"].has_default_accuracy
    ]
    return [place for place, variable in enumerate(program.floats) if variable in found]


def _at(problem: Problem, value: float, name: str = "rtol") -> Problem:
    floats, *others = problem.data.inputs
    floats = np.array(floats)
    floats[_places(problem.structure.program, name)] = value
    return replace(problem, data=problem.data._replace(inputs=(floats, *others)))


@lru_cache(maxsize=32)
def _magnifies(program: Program) -> bool:
    """Whether it does more with a solution than to add up multiples of its states.

    It may take a logarithm, or give each time a factor of its own.
    """
    solutions = [op.outs[0] for op in program.ops if op.primitive.name == ODE]
    solved, shapes = after(program, solutions), [program.shape(v)[-2:] for v in solutions]
    # The sizes of a factor that is the same at all times.
    even = {1} | ({states for _, states in shapes} - {times for times, _ in shapes})
    for op in program.ops:
        if solved.isdisjoint(op.args):
            continue
        name, others = op.primitive.name, (v for v in op.args if v not in solved)
        if name in _PRODUCTS:
            is_uneven = any(math.prod(program.shape(v)) not in even for v in others)
            if is_uneven or (name == "div" and op.args[1] in solved):
                return True
        elif name not in _HARMLESS:
            return True
    return False


def _weighs_tails(problem: Problem) -> bool:
    structure, weight = problem.structure, np.asarray(problem.data.weight)
    noises = structure.options.blocks.noises
    # Residuals that the user writes may hold any weights.
    is_plain = structure.options.has_y and all(
        isinstance(noise, Gaussian) and not (noise.vectors or isinstance(noise, Relative))
        for noise in noises
    )
    is_uneven = (weight > 0) & (EVEN * weight < weight.max(axis=-1, keepdims=True))
    return not is_plain or bool(is_uneven.any()) or _magnifies(structure.program)


def _is_fixed(problem: Problem) -> bool:
    return not _places(problem.structure.program) or problem.structure.per_fit.inputs[0]


@np.errstate(all="ignore")
def _is_too_coarse(solution: Solution) -> Array:
    """`(B,)`: whether the default tolerance may have moved a fit's estimates."""
    errors, xp = solution.errors, namespace(solution.params)
    if solution.params.dtype != np.float64 or (errors is None and solution.cov_root is None):
        return xp.zeros(solution.status.shape, bool)
    roots: Any = solution.cov_root if errors is None else errors[..., None]
    variances = ((roots / solution.params[..., None]) ** 2).sum(axis=-1)
    is_short = (variances > 0) & (variances < (AMPLIFICATION * RTOL / MOST_SHIFT) ** 2)
    return (solution.status == Status.CONVERGED) & is_short.any(axis=1)


def finely_as_a_whole(problem: Problem, solve: Callable[[Problem], tuple[Solution, Any]]) -> Any:
    """What `solve` gives for an eager global fit."""
    found = solve(problem)
    if _is_fixed(problem) or not _is_too_coarse(found[0]).any():
        return found
    finer = solve(_at(problem, FINEST))
    return finer if (finer[0].status == found[0].status).all() else found


def finely_under_trace(
    problem: Problem, chosen: Array, solve: Callable[..., Solution], *, is_global: bool
) -> Solution:
    """What `solve(data, start, chosen)` gives. It is in a loop, so that it is compiled once."""
    data, start = problem.data, problem.start
    if _is_fixed(problem) or problem.structure.dtype != np.float64:
        return solve(data, start, chosen)
    solve = jax.jit(solve)
    floats, places = jnp.asarray(data.inputs[0]), np.array(_places(problem.structure.program))

    def turn(carry: tuple[Solution, Array], rtol: Array) -> tuple[Any, None]:
        (last, pending), is_first = carry, rtol == RTOL

        def solved() -> Solution:
            inputs = (floats.at[places].set(rtol), *data.inputs[1:])
            found = solve(data._replace(inputs=inputs), start, pending)
            is_better = pending & (found.status == Status.CONVERGED)
            is_new = is_first | (is_better.any() if is_global else is_better)
            return jax.tree.map(lambda new, old: jnp.where(is_new, new.T, old.T).T, found, last)

        found = lax.cond(is_first | pending.any(), solved, lambda: last)
        is_short = _is_too_coarse(found)
        return (found, chosen & (is_short.any() if is_global else is_short)), None

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, data, start, chosen))
    return lax.scan(turn, (blank, chosen), np.array([RTOL, FINEST]))[0][0]


def as_finely_as_needed(problem: Problem, mask: Array | None, solve: Solve) -> Any:
    """What `solve` gives."""
    structure = problem.structure
    if _is_fixed(problem):
        return solve(problem, mask)
    if any(not leaf.is_fully_addressable for leaf in resident_leaves(problem.data)):
        return solve(problem, mask)
    if structure.options.history:
        found, backend = solve(problem, mask)
        if len(fits := np.flatnonzero(_is_too_coarse(found))):
            finer = solve(_at(problem.take(fits), FINEST), None, again=True)[0]
            enter_better(found, fits, finer, finer.status == Status.CONVERGED)
        return found, backend
    chosen = np.arange(problem.count) if mask is None else np.flatnonzero(mask)
    # A refit begins near its minimum, and its cost is compared with the first fit's.
    rtol, error = (FINE, AMPLIFICATION * FINE) if structure.options.held else (LOOSE, np.inf)
    if (weighs_tails := _weighs_tails(problem)) or not structure.options.held:
        problem = _at(problem, 0 if weighs_tails else 1, "depth")
    if len(chosen) >= LEAST_FITS and not structure.options.held:
        sample = problem.take(chosen[np.linspace(0, len(chosen) - 1, SAMPLE).astype(int)])
        rtol, error = _calibrated(sample, solve)
    few = max(FEW_IN_DOUBT * len(chosen), 1) * (rtol > FINE)
    found, backend = solve(_at(problem, rtol), mask, may_leave=few)
    is_enough = (found.status == Status.CONVERGED) & (error <= MOST_SHIFT * _precision(found))
    # A fit that has used up its steps would only do so again, and more slowly.
    is_enough |= (found.status == Status.MAX_STEPS) & (len(chosen) >= LEAST_FITS)
    if rtol == FINE:
        is_enough |= (found.status != Status.CONVERGED) | np.isnan(_precision(found))
    if len(fits := chosen[~is_enough[chosen]]):
        backend = _refine(problem, found, fits, solve, rtol) or backend
    return found, backend


def _calibrated(sample: Problem, solve: Solve) -> tuple[float, float]:
    """The batch's tolerance, and the relative error that it leaves in an estimate."""
    fine = solve(_at(sample, LOOSE), None, again=True)[0]
    loose = fine.params.copy()
    _refine(sample, fine, np.arange(sample.count), solve, LOOSE)
    if fine.errors is None or not (good := fine.status == Status.CONVERGED).any():
        return LOOSE, np.inf
    with np.errstate(all="ignore"):
        precisions = _precision(fine)[good]
        error = np.max(_shifts(loose, fine)[good] * precisions)
        # A move within the batch's own tolerance is not made, and so is not seen.
        error = np.maximum(error, BATCH_TOLERANCE * precisions.min())
        share = np.minimum(AIM * precisions.min() / error, 1)
    # At nearly the fine tolerance it is quicker to approach loosely.
    return (LOOSE * share, error * share) if LOOSE * share > 10 * FINE else (LOOSE, np.inf)


def _refine(problem: Problem, table: Solution, fits: Array, solve: Solve, rtol: float) -> Any:
    """Enter these fits at a finer tolerance than `rtol`. It gives the back end if that has changed.

    Only a plain minimum can be gone on from. Any other verdict rests on the way that led to it.
    """
    finer, before, backend = FINE if rtol > FINE else FINEST, table.params[fits], None

    def is_plain() -> Array:
        is_open = (table.roles[fits] == Role.UNDETERMINED).any(axis=1)
        return (table.status[fits] == Status.CONVERGED) & ~is_open

    def part(fits: Array, *, with_tails: bool) -> Problem:
        some = _at(problem if len(fits) == problem.count else problem.take(fits), finer)
        return _at(some, 0, "depth") if with_tails else some

    if len(near := fits[is_plain()]):
        onward = part(near, with_tails=finer == FINEST).with_start(table.params[near])
        found = solve(onward, None, again=True)[0]
        enter(table, near, found._replace(steps=found.steps + table.steps[near]))
    if len(rest := fits[~is_plain()]):
        found, backend = solve(part(rest, with_tails=True), None, again=True)
        enter(table, rest, found)
    if finer == FINE and table.errors is not None:
        found = Solution._make(None if column is None else column[fits] for column in table)
        is_short = _shifts(before, found) * (FINE / rtol) > AIM
        is_short |= MOST_SHIFT * _precision(found) < AMPLIFICATION * FINE
        if len(short := fits[is_short & is_plain()]):
            _refine(problem, table, short, solve, FINE)
    return backend if len(rest) == problem.count else None


@np.errstate(all="ignore")
def _shifts(params: Array, solution: Solution) -> Array:
    """`(B,)`: how far these are from the estimates, in standard errors."""
    errors: Any = solution.errors
    return np.fmax.reduce(np.where(errors > 0, abs(params - solution.params) / errors, 0), axis=1)


@np.errstate(all="ignore")
def _precision(solution: Solution) -> Array:
    """`(B,)`: the least relative error of any of a fit's estimates; NaN if they have none."""
    if solution.errors is None:
        return np.full(len(solution.sse), np.nan)
    ratios = np.where(solution.errors > 0, solution.errors / abs(solution.params), np.inf)
    least = np.fmin.reduce(ratios, axis=1)
    return np.where(solution.sse > 0, np.where(least < np.inf, least, np.nan), 0)
