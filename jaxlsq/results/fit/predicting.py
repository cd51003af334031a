"""A result that holds its model and its data, and so can give values and bands."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.verify import (
    changed_sse,
    check_own_indices,
    overrun_fits,
    plain_values,
    verify_values,
    with_own_integrator,
)
from jaxlsq.devices import fetched, spans_processes
from jaxlsq.inference import wald
from jaxlsq.inference.delta import unfolded
from jaxlsq.models.convolved import check_new_x
from jaxlsq.models.terms import Terms
from jaxlsq.problem import axes, orthogonal
from jaxlsq.problem.axes import Marked, bare
from jaxlsq.problem.correlated import decorrelated
from jaxlsq.problem.data import check_choice
from jaxlsq.problem.integers import kept_whole, with_indices
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs, as_x, flat_x
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.results import inversion
from jaxlsq.results.base import Result
from jaxlsq.results.fit import balance, statistics
from jaxlsq.results.fit.assemble import free_positions
from jaxlsq.results.fit.holding import Holding, with_data
from jaxlsq.results.fit.source import CHANGED
from jaxlsq.results.pytree import result_type
from jaxlsq.tracing.analysis import integrates
from jaxlsq.tracing.blackbox import Blackbox

ONE_CURVE = (
    "invert needs a curve with one real y at each x, and one number as x. Of a joint fit, ask one "
    "experiment: result[name].invert(y)."
)


@result_type
class Predicting(Holding):
    """What `FitResult` has in order to evaluate its model."""

    settings: Array = None
    """What the fit settled beside its parameters; see `Blocks.settings`."""

    @property
    def _free(self) -> Any:
        return free_positions(self.source.model.free, self.layout)

    @property
    def _free_values(self) -> Array:
        """`(B, p)`: where the solver stopped, without fixed and tied parameters."""
        return self.solution.reshape(-1, self.layout.size)[:, self._free]

    @property
    def _measured(self) -> Any:
        """The points that have errors in x, if any do."""
        return orthogonal.points_in(self.per_fit)

    def _problem(self) -> Problem:
        data, x, per_fit = fetched((self.data, self.x, self.per_fit))
        problem, source = self.source.problem(data, x, per_fit, self._free_values), self.source
        if isinstance(source.model.function, Blackbox) and not self._is_traced:
            # There is no trace to compare, but the sse must still be what it was.
            common = source.args if x is None else x
            setup = Setup(**source.specified(), problem=problem, x=common, per_fit=per_fit)
            ends = self._rows((self.status_code, self.sse, self.settings), slice(None))
            if changed_sse(setup, problem.start, *ends):
                raise RuntimeError(CHANGED)
        return dataclasses.replace(problem, data=problem.structure.widened(problem.data))

    def _evaluate(self, problem: Problem, *, gradients: bool = False) -> tuple[Array, Any]:
        """Flat values `(*batch, n)`, NaN where the fit failed, and perhaps `(*batch, n, free)`."""
        values, slopes = evaluate(problem, gradients=gradients, traced=self._is_traced)
        self.source.model.raise_pending()
        return self._if_converged(
            self._batched(values)
        ), slopes if slopes is None else self._batched(slopes)

    def _slopes_at(self, problem: Problem) -> tuple[Array, Any]:
        """The model's values, and its slopes `(*batch, n, p)` with chords where it is folded."""
        values, slopes = self._evaluate(problem, gradients=True)
        nudge = self._nudge

        def at(nudges: int) -> Array:
            moved = problem.with_start(problem.start + nudges * own.reshape(problem.start.shape))
            return self._evaluate(moved, gradients=True)[1] if nudges else slopes

        if nudge is not None:
            slopes = unfolded(at, (own := nudge[..., self._free])[..., None, :], axis=-2)
        if self.source.model.free != self.layout:
            slopes = slopes @ np.eye(self.layout.size, dtype=slopes.dtype)[self._free]
        return values, slopes

    def _at(
        self,
        x: Any,
        model: BoundModel | None = None,
        *,
        gradients: bool = False,
        points: Any = None,
    ) -> tuple[Array, Any, Outputs]:
        """As `_evaluate`, at a new x or of another model; and the structure of the values.

        The model is wrapped for errors in x only if their `points` are given.
        """
        is_eager = not (self._is_traced or spans_processes(self.x))
        if is_eager and isinstance(self.source.model.function, Blackbox):
            self._problem()
        elif is_eager:
            self.source.retrace(self.data, self.x, self.per_fit, self._free_values)
        model, params = model or self.source.model, self._free_values
        per_fit_x = isinstance(x, Marked) and x.is_per_fit
        if isinstance(model.function, Terms) and x is not None:
            x = model.function.read(bare(x))

        def stated(new: Any) -> tuple[Any, ...]:
            per_fit = dict(self.per_fit) if x is None else {"fixed": self.per_fit.get("fixed", {})}
            if per_fit_x:
                per_fit["x"], new = flat_x(new, self.batch_shape), None
            common, per_fit = fetched((new, orthogonal.with_points(per_fit, points)))
            return common, per_fit, *self.source.prediction(model, common, per_fit, params)

        if x is None:
            found = stated(self.x if self.source.args is None else self.source.args)
        elif self.source.args is not None:
            raise TypeError("A result of least_squares has no x; call your function on params.")
        else:
            check_new_x(model.function, self.x, new := as_x(bare(x), per_fit=per_fit_x))
            found = with_indices(stated, bare(x), new, model.function)
        common, per_fit, problem, outputs, needs_check = found
        values, slopes = self._slopes_at(problem) if gradients else self._evaluate(problem)
        if (
            needs_check
            and is_eager
            and points is None
            and not is_traced(common, per_fit)
            and self.converged.any()
        ):
            fit = int(np.argmax(self.converged))
            check_own_indices(problem, params, np.ravel(self.converged))
            model = with_own_integrator(model) if integrates(problem.structure.program) else model
            plain = plain_values(model, outputs, common, per_fit, fit, params[fit])
            verify_values(plain, values.reshape(len(params), -1)[fit])
        elif is_traced(values) and (overrun := overrun_fits(problem, params)) is not None:
            spoilt = self._batched(jnp.where(overrun, np.nan, 1)[:, None].astype(values.dtype))
            values, slopes = values * spoilt, slopes * spoilt[..., None] if gradients else slopes
        return values, slopes, outputs

    def _moved(self, x: Any, sigma_x: Any, by: Array, centre: Array) -> Array:
        """`(2, *batch, n)`: how the model changes as x moves down and up `by` so many `sigma_x`.

        `by` is `(B, K)`, for each block. There is no change where the curve has ended.
        """
        points, blocks = fetched(self._measured), self.source.blocks

        def scaled(points: Any, sigma_x: Any, block: int, side: int) -> Any:
            sigma_x = orthogonal.of_new_points(
                points, sigma_x, self.batch_shape, is_new=x is not None
            )
            return orthogonal.Measured(*[side * (sigma_x.T * by[:, block]).T] * 3)

        def changes(side: int) -> Array:
            if isinstance(points, dict):
                first = {block.path[0]: i for i, block in enumerate(blocks)}
                given = sigma_x if isinstance(sigma_x, dict) else dict.fromkeys(points, sigma_x)
                moved = {k: scaled(v, given.get(k), first[k], side) for k, v in points.items()}
            else:
                moved = scaled(points, sigma_x, 0, side)
            model = dataclasses.replace(self.source.model, gives="moved values")
            change = self._at(x, model, points=moved)[0] - centre
            return self._xp.where(self._xp.isfinite(change), change, 0)

        return self._xp.stack([changes(-1), changes(1)])

    def _whole_weight(self) -> Array:
        """`(B, n)`: the root weights of y - f(x), to whose variance the errors in x add."""
        xp, weight = self._xp, statistics.observed(self)[1]
        ones = xp.ones((len(weight), len(self.source.blocks)), weight.dtype)
        moved = self._moved(None, None, ones, self._at(None)[0]).reshape(2, *weight.shape)
        return weight / xp.sqrt(1 + weight**2 * (moved**2).mean(axis=0))

    # Values.

    @property
    @with_data
    def fitted(self) -> Any:
        """The model at the estimates, in the shape of y."""
        return self.source.outputs.unflatten(self._flat_fitted)

    @property
    def _flat_fitted(self) -> Array:
        is_plain = not (self._measured or self.source.runs)
        return (self._evaluate(self._problem()) if is_plain else self._at(None))[0]

    @property
    def _flat_y(self) -> Array:
        """`(B, n)`, as it was given."""
        data = fetched(self.data)
        return decorrelated(self.source.runs, data.inputs, data.y, undo=True)

    @property
    @with_data
    def x_fitted(self) -> Array:
        """After a fit with `sigma_x`: the estimate of each point's true x."""
        if not (points := self._measured):
            raise AttributeError("x_fitted needs a fit with sigma_x.")
        if isinstance(points, dict):
            return {name: self[name].x_fitted for name in points}
        found = self._at(None, dataclasses.replace(self.source.model, gives="x"), points=points)[0]
        return self._xp.where(self._batched(statistics.observed(self)[1]) != 0, found, np.nan)

    @property
    @with_data
    def residuals(self) -> Any:
        """y less the fit, unweighted; for `least_squares`, the function's own values."""
        fitted = self._flat_fitted
        flat = self._batched(self._flat_y) - fitted if self.source.args is None else fitted
        return self.source.outputs.unflatten(flat)

    def predict(self, x: Any = None, *, per_fit_x: bool = False) -> Any:
        """The model at x, with the batch axes in front; by default at the data's own x."""
        if per_fit_x and not isinstance(x, Marked | None):
            x = axes.per_fit(kept_whole(x, as_x(x, per_fit=True)))
        return self._predict(x)

    @with_data
    def _predict(self, x: Any) -> Any:
        values, _, outputs = self._at(x)
        return outputs.unflatten(values)

    @with_data
    def components(self, x: Any = None) -> dict[str, Array]:
        """The terms of a sum of ready models at x, by name."""
        model: Any = self.source.model
        if not getattr(model.function, "has_components", hasattr(model.function, "components")):
            return {}

        def terms(*args: Any) -> Any:
            # JAX would sort a plain dict.
            return OrderedDict(model.function.components(*args))

        values, _, outputs = self._at(x, model=dataclasses.replace(model, function=terms))
        return dict(outputs.unflatten(values))

    def band(
        self,
        x: Any = None,
        level: float = 0.95,
        kind: str = "confidence",
        *,
        sigma: Any = None,
        sigma_x: Any = None,
    ) -> tuple[Any, Any]:
        return self._band(x, level, kind, sigma=sigma, sigma_x=sigma_x)[1:]

    band.__doc__ = Result.band.__doc__

    @with_data
    def _band(
        self, x: Any, level: float, kind: str, *, sigma: Any = None, sigma_x: Any = None
    ) -> tuple[Any, Any, Any]:
        check_choice("kind", kind, ("confidence", "prediction"))
        wald.check_level(level)
        centre, slopes, outputs = self._at(x, gradients=True)
        spread = self._propagate(slopes)
        xp, critical = self._xp, wald.critical_value(level, self._dof_of(slopes))
        below = above = critical * spread
        if kind == "prediction":
            reading = statistics.new_noise(self, x, sigma, centre, outputs)
            centre, (below, above) = reading.mean, reading.reach(spread, critical)
        if kind == "prediction" and self._measured:
            reach = xp.broadcast_to(critical, centre.shape).reshape(-1, outputs.size)
            by = balance.levels(self) * xp.nan_to_num(reach).max(axis=1, keepdims=True)
            moved = self._moved(x, sigma_x, by, centre)
            below, above = (xp.hypot(below, (side * moved).max(axis=0).clip(0)) for side in (-1, 1))
        elif sigma_x is not None:
            raise ValueError("sigma_x is for the prediction band of a fit that had errors in x.")
        centre, low, high = map(outputs.unflatten, (centre, centre - below, centre + above))
        return centre, low, high

    def _own_band(self, x: Array, level: float, kind: str, **errors: Any) -> Any:  # type: ignore[override]
        if self.batch_shape:
            x, errors = jax.tree.map(axes.per_fit, (x, errors))
        found = self._band(x, level, kind, **errors)
        if (
            not isinstance(found[0], np.ndarray)
            or found[0].shape != bare(x).shape
            or np.iscomplexobj(found[0])
        ):
            raise TypeError(ONE_CURVE)
        return found

    @property
    def _detection_limits(self) -> tuple[float, float]:
        if not (getattr(self, "_censoring", None) and self.sse.size):
            return super()._detection_limits
        low, high = np.reshape(self._limits_at(0.0), (-1, 2))[0]
        return low, high

    @with_data
    def _limits_at(self, x: Any) -> Array:
        """`(*batch, 2)`. They are the same at any x, and so need no data."""
        noise: Any = self.source.options.blocks.given(balance.settings_of_one(self))[0]
        found = dict(zip(getattr(noise, "sides", ()), getattr(noise, "limits", ()), strict=True))
        ends = np.hstack([found.get(side, side * np.inf) for side in (-1, 1)])
        return np.broadcast_to(ends, (*self.batch_shape, 2))

    def _knots(self, limits: tuple[float, float]) -> Array:
        return (
            inversion.knots_within(limits, self.batch_shape)
            if self.stored
            else self._own_knots(self.source.outputs.size)
        )

    @with_data
    def _own_knots(self, points: int) -> Array:
        x = fetched(self.per_fit.get("x", self.x))
        x = x.get("variable") if isinstance(self.source.model.function, Terms) else x
        if self.source.outputs.is_complex != (False,) or not hasattr(x, "shape"):
            raise TypeError(ONE_CURVE)
        used = statistics.observed(self)[1] != 0
        if (x := x.reshape(len(used) if "x" in self.per_fit else 1, -1)).shape[1] != used.shape[1]:
            raise TypeError(ONE_CURVE)
        return self._batched(inversion.knots(x, used, points))
