"""Regression that outliers do not bend: M-estimates, LMS, LTS and MM."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace, precision
from jaxlsq.devices import auto_sharded
from jaxlsq.inference.covariance import huber_factor, noise
from jaxlsq.inference.losses import ROBUST, Robust
from jaxlsq.inference.wald import special_functions
from jaxlsq.linear import resistant
from jaxlsq.linear.estimate import Errors, build, deliver, estimates, split_options
from jaxlsq.linear.inputs import prepare
from jaxlsq.linear.resistant import Whitened, median, reweight, tukey
from jaxlsq.linear.solve import LinearSolution, frozen, solve, total_squares, with_derivative
from jaxlsq.problem.data import check_choice
from jaxlsq.results.regression.data import Rows
from jaxlsq.results.regression.remedies import OUTLIER, RobustResult
from jaxlsq.solvers.implicit import implicit_solution
from jaxlsq.status import Status

TUNING = {"huber": ROBUST["huber"].tuning} | dict.fromkeys(("tukey", "mm"), ROBUST["tukey"].tuning)
"""The customary constants, for 95% efficiency when the noise is normal."""
FEWEST_SUBSETS, MOST_SUBSETS = 500, 3000
"""Between these, enough for a 99% chance of a clean subset when 40% of the rows are bad."""
ROUNDING = 32
"""Residuals within this many eps of a typical y are zero."""
CLEAN_SHARE, MISSED = 0.6, 0.01
"""If this share of the rows is clean, the subsets miss a clean one with this chance."""
TOUCHING_POWER = 0.6
"""A row is on the edge of a band if it is within eps to this, as a share of the width."""


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A robust estimator; calling it fits."""

    method: str
    tuning: float
    coverage: float | None
    subsets: int
    seed: int
    max_steps: int

    def __call__(self, rows: Rows, _: Any = None) -> RobustResult:
        with precision(traced=True), np.errstate(all="ignore"):
            return build(RobustResult, rows, refit=self, method=self.method, **_fit(rows, self))

    @property
    def loss(self) -> Robust:
        return ROBUST["huber" if self.method == "huber" else "tukey"]

    def root_weights(self, r: Array, scale: Array) -> Array:
        return self.loss.root_weight((r / scale / self.tuning) ** 2)


@auto_sharded
def robust(
    X: Any,
    y: Any,
    method: str = "mm",
    *,
    tuning: float | None = None,
    coverage: float | None = None,
    subsets: int | None = None,
    seed: int = 0,
    max_steps: int = 2000,
    **options: Any,
) -> RobustResult:
    """Robust regression. Data, weights and formulas are as in `ols`.

    Args:
        method: `"mm"` withstands up to half of the rows being bad, in X or y, and is 95% efficient.
            `"huber"` and `"tukey"` are M-estimates, for outliers in y only. `"lms"` and `"lts"`
            (least median and least trimmed squares) withstand as much as MM, but are noisy and
            have no standard errors.
        tuning: The constant of `"huber"`, `"tukey"` or `"mm"`, in units of the scale.
        coverage: The share of the rows that `"lms"` or `"lts"` fits, from 0.5; by default just
            over half.
        subsets, seed: How many random subsets `"mm"`, `"lms"` and `"lts"` try, and which.
        max_steps: The limit on reweighting steps.
    """
    check_choice("method", method, _METHODS)
    data, errors, check = split_options(options)
    if errors != Errors() or data.get("groups") is not None:
        raise TypeError("robust has its own errors, and takes no cov, groups or absolute_sigma.")
    if tuning is not None and not (method in TUNING and 0 < tuning < np.inf):
        raise ValueError(f"tuning={tuning!r} must be positive, and is for huber, tukey and mm.")
    if coverage is not None and (method in TUNING or not 0.5 <= coverage <= 1):
        raise ValueError(f"coverage={coverage!r} must be from 0.5 to 1, and is for lms and lts.")
    for name, count in (("subsets", 1 if subsets is None else subsets), ("max_steps", max_steps)):
        if not (isinstance(count, numbers.Integral) and count > 0):
            raise ValueError(f"{name}={count!r} must be a positive whole number.")
    rows = prepare(X, y, **data).complete()
    if subsets is None:
        clean = CLEAN_SHARE ** min(len(rows.schema.names), 50)
        subsets = int(np.clip(np.log(MISSED) / np.log1p(-clean), FEWEST_SUBSETS, MOST_SUBSETS))
    tuning = TUNING.get(method, np.inf) if tuning is None else float(tuning)
    return deliver(Estimator(method, tuning, coverage, subsets, seed, max_steps)(rows), check)


