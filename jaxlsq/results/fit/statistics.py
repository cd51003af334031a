"""The statistics of a nonlinear result that need its data."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, precision
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import check_alive, fetched, resident_leaves, to_host
from jaxlsq.inference.counts import SOFT_GIVE
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.inference.priors import prior_columns
from jaxlsq.inference.wald import chi2_tail, ratio, row_norms, special_functions
from jaxlsq.problem.observations import Outputs, by_output
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import Data
from jaxlsq.status import Role

ROUNDINGS = 8
"""y is constant if it varies by no more than so many roundings."""
NULL_ROUNDING = 1e-8
"""A smaller entry of a unit null vector is rounding."""
NULL_MARGIN = 10
"""The solver found the rank by another factorisation, so its null vectors get this much room."""


class Shared(NamedTuple):
    """The parameters that a global fit has in common, and the statistics of the whole."""

    params: dict[str, Any]
    stderr: dict[str, Any]
    sse: Array
    n_obs: Array
    dof: Array
    chi2: Array

    @property
    def reduced_chi2(self) -> Array:
        return ratio(self.chi2, self.dof)

    @property
    def chi2_pvalue(self) -> Array:
        return chi2_tail(self.chi2, self.dof)


def shared(result: Any) -> Shared:
    xp, free, good = result._xp, result.source.model.free, result.converged.ravel()
    numbered = free.unflatten(np.arange(free.size))
    names = [
        k for k, v in numbered.items() if np.ravel(jax.tree.leaves(v)[0])[0] in result.source.shared
    ]
    params, stderr = (
        free.unflatten(a.reshape(-1, result.layout.size)[xp.argmax(good)][result._free])
        for a in (result.values, result.errors)
    )
    totals = (result.sse, result.n_obs, result.chi2)
    sse, n_obs, chi2 = (xp.where(good, a.ravel(), 0).sum() for a in totals)
    return Shared(
        {k: params[k] for k in names},
        {k: stderr[k] for k in names},
        sse,
        n_obs,
        result.pooled_dof[()],
        chi2,
    )


def observed(result: Any) -> tuple[Array, Array]:
    """y and the root weights as `(B, n)`, both zero where a point is omitted."""
    return _observed(fetched(result.data))


def _observed(data: Data) -> tuple[Array, Array]:
    xp = namespace(data.y, data.weight)
    used = ~xp.isnan(data.y) & (data.weight != 0)
    return xp.where(used, data.y, np.zeros((), data.weight.dtype)), xp.where(used, data.weight, 0)


def _total_squares(data: Data, outputs: Outputs) -> Array:
    """The weighted sum of squares about the mean; each output and each complex part has its own."""
    is_plain = data.whitener is None and data.weight.size == 1 and outputs.is_complex == (False,)
    if is_plain and type(data.y) is np.ndarray and data.weight == 1:
        # Most batches are so, and this takes a fifth of the time.
        y = data.y.astype(data.weight.dtype, copy=False)
        rest = y - (mean := np.einsum("ij->i", y) / y.shape[1])[:, None]
        sst = np.einsum("ij,ij->i", rest, rest)
        if not np.isnan(sst).any():
            return np.where(
                sst > y.shape[1] * (ROUNDINGS * np.finfo(y.dtype).eps * mean) ** 2, sst, 0
            )
    y, weight = _observed(data)
    xp, parts = namespace(y), np.zeros(1, int)
    if outputs.is_complex != (False,):
        parts = np.repeat(2 * np.arange(len(outputs.sizes)), outputs.sizes)
        parts += np.repeat(outputs.is_complex, outputs.sizes) * (np.arange(len(parts)) % 2)

    rest = whole = data.decorrelated(y * weight)
    for part in np.unique(parts):
        ones = data.decorrelated(weight * (parts == part))
        mean = ratio((ones * rest).sum(-1), (ones**2).sum(-1))
        rest = rest - xp.nan_to_num(mean)[:, None] * ones
    sst, rounding = (rest**2).sum(-1), (whole**2).sum(-1) * (ROUNDINGS * np.finfo(y.dtype).eps) ** 2
    return xp.where(sst > rounding, sst, 0)


def _log_weight(data: Data, _: Outputs) -> Array:
    xp = namespace(weight := _observed(data)[1])
    if data.whitener is not None:
        weight = weight * xp.diagonal(data.whitener)
    return xp.log(xp.where(weight > 0, weight, 1)).sum(-1)


def _saturated_loglik(data: Data, _: Outputs) -> Array:
    """The Poisson log-likelihood of a model that passes through every count."""
    y, weight = _observed(data)
    special = special_functions(y)
    return (weight**2 * (special.xlogy(y, y) - y - special.gammaln(y + 1))).sum(-1)


def _null_deviance(data: Data, _: Outputs) -> Array:
    """The Poisson deviance of a flat line."""
    y, weight = _observed(data)
    xp, mean = namespace(y), ratio((weight**2 * y).sum(-1), (weight**2).sum(-1))[:, None]
    return 2 * (weight**2 * y * xp.log(xp.where(y > 0, ratio(y, mean), 1))).sum(-1)


SUMS = {
    "sst": _total_squares,
    "log_weight": _log_weight,
    "saturated_loglik": _saturated_loglik,
    "null_deviance": _null_deviance,
}


@np.errstate(invalid="ignore", over="ignore")
def summed(name: str, data: Data, outputs: Outputs) -> Array:
    """`(B,)`: one of the `SUMS` over each fit's points, worked out where the data are."""
    data = data._replace(inputs=())
    if resident_leaves(data):
        check_alive(data)
        return to_host(jax.jit(SUMS[name], static_argnums=1)(data, outputs))
    return SUMS[name](data, outputs)


