"""The statistics of a nonlinear result that need its data."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, precision
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import check_alive, fetched, resident_leaves, to_host
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.diagnostics import Diagnostics, Goodness
from jaxlsq.inference.diagnostics_tests import orthonormal
from jaxlsq.inference.wald import chi2_tail, f_tail, ratio, row_norms
from jaxlsq.noise.base import Gaussian, Noise, Points
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.weights import sum_of_weightless
from jaxlsq.problem.axes import bare
from jaxlsq.problem.correlated import Correlated, decorrelated, inputs_of
from jaxlsq.problem.observations import Outputs, by_output
from jaxlsq.problem.problem import Data
from jaxlsq.problem.setup import Block
from jaxlsq.results.fit import balance, goodness, restricted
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
    test: Any = None
    """If the misfit does not follow χ²: its p-value, or the result that can work that out."""

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self._fields[:-1])
        return f"Shared({', '.join(shown)})"

    @property
    def chi2_pvalue(self) -> Array:
        if self.test is None:
            return chi2_tail(namespace(self.chi2).asarray(self.chi2), self.dof)
        is_result = hasattr(self.test, "_pooled_pvalue")
        return self.test._pooled_pvalue().ravel()[0] if is_result else self.test

    @property
    def reduced_chi2(self) -> Array:
        return ratio(self.chi2, self.dof)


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
    sse, n_obs, chi2 = (a.ravel()[0] for a in result._totals)
    return Shared(
        {k: params[k] for k in names},
        {k: stderr[k] for k in names},
        sse,
        n_obs,
        result.pooled_dof,
        chi2,
        None if result._follows_chi2 else np.nan if result.source.is_part else result,
    )


def observed(result: Any) -> tuple[Array, Array]:
    """y and the root weights as `(B, n)`, both zero where a point is omitted."""
    return _observed(fetched(result.data))


def _observed(data: Data) -> tuple[Array, Array]:
    xp = namespace(data.y, data.weight)
    used = ~xp.isnan(data.y) & (data.weight != 0)
    return xp.where(used, data.y, np.zeros((), data.weight.dtype)), xp.where(used, data.weight, 0)


class _Shape(NamedTuple):
    """What a sum needs to know beside the data."""

    outputs: Outputs
    runs: tuple[Correlated, ...]
    blocks: Blocks


def _parts(outputs: Outputs) -> Array:
    """A number for each point: each output and each complex part has its own mean."""
    if outputs.is_complex == (False,):
        return np.zeros(outputs.size, int)
    parts = np.repeat(2 * np.arange(len(outputs.sizes)), outputs.sizes)
    return parts + np.repeat(outputs.is_complex, outputs.sizes) * (np.arange(len(parts)) % 2)


def _total_squares(data: Data, shape: _Shape) -> Array:
    is_plain = not shape.runs and data.weight.size == 1 and shape.outputs.is_complex == (False,)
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
    weight, parts = (
        shape.blocks.reported_weight(data.block, weight, data.settings),
        _parts(shape.outputs),
    )
    xp, rest, left_out = namespace(y), (whole := y * weight), 0.0
    for part in np.unique(parts):
        ones = xp.broadcast_to(parts == part, y.shape)
        ones = weight * decorrelated(shape.runs, data.inputs, ones)
        mean = ratio((ones * rest).sum(-1), (ones**2).sum(-1))
        rest = rest - xp.nan_to_num(mean)[:, None] * ones
        if is_traced(data.weight):
            squares = xp.where(parts == part, (data.y - mean[:, None]) ** 2, 0)
            scale = shape.blocks.reported_weight(data.block, 1.0, data.settings)
            left_out += sum_of_weightless(data.weight, squares * scale**2)
    sst, rounding = (rest**2).sum(-1), (whole**2).sum(-1) * (ROUNDINGS * np.finfo(y.dtype).eps) ** 2
    return xp.where(sst > rounding, sst + left_out, 0)


def _log_weight(data: Data, shape: _Shape) -> Array:
    xp = namespace(weight := _observed(data)[1])
    weight = shape.blocks.reported_weight(data.block, weight, data.settings)
    return xp.log(xp.where(weight > 0, weight, 1)).sum(-1)


def _constants(data: Data, shape: _Shape) -> Array:
    """What the negative log-likelihood has beside half the cost, if all the noise is known."""
    y, weight = _observed(data)
    points = Points(y, y, weight, weight != 0)
    settings = None if data.settings is None else shape.blocks.settings(data.settings)
    terms = shape.blocks.each(
        data.block, points, lambda noise, p: noise.constant(p.y, p.sigma), settings
    )
    return namespace(terms).where(points.used, terms, 0).sum(-1)


def _flat_cost(data: Data, shape: _Shape) -> Array:
    return shape.blocks.noises[0].flat_cost(*_observed(data))


SUMS = {
    "sst": _total_squares,
    "log_weight": _log_weight,
    "constants": _constants,
    "flat_cost": _flat_cost,
}


@np.errstate(all="ignore")
def summed(name: str, result: Any) -> Array:
    """`(*batch,)`: one of the `SUMS` over each fit's points, worked out where the data are."""
    source = result.source
    shape = _Shape(source.outputs, source.runs, source.options.blocks)
    is_read = len(shape.blocks) > 1 or shape.blocks.lengths.constants
    settings = result._rows(result.settings, slice(None)) if is_read else None
    data = result.data._replace(
        inputs=inputs_of(source.runs, result.data.inputs), settings=settings, prior=None
    )
    if name == "sst" and result._measured:
        data = fetched(data)._replace(weight=result._whole_weight())
    if not resident_leaves(data):
        return result._batched(SUMS[name](data, shape))
    check_alive(data)
    return result._batched(to_host(jax.jit(SUMS[name], static_argnums=1)(data, shape)))