def _typical(values: Array, used: Array) -> Array:
    """The median size of the values that are not zero; 1 if all are."""
    nonzero = used & (values != 0)
    return namespace(values).where(nonzero.any(), median(abs(values), nonzero), 1.0)


def _whiten(rows: Rows) -> tuple[Whitened, LinearSolution, Array]:
    """The problem in a basis that wild rows do not distort, the map back, and the level of y."""
    xp, still, intercept = namespace(rows.y), frozen(rows), rows.schema.intercept
    used = still.root_weight != 0
    variables = [
        xp.where(used, v - median(v, used) * intercept, 0.0) for v in (*still.X.T, still.y)
    ]
    oddness = xp.stack([v / _typical(v, used) for v in variables], axis=1)
    distance = xp.hypot(1, xp.linalg.norm(oddness[:, :-1], axis=1))
    bulk = frozen(
        solve(still.replace(root_weight=used / distance / _typical(1 / distance * used, used)))
    )
    size = _typical(still.root_weight, used)
    bulk = bulk._replace(cov_root=bulk.cov_root * xp.sqrt(used.sum().astype(size.dtype)) / size)
    level = median(still.y, used) * intercept
    y = rows.weigh(rows.y - level)
    eps, tiny = np.finfo(y.dtype).eps, np.finfo(y.dtype).tiny
    floor = eps * (ROUNDING * _typical(frozen(y), used) * y.any() + 2 * abs(level) * size)
    basis = rows.design(bulk.origin) @ bulk.cov_root
    return Whitened(basis, y, used, oddness, bulk.rank, xp.maximum(floor, tiny**0.5)), bulk, level


class _Settled(NamedTuple):
    b: Array
    """The coefficients; for MM, those of its S-estimate follow."""
    scale: Array
    equations: Callable[[Whitened, Array, Array], Array]
    """Of `(data, b, scale)`, and zero at this solution; its derivative follows from them."""
    steps: Array
    done: Array


def _score(data: Whitened, b: Array, root_weight: Array, last: Array) -> Array:
    """The weighted normal equations, followed by the `last` ones, which give the scale."""
    normal = (root_weight**2 * data.residuals(b)) @ data.basis / data.used.sum()
    return namespace(normal).append(normal, last)


def _m_estimate(problem: Whitened, how: Estimator) -> _Settled:
    b = resistant.weighted_step(problem, problem.y, problem.used)
    scale = problem.mad(problem.residuals(b))
    (b, scale), steps, done = reweight(
        problem, b, scale, how.root_weights, lambda r, _: problem.mad(r), how.max_steps
    )

    def equations(data: Whitened, b: Array, s: Array) -> Array:
        r = data.residuals(b)
        return _score(data, b, how.root_weights(r, s), s - data.mad(r))

    return _Settled(b, scale, equations, steps, done)


