"""A result that holds its model and its data, and so can give values and bands."""

import dataclasses
from collections import OrderedDict
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.verify import changed_sse, plain_values, verify_values
from jaxlsq.devices import fetched, spans_processes
from jaxlsq.inference import wald
from jaxlsq.problem import axes
from jaxlsq.problem.axes import Marked, bare
from jaxlsq.problem.correlated import decorrelated
from jaxlsq.problem.data import check_choice
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs, as_x, flat_x
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.results.base import Result, result_type
from jaxlsq.results.fit import statistics
from jaxlsq.results.fit.assemble import free_positions
from jaxlsq.results.fit.holding import Holding, with_data
from jaxlsq.results.fit.source import CHANGED
from jaxlsq.tracing.blackbox import Blackbox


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

    def _at(
        self,
        x: Any,
        model: BoundModel | None = None,
        *,
        gradients: bool = False,
    ) -> tuple[Array, Any, Outputs]:
        """As `_evaluate`, at a new x or of another model; and the structure of the values."""
        is_eager = not (self._is_traced or spans_processes(self.x))
        if is_eager and isinstance(self.source.model.function, Blackbox):
            self._problem()
        elif is_eager:
            self.source.retrace(self.data, self.x, self.per_fit, self._free_values)
        per_fit, common = (
            dict(self.per_fit),
            self.x if self.source.args is None else self.source.args,
        )
        if model is None or model.gives != "x":
            per_fit.pop("measured", None)
        if x is not None:
            if self.source.args is not None:
                raise TypeError("A result of least_squares has no x; call your function on params.")
            per_fit = {"fixed": per_fit.get("fixed", {})}
            per_fit_x = isinstance(x, Marked) and x.is_per_fit
            common = as_x(bare(x), per_fit=per_fit_x)
            if per_fit_x:
                per_fit["x"], common = flat_x(common, self.batch_shape), None
        (common, per_fit), model, params = (
            fetched((common, per_fit)),
            model or self.source.model,
            self._free_values,
        )
        problem, outputs, needs_check = self.source.prediction(model, common, per_fit, params)
        values, slopes = self._evaluate(problem, gradients=gradients)
        if (
            needs_check
            and is_eager
            and "measured" not in per_fit
            and not is_traced(common, per_fit)
            and self.converged.any()
        ):
            fit = int(np.argmax(self.converged))
            plain = plain_values(model, outputs, common, per_fit, fit, params[fit])
            verify_values(plain, values.reshape(len(params), -1)[fit])
        return values, slopes, outputs

    # Values.

    @property
    @with_data
    def fitted(self) -> Any:
        """The model at the estimates, in the shape of y."""
        return self.source.outputs.unflatten(self._flat_fitted)

    @property
    def _flat_fitted(self) -> Array:
        is_plain = not ("measured" in self.per_fit or self.source.runs)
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
        if "measured" not in self.per_fit:
            raise AttributeError("x_fitted needs a fit with sigma_x.")
        if isinstance(measured := self.per_fit["measured"], dict):
            return {name: self[name].x_fitted for name in measured}
        found = self._at(None, model=dataclasses.replace(self.source.model, gives="x"))[0]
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
        is_unmarked = per_fit_x and not isinstance(x, Marked | None)
        return self._predict(axes.per_fit(as_x(x, per_fit=True)) if is_unmarked else x)

    @with_data
    def _predict(self, x: Any) -> Any:
        values, _, outputs = self._at(x)
        return outputs.unflatten(values)

    @with_data
    def components(self, x: Any = None) -> dict[str, Array]:
        """The terms of a sum of ready models at x, by name."""
        model: Any = self.source.model
        if not hasattr(model.function, "components"):
            return {}

        def terms(*args: Any) -> Any:
            # JAX would sort a plain dict.
            return OrderedDict(model.function.components(*args))

        values, _, outputs = self._at(x, model=dataclasses.replace(model, function=terms))
        return dict(outputs.unflatten(values))

    @with_data
    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Any, Any]:
        check_choice("kind", kind, ("confidence", "prediction"))
        wald.check_level(level)
        centre, slopes, outputs = self._at(x, gradients=True)
        if self.source.model.free != self.layout:
            slopes = slopes @ np.eye(self.layout.size, dtype=slopes.dtype)[self._free]
        spread = self._propagate(slopes)
        if kind == "prediction":
            centre, noise = statistics.new_noise(self, x, sigma, centre, outputs)
            spread = self._xp.hypot(spread, noise)
        half = wald.critical_value(level, self._dof_of(slopes)) * spread
        return outputs.unflatten(centre - half), outputs.unflatten(centre + half)

    band.__doc__ = Result.band.__doc__
