"""Solves SciPy's problem with the best derivatives that give the values of plain NumPy."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy.optimize import OptimizeResult
from scipy.sparse.linalg import LinearOperator

from jaxlsq.arrays import Array, precision
from jaxlsq.batch.driver import solve_setup
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.verify import agree
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.data import first_position
from jaxlsq.problem.options import STEPS, Request
from jaxlsq.problem.setup import Setup
from jaxlsq.results.fit.result import FitResult
from jaxlsq.scipy.jacobians import differences, scale_rows
from jaxlsq.scipy.residuals import Models, Residuals, off_bounds
from jaxlsq.scipy.settings import Settings
from jaxlsq.solvers.stages import DENSE_ENTRIES, DENSE_PARAMETERS
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import integrates

NUDGE = 1e-3
"""The relative move by which a trace is tested for having lost its hold on a parameter."""
AGREEMENT = 1e-9
"""How closely a trace must match NumPy, relative to the largest value, nudged or not."""
INTEGRATED_AGREEMENT = 1e-5
"""The like for a model that solves a differential equation."""
HISTORY_ENTRIES = 10**7
"""The most numbers that a large `max_nfev` may reserve for the steps that a callback sees."""

STOPPED, FAILED, EXHAUSTED, SOLVED = -2, -1, 0, 1
"""SciPy's codes for `status`."""


class NotFiniteError(ValueError):
    """The residuals cannot be evaluated at the start."""


