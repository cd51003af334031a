"""Priors as the user gives them become rows `[A | b]`; see `inference/priors.py`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.problem.axes import bare, common, per_fit
from jaxlsq.problem.data import first_position
from jaxlsq.problem.parameters import flat_values
from jaxlsq.problem.signature import check_names
from jaxlsq.tracing.layout import Layout

LEAST_EIGENVALUE = 1e-12
"""Of an earlier fit's correlations. A direction with less is a tie, and no measurement."""


def as_priors(given: Any) -> dict[Any, Any]:
    """An earlier result becomes one entry: its names, to its values, covariance and labels."""
    if not hasattr(given, "cov_root"):
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"priors must be a dict, such as {{'k': (1.2, 0.1)}}, or an earlier result, not "
                f"{given!r:.60}."
            )
        return dict(given or {})
    if not (given.batch_shape or is_traced(given.sse) or given.converged):
        raise ValueError("The fit that is given as priors did not converge.")
    mark = per_fit if given.batch_shape else common
    # As a Series, the labels of a batch are held to those of y as any other argument's are.
    labels = () if given._fit_labels is None else (given._fit_labels.to_series(),)
    return {given.names: (mark(given.values), mark(given.cov), *labels)}


def prior_rows(
    priors: dict[Any, Any],
    free: Layout,
    held: Any,
    batch: tuple[int, ...],
    shared: tuple[int, ...],
    wanted: Array,
) -> Array | None:
    """`(B or 1, k, p + 1)`. `held` are the names that are fixed or tied; `wanted` is the mask."""
    if not priors:
        return None
    if isinstance(names := next(iter(priors)), tuple):
        values, cov = map(bare, priors[names][:2])
        names = tuple("" if name in held else name for name in names)
        return _of_earlier_fit(names, values, cov, free, batch, shared)
    for name, pair in priors.items():
        if name in held:
            raise ValueError(f"{name} is fixed or tied, so it cannot have a prior.")
        check_names("priors", [name], dict.fromkeys([*(free.keys or ()), *free.names]))
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The prior of {name} must be a pair (mean, sd), not {pair!r:.60}.")
    mean, sd, has = (
        flat_values({name: value(pair) for name, pair in priors.items()}, free, batch, 0, "prior")
        for value in (lambda pair: pair[0], lambda pair: pair[1], lambda _: 1.0)
    )
    # A tied entry of an array is only a placeholder among the free parameters.
    chosen = np.flatnonzero((has[0] != 0) & ~np.isin(free.names, [*held]))
    xp = namespace(mean, sd)
    mean, sd = xp.broadcast_arrays(mean[:, chosen], sd[:, chosen])
    is_sound = (sd > 0) & xp.isfinite(mean)
    is_bad = ~is_sound & np.reshape(wanted, (-1, 1)) if len(sd) > 1 else ~is_sound
    if not is_traced(is_bad) and is_bad.any():
        fit, i = np.argwhere(is_bad)[0]
        where = f" at {first_position(is_bad[:, i].reshape(batch))}" if len(sd) > 1 else ""
        raise ValueError(
            f"The prior of {free.names[chosen[i]]}{where} is {mean[fit, i]} ± {sd[fit, i]}, but "
            "its mean must be finite and its sd positive. To hold a value, use fixed."
        )
    inverse = 1 / xp.where(is_sound, sd, np.nan)[..., None]
    return xp.concatenate([np.eye(free.size)[chosen] * inverse, mean[..., None] * inverse], axis=2)


def _of_earlier_fit(
    names: tuple[str, ...],
    values: Array,
    cov: Array,
    free: Layout,
    batch: tuple[int, ...],
    shared: tuple[int, ...],
) -> Array:
    """What that fit held, or could not determine, gives no prior."""
    theirs = np.array([i for i, name in enumerate(names) if name in free.names], int)
    ours = [free.names.index(names[i]) for i in theirs]
    if not ours:
        raise ValueError(f"The fit given as priors has none of the parameters {free.names[:12]}.")
    if values.shape[:-1] not in ((), batch):
        raise ValueError(f"priors is a batch of shape {values.shape[:-1]}, and this is {batch}.")
    if len({i in shared for i in ours}) > 1:
        raise ValueError("With shared, give the priors of shared and other parameters by name.")
    xp, count = namespace(values), len(ours)
    values = values[..., theirs].reshape(-1, count)
    cov = cov[..., theirs[:, None], theirs].reshape(-1, count, count)
    variance = xp.diagonal(cov, axis1=1, axis2=2)
    is_known = (variance > 0) & (variance < np.inf)
    inverse = xp.where(is_known, xp.where(is_known, variance, 1) ** -0.5, 0)
    both = is_known[:, None] & is_known[..., None]
    corr = xp.where(both, xp.where(both, cov, 0) * inverse[:, None] * inverse[..., None], 0)
    # Any inverse factor of the correlations will do, so the basis needs no derivative.
    spectrum, vectors = xp.linalg.eigh(corr if xp is np else jax.lax.stop_gradient(corr))
    is_kept = spectrum > LEAST_EIGENVALUE
    basis = vectors.mT * is_kept[..., None]
    factor = xp.linalg.cholesky(basis @ corr @ basis.mT + np.eye(count) * ~is_kept[..., None])
    slopes = xp.linalg.solve(factor, basis) * inverse[:, None]
    side = slopes @ xp.where(is_known, values, 0)[..., None]
    return xp.concatenate([slopes @ np.eye(free.size)[ours], side], axis=2)