def loglik(result: Any) -> Array:
    """The sum of each block's. Noise that is not known takes its most likely level."""
    blocks, xp = result.source.options.blocks, result._xp
    if blocks.is_known:
        return -result._data_cost / 2 - summed("constants", result)
    data, cost = fetched(result.data), balance.tally(result).cost
    count = blocks.summed(data.block, data.points(data.y).used)
    with np.errstate(all="ignore"):
        misfit = xp.where(blocks.known | (count == 0), cost, count * (xp.log(cost / count) + 1))
        if blocks.short:
            variance = balance.settings_of(result).level ** 2
            misfit = xp.where(blocks.is_short, count * xp.log(variance) + cost / variance, misfit)
    found = -result._batched(misfit.sum(axis=1)) / 2 - summed("constants", result)
    return found + (0 if blocks.is_likelihood else np.nan)


def f_pvalue(result: Any) -> Array:
    xp, source, blocks = result._xp, result.source, result.source.options.blocks
    if result._measured or (blocks.is_scored and len(blocks) > 1):
        return np.nan * result.sse
    if blocks.is_scored:
        gain = summed("flat_cost", result) - result._data_cost
    else:
        gain = result.sst - result.sse
    means = len(np.unique(_parts(source.outputs)))
    extra = xp.maximum(result._rank - means + len(source.shared), 1)
    variance = 1.0 if result.absolute_sigma else ratio(result.sse, result.dof)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = xp.maximum(gain, 0) / extra / variance
    return f_tail(statistic, extra, np.inf + 0 * extra if result.absolute_sigma else result.dof)


def _data_sigma(result: Any) -> Array:
    """`(B, n)`: that of each point by itself, which is NaN if it is omitted."""
    xp, data, runs = result._xp, fetched(result.data), result.source.runs
    sigma = xp.broadcast_to(ratio(1.0, data.weight), data.y.shape)
    if not runs:
        return sigma
    factor = np.eye(sigma.shape[1]) * xp.nan_to_num(sigma)[:, None]
    return row_norms(decorrelated(runs, data.inputs, factor, undo=True).mT) + 0 * sigma


