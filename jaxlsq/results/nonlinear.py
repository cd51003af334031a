"""The result of `fit`, `fit_many` and `least_squares`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.inference import wald
from jaxlsq.problem.build import Setup
from jaxlsq.problem.model import Model
from jaxlsq.problem.observations import Outputs, as_x
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import Data, Problem
from jaxlsq.results.assemble import free_positions, result_fields
from jaxlsq.results.base import STATIC, Result, result_type
from jaxlsq.results.history import History
from jaxlsq.results.source import Source, precision_of
from jaxlsq.solvers.conclusion import Solution

if TYPE_CHECKING:
    import pandas as pd


_METHOD_NAMES = {
    "lm": "Levenberg-Marquardt",
    "gauss-newton": "Gauss-Newton",
    "gd": "gradient descent",
}


def _own_batch(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run in the result's precision, mapping over any axes that an outer `vmap` put in front."""

    @functools.wraps(method)
    def mapped(self: "FitResult", *args: Any, **kwargs: Any) -> Any:
        if len(self.batch_shape) > len(self.source.batch):
            return jax.vmap(lambda inner: mapped(inner, *args, **kwargs))(self)
        with precision_of(self.solution):
            return method(self, *args, **kwargs)

    return mapped


@result_type
class FitResult(Result):
    """One nonlinear fit or a batch of them. See `Result` for the estimates and statistics."""

    cost: Array
    """What was minimised: `sse`, or the robust loss, or the Poisson deviance."""
    loss_scale: Array
    """The residual at which a robust loss leaves the parabola, as given or as estimated."""
    path: Array | None
    starts: Any = None
    """After `starts=n`: how many agreed, and any rival optimum."""
    x: Any
    own: dict[str, Any]
    data: Data
    source: Source = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, setup: Setup, solution: Solution, starts: Any = None, labels: Any = None
    ) -> "FitResult":
        form, is_curve = setup.problem.form, setup.model.signature is not None
        args = None if is_curve else setup.x
        return cls(
            **result_fields(setup, solution),
            absolute_sigma=form.options.absolute_sigma,
            starts=starts,
            x=setup.x if is_curve else None,
            own=setup.own,
            data=setup.problem.data,
            source=Source(
                setup.model,
                form,
                form.per_fit,
                form.options,
                setup.outputs,
                setup.batch,
                args,
                labels,
            ),
        )

    # The problem again.

    @property
    def _free(self) -> Any:
        return free_positions(self.source.model.free, self.layout)

    @property
    def _free_values(self) -> Array:
        """`(B, p)`: where the solver stopped, without fixed and tied parameters."""
        return self.solution.reshape(-1, self.layout.size)[:, self._free]

    @property
    def _is_traced(self) -> bool:
        return self._xp is not np or is_staging()

    def _problem(self) -> Problem:
        return self.source.problem(self.data, self.x, self.own, self._free_values)

    def _batched(self, flat: Array) -> Array:
        return flat.reshape(self.batch_shape + flat.shape[1:])[()]

    def _evaluate(self, problem: Problem, *, gradients: bool = False) -> tuple[Array, Any]:
        """Flat values `(*batch, n)`, NaN where the fit failed, and perhaps `(*batch, n, free)`."""
        values, slopes = evaluate(problem, gradients=gradients, traced=self._is_traced)
        self.source.model.raise_pending()
        return self._if_converged(
            self._batched(values)
        ), slopes if slopes is None else self._batched(slopes)

    def _at(
        self, x: Any, per_fit_x: bool = False, model: Model | None = None
    ) -> tuple[Problem, Outputs]:
        own, common = dict(self.own), self.x if self.source.args is None else self.source.args
        if x is not None:
            if self.source.args is not None:
                raise TypeError("A result of least_squares has no x; call your function on params.")
            own.pop("x", None)
            common = as_x(x, per_fit=per_fit_x)
            if per_fit_x:
                own["x"], common = jax.tree.map(self._flat_fits, common), None
        return self.source.prediction(model or self.source.model, common, own, self._free_values)

    def _flat_fits(self, x: Array) -> Array:
        batch = self.batch_shape
        if x.shape[: len(batch)] != batch:
            raise ValueError(
                f"With per_fit_x, x must begin with the batch axes {batch}, but has shape {x.shape}."
            )
        return x.reshape(math.prod(batch), *x.shape[len(batch) :])

    # Values.

    @property
    @_own_batch
    def fitted(self) -> Any:
        """The model at the estimates, in the shape of y."""
        return self.source.outputs.unflatten(self._evaluate(self._problem())[0])

    @property
    @_own_batch
    def residuals(self) -> Any:
        """y less the fit, unweighted and NaN where y is; for `least_squares`, the function's own."""
        fitted = self._evaluate(self._problem())[0]
        flat = self._batched(self._y()) - fitted if self.source.args is None else fitted
        return self.source.outputs.unflatten(flat)

    @_own_batch
    def predict(self, x: Any = None, *, per_fit_x: bool = False) -> Any:
        """The model at x, with the batch axes in front; by default at the data's own x."""
        problem, outputs = self._at(x, per_fit_x)
        return outputs.unflatten(self._evaluate(problem)[0])

    @_own_batch
    def components(self, x: Any = None) -> dict[str, Array]:
        """The terms of a sum of ready models at x, by name."""
        model = self.source.model
        if not hasattr(model.function, "components"):
            return {}
        problem, outputs = self._at(
            x, model=dataclasses.replace(model, function=model.function.components)
        )
        return outputs.unflatten(self._evaluate(problem)[0])

    @_own_batch
    def _linearize(self, x: Any) -> tuple[Array, Array]:
        problem, outputs = self._at(x)
        if len(outputs.shapes) > 1 or outputs.is_complex[0]:
            raise TypeError(
                "A band needs a model that returns one real array; use derive for its parts."
            )
        values, slopes = self._evaluate(problem, gradients=True)
        slopes = slopes @ np.eye(self.layout.size, dtype=slopes.dtype)[self._free]
        shape = self.batch_shape + outputs.shapes[0]
        return values.reshape(shape)[()], slopes.reshape((*shape, self.layout.size))

    @property
    def history(self) -> History:
        """The cost and the free parameters at the start and after each step."""
        if self.path is None:
            raise AttributeError("No history was kept; pass history=True to the fit.")
        path = (
            self.path if is_traced(self.steps) else self.path[..., : int(np.max(self.steps)) + 1, :]
        )
        return History(
            path[..., 0],
            self.source.model.free.unflatten(path[..., 1:]),
            self.source.model.free.names,
            path[..., 1:],
        )

    # Statistics.

    def _y(self) -> Array:
        """`(B, n)`, NaN where omitted."""
        return self._xp.asarray(self.data.y)

    def _weights(self) -> tuple[Array, Array]:
        """y and the root weights as `(B, n)`, both zero where a point is omitted."""
        xp, y = self._xp, self._y()
        used = ~xp.isnan(y) & (self.data.weight != 0)
        return xp.where(used, y, 0), xp.where(used, self.data.weight, 0)

    @property
    @_own_batch
    def sst(self) -> Array:
        """The weighted sum of squares about the mean; each output and each part has its own."""
        xp, outputs = self._xp, self.source.outputs
        if self.source.args is not None:
            return xp.full((), np.nan)[()]
        y, weight = self._weights()
        parts = np.repeat(2 * np.arange(len(outputs.sizes)), outputs.sizes)
        parts += np.repeat(outputs.is_complex, outputs.sizes) * (np.arange(len(parts)) % 2)
        white = (lambda a: a) if self.data.whitener is None else lambda a: a @ self.data.whitener.T
        with np.errstate(invalid="ignore", over="ignore"):
            rest = size = white(y * weight)
            for part in np.unique(parts):
                ones = white(weight * (parts == part))
                mean = wald.ratio((ones * rest).sum(-1), (ones**2).sum(-1))
                rest = rest - xp.nan_to_num(mean)[:, None] * ones
            sst, rounding = (rest**2).sum(-1), (size**2).sum(-1) * (8 * np.finfo(y.dtype).eps) ** 2
        return self._batched(xp.where(sst > rounding, sst, 0))

    @property
    @_own_batch
    def _log_weight(self) -> Array:
        xp, weight = self._xp, self._weights()[1]
        if self.data.whitener is not None:
            weight = weight * xp.diagonal(self.data.whitener)
        return self._batched(xp.log(xp.where(weight > 0, weight, 1)).sum(-1))

    @property
    @_own_batch
    def loglik(self) -> Array:
        """Gaussian or Poisson, as the loss is; NaN for a robust loss, which is no likelihood."""
        xp, loss = self._xp, self.source.options.loss
        if loss != "poisson":
            return Result.loglik.fget(self) + (np.nan if loss in ROBUST_LOSSES else 0)  # type: ignore[attr-defined]
        import scipy.special

        special = scipy.special if xp is np else jax.scipy.special
        y, weight = self._weights()
        saturated = weight**2 * (special.xlogy(y, y) - y - special.gammaln(y + 1))
        return self._if_converged(self._batched(saturated.sum(-1)) - self.cost / 2)

    @_own_batch
    def _noise(self, x: Any, sigma: Any, centre: Array, each: Any) -> Array:
        loss = self.source.options.loss
        if loss == "poisson":
            return self._xp.sqrt(self._xp.maximum(centre, 0))
        return Result._noise(self, x, sigma, centre, each)

    def _default_sigma(self, x: Any) -> Array:
        xp, weight = self._xp, self.data.weight
        if self.data.whitener is None:
            if x is None:
                sigma = xp.broadcast_to(wald.ratio(1.0, weight), self.data.y.shape)
                return self.source.outputs.unflatten(self._batched(sigma))
            top = weight.max(initial=0)
            even = ((weight == top) | (weight == 0)).all()
            if is_traced(even) or even:
                return xp.where(even, 1 / top, np.nan)
        raise ValueError(
            "The fit was weighted, so a prediction band needs sigma= for the new points."
        )

    def _statistics(self) -> dict[str, Any]:
        figures, loss = Result._statistics(self), self.source.options.loss
        if omitted := self.source.outputs.size - int(self.n_obs):
            figures = {"points": self.n_obs, "omitted": omitted} | figures
        if loss == "poisson":
            figures["deviance"] = self.cost
        elif loss in ROBUST_LOSSES:
            figures["loss scale"] = self.loss_scale
        known = {label: value for label, value in figures.items() if not np.isnan(value)}
        return known | {"steps": self.steps}

    def _heading(self) -> str:
        function, options = self.source.model.function, self.source.options
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        method = _METHOD_NAMES[options.method] if isinstance(options.method, str) else "optax"
        loss = "" if options.loss == "squared" else f", {options.loss} loss"
        return f"Fit{'' if name == '<lambda>' else ' of ' + name} by {method}{loss}"

    def _notes(self) -> list[str]:
        options = self.source.options
        if self.cov_root is None:
            notes = ["There are too many parameters for standard errors."]
        elif options.cov != "classical":
            notes = [f"Errors are {options.cov}, which allow for uneven noise."]
        elif options.loss == "poisson":
            notes = ["Errors take the counts to be Poisson."]
        elif options.loss in ROBUST_LOSSES:
            notes = ["Errors are Huber's for a robust loss, scaled by the residuals."]
        else:
            notes = Result._notes(self)
        return notes + ([] if self.starts is None else [str(self.starts)])

    def _require_covariance(self) -> None:
        if self.cov_root is None:
            size = self.source.model.free.size
            raise ValueError(
                f"This fit of {size:,} parameters never formed its Jacobian, so it has no errors; "
                f"their covariance alone would take {8e-9 * size**2:,.2f} GB. Fit the few that "
                "matter again, with the rest fixed."
            )

    def _standard_errors(self) -> Array:
        self._require_covariance()
        return Result._standard_errors(self)

    def _propagate(self, gradient: Array) -> Array:
        self._require_covariance()
        return Result._propagate(self, gradient)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        frame = Result.to_frame(self, level)
        return frame if self.source.labels is None else frame.set_axis(self.source.labels)
