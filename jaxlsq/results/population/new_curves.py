"""The curves of a population that were not observed: the typical one, and draws from it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.devices import fetched
from jaxlsq.population.coordinates import covariance_factor
from jaxlsq.problem.signature import check_names
from jaxlsq.results.fit import statistics
from jaxlsq.status import Role

DRAWS = 2**14
"""These are spread evenly, and give a quantile to a few hundredths of the deviation."""


def _one_curve(population: Any, x: Any) -> Any:
    """One that converged, with its model, as a batch."""
    curves = population.curves
    if not population.converged:
        raise ValueError(f"The population did not converge. {population.status.message}")
    one = curves._chosen(np.argmax(curves.converged, keepdims=True).ravel())
    if one.stored and one.stored.with_model and x is not None:
        return one.stored.with_model(one)
    if x is None and "x" in (one._source and one.per_fit):
        raise ValueError("The curves have no x in common; give one.")
    return one


def _not_common(population: Any) -> list[str]:
    curves = population.curves
    return [k for k in curves.layout.keys if k not in (*population.params, *curves._tied_names)]


def varying(population: Any) -> dict[str, Array]:
    """What differs between the curves without being random: its value in each, by name."""
    good, params = population.curves.converged, population.curves.params
    each = {name: np.asarray(params[name])[good] for name in _not_common(population)}
    return {name: values for name, values in each.items() if (values != values[0]).any()}


def _curves(population: Any, x: Any, given: Any, common: Array) -> Any:
    """A batch with these values `(M, common)` of the shared and the random parameters."""
    one, given, needed = _one_curve(population, x), dict(given or {}), varying(population)
    if given and not _not_common(population):
        raise ValueError("given is for fixed values and own parameters, and this fit has none.")
    check_names("given", given, _not_common(population), "fixed values and own parameters")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(
            f"Each curve has its own {missing[0]}. Pass one, as given={{{missing[0]!r}: ...}}."
        )
    count, places = len(common), one.layout.places
    solution = np.repeat(one.solution, count, axis=0)
    ours, curves = _places(population, one), population.curves
    if curves.bounds is not None:
        # One curve's bound does not hold the others.
        bounds = np.broadcast_to(curves.bounds, (*curves.batch_shape, 2, one.layout.size))
        lower, upper = bounds[curves.converged][..., ours].swapaxes(0, 1)
        common = common.clip(lower.min(axis=0), upper.max(axis=0))
    solution[:, ours] = common
    for name, value in given.items():
        if np.shape(value) not in ((), shape := np.shape(places[name])):
            raise ValueError(
                f"given[{name!r}] must have the shape {shape} of the fit's, not {np.shape(value)}."
            )
        solution[:, places[name]] = value
    fixed = {
        name: _as_exactly(solution[:, places[name]], v.dtype)
        for name, v in one.per_fit["fixed"].items()
        if name in places
    }
    if held := [name for name in given if name not in (*fixed, *one.source.model.free.keys)]:
        raise ValueError(
            f"{held[0]} was fixed at one value for all the curves. To give another, fix it with "
            "a value for each curve."
        )
    repeated = jax.tree.map(lambda a: np.repeat(a, count, axis=0), (one._arrays(), one.per_fit))
    arrays = repeated[0] | {"solution": solution, "roles": 0 * repeated[0]["roles"]}
    data = one.data
    if not one.stored:
        data = one.source.per_fit.map(
            lambda flag, a: np.repeat(a, count, axis=0) if flag else a, data
        )
    per_fit = repeated[1] | {"fixed": repeated[1]["fixed"] | fixed}
    source = dataclasses.replace(one.source, batch=(count,), outline=None)
    return dataclasses.replace(one, **arrays, per_fit=per_fit, data=data, source=source)


def _as_exactly(values: Array, dtype: Any) -> Array:
    """Whole doses in the fit do not make a new one whole."""
    return typed if ((typed := values.astype(dtype)) == values).all() else values


def _places(population: Any, curve: Any) -> Array:
    """Those of the shared parameters and the means, among all of a curve's."""
    return np.arange(curve.layout.size)[curve._free][population.estimate.common]