def _default_sigma(result: Any, x: Any) -> Array:
    """That of a new point, flat: the data's own, or the one that all the points have."""
    xp, weight = result._xp, fetched(result.data.weight)
    if result.data.whitener is None:
        if x is None:
            return result._batched(xp.broadcast_to(ratio(1.0, weight), result.data.y.shape))
        top = weight.max(initial=0)
        even = ((weight == top) | (weight == 0)).all()
        if is_traced(even) or even:
            return xp.where(even, 1 / top, np.nan)
    raise ValueError("The fit was weighted, so a prediction band needs sigma= for the new points.")


def new_noise(
    result: Any, x: Any, sigma: Any, centre: Array, outputs: Outputs
) -> tuple[Array, Array]:
    """`(*batch, n)`: the mean of a new observation on the curve, and its standard deviation."""
    xp, loss, batch = result._xp, result.source.options.loss, result.batch_shape
    if loss == "poisson":
        return centre, xp.sqrt(xp.maximum(centre, 0))
    if sigma is None:
        sigma = _default_sigma(result, x)
    else:
        each = zip(
            by_output("sigma", sigma, outputs.tree.unflatten(outputs.sizes)),
            outputs.shapes,
            strict=True,
        )
        sigma = outputs.flatten(
            [xp.broadcast_to(xp.asarray(s), batch + shape) for s, shape in each], batch
        )
    if isinstance(loss, Likelihood):
        if (variance := loss.variance(centre, sigma)) is None:
            raise ValueError(
                f"The noise of a {loss} likelihood is not known, so it has no such band."
            )
        return loss.expected(centre, sigma), xp.sqrt(variance)
    if result.absolute_sigma:
        return centre, sigma
    if result.source.shared and batch:
        return centre, sigma * xp.sqrt(ratio(result.shared.sse, result.pooled_dof))
    return centre, sigma * xp.asarray(result.rmse)[..., None]


