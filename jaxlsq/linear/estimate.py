"""What every estimator does after its solve: choose the covariance, and build the result."""

import numbers
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlsq.arrays import Array, has_underflowed, namespace
from jaxlsq.devices import to_host
from jaxlsq.inference import sandwich
from jaxlsq.inference.covariance import noise, rank_cut
from jaxlsq.linear.solve import LinearSolution
from jaxlsq.problem.data import check_choice
from jaxlsq.results.regression.data import Rows, times
from jaxlsq.results.regression.result import LinearResult, fingerprint
from jaxlsq.results.tables import listed
from jaxlsq.status import ConvergenceError, Role, Status, UndeterminedWarning
from jaxlsq.tracing.layout import Layout

R = TypeVar("R", bound=LinearResult)


@dataclass(frozen=True)
class Errors:
    """The user's choice of standard errors."""

    cov: str = "classical"
    lags: int | None = None
    absolute_sigma: bool = False

    def check(self, rows: Rows) -> "Errors":
        check_choice("cov", self.cov, ("classical", *sandwich.KINDS))
        if (self.cov == "cluster") != (rows.groups is not None):
            raise ValueError("cov='cluster' and groups= go together; give both or neither.")
        if isinstance(rows.groups, np.ndarray) and not rows.groups.any():
            raise ValueError("Clustered errors need at least two groups, and groups has one.")
        if self.absolute_sigma and (self.cov != "classical" or not rows.schema.weighted):
            raise ValueError("absolute_sigma=True needs sigma or weights, and cov='classical'.")
        if self.lags is None:
            return self
        if self.cov != "HAC":
            raise ValueError(f"lags is for cov='HAC', not cov={self.cov!r}.")
        if not (isinstance(self.lags, numbers.Integral) and 0 <= self.lags < rows.y.shape[-1]):
            raise ValueError(f"lags={self.lags!r} must be a whole number from 0 to n - 1.")
        return Errors(self.cov, int(self.lags))

    def noise(self, fit: LinearSolution) -> Array:
        """The standard deviation of a point of unit weight."""
        if self.absolute_sigma:
            return namespace(fit.sse).ones_like(fit.sse)
        return noise(fit.sse, fit.n_obs - fit.rank)

    @np.errstate(invalid="ignore", over="ignore")
    def cov_root(self, rows: Rows, fit: LinearSolution) -> Array:
        """The factor `(*batch, p, k)` of the covariance of `fit.coef`."""
        if self.cov == "classical":
            return fit.cov_root * self.noise(fit)[..., None, None]
        design = rows.design(fit.origin)
        return sandwich.sandwich_root(
            design,
            rows.weigh(rows.y) - times(design, fit.coef),
            fit.cov_root,
            self.cov,
            n_obs=fit.n_obs,
            dof=fit.n_obs - fit.rank,
            observed=rows.root_weight != 0,
            lags=self.lags,
            groups=rows.groups,
        )

    @property
    def fields(self) -> dict[str, Any]:
        return {"cov_type": self.cov, "lags": self.lags, "absolute_sigma": self.absolute_sigma}


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], Errors, bool]:
    """The keywords of `ols`, as those for the data, the choice of errors, and `check`."""
    errors = ("cov", "lags", "absolute_sigma")
    data = ("intercept", "sigma", "weights", "groups", "missing", "names", "context")
    if unknown := options.keys() - {*errors, *data, "check"}:
        raise TypeError(f"Unknown option {min(unknown)!r}; ols lists those that are shared.")
    chosen = Errors(**{name: options[name] for name in errors if name in options})
    return {k: options[k] for k in data if k in options}, chosen, options.get("check", True)


def from_zero(matrix: Array, origin: Array) -> Array:
    """`(*batch, p, k)` with its first row, the value at `origin`, turned into the intercept's."""
    xp = namespace(matrix, origin)
    first = matrix[..., :1, :] - (origin[..., None] * matrix[..., 1:, :]).sum(-2, keepdims=True)
    return xp.concatenate([first, matrix[..., 1:, :]], axis=-2)