def _mm_estimate(problem: Whitened, how: Estimator) -> _Settled:
    xp = namespace(problem.y)
    first = resistant.search(problem, None, how.subsets, np.random.default_rng(how.seed))[0]
    (first, scale), _, _ = reweight(
        problem,
        first,
        problem.mad(problem.residuals(first)),
        lambda r, s: tukey(r / s, resistant.S_TUNING),
        lambda r, s: s * xp.sqrt(problem.excess(r, s)),
        how.max_steps,
    )
    (b, _), steps, done = reweight(
        problem, first, scale, how.root_weights, lambda _, s: s, how.max_steps
    )

    def equations(data: Whitened, both: Array, s: Array) -> Array:
        b, first = both.reshape(2, -1)
        r = data.residuals(first)
        balance = scale * (data.excess(r, s) - 1)
        of_first = _score(data, first, tukey(r / s, resistant.S_TUNING), balance)
        return _score(data, b, how.root_weights(data.residuals(b), s), of_first)

    return _Settled(xp.append(b, first), scale, equations, steps, done)


def _least_trimmed(problem: Whitened, how: Estimator) -> _Settled:
    h = _kept(problem, how)

    def root_weights(r: Array, _: Array) -> Array:
        return namespace(r).sqrt(problem.trimmed(r, h))

    b = resistant.search(problem, h, how.subsets, np.random.default_rng(how.seed))[0]
    (b, scale), steps, done = reweight(
        problem, b, problem.floor, root_weights, lambda _, s: s, how.max_steps
    )
    kept = root_weights(problem.residuals(b), scale)
    return _Settled(b, scale, lambda data, b, s: _score(data, b, kept, s - scale), steps, done)


def _least_median(problem: Whitened, how: Estimator) -> _Settled:
    xp, h, rng = namespace(problem.y), _kept(problem, how), np.random.default_rng(how.seed)
    starts = resistant.search(problem, h, how.subsets, rng)
    b, scale = resistant.least_median(problem, starts, h, how.subsets, rng)
    r = problem.residuals(b)
    touching = (
        abs(abs(r) - scale) <= np.finfo(r.dtype).eps ** TOUCHING_POWER * scale + problem.floor
    )
    sides = xp.sign(r) * (touching & problem.used)

    def equations(data: Whitened, b: Array, s: Array) -> Array:
        gap = (data.residuals(b) - sides * s) * touching
        return xp.append(gap @ data.basis, gap @ sides)

    return _Settled(b, scale, equations, resistant.EXCHANGE_ROUNDS, True)


_METHODS = {
    "huber": _m_estimate,
    "tukey": _m_estimate,
    "mm": _mm_estimate,
    "lms": _least_median,
    "lts": _least_trimmed,
}


def _settle(live: Whitened, how: Estimator) -> _Settled:
    """The method's solution, with its derivatives by the data."""
    xp, problem = namespace(live.y), frozen(live)
    if xp is np:
        # An eager search sees the observations alone, so a zero weight equals a deleted row.
        observed = problem.take(problem.used) if problem.used.any() else problem
        return _METHODS[how.method](observed, how)
    found = _METHODS[how.method](problem, how)
    z = xp.append(found.b, xp.where(found.scale > 2 * problem.floor, found.scale, 1.0))
    zero = xp.zeros_like(z)
    z = implicit_solution(
        lambda z: found.equations(live, z[:-1], z[-1]),
        z,
        lambda linear, r: xp.linalg.pinv(jax.jacfwd(linear)(zero)) @ r,
    )
    b, scale = z[:-1], with_derivative(found.scale, z[-1])
    return found._replace(b=b, scale=scale)


def _kept(problem: Whitened, how: Estimator) -> Array:
    """How many rows LMS or LTS fits; by default, the count of highest breakdown point."""
    xp, n, p = namespace(problem.y), problem.used.sum(), problem.rank
    h = n // 2 + (p + 1) // 2 if how.method == "lms" else (n + p + 1) // 2
    h = xp.maximum(h, xp.ceil((how.coverage or 0) * n).astype(int))
    return xp.minimum(xp.maximum(h, p + 1), n)


