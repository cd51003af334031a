"""Before a kernel is trusted on a card, it must solve simulated fits there as the CPU does."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, precision
from jaxlsq.backends.fused.cpu import run
from jaxlsq.backends.fused.cpu.reducing import run_reduction
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.cuda.launching import BLOCK
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.table import Fits, blank_table
from jaxlsq.caching import Recent
from jaxlsq.inference.wald import row_norms
from jaxlsq.problem.problem import Data, Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import State
from jaxlsq.status import BackendWarning, Role, Status

FITS, WARPS = 2 * BLOCK + 3, 3
"""More than a block of threads, and not a whole number of them. Some take a second fit."""
SPREAD, NOISE = 0.02, 0.003
"""Of the true parameters about the start, and of y about the model, as shares of their sizes."""
SAME_ESTIMATE, SAME_ERROR = 0.1, 0.05
"""In standard errors, and as a share of them."""
SAME_SUM = 0.01
"""As a share of its greatest size in any fit."""
MOST_UNLIKE = 0.1
"""A warp sums in another order than the CPU, which may send this share of fits another way."""
REMEMBERED = 4 * cuda.CACHED_KERNELS

_faults = Recent(REMEMBERED)
"""By card and kernel; empty for one that passed."""
_lock = threading.Lock()


def fault_on(device: Any, problem: Problem, task: Stage | Reduction) -> str | None:
    """What is wrong with this task's kernels on this card, if anything. It is warned of once."""
    # The layout depends on the size of a launch, which `vmap` or the filling of a chunk may raise.
    counts = 1, 2**31 if is_staging() else 4 * problem.count
    specs = dict.fromkeys(cuda.spec_for(problem.structure, task, problem.data, n) for n in counts)
    return next(filter(None, (_fault_of(device, problem, spec) for spec in specs)), None)


def _fault_of(device: Any, problem: Problem, spec: cuda.CudaRecipe) -> str:
    with _lock:
        if (fault := _faults.get(key := (device, cuda.kernel_for(spec).ptx))) is None:
            # A new thread is outside any trace that this one is in.
            with ThreadPoolExecutor(1) as pool:
                fault = pool.submit(_tried, device, problem, spec).result()
            if "RESOURCE_EXHAUSTED" not in fault:
                _faults.put(key, fault)
            if fault and problem.structure.options.backend == "auto":
                message = f"This model runs on the slower back end, since {fault}."
                warnings.warn(message, BackendWarning, stacklevel=2)
    return fault


def _tried(device: Any, problem: Problem, spec: cuda.CudaRecipe) -> str:
    structure, task, chosen = problem.structure, spec.program.task, np.ones(FITS, bool)

    def launch(data: Data, begin: Array, chosen: Array) -> Any:
        found = cuda.run_task(spec, structure, data, begin, chosen, WARPS)
        if isinstance(task, Reduction):
            return next(iter(found.values()))
        return cuda.concluded(structure, task, chosen, found)[0]

    with precision(x64=structure.dtype == np.float64), np.errstate(all="ignore"):
        trial = _simulated(problem)
        begin, agrees = _sums(trial, task) if isinstance(task, Reduction) else _fits(trial, task)
        try:
            arguments = jax.device_put((trial.data, begin, chosen), device)
            found = jax.device_get(jax.jit(launch)(*arguments))
        except Exception as error:
            why = str(error).strip().partition("\n")[0][:200]
            return f"the kernel could not be launched on {device.device_kind} ({why})"
        if not agrees(found):
            return f"the kernel's answers on {device.device_kind} differed from the CPU's"
    return ""


def _fits(trial: Problem, stage: Stage) -> tuple[Array, Callable[[Solution], bool]]:
    """What each fit begins with, and a test of whether solutions are the CPU's."""
    begin = np.array([p if stage.first else State.first(p).packed() for p in trial.start])
    expected = blank_table(trial, masked=False, basis=stage.is_traced)
    run.run_stage(trial, stage, Fits(range(FITS), None if stage.first else begin), expected)
    return begin, partial(_agree, expected=expected)