@np.errstate(invalid="ignore", over="ignore")
def estimates(rows: Rows, fit: LinearSolution, cov_root: Array, needed: int) -> dict[str, Array]:
    """The array fields of a result, each with the batch axes. A fit needs `needed` points."""
    xp, batch = namespace(fit.coef), fit.coef.shape[:-1]
    solution, null = fit.coef, fit.null
    if rows.schema.intercept:
        solution = from_zero(solution[..., None], fit.origin)[..., 0]
        cov_root, terms = from_zero(cov_root, fit.origin), from_zero(abs(null), -abs(fit.origin))
        null = from_zero(null, fit.origin)
        null = xp.where(abs(null) <= rank_cut(null.dtype) * terms, 0.0, null)
    finite = xp.isfinite(fit.sse) & xp.isfinite(solution).all(axis=-1)
    if xp is not np or (fit.sse < np.finfo(float).tiny ** 0.9).any():
        size = to_host(abs(rows.weigh(rows.y)).max(axis=-1))
        finite &= ~has_underflowed(fit.sse, fit.n_obs, size)
    status = xp.where(finite, Status.CONVERGED.value, Status.NON_FINITE.value)
    status = xp.where(fit.n_obs < needed, Status.TOO_FEW_POINTS.value, status)
    if xp is not np:  # The gradient of a failed fit is NaN, not a plausible zero.
        solution = solution * xp.where(status == Status.CONVERGED, 1.0, np.nan)[..., None]
    roles = (null != 0).any(axis=-1) * Role.UNDETERMINED.value
    fields = {
        "solution": (solution, 1),
        "cov_root": (cov_root, 2),
        "roles": (roles.astype(np.int8), 1),
        "status_code": (status.astype(np.int8), 0),
        "sse": (fit.sse, 0),
        "n_obs": (fit.n_obs, 0),
        "dof": (fit.n_obs - fit.rank, 0),
        "total": (fit.sst, 0),
        "centred": (fit.centred, 0),
        "origin": (fit.origin, 1),
        "level": (fit.coef[..., 0] * rows.schema.intercept, 0),
        "null": (null, 2),
    }
    return {
        name: xp.broadcast_to(value, batch + np.shape(value)[np.ndim(value) - axes :])[()]
        for name, (value, axes) in fields.items()
    }


def build(cls: type[R], rows: Rows, **fields: Any) -> R:
    """A result of type `cls`."""
    xp = namespace(fields["solution"])
    fields.setdefault("steps", xp.zeros(np.shape(fields["sse"]), int)[()])
    layout = Layout.of_names(rows.schema.names)
    return cls(layout=layout, rows=rows, fingerprint=fingerprint(rows), **fields)


def deliver(result: R, check: bool) -> R:
    """One eager fit raises if it failed and `check` is set, and warns of aliased columns."""
    if result.batch_shape or isinstance(result.solution, jax.Array):
        return result
    if check and not result.converged:
        advice = {
            Status.TOO_FEW_POINTS: (
                f"{result.n_obs} usable rows cannot determine {len(result.names)} coefficients. "
                "Add rows, drop columns, or use ridge or pcr."
            ),
            Status.NON_FINITE: "The sums of squares overflow or vanish; change the data's units.",
            Status.MAX_STEPS: "The robust weights did not settle; raise max_steps.",
        }
        raise ConvergenceError(advice[result.status], result)
    if result.converged and (blind := result.roles == Role.UNDETERMINED).any():
        warnings.warn(
            f"The data do not determine {listed(result.layout.name, blind)}: these columns are "
            "aliased, so their coefficients are arbitrary and their errors infinite. Drop one of "
            "them.",
            UndeterminedWarning,
            stacklevel=4,
        )
    return result