def _even_sigma(result: Any, block: Block, noise: Noise) -> Array:
    """`(B or 1, 1)`: the one that all the points of a block have."""
    xp, weight = result._xp, fetched(result.data.weight)
    weight = xp.atleast_2d(weight[..., block.first : block.end] if weight.shape[-1] > 1 else weight)
    top = weight.max(initial=0, axis=1, keepdims=True)
    even = ((weight == top) | (weight == 0)).all()
    is_correlated = any(block.first <= run.first < block.end for run in result.source.runs)
    if is_correlated or not (is_traced(even) or even or noise.has_wall):
        raise ValueError(
            "The fit was weighted, so a prediction band needs sigma= for the new points."
        )
    return xp.where(even, ratio(1.0, top), 1 if noise.has_wall else np.nan)


class Reading(NamedTuple):
    """The distribution of a new observation on the curve; `(*batch, n)` each."""

    mean: Array
    sd: Array
    lean: Array
    """The third cumulant over the variance."""
    least: Array
    most: Array

    def reach(self, spread: Array, critical: Array) -> tuple[Array, Array]:
        """From the mean down and up to the quantiles, if the curve is uncertain by `spread`.

        The skew enters by Cornish and Fisher's first term. That turns back on the short side of
        a faint count, so it may take no more than half of that side.
        """
        xp = namespace(self.mean, spread, critical)
        even = critical * xp.hypot(spread, self.sd)
        shift = xp.where(self.lean == 0, 0, self.lean * (critical**2 - 1) / 6)
        below, above = (xp.maximum(even + side * shift, even / 2) for side in (-1, 1))
        down, up = self.mean - self.least, self.most - self.mean
        return xp.clip(below, -up, down), xp.clip(above, -down, up)


def new_noise(result: Any, x: Any, sigma: Any, centre: Array, outputs: Outputs) -> Reading:
    xp, source, batch = result._xp, result.source, result.batch_shape
    if sigma is not None:
        each = by_output("sigma", bare(sigma), outputs.tree.unflatten(outputs.sizes))
        each = [
            xp.broadcast_to(xp.asarray(s), batch + shape)
            for s, shape in zip(each, outputs.shapes, strict=True)
        ]
        sigma = outputs.flatten(each, batch).reshape(-1, outputs.size)
    elif x is None:
        sigma = _data_sigma(result)
    # The blocks begin at the same outputs as they do in the data.
    places = dict(
        zip(*(np.cumsum([0, *o.sizes]).tolist() for o in (source.outputs, outputs)), strict=True)
    )
    centre, levels, found = centre.reshape(-1, outputs.size), balance.levels(result), []
    noises = source.options.blocks.for_new_data(restricted.for_new_data(result))
    for i, (block, noise) in enumerate(zip(source.blocks, noises, strict=True)):
        here = slice(places[block.first], places[block.end])
        mean, own = (
            centre[:, here],
            _even_sigma(result, block, noise) if sigma is None else sigma[:, here],
        )
        shape = [xp.zeros_like(mean) + each for each in noise.skew_and_range(mean, own)]
        if not noise.is_scored:
            found.append((mean, own * levels[:, i, None] + 0 * mean, *shape))
        elif (variance := noise.variance(mean, own)) is None:
            raise ValueError(
                f"The noise of a {noise} likelihood is not known, so it has no such band."
            )
        else:
            found.append((noise.expected(mean, own), xp.sqrt(variance), *shape))
    columns = zip(*found, strict=True)
    return Reading._make(result._batched(xp.concatenate(a, axis=1)) for a in columns)


def bar_scales(result: Any) -> Array:
    """`(K,)`, of one fit: what its errors scale sigma by; one if no residuals can tell."""
    levels = balance.levels(result)[0]
    return np.where(levels > 0, levels, 1)