def _check_one_sigma(curves: Any) -> None:
    curves = (
        curves.stored.with_model(curves) if curves.stored and curves.stored.with_model else curves
    )
    weight = np.atleast_2d(fetched(curves.data.weight))
    weight = weight[np.ravel(curves.converged)] if len(weight) > 1 else weight
    if ((weight != weight.max(axis=0)) & (weight != 0)).any():
        raise ValueError(
            "The curves have different weights, so a prediction band needs sigma= for the new one."
        )


class _Typical:
    """A batch of one, which answers as one curve."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def predict(self, x: Any) -> Any:
        return jax.tree.map(lambda a: a[0], self._batch.predict(x))

    def band(self, x: Any, level: float) -> Any:
        return jax.tree.map(lambda a: a[0], self._batch.band(x, level))


def typical(population: Any, x: Any, given: Any, *, has_spread: bool = False) -> _Typical:
    """If it `has_spread`, a parameter whose deviation is not determined is not either."""
    means = population._is_mean
    curve = _curves(population, x, given, population.values[None, means])
    cov_root = np.zeros((1, curve.layout.size, population.cov_root.shape[1]), curve.solution.dtype)
    places, roles = _places(population, curve), curve.roles.copy()
    cov_root[0, places] = population.cov_root[means]
    is_open = population.roles == Role.UNDETERMINED
    is_open[_random(population)] |= is_open[population._is_deviation] & has_spread
    roles[0, places[is_open[means]]] = Role.UNDETERMINED
    known = curve.known | {"test_dof": population._parameter_dof[means].min(keepdims=True)}
    known["null_space"] = None
    return _Typical(dataclasses.replace(curve, cov_root=cov_root, roles=roles, known=known))


def _random(population: Any) -> Array:
    """The places of the random parameters' means."""
    return np.searchsorted(population.estimate.common, population.estimate.effects.places)


def band(population: Any, x: Any, level: float, given: Any, is_noisy: bool, sigma: Any) -> Any:
    """The quantiles of curves that are drawn from the population, as far as that is known."""
    from scipy import stats

    estimate, means = population.estimate, population._is_mean
    values, size = population.values, len(estimate.effects.places)
    uniform = stats.qmc.Sobol(size + 2 + population.cov_root.shape[1], seed=0).random(DRAWS)
    normal = stats.norm.ppf(uniform.clip(1e-12, 1 - 1e-12))
    factor = covariance_factor(
        values[population._is_deviation], values[population._is_correlation], estimate.effects.pairs
    )
    # The deviations are only estimates, which makes a new curve's distribution Student's.
    count = estimate.curves
    is_known = (population.roles[population._is_deviation] == Role.FIXED).all()
    widening = 1 if is_known else np.sqrt(count / stats.chi2.ppf(uniform[:, size, None], count - 1))
    common = values[means] + normal[:, size + 2 :] @ population.cov_root[means].T
    common[:, _random(population)] += widening * normal[:, :size] @ factor.T
    curves = _curves(population, x, given, common)
    with precision_of(curves.solution):
        drawn, _, outputs = curves._at(x)
        if is_noisy:
            if sigma is None:
                _check_one_sigma(population.curves)
            reading, z = (
                statistics.new_noise(curves, x, sigma, drawn, outputs),
                normal[:, size + 1, None],
            )
            drawn = reading.mean + reading.sd * z + reading.lean * (z**2 - 1) / 6
            drawn = drawn.clip(reading.least, reading.most)
    tails = [(1 - level) / 2, (1 + level) / 2]
    # Where the model is not defined for a whole tail of the curves, neither is their band.
    is_lost = np.isnan(drawn).mean(axis=0) > tails[0]
    found = np.nanquantile(np.where(is_lost, 0, drawn), tails, axis=0)
    ends = tuple(map(outputs.unflatten, np.where(is_lost, np.nan, found)))
    if not (population.roles == Role.UNDETERMINED).any():
        return ends
    limits = typical(population, x, given, has_spread=True).band(x, level)
    return jax.tree.map(lambda end, limit: np.where(np.isinf(limit), limit, end), ends, limits)
