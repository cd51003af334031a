"""What every result can be asked, linear or nonlinear, single or batched."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function, nudges
from jaxlsq.problem.data import check_choice
from jaxlsq.problem.signature import check_names
from jaxlsq.results import contrasts, inversion, tables
from jaxlsq.results.estimates import Estimates
from jaxlsq.results.pytree import result_type
from jaxlsq.saving import container, estimates
from jaxlsq.status import Role

if TYPE_CHECKING:
    import pandas as pd


class Derived(NamedTuple):
    """A function of the parameters, with its standard error by the delta method."""

    value: Any
    stderr: Any


@result_type
class Result(Estimates):
    """Estimates, with their intervals, bands and reports. In a batch each has its axes in front."""

    # What each kind of result supplies.

    def _tested(self) -> Any:
        """The fits of a batch whose χ² its summary tells of; None if they have none."""
        return None if self._misfit is None else self

    def _linearize(self, x: Any) -> tuple[Array, Array]:
        """Predictions `(*batch, *points)` and their gradients `(*batch, *points, p)` at x."""
        raise NotImplementedError

    def _heading(self) -> str:
        """The first line of the summary."""
        raise NotImplementedError

    def _null_space(self) -> Array:
        """`(*batch, p, k)`: columns spanning the changes of parameters that the data cannot see."""
        blind = self.roles == Role.UNDETERMINED
        return blind[..., None] * np.eye(self.layout.size)

    def _refit_interval(self, level: float, method: str, **options: Any) -> tuple[Array, Array]:
        """Flat `(low, high)` by `"profile"` or `"bootstrap"`."""
        raise NotImplementedError

    @property
    def _fit_labels(self) -> Any:
        """A pandas index of the batch, if it has one."""
        return None

    def _title(self, position: int) -> str:
        """What one fit of the flat batch is called."""
        if self._fit_labels is not None:
            return str(self._fit_labels[position])
        return f"fit {list(map(int, np.unravel_index(position, self.batch_shape)))}"

    def _statistics(self) -> dict[str, Any]:
        """The labelled figures under the summary's table."""
        return {
            "points": self.n_obs,
            "degrees of freedom": self.dof,
            "sse": self.sse,
            "rmse": self.rmse,
            "R²": self.r2,
            "AIC": self.aic,
            "BIC": self.bic,
        }

    def _notes(self) -> list[str]:
        """Sentences at the foot of the summary."""
        if self.absolute_sigma:
            return ["Errors take sigma as absolute."]
        return ["Errors are scaled by sse/dof."]

    # Uncertainty.

    def _interval(self, level: float, method: str = "wald", **options: Any) -> tuple[Array, Array]:
        check_choice("method", method, ("wald", "profile", "bootstrap"))
        wald.check_level(level)
        if method != "wald":
            return self._refit_interval(level, method, **options)
        if options:
            raise TypeError(f"Wald intervals take no {', '.join(options)}.")
        half = wald.critical_value(level, self._parameter_dof) * self.errors
        ends = self.values - half, self.values + half
        if self.bounds is None:
            return ends
        xp, (lower, upper) = self._xp, (self.bounds[..., side, :] for side in (0, 1))
        return xp.maximum(ends[0], lower), xp.minimum(ends[1], upper)

    def conf_int(
        self, level: float = 0.95, method: str = "wald", of: Any = None, **options: Any
    ) -> Any:
        """`{name: (low, high)}` by `"wald"`, `"profile"` or `"bootstrap"`.

        `of` may be some of the names; or a function of the params, for which it is `(low, high)`.
        A side that does not close is infinite. The bootstrap takes `samples` and `seed`.
        """
        check_choice("method", method, ("wald", "profile", "bootstrap"))
        wald.check_level(level)
        if callable(of):
            return self._function_interval(of, level, method, **options)
        if of is None:
            low, high = map(self.layout.leaves, self._interval(level, method, **options))
            return self.layout.build(zip(low, high, strict=True))
        names, places = [of] if isinstance(of, str) else [*of], self.layout.places
        check_names("of", names, places)
        wanted = np.isin(
            np.arange(self.layout.size), np.hstack([np.ravel(places[k]) for k in names])
        )
        ends = self._some_intervals(wanted, level, method, **options)
        return {name: tuple(end[..., places[name]][()] for end in ends) for name in names}

    def _some_intervals(self, wanted: Array, level: float, method: str, **options: Any) -> Any:
        """As `_interval`, but only the `wanted` `(p,)` need be right."""
        return self._interval(level, method, **options)

    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method != "wald" or options:
            raise ValueError("Of a function, this kind of result has only plain Wald intervals.")
        values, gradients = self._linearized(f)
        values = jax.tree.map(self._if_converged, values)
        halves = jax.tree.map(
            lambda g: wald.critical_value(level, self._dof_of(g)) * self._propagate(g), gradients
        )
        return tuple(jax.tree.map(side, values, halves) for side in (operator.sub, operator.add))

    @property
    def _nudge(self) -> Array | None:
        """The small move of each parameter, within its bounds, that shows a fold."""
        return self._within(nudges(self.cov_root, self.roles))

    def _within(self, nudge: Array | None) -> Array | None:
        if nudge is None or self.bounds is None:
            return nudge
        return self._xp.where(self.solution + nudge > self.bounds[..., 1, :], -nudge, nudge)

    def _linearized(self, f: Callable[[Any], Any]) -> tuple[Any, Any]:
        return linearize_function(f, self.layout, self.values, nudge=self._nudge)

    def _propagate(self, gradient: Array) -> Array:
        """The standard errors `(*batch, *points)` of quantities with these gradients."""
        blind = is_traced(self.roles) or (self.roles == Role.UNDETERMINED).any()
        null = self._null_space() if blind else None
        return self._if_converged(wald.propagate(gradient, self._root_of_errors, null))

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Array, Array]:
        """`(low, high)` at x: for the curve (`"confidence"`) or a new point (`"prediction"`).

        After a weighted fit, a prediction band needs the `sigma` of the new points, and after
        uneven errors in x their `sigma_x`. For complex values, the real and imaginary parts of
        `low` and `high` are the bands of those parts.
        """
        return self._band(x, level, kind, sigma=sigma)[1:]

    def _band(self, x: Any, level: float, kind: str, *, sigma: Any = None) -> tuple[Any, Any, Any]:
        """With its centre first."""
        check_choice("kind", kind, ("confidence", "prediction"))
        wald.check_level(level)
        centre, gradient = self._linearize(x)
        spread = self._propagate(gradient)
        each = (..., *(None,) * (centre.ndim - len(self.batch_shape)))
        if kind == "prediction":
            spread = self._xp.hypot(spread, self._noise(x, sigma, centre, each))
        half = wald.critical_value(level, self._test_dof)[each] * spread
        return centre, centre - half, centre + half

    def _noise(self, x: Any, sigma: Any, centre: Array, each: Any) -> Array:
        """The standard deviation of a new observation about the curve."""
        sigma = self._default_sigma(x) if sigma is None else self._xp.asarray(sigma)
        return sigma if self.absolute_sigma else sigma * self._xp.asarray(self.rmse)[each]

    def _default_sigma(self, x: Any) -> Array:
        """The sigma of a new point at x when none is given; raises if it cannot be known."""
        raise NotImplementedError

    def derive(self, f: Callable[[Any], Any]) -> Derived:
        """The value and standard error of `f(params)`, which may return an array or a dict."""
        values, gradients = self._linearized(f)
        errors = jax.tree.map(self._propagate, gradients)
        return Derived(jax.tree.map(self._if_converged, values), errors)

    def contrast(self, f: Callable[[Any], Any]) -> Derived:
        """The value and standard error of a function of several fits' parameters.

        `f` is given their params by key or by index, as in `lambda g: g["A"]["k"] / g["B"]["k"]`.
        A slice, or a list of keys, gives arrays. The error allows for shared parameters.
        """
        if not self.batch_shape:
            raise TypeError("A contrast is between the fits of a batch; for one fit, use derive.")
        return Derived(*contrasts.contrast(self, f))

    @property
    def _keys(self) -> Any:
        """A pandas index, if its fits are looked up by one."""
        return None

    def _covariances(self, fits: Any) -> contrasts.Covariances:
        """Those of these fits of the flat batch."""
        both = self._root_of_errors, self._null_space()
        return contrasts.Covariances(*(a.reshape(-1, *a.shape[-2:])[fits] for a in both))

    def invert(
        self,
        y: Any,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        within: Any = None,
        **errors: Any,
    ) -> inversion.Inverse:
        """`(value, low, high)`: the x that gives a new reading y, and those whose band holds it.

        Args:
            y: Any number of readings. In a batch each fit takes them all, unless they are
                marked `per_fit`.
            kind: "confidence" takes y as exact, as for the dose that has a given effect.
            within: `(low, high)`, either of which may be None: the only x to consider.
            errors: The readings' `sigma` or `sigma_x`, as for `band`.

        The value is NaN if the curve gives y nowhere, or at several x. A side that does not close
        is infinite, and both are NaN if no x could have given y.
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        wald.check_level(level)
        if self._xp is not np or is_traced(y, errors):
            raise TypeError("invert needs a fit and readings from outside jit, vmap and grad.")
        if unknown := errors.keys() - {"sigma", "sigma_x"}:
            raise TypeError(f"invert takes no argument {min(unknown)!r}.")
        return inversion.invert(self, y, within, errors, level=level, kind=kind)

    @property
    def _detection_limits(self) -> tuple[float, float]:
        """A reading at or beyond one of these is censored."""
        return -np.inf, np.inf

    _has_exact_band = False
    """Whether the model is linear in its parameters, so that its band holds however far out."""

    def _knots(self, limits: tuple[float, float]) -> Array:
        """`(*batch, K)`: some of the data's x in order, with the least and the greatest."""
        raise NotImplementedError

    def _own_band(self, x: Array, **how: Any) -> Any:
        """As `_band`, at each fit's own x `(*batch, K)`, with errors of that shape."""
        raise NotImplementedError

    def _peak_rows(self, level: float) -> dict[str, dict[str, Array]]:
        """By name, the `estimate`, `stderr`, `low` and `high` of what peaks report."""
        return {}

    # Display.

    def summary(self, level: float = 0.95) -> tables.Summary:
        """A report to print; in a notebook it shows as HTML."""
        return tables.summarize(self, level)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A tidy table: a row per parameter for one fit, a row per fit for a batch."""
        return tables.to_frame(self, level)

    def save(self, path: str | os.PathLike[str], *, data: bool = True) -> None:
        """Write one file that `jaxlsq.load` opens. Without `data` it predicts only at a new x."""
        if is_traced(self) or not isinstance(self.solution, np.ndarray):
            raise TypeError("save needs a fit that was made outside jit, vmap and grad.")
        container.write(Path(path), self._content(data))

    def _content(self, data: bool) -> dict[str, Any]:
        return estimates.of_estimates(self)

    def __repr__(self) -> str:
        if not isinstance(self.solution, np.ndarray | jax.Array) or is_traced(self.solution):
            return f"<{type(self).__name__} of {self.layout.size} parameters, traced>"
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
