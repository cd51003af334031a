"""The vocabulary that every result shares, linear or nonlinear, single or batched."""

import dataclasses
import operator
import os
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import fetched
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function, nudges
from jaxlsq.problem.data import check_choice
from jaxlsq.problem.signature import check_names
from jaxlsq.results import contrasts, inversion, tables
from jaxlsq.saving import container, estimates
from jaxlsq.status import Role, Status, UndeterminedWarning
from jaxlsq.tracing.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
STATIC = {"static": True}
"""Field metadata for what is not an array: `field(metadata=STATIC)`. It must be hashable."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
def result_type(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass and a pytree, so that it can leave `jit` and `vmap`."""
    frozen = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


class Derived(NamedTuple):
    """A function of the parameters, with its standard error by the delta method."""

    value: Any
    stderr: Any


@result_type
class Result:
    """Estimates with their errors and statistics. In a batch each has the batch axes in front.

    The covariance is held as a factor, `cov = cov_root @ cov_root.T`, because the variance of a
    prediction cancels catastrophically in the product when parameters are strongly correlated.
    """

    layout: Layout = dataclasses.field(metadata=STATIC)
    solution: Array
    """`(*batch, p)`: where the solver stopped, whether or not it converged."""
    cov_root: Array
    """`(*batch, p, k)`: zero in rows that are fixed, a generalised inverse if rank is lacking."""
    roles: Array
    """`(*batch, p)`: the `Role` of each parameter."""
    status_code: Array
    steps: Array
    sse: Array
    """The weighted sum of squared residuals."""
    n_obs: Array
    dof: Array
    """`n_obs` less the rank; and one more for each prior, if the noise is known."""
    found_errors: Array | None = None
    """`errors`, if they came with the solution."""
    bounds: Array | None = None
    """`(*batch, 2, p)`: the lower and the upper, if there are any."""
    absolute_sigma: bool = dataclasses.field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: fetched(getattr(self, name)) for name in [*vars(self)] if name != "log_prob"}

    # What each kind of result supplies.

    @property
    def sst(self) -> Array:
        """The weighted sum of squares of y about its mean."""
        raise NotImplementedError

    @property
    def _log_weight(self) -> Array:
        """The sum of log(1/sigma) over the observations."""
        raise NotImplementedError

    @property
    def _parameter_count(self) -> Array:
        """What an information criterion charges for."""
        return self._rank

    @property
    def _prior_count(self) -> Array:
        """The priors that `dof` counts as points."""
        return 0

    @property
    def _prior_cost(self) -> Array:
        return 0.0

    @property
    def _rank(self) -> Array:
        return self.n_obs + self._prior_count - self.dof

    @property
    def _likelihood(self) -> tuple[Any, ...]:
        """The name of each block's; none if the estimates are not at its top."""
        return ("squared",)

    @property
    def _as_prior(self) -> tuple[Array, Array]:
        """The mean and the covariance of what the fit says of its parameters."""
        return self.values, self.cov

    @property
    def _misfit(self) -> Array | None:
        """χ², if the noise is known."""
        return self.sse if self.absolute_sigma else None

    @property
    def _least_squares(self) -> bool:
        """Whether an F test between nested fits applies."""
        return True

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

    # Status.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes; `()` for one fit."""
        return self.status_code.shape

    @property
    def status(self) -> Any:
        """A `Status` for one eager fit; otherwise an integer array that compares with one."""
        code = self.status_code
        return code if self.batch_shape or isinstance(code, jax.Array) else Status(int(code))

    @property
    def converged(self) -> Array:
        return self.status_code == Status.CONVERGED.value

    @property
    def identified(self) -> Any:
        """By name: whether the data determine the parameter. False where the fit failed."""
        return self.layout.unflatten((self.roles != Role.UNDETERMINED) & self.converged[..., None])

    @property
    def at_bound(self) -> Any:
        """By name: whether the parameter ended on one of its bounds."""
        return self.layout.unflatten(self.roles == Role.AT_BOUND)

    def warn_if_undetermined(self, stacklevel: int = 3) -> None:
        """Warn once, by name, if one eager fit has parameters that the data do not determine."""
        if self.batch_shape or is_traced(self.roles) or not (self.roles.any() and self.converged):
            return
        if (blind := self.roles == Role.UNDETERMINED.value).any():
            warnings.warn(
                f"The data do not determine {tables.listed(self.layout.name, blind)}: here the fit "
                "does not respond to a change, so the errors are infinite. Fix or remove what is "
                "redundant; if the model is flat or a step there, start elsewhere or use starts=.",
                UndeterminedWarning,
                stacklevel=stacklevel,
            )

    # Estimates.

    @property
    def _has_errors(self) -> bool:
        return vars(self)["cov_root"] is not None

    @property
    def _shows_errors(self) -> bool:
        """Whether they are soon enough found for a summary."""
        return self._has_errors

    @property
    def _xp(self) -> Any:
        return namespace(self.solution)

    def _if_converged(self, values: Array) -> Array:
        """`values`, which has the batch axes in front, with NaN for the fits that failed."""
        good = self.converged
        if self._xp is np and good.all():
            return values
        good = good.reshape(self.batch_shape + (1,) * (values.ndim - good.ndim))
        # A sum, not a choice, so that a failed fit's NaN derivative is not replaced by zero.
        return (values + self._xp.where(good, 0, np.nan).astype(values.real.dtype))[()]

    @property
    def names(self) -> tuple[str, ...]:
        """The order of `values`, `errors`, `cov` and `corr`."""
        return self.layout.names

    @property
    def values(self) -> Array:
        """`(*batch, p)`: the estimates in the order of `names`; NaN where the fit failed."""
        return self._if_converged(self.solution)

    @property
    def errors(self) -> Array:
        """`(*batch, p)`: the standard errors in the order of `names`."""
        if self.found_errors is not None:
            return self.found_errors
        return self._errors if self._xp is np else self._standard_errors()

    @cached_property
    def _errors(self) -> Array:
        errors = self._standard_errors()
        errors.flags.writeable = False
        return errors

    def _standard_errors(self) -> Array:
        errors = wald.row_norms(self.cov_root)
        if self._xp is not np or self.roles.any():
            errors = wald.by_role(errors, self.roles)
        return self._if_converged(errors)

    @property
    def params(self) -> Any:
        """The estimates by name; NaN where the fit failed."""
        return self.layout.unflatten(self.values)

    @property
    def last_params(self) -> Any:
        """Where the solver stopped, whether or not it converged."""
        return self.layout.unflatten(self.solution)

    @property
    def stderr(self) -> Any:
        """By name: infinite if undetermined, NaN on a bound or with no dof, 0 if fixed."""
        return self.layout.unflatten(self.errors)

    @property
    def cov(self) -> Array:
        """`(*batch, p, p)`, with `stderr`² on the diagonal, and NaN beside any not finite."""
        xp, errors = self._xp, self.errors
        known = xp.isfinite(errors)
        cov = xp.where(known[..., :, None] & known[..., None, :], self._products(), np.nan)
        return xp.where(np.eye(self.layout.size, dtype=bool), errors[..., None] ** 2, cov)

    def _products(self) -> Array:
        cov_root = self._xp.where((self.roles == Role.FIXED)[..., None], 0.0, self.cov_root)
        return cov_root @ cov_root.mT

    @property
    def corr(self) -> Array:
        """`(*batch, p, p)`: the correlations of the estimates."""
        errors = self.errors
        with np.errstate(invalid="ignore"):
            return wald.ratio(self.cov, errors[..., :, None] * errors[..., None, :])

    # Statistics.

    @property
    def rmse(self) -> Array:
        """sqrt(sse/dof), the estimate of the noise in a point of unit weight."""
        return self._if_converged(self._xp.sqrt(wald.ratio(self.sse, self.dof)))

    @property
    def r2(self) -> Array:
        """1 - sse/sst; NaN for a constant y."""
        return self._if_converged(1 - wald.ratio(self.sse, self.sst))

    @property
    def adj_r2(self) -> Array:
        return 1 - (1 - self.r2) * wald.ratio(self.n_obs - 1, self.dof)

    @property
    def loglik(self) -> Array:
        """The Gaussian log-likelihood, with the variance estimated unless sigma is absolute."""
        xp, n = self._xp, self.n_obs
        with np.errstate(divide="ignore", invalid="ignore"):
            misfit = self.sse if self.absolute_sigma else n * (xp.log(self.sse / n) + 1)
        return self._if_converged(self._log_weight - (misfit + n * np.log(2 * np.pi)) / 2)

    @property
    def aic(self) -> Array:
        """-2 loglik + 2 for each parameter; as in statsmodels, the variance is not counted."""
        return 2 * self._parameter_count - 2 * self.loglik

    @property
    def bic(self) -> Array:
        """-2 loglik + log(n_obs) for each parameter."""
        penalty = self._xp.log(self._xp.maximum(self.n_obs, 1))
        return penalty * self._parameter_count - 2 * self.loglik

    @property
    def chi2(self) -> Array:
        """The misfit to the data and the priors; NaN if the noise is unknown.

        That of counts is their deviance, and that of other noise is Pearson's sum.
        """
        return self._if_converged(self.sse * np.nan if self._misfit is None else self._misfit)

    @property
    def reduced_chi2(self) -> Array:
        """chi2/dof, which is near 1 if the model and the noise are as stated."""
        return wald.ratio(self.chi2, self.dof)

    @property
    def chi2_pvalue(self) -> Array:
        """The chance of a `chi2` at least this large, if the model and the noise are as stated."""
        return wald.chi2_tail(self.chi2, self.dof)

    @property
    def _test_dof(self) -> Array:
        """Degrees of freedom of tests and intervals: infinite (normal) if the noise is known."""
        return self._xp.full(self.batch_shape, np.inf) if self.absolute_sigma else self.dof

    def _dof_of(self, gradient: Array) -> Array:
        """Those of quantities with these gradients `(*batch, *points, p)`, to broadcast."""
        return self._test_dof[(..., *[None] * (gradient.ndim - 1 - len(self.batch_shape)))]

    @property
    def _parameter_dof(self) -> Array:
        """`(*batch, p or 1)`."""
        return self._test_dof[..., None]

    @property
    def _t(self) -> Array:
        t = wald.ratio(self.values, self.errors)
        return self._xp.where(self.roles == Role.FREE, t, np.nan)

    @property
    def _p(self) -> Array:
        return wald.two_sided_p(self._t, self._parameter_dof)

    @property
    def tvalues(self) -> Any:
        """By name: estimate over standard error."""
        return self.layout.unflatten(self._t)

    @property
    def pvalues(self) -> Any:
        """By name: the two-sided p-value against zero."""
        return self.layout.unflatten(self._p)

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
        return self._if_converged(wald.propagate(gradient, self.cov_root, null))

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
        both = self.cov_root, self._null_space()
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