def point_deviations(result: Any, values: Array) -> tuple[Array, Array | None]:
    """For one fit, flat: what it divided each residual by; and error bars, if they are known."""
    source, data = result.source, fetched(result.data)
    y, weight = (a[0] for a in _observed(data))
    deviations, bars, sigma = [], [], _data_sigma(result)[0]
    sizes = bar_scales(result)
    levels = [1.0] * len(sizes) if source.options.blocks.has_one_level else sizes
    noises = source.options.blocks.given(balance.settings_of_one(result))
    for block, noise, level, size in zip(source.blocks, noises, levels, sizes, strict=True):
        here = slice(block.first, block.end)
        points = Points(values[here], y[here], weight[here], weight[here] != 0)
        with precision():
            deviations.append(noise.deviation(points.mean, ratio(1.0, points.weight)) * level)
            own = noise.error_bars(points) if noise.is_scored else sigma[here] * size
        has_bars = own is not None and (block.has_sigma or noise.is_known)
        bars.append(own if has_bars else np.full(len(points.y), np.nan))
    found = np.concatenate(bars)
    return np.concatenate(deviations), None if np.isnan(found).all() else found


def null_space(result: Any) -> Array:
    """`(*batch, p, 2p)`: the changes of parameters that leave the fit as it is.

    They are the null vectors of the Jacobian, and any undetermined parameter that is in none.
    """
    size, free = result.layout.size, np.arange(result.layout.size)[result._free]
    blind = np.reshape(result.roles == Role.UNDETERMINED, (-1, size))
    fits = np.flatnonzero(blind.any(axis=1) & np.ravel(result.converged))
    null = np.zeros((len(blind), size, size))
    if len(fits):
        some = result._problem().take(fits)
        jacobian = evaluate(some, gradients=True, traced=False)[1]
        if (priors := some.structure.options.blocks.priors).count:
            jacobian = np.concatenate(
                [jacobian, priors.slopes(some.data.prior, some.start)], axis=1
            )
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
    return result._batched(np.concatenate([null, alone[..., None] * np.eye(size)], axis=2))


def _refused(result: Any) -> list[str]:
    """Words for the options and methods that do not go with this fit."""
    options, source = result.source.options, result.source
    blocks, has_x = options.blocks, result._measured
    is_weighted = any(block.has_sigma for block in source.blocks)
    is_weighted |= bool(np.any(fetched(result.data.weight) != 1))
    is_absolute = any(noise.is_known and not noise.is_scored for noise in blocks.noises)
    can_draw = all(noise.can_draw for noise in blocks.noises)
    forms = {noise.form.name for noise in blocks.noises if isinstance(noise, Normal)}
    takes_noise = all(isinstance(n, Normal) or type(n) is Gaussian for n in blocks.noises)
    takes_noise &= not (has_x or source.runs or source.args is not None or "function" in forms)
    has_sigma = any(block.has_sigma for block in source.blocks)
    can_correlate = (takes_noise or forms == {"function"}) and not (
        blocks.is_serial or result._censoring
    )
    reasons = {
        "noise='combined'": not takes_noise or is_absolute or "combined" in forms,
        "noise='power'": not takes_noise or is_absolute or "power" in forms,
        "noise='scatter'": not (takes_noise and has_sigma) or "scatter" in forms,
        "correlation='ar1'": not can_correlate,
        "sigma=": blocks.is_scored or source.runs,
        "y_cov=": blocks.is_scored or has_x or source.args is not None,
        "loss='poisson'": blocks.is_scored or is_weighted or source.args is not None,
        "loss='huber'": blocks.is_scored or is_absolute,
        "absolute_sigma": not is_absolute,
        "cov='HC3'": is_absolute,
        "cov='cluster'": is_absolute,
        "method='profile'": not blocks.is_likelihood or options.cov != "classical",
        "method='bootstrap'": options.cov == "cluster" or not can_draw,
    }
    return [words for words, is_refused in reasons.items() if is_refused]