def _trimmed_scale(problem: Whitened, r: Array, h: Array) -> Array:
    """Rousseeuw and Leroy's (1987) scale: the rmse of the rows within 2.5 rough scales."""
    xp, n = namespace(r), problem.used.sum()
    rough = problem.smallest(r, h) / special_functions(r).ndtri((1 + h / (n + 1)) / 2)
    rough = rough * (1 + 5 / xp.maximum(n - problem.rank, 1))
    near = problem.used & (abs(r) <= OUTLIER * rough)
    variance = (xp.where(near, r, 0.0) ** 2).sum() / xp.maximum(near.sum() - problem.rank, 1)
    return xp.sqrt(xp.maximum(variance, problem.floor**2)).astype(r.dtype)


def _fit(rows: Rows, how: Estimator) -> dict[str, Any]:
    xp, p = namespace(rows.y), len(rows.schema.names)
    live, bulk, level = _whiten(rows)
    problem, n = frozen(live), live.used.sum()
    b, scale, _, steps, done = _settle(live, how)
    b = b[: live.basis.shape[1]]

    r = live.residuals(b)
    if how.method in TUNING:
        root_weight = how.root_weights(r, scale)
    else:
        scale = _trimmed_scale(live, r, _kept(problem, how))
        root_weight = (abs(r) <= OUTLIER * scale).astype(r.dtype)
    # With over half of the rows on one plane the scale is zero, and the others have no weight.
    exact = scale <= ROUNDING * problem.floor
    rounding = np.finfo(r.dtype).eps * abs(problem.basis) @ abs(b) + ROUNDING * problem.floor
    root_weight = xp.where(exact, abs(r) <= ROUNDING * rounding, root_weight) * problem.used
    u = xp.where(exact, xp.where(root_weight > 0, 0.0, np.inf), r / scale)
    scale = xp.where(exact, 0.0, scale)

    weighted = solve(rows.replace(root_weight=rows.root_weight * root_weight))
    plain = solve(rows) if how.method in ("huber", "tukey") else weighted
    cov_root = plain.cov_root * scale * _inflation(how, u, root_weight, live)
    coef = xp.where(exact, weighted.coef, bulk.cov_root @ b + level * (np.arange(p) == 0))
    if rows.schema.intercept:  # Each solve chose its own origin; move to that of the errors.
        shift = plain.origin - xp.where(exact, weighted.origin, bulk.origin)
        coef = coef + (shift @ coef[1:]) * (np.arange(p) == 0)
    sst = total_squares(rows, bulk.centred)
    fit = LinearSolution(
        coef, plain.origin, plain.cov_root, weighted.null, bulk.rank, r @ r, sst, bulk.centred, n
    )
    fields = estimates(rows, fit, cov_root, p)
    unsettled = (fields["status_code"] == Status.CONVERGED) & ~xp.asarray(done)
    status = xp.where(unsettled, Status.MAX_STEPS.value, fields["status_code"]).astype(np.int8)
    return fields | {
        "status_code": status[()],
        "steps": xp.asarray(steps)[()],
        "scale": scale[()],
        "robust_weights": root_weight**2,
        "distances": xp.where(problem.used, abs(u), np.nan),
    }


def _inflation(how: Estimator, u: Array, root_weight: Array, problem: Whitened) -> Array:
    """What multiplies the scale in the errors.

    It is Huber's (1981) H1. MM applies it to the reweighted design (Yohai, Stahel and Zamar, 1991),
    so that rejected leverage points lend no precision.
    """
    if how.method not in TUNING:
        return np.nan
    xp, used, n = namespace(u), problem.used, problem.used.sum().astype(u.dtype)
    psi, dof = xp.where(root_weight > 0, u, 0.0) * root_weight**2, n - problem.rank
    slope, spread = how.loss.curvature((u / how.tuning) ** 2) * used, noise(psi @ psi, dof)
    if how.method == "mm":
        spread = spread * xp.sqrt((root_weight**2).sum() / n)
    return huber_factor(slope.sum(), (slope**2).sum(), n, dof) * xp.where(spread == 0, 1.0, spread)