def _sums(trial: Problem, task: Reduction) -> tuple[Array, Callable[[Array], bool]]:
    """The like for a reduction. Its arguments are the start if they have its shape, or near one."""
    structure, rng = trial.structure, np.random.default_rng(0)
    arrays = [
        trial.start if shape == (structure.size,) else rng.uniform(0.5, 2, (FITS, *shape))
        for shape in task.shapes
    ]
    rows = task.packed(arrays, structure.dtype)
    expected = run_reduction(structure, task, trial.data, rows)
    margin = SAME_SUM * np.where(np.isfinite(expected), abs(expected), 0).max(axis=0)

    def agrees(found: Array) -> bool:
        unlike = ~(abs(found - expected) <= margin) & np.isfinite(expected)
        return bool(unlike.sum() <= MOST_UNLIKE * np.isfinite(expected).sum())

    return rows, agrees


def _simulated(problem: Problem) -> Problem:
    """Fits like the problem's first, with y drawn about the model near the start."""
    structure, rng = problem.structure, np.random.default_rng(0)

    def like_first(per_fit: bool, array: Array, stand_in: Any) -> np.ndarray:
        """A traced array has no values yet, and gets those of `stand_in`."""
        shape = array.shape[per_fit:]
        if is_traced(array):
            one = np.broadcast_to(stand_in(shape), shape).astype(array.dtype)
        elif isinstance(array, jax.Array) and per_fit:
            one = np.asarray(array.addressable_data(0)[0])
        else:
            one = np.asarray(array[0] if per_fit else array)
        return np.repeat(one[None], FITS, axis=0) if per_fit else one

    def near_one(shape: tuple[int, ...]) -> np.ndarray:
        return rng.uniform(0.5, 2, shape)

    stand_ins = structure.per_fit.map(lambda _: near_one)
    stand_ins = stand_ins._replace(lower=lambda _: -np.inf, upper=lambda _: np.inf)
    data = structure.per_fit.map(like_first, problem.data, stand_ins)
    start = np.nan_to_num(like_first(True, problem.start, near_one), nan=1.0)
    start = np.clip(start, data.lower, data.upper)
    truth = np.clip(start * rng.normal(1, SPREAD, start.shape), data.lower, data.upper)
    y = run.evaluate(Problem(structure, data, truth.astype(structure.dtype)), gradients=False)[0]
    y = y * rng.normal(1, NOISE, y.shape)
    # Every third fit lacks a point, so that one fit's data cannot pass for another's.
    y[::3, -1] = np.nan
    return Problem(structure, data._replace(y=y.astype(structure.dtype)), start)


def _agree(found: Solution, expected: Solution) -> bool:
    """Each fit has counted its own points, and those with a clear answer have found it."""
    clear = (expected.status == Status.CONVERGED) & (expected.roles != Role.UNDETERMINED).all(1)
    ours, theirs = row_norms(found.cov_root), row_norms(expected.cov_root)
    rounding = np.sqrt(np.finfo(theirs.dtype).eps) * abs(expected.params)
    # With no degrees of freedom there are no errors.
    margin = np.fmax(SAME_ESTIMATE * theirs, rounding)
    alike = (abs(found.params - expected.params) <= margin) & (
        np.isnan(theirs) | (abs(ours - theirs) <= np.maximum(SAME_ERROR * theirs, rounding))
    )
    if expected.errors is not None:
        is_near = np.isclose(found.errors, expected.errors, SAME_ERROR, 0, equal_nan=True)  # type: ignore[arg-type]
        alike &= is_near | (abs(found.errors - expected.errors) <= rounding)
    unlike = clear & ~(alike.all(axis=1) & (found.status == expected.status))
    return bool((found.n_obs == expected.n_obs).all() and unlike.sum() <= MOST_UNLIKE * clear.sum())