def _leverage_in_batch(result: Any, jacobian: Array, moves: Array) -> Array:
    """`(n,)`, for a curve that the other curves help to determine."""
    if not result.population:
        own = np.delete(jacobian * moves, list(result.source.shared), axis=1)
        return np.sum(orthonormal(own) ** 2, axis=1)
    # As in a linear mixed model, it is the variance of the fit over that of the noise.
    level = bar_scales(result)[0] if result.source.options.blocks.has_one_level else 1.0
    spread = jacobian @ np.nan_to_num(result.cov_root[result._free], posinf=0, neginf=0) / level
    return np.minimum(np.sum(spread**2, axis=1), 1)


def diagnose(result: Any) -> Diagnostics:
    """Those of one fit, with its Jacobian as the design."""
    values, jacobian = result._evaluate(result._problem(), gradients=True)
    y, weight = (array[0] for array in observed(result))
    options, data = result.source.options, fetched(result.data)
    blocks, points = options.blocks, balance.points_of(data._replace(y=y), values)
    settings, points = balance.settings_of_one(result), jax.tree.map(np.asarray, points)
    with precision(), np.errstate(all="ignore"):
        residual = blocks.each(data.block, points, lambda noise, p: noise.residuals(p), settings)
    residual = np.where(weight != 0, residual, 0)
    tests: dict[str, Any] = {"noise": goodness.noise_test(result, values, jacobian)}
    if (blocks.priors.count or not blocks.has_one_level) and options.cov != "cluster":
        tests["agreement"], tests["odd_one"] = goodness.agreement(result)
    factor = np.nan_to_num(ratio(1.0, point_deviations(result, values)[0] * weight))
    weight, jacobian = weight * factor, jacobian * factor[:, None]
    firsts: Array = np.False_
    if blocks.is_serial:
        # The residuals are innovations, so the design is whitened as they are.
        is_serial = blocks.along(data.block, np.array([n.is_serial for n in blocks.noises]))
        whitened = balance.weighed(result, result._problem(), slice(None))[0][0]
        jacobian = np.where(is_serial[:, None], whitened, jacobian)
        firsts = is_serial & (np.reshape(data.links, (2, -1))[1] == 0)
    moves = np.isin(result.roles[result._free], (Role.FREE, Role.UNDETERMINED, Role.AT_BOUND))
    moves &= ~result.source.model.is_tied_entry
    is_noise = np.isin(np.arange(len(moves)), [each.place for each in blocks.parameters])
    is_noise &= moves & ~np.nan_to_num(jacobian).any(axis=0)
    counted = (is_noise & ~np.isin(np.arange(len(moves)), blocks.level_places)).sum()
    is_gaussian = all(isinstance(n, Normal) or not n.is_scored for n in blocks.noises)
    moves &= ~is_noise
    remedies = [options.cov, *["robust"] * bool(blocks.robust.any())]
    is_open = result.roles[result._free] == Role.UNDETERMINED
    if is_view := hasattr(result, "joint"):
        moves &= is_open | np.nan_to_num(jacobian).any(axis=0)
    if not is_open.any():
        others = {"priors": blocks.priors.count, "the other data": is_view or result.source.shared}
        remedies += [name for name, has in others.items() if has]
    rank, leverage = round(float(result._rank)) - int(counted), None
    if is_global := bool(result.source.shared):
        seen = np.where(weight[:, None] != 0, np.nan_to_num(jacobian), 0)
        leverage = _leverage_in_batch(result, seen, moves)
    return Diagnostics(
        jacobian[:, moves],
        residual * weight,
        values,
        list(itertools.compress(result.source.model.free.names, moves)),
        root_weights=weight,
        rank=None if is_global else rank,
        leverage=leverage,
        kind="curve",
        goodness=Goodness(result.chi2, result.dof, result.chi2_pvalue, **tests),
        chances=None if is_gaussian else goodness.chances(result, values),
        firsts=firsts,
        remedies=remedies,
        refused=_refused(result),
    )