def point_deviations(result: Any, values: Array) -> tuple[Array, Array | None]:
    """For one fit, flat: what it divided each residual by; and error bars, if they are known."""
    loss, sigma = result.source.options.loss, ratio(1.0, observed(result)[1][0])
    if loss == "poisson":
        seen = np.maximum(result.data.y[0], sigma**2)
        return sigma * np.sqrt(np.maximum(values, SOFT_GIVE)), sigma * np.sqrt(seen)
    if isinstance(loss, Likelihood):
        with precision():
            variance = loss.variance(values, sigma)
        return (sigma, None) if variance is None else (np.sqrt(variance),) * 2
    if (whitener := result.data.whitener) is not None:
        return sigma, row_norms(np.linalg.inv(whitener))
    return sigma, sigma if result.source.has_sigma or result.absolute_sigma else None


def prior_cost(result: Any) -> Array:
    """`(B,)`. The curves of a global fit have equal shares of that of a shared parameter."""
    xp, prior = result._xp, fetched(result.data.prior)
    squares = prior_columns(prior, result._free_values)[:, -1] ** 2
    is_per_curve = xp.delete(prior[..., :-1], np.array(result.source.shared, int), axis=-1).any(
        axis=-1
    )
    return xp.where(is_per_curve, squares, squares / xp.maximum(result.converged.sum(), 1)).sum(
        axis=1
    )


def null_space(result: Any) -> Array:
    """`(B, p, 2p)`: the changes of parameters that leave the fit as it is.

    They are the null vectors of the Jacobian, and any undetermined parameter that is in none.
    """
    size, free = result.layout.size, np.arange(result.layout.size)[result._free]
    blind = np.reshape(result.roles == Role.UNDETERMINED, (-1, size))
    fits = np.flatnonzero(blind.any(axis=1) & np.ravel(result.converged))
    null = np.zeros((len(blind), size, size))
    if len(fits):
        jacobian = evaluate(result._problem().take(fits), gradients=True, traced=False)[1]
        # A parameter on a bound keeps that role, though it may be in a null vector.
        doubtful = (blind | (np.reshape(result.roles, blind.shape) == Role.AT_BOUND))[fits][:, free]
        jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0) * doubtful[:, None]
        lengths = row_norms(jacobian.mT)
        lengths[lengths == 0] = 1
        unit = np.pad(jacobian / lengths[:, None], ((0, 0), (0, len(free)), (0, 0)))
        _, singular, right = np.linalg.svd(unit, full_matrices=False)
        vectors = right.mT * (singular < NULL_MARGIN * rank_cut(unit.dtype))[:, None]
        vectors = np.where((abs(vectors) > NULL_ROUNDING) & doubtful[..., None], vectors, 0)
        null[np.ix_(fits, free, np.arange(len(free)))] = vectors / lengths[..., None]
    alone = blind & ~null.any(axis=2)
    return np.concatenate([null, alone[..., None] * np.eye(size)], axis=2)


def diagnose(result: Any) -> Diagnostics:
    """Those of one fit, with its Jacobian as the design."""
    values, jacobian = result._evaluate(result._problem(), gradients=True)
    y, weight = (array[0] for array in observed(result))
    residual, options = np.where(weight != 0, y - values, 0), result.source.options
    residual = result.data.decorrelated(residual)
    factor = np.nan_to_num(ratio(1.0, point_deviations(result, values)[0] * weight))
    weight, jacobian = weight * factor, jacobian * factor[:, None]
    moves = np.isin(result.roles[result._free], (Role.FREE, Role.UNDETERMINED, Role.AT_BOUND))
    moves &= ~np.isin(result.source.model.free.names, result.source.model.tied_entries)
    return Diagnostics(
        jacobian[:, moves],
        residual * weight,
        values,
        list(itertools.compress(result.source.model.free.names, moves)),
        root_weights=weight,
        rank=int(result.n_obs - result.dof),
        kind="curve",
        chi2=result.chi2,
        remedies=[options.cov, *["robust"] * (options.loss in ROBUST_LOSSES)],
    )