class Run:
    """One minimisation. It ends at `x`, with SciPy's `status` and a `message`."""

    def __init__(
        self,
        residuals: Residuals,
        start: Array,
        bounds: tuple[Array, Array],
        settings: Settings,
        jacobian: Callable[[Array], Any] | None,
        *,
        traceable: bool,
    ) -> None:
        self.residuals, self.bounds, self.settings = residuals, bounds, settings
        self.loss, self.traceable = settings.the_loss, traceable
        self.size = residuals.target.size
        self.is_huge = self.size * start.size > DENSE_ENTRIES
        self.is_large = self.is_huge or start.size > DENSE_PARAMETERS
        self.jacobian = jacobian or differences(residuals.values, self.size, settings, bounds)
        self.start = self._finite_start(start)
        first_cost = self.loss.cost(residuals(self.start))
        if jacobian:
            # Later, a ValueError of its own would pass for a step out of the model's domain.
            jacobian(self.start)
        self.models = Models(residuals, self.loss, self.start)
        self.request = self._request()
        with precision():
            self._solve()
        self._conclude()
        self.fun = self._last_residuals()
        if settings.verbose:
            print(
                f"{self.message}\nFunction evaluations {self.nfev}, initial cost "
                f"{first_cost:.4e}, final cost {self.loss.cost(self.fun):.4e}."
            )

    def _conclude(self) -> None:
        codes = {Status.CONVERGED: SOLVED, Status.MAX_STEPS: EXHAUSTED}
        self.x, self.nfev = np.array(self.fit.solution), int(self.fit.steps) + 1
        self.status = codes.get(self.fit.status, FAILED)
        if self.status == EXHAUSTED and self.settings.max_nfev and self._is_close_enough():
            self.status = SOLVED
        if self.settings.max_nfev == 1 and self.nfev > 1:
            # The solver cannot be asked for no step at all.
            self.x, self.nfev, self.status = self.start, 1, EXHAUSTED
        elif self.request.history:
            self._replay()

    def _is_close_enough(self) -> bool:
        """By SciPy's tolerances. The solver's own are far tighter, and take more evaluations."""
        if self.is_large:
            return False
        residuals, settings = self.residuals(self.x), self.settings
        roots, slope = self.loss.roots(residuals)
        with precision():
            problem = self.setup.problem.with_start(self.x[None])
            columns = evaluate(problem, gradients=True, traced=False)[1][0, : self.size]
        columns = columns * slope[:, None] if self.loss.built_in else columns
        gradient, (lower, upper) = roots @ columns, self.bounds
        free = ~((self.x <= lower) & (gradient > 0) | (self.x >= upper) & (gradient < 0))
        lengths = np.linalg.norm(columns := columns[:, free], axis=0)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            return False
        step = np.linalg.lstsq(columns / lengths, roots)[0]
        gain = np.sum((columns / lengths @ step) ** 2)
        is_flat = gain <= (settings.ftol or 0) * (roots @ roots)
        return bool(
            is_flat
            or np.linalg.norm(step) <= (settings.xtol or 0) * np.linalg.norm(self.x[free] * lengths)
        )

    @property
    def message(self) -> str:
        if self.status == STOPPED:
            return "The callback stopped the fit."
        if self.status == EXHAUSTED:
            limit = f"The maximum number of function evaluations is exceeded (maxfev = {self.nfev})"
            return f"{limit}. Start nearer the answer, set bounds, or raise the limit."
        if self.status == SOLVED:
            return Status.CONVERGED.message
        return self.fit.status.advice(starts="jaxlsq.fit with starts=")

    def _finite_start(self, start: Array) -> Array:
        if np.isfinite(self._or_nan(self.residuals, start)).all():
            return start
        start = off_bounds(start, *self.bounds)
        if (bad := ~np.isfinite(self.residuals(start))).any():
            raise NotFiniteError(
                f"Residuals are not finite in the initial point, at {first_position(bad)}. Check "
                "the data there, and start where the model is defined."
            )
        return start

    @staticmethod
    def _or_nan(function: Callable[[Array], Array], params: Array) -> Array:
        try:
            return function(params)
        except Exception:
            return np.array(np.nan)

    def _named(self, params: Array) -> dict[str, Array]:
        return {f"leaves{i}": leaf for i, leaf in enumerate(self.residuals.leaves(params))}

    def _request(self) -> Request:
        settings, loss = self.settings, self.loss.built_in or "squared"
        history = settings.callback is not None or settings.verbose == 2
        most = max(STEPS, HISTORY_ENTRIES // self.start.size) if history else 2**30
        steps = int(np.clip(settings.max_nfev - 1, 1, most)) if settings.max_nfev else None
        lower, upper = map(self._named, self.bounds)
        return Request(
            traced=False,
            bounds={name: (lower[name], upper[name]) for name in lower},
            # The weights are in the model and errors are scaled later, so one compilation serves.
            sigma=1.0,
            absolute_sigma=loss == "squared",
            loss=loss,
            loss_scale=None if loss == "squared" else self.loss.scale,
            max_steps=steps,
            history=history,
        )

    def _build(self, model: Callable[..., Any], start: Array | None = None) -> Setup:
        p0 = self._named(self.start if start is None else start)
        return curve_problem(model, None, self.models.target, p0, self.request, batched=False)

    def _fit(self, setup: Setup) -> bool:
        """Fit, and say whether the derivatives served."""
        self.setup, self.fit = setup, FitResult.of(setup, solve_setup(setup, self.request))
        self.models.raise_pending()
        return self.fit.status in (Status.CONVERGED, Status.MAX_STEPS)

    def _solve(self) -> None:
        models, settings, jacobian, large = self.models, self.settings, self.jacobian, self.is_large
        chosen = not large and (callable(settings.jac) or settings.diff_step is not None)
        # A Jacobian that is only roughly right stalls the solver, so the others follow it.
        if jacobian and chosen and self._fit(self._build(models.with_jacobian(jacobian, large))):
            return
        if self.traceable and self._fit_traced():
            return
        if jacobian and not chosen:
            self._fit(self._build(models.with_jacobian(jacobian, large)))
        else:
            self._fit(self._build(models.black_box()))

    def _fit_traced(self) -> bool:
        """Fit with exact derivatives, if the trace is the same function at the start and the end.

        It need not be: a model may catch the error that a tracer raises, ask for the type of a
        parameter, or use a function whose counterpart in JAX differs.
        """
        try:
            setup = self._build(self.models.traced())
        except Exception:
            # The function has run on plain numbers, so whatever it raises is about the tracer.
            return False
        if not self._agrees(setup, self.start):
            return False
        self._fit(setup)
        return self.fit.status != Status.NON_FINITE and self._agrees(setup, self.fit.solution)

    def _last_residuals(self) -> Array:
        """Those that were minimised: the error of SciPy's integrator would pass for noise."""
        problem = self.setup.problem.with_start(self.x[None])
        if not (self.loss.built_in and integrates(problem.structure.program)):
            return self.residuals(self.x)
        with precision():
            values = evaluate(problem, gradients=False, traced=False)[0]
        return values[0, : self.size] - self.residuals.target

    def _nudged(self, params: Array) -> Array:
        uneven = np.random.default_rng(0).uniform(NUDGE / 2, NUDGE, params.size)
        move = uneven * np.where(params == 0, 1, abs(params))
        return np.clip(params + np.where(params + move > self.bounds[1], -move, move), *self.bounds)

    def _agrees(self, setup: Setup, params: Array) -> bool:
        points = (self._nudged(params), params)
        plain = np.array(np.broadcast_arrays(*(self._or_nan(self.models.plain, p) for p in points)))
        problems = (setup.problem.with_start(point[None]) for point in points)
        traced = np.vstack([evaluate(p, gradients=False, traced=False)[0] for p in problems])
        # As one row, since the residuals at a solution may be all rounding.
        plain = np.broadcast_to(plain.reshape(2, -1), traced.shape)
        if not integrates(setup.problem.structure.program):
            return agree(traced.ravel(), plain.ravel(), AGREEMENT)
        if agree(traced.ravel(), plain.ravel(), INTEGRATED_AGREEMENT):
            return True
        # SciPy's integrators may be far off at their tolerances, so ours has the last word.
        own = [self._or_nan(self.models.with_twins, point) for point in points]
        return agree(traced.ravel(), np.ravel(np.broadcast_arrays(*own)), INTEGRATED_AGREEMENT)

    def _replay(self) -> None:
        """Show each step that was taken to the callback, and end at the one where it stops."""
        callback, path = self.settings.callback, self.fit.history.values
        wants_result = callback and "intermediate_result" in inspect.signature(callback).parameters
        for count, step in enumerate(1 + np.flatnonzero(np.diff(path, axis=0).any(axis=1)), 1):
            x = np.array(path[step])
            fun = self.residuals(x)
            state = OptimizeResult(x=x, fun=fun, cost=self.loss.cost(fun), nit=count, nfev=step + 1)
            if self.settings.verbose == 2:
                print(f"Iteration {count:>4}  nfev {state.nfev:>4}  cost {state.cost:.4e}")
            try:
                if callback and wants_result:
                    callback(intermediate_result=state)
                elif callback:
                    callback(x.copy())
            except StopIteration:
                self.x, self.nfev, self.status = np.array(path[step]), int(step) + 1, STOPPED
                return

    @cached_property
    def slopes(self) -> Any:
        """The Jacobian `(m, n)` of the residuals at `x`, without the loss."""
        if self.jacobian and (
            callable(self.settings.jac) or self.settings.jac_sparsity is not None
        ):
            return self.jacobian(self.x)
        if self.is_huge and self.fit.cov_root is None:
            matrix = self._operator()
        else:
            with precision():
                problem = self.setup.problem.with_start(self.x[None])
                matrix = evaluate(problem, gradients=True, traced=False)[1][0, : self.size]  # type: ignore[index]
        if self.loss.built_in:
            return matrix
        slope = self.loss.roots(self.fun)[1]
        return scale_rows(np.divide(1, slope, np.zeros_like(slope), where=slope != 0), matrix)

    def _operator(self) -> LinearOperator:
        problem, residuals = self.setup.problem, self.residuals

        def values(params: Array) -> Array:
            leaves = residuals.leaves(params)
            return problem.structure.program(leaves, problem.data.inputs)[0][: self.size]

        def times(vector: Array, transpose: bool = False) -> Array:
            vector = np.ravel(vector).astype(float)
            with precision():
                if transpose:
                    return np.array(jax.vjp(values, self.x)[1](vector)[0])
                return np.array(jax.jvp(values, (self.x,), (vector,))[1])

        shape = (self.size, self.x.size)
        return LinearOperator(shape, times, lambda vector: times(vector, True), dtype=float)
