"""The estimates that every result has, with their status, errors and statistics."""

import dataclasses
import warnings
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import fetched
from jaxlsq.inference import wald
from jaxlsq.results import tables
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.status import Role, Status, UndeterminedWarning
from jaxlsq.tracing.layout import Layout


@result_type
class Estimates:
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

    @property
    def _root_of_errors(self) -> Array:
        """`cov_root`, with any allowance for a bias of the noise."""
        return self.cov_root

    def _standard_errors(self) -> Array:
        errors = wald.row_norms(self._root_of_errors)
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
        cov_root = self._xp.where((self.roles == Role.FIXED)[..., None], 0.0, self._root_of_errors)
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
