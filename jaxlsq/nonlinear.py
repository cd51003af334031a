"""The entry points of nonlinear fitting: `fit`, `fit_many` and `least_squares`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxlsq.arrays import is_staging
from jaxlsq.batch.driver import solve_setup
from jaxlsq.batch.progress import progress_bar
from jaxlsq.devices import auto_sharded
from jaxlsq.models import as_model
from jaxlsq.population.fitting import solve_curves
from jaxlsq.problem.build import curve_problem, residual_problem
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.options import Request
from jaxlsq.problem.setup import Setup
from jaxlsq.results.fit import faults
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import NO_LABELS, Labels
from jaxlsq.status import ConvergenceError, MisfitWarning
from jaxlsq.streaming import fit_streamed, is_streamed

Checked = TypeVar("Checked", bound=FitResult)
Ties = Mapping[str, str | Callable[[dict[str, Any]], Any]]


@auto_sharded
def fit(
    model: Callable[..., Any] | str,
    x: Any,
    y: Any,
    p0: Any = None,
    *,
    sigma: Any = None,
    sigma_x: Any = None,
    weights: Any = None,
    y_cov: Any = None,
    absolute_sigma: bool = False,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Ties | None = None,
    priors: Any = None,
    loss: Any = "squared",
    loss_scale: Any = None,
    loss_axis: Any = None,
    noise: Any = None,
    censored: Any = None,
    correlation: Any = None,
    cov: str = "classical",
    groups: Any = None,
    method: Any = "lm",
    missing: str = "raise",
    x_range: Any = None,
    starts: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    history: bool = False,
    batch_size: int | None = None,
    dtype: Any = None,
    backend: str = "auto",
    check: bool = True,
) -> FitResult:
    """Fit `model(x, <parameters>)` to one data set.

    Args:
        model: A function written with NumPy or JAX, a ready model from `jaxlsq.models`, or an
            expression such as `"a*exp(-k*x) + c"`. A parameter may be an array or a pytree.
        x: An array of any shape, or a tuple or dict of them. The model gets it as floats.
        y: Real or complex, in exactly the shape that the model returns.
        p0: The start: a dict by name, a sequence in the model's order, or a function
            `(x, y) -> dict`. Ready models guess whatever is left out. With none, a start is
            searched for if the fit from the defaults fails.
        sigma: The standard deviation of each point.
        sigma_x: Those of x, for a pointwise model. Each point's true x is then estimated too.
        weights: 1/sigma², instead of `sigma`. A zero weight is no observation.
        y_cov: The covariance matrix of y, instead of either.
        absolute_sigma: Take the errors of y as known. By default they are scaled by sse/dof.
        bounds: `{name: (low, high)}`, with None for no limit. The model is never called outside.
        fixed: `{name: value}` for parameters that are not fitted. Here and in `bounds` and
            `priors`, a name may be a slice, `X[:,2]`, or a pattern, `*_height`.
        tied: `{name: expression or function of the params dict}` for parameters that follow from
            others. A name in `p0` that only ties use is fitted too, and a tie that the model does
            not use is reported with its error.
        priors: `{name: (mean, sd)}`, `{names: (means, covariance)}`, an earlier result, or a list
            of those.
        loss: `"squared"`, `"huber"`, `"soft_l1"`, `"cauchy"`, `"tukey"`, or `"poisson"` for counts;
            one of `jaxlsq.likelihoods`; or `f(mean, y)`, the negative log-likelihood of a point.
            Further arguments of `f` are fitted.
            For several outputs it may be a dict, in which those left out are `"squared"`.
        loss_scale: The weighted residual at which a robust loss leaves the parabola. By default
            it is estimated from the residuals. It may be a dict by output, as may `loss_axis`.
        loss_axis: A robust loss acts on the length of the residuals along this axis of the output.
        noise: Estimate the variance of each point with the fit: `"proportional"` to the squared
            mean, `"combined"` with a constant, a `"power"` of the mean, or `"scatter"` beyond
            `sigma`. `noise_sd`, `noise_cv` and `noise_power` join the parameters.
        correlation: "ar1", for noise that successive points share by `noise_rho`; or
            "exponential", by exp(-|Δx|/`noise_length`). Each of `groups` is a series.
        censored: `(low, high)`, with None for no limit. A y at or beyond a limit is only known to
            lie there. For several outputs it may be a dict, as may `noise`.
        cov: `"classical"`; `"HC0"` to `"HC3"` for uneven noise; or `"cluster"`.
        groups: For clustered errors, a label for each point.
        method: `"lm"`, `"gauss-newton"`, `"gd"`, or an optax optimiser.
        missing: `"raise"` or `"omit"` points whose x or y is NaN. Masked ones are always omitted.
        x_range: `(low, high)` or a list of them; a dict of those if x has several parts. Points
            outside are left out of the fit, but the model still gets all of x.
        starts: Try this many starts, drawn from the bounds or around `p0`, and keep the best.
        seed: For `starts` and mini-batches.
        max_steps: By default 2,000, or 20,000 for first-order methods.
        history: Keep the sse and the parameters of each step.
        batch_size: Give an optax optimiser this many random points a step.
        dtype: `"float32"` to work in single precision.
        backend: `"fused"` or `"xla"`, to insist on one. By default the fused kernel, which is the
            faster, takes every fit that it can; the result's `backend` says which ran.
        check: If false, return a fit that did not converge instead of raising.

    Raises:
        ConvergenceError: The fit did not converge; the attempt is the error's `.fit`. Under
            `jit`, `vmap` or `grad` nothing is raised: read `status`.
    """
    request = _request(locals())
    with request.precision():
        setup = curve_problem(as_model(model, x), x, y, p0, request, batched=False)
        return _solve(
            setup,
            request,
            Labels(getattr(x, "name", None), getattr(y, "name", None))
            if is_pandas(y) and y.ndim == 1
            else NO_LABELS,
        )


@auto_sharded
def fit_many(
    model: Callable[..., Any] | str,
    x: Any,
    y: Any,
    p0: Any = None,
    *,
    mask: Any = None,
    per_fit_x: bool = False,
    sigma: Any = None,
    sigma_x: Any = None,
    weights: Any = None,
    y_cov: Any = None,
    absolute_sigma: bool = False,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Ties | None = None,
    priors: Any = None,
    shared: Sequence[str] | str | None = None,
    random: Sequence[str | tuple[str, ...]] | str | None = None,
    loss: Any = "squared",
    loss_scale: Any = None,
    loss_axis: Any = None,
    noise: Any = None,
    censored: Any = None,
    correlation: Any = None,
    cov: str = "classical",
    groups: Any = None,
    method: Any = "lm",
    missing: str = "omit",
    x_range: Any = None,
    starts: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    history: bool = False,
    batch_size: int | None = None,
    dtype: Any = None,
    backend: str = "auto",
    progress: bool | None = None,
) -> FitResult:
    """Fit the same model to many curves. The model is written for one, as for `fit`.

    Nothing is raised for a curve that cannot be fitted: it has its `status`, and NaN `params`.

    Args:
        y: `(*batch, *points)`, where `points` is the shape that the model returns. A
            memory-mapped, HDF5 or Zarr array is read a block at a time.
        p0: As for `fit`; a value with the batch's shape gives each fit its own. So may a value of
            `fixed`, a bound, a prior, `loss_scale`, `y_cov`, and `sigma` or `weights` in the
            shape of y.
        mask: `(*batch,)`, true for the curves to fit. The others get `Status.MASKED`.
        per_fit_x: x has the batch axes in front too.
        shared: Names of parameters that are common to all the curves, for a global fit.
        random: Names of parameters that each curve draws from one normal distribution; those in a
            tuple correlate. The result's `shared` has the means, `sd(a)` and `corr(a,b)`, which
            `p0`, `fixed`, `bounds`, `priors` and `tied` may name too.
        progress: Whether to draw a bar. By default long batches do, on a terminal or in a notebook.

    The other arguments are those of `fit`.
    """
    request = _request(locals())
    p0 = request.without_population(p0, "p0")
    with request.precision():
        if is_streamed(y, request):
            return fit_streamed(as_model(model, x), x, y, p0, request)
        setup = curve_problem(as_model(model, x), x, y, p0, request, batched=True)
        total = (
            setup.problem.count if setup.mask is None or request.traced else int(np.sum(setup.mask))
        )
        with progress_bar(total, False if request.traced else progress) as report:
            outcome = solve_curves(setup, request, report, may_postpone=True)
        return FitResult.of(setup, outcome, Labels(fits=y.index if is_pandas(y) else None))


@auto_sharded
def least_squares(
    residual: Callable[..., Any],
    p0: Any,
    args: tuple[Any, ...] = (),
    *,
    sigma: Any = None,
    weights: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Ties | None = None,
    priors: Any = None,
    loss: Any = "squared",
    loss_scale: Any = None,
    loss_axis: Any = None,
    cov: str = "classical",
    groups: Any = None,
    method: Any = "lm",
    starts: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    history: bool = False,
    batch_size: int | None = None,
    dtype: Any = None,
    backend: str = "auto",
    check: bool = True,
) -> FitResult:
    """Minimise the sum of squares of `residual(p, *args)`, which may return any pytree of arrays.

    Args:
        p0: Any pytree, such as an array, a dict or an Equinox module. `params` and `stderr` come
            back in its structure.
        args: Passed to `residual` as they are.
        bounds: By name, as for `fit`, or one pair `(low, high)` of numbers or pytrees like `p0`.

    The other arguments are those of `fit`.
    """
    request = _request(locals())
    with request.precision():
        return _solve(residual_problem(residual, p0, args, request), request)


def _request(arguments: dict[str, Any]) -> Request:
    options = {k: v for k, v in arguments.items() if k in Request.__dataclass_fields__}
    return Request(traced=is_staging(), **options)


def _solve(setup: Setup, request: Request, labels: Labels = NO_LABELS) -> FitResult:
    return checked(FitResult.of(setup, solve_setup(setup, request), labels), request, 6)


def checked(result: Checked, request: Request, stacklevel: int = 4) -> Checked:
    """One fit, unless it has failed; with a warning if it is undetermined, or is no answer."""
    if not request.traced:
        if request.check and not result.converged:
            raise ConvergenceError(faults.failure(result), result)
        if result.converged and (doubt := faults.doubt(result)):
            warnings.warn(doubt, MisfitWarning, stacklevel=stacklevel - 1)
        result.warn_if_undetermined(stacklevel)
    return result
