"""The user's priors, and bounds on tied names, become the block of `noise/priors.py`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.noise.priors import PriorArrays, Priors, side_by_side
from jaxlsq.problem.axes import bare, common, per_fit
from jaxlsq.problem.data import first_position
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.parameters import flat_bounds, flat_values
from jaxlsq.problem.signature import check_names
from jaxlsq.problem.ties import limit_names
from jaxlsq.tracing.composing import leaves_read
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.trace import Traced

LEAST_EIGENVALUE = 1e-12
"""Of an earlier fit's correlations. A direction with less is a tie, and no measurement."""


class Earlier(NamedTuple):
    """An earlier fit, as the priors of another."""

    values: Any
    cov: Any
    labels: Any = None
    """As a Series, those of a batch are held to those of y as any other argument's are."""


def as_priors(given: Any) -> dict[Any, Any]:
    """An earlier result becomes one entry: its names, to an `Earlier`."""
    if not hasattr(given, "cov_root"):
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"priors must be a dict, such as {{'k': (1.2, 0.1)}}, or an earlier result, not "
                f"{given!r:.60}."
            )
        return dict(given or {})
    if not (given.batch_shape or is_traced(given.sse) or given.converged):
        raise ValueError("The fit that is given as priors did not converge.")
    mark, labels = per_fit if given.batch_shape else common, given._fit_labels
    labels = None if labels is None else labels.to_series()
    return {given.names: Earlier(mark(given.values), mark(given.cov), labels)}


def _layout_of(names: Sequence[str], traced: Traced) -> Layout:
    shapes = (shape for shape, _ in traced.program.output_types)
    return Layout.split({k: np.zeros(shape) for k, shape in zip(names, shapes, strict=False)})[0]


def with_walls(
    model: BoundModel, per_fit: dict[str, Any], bounds: dict[str, Any], batch: tuple[int, ...]
) -> tuple[BoundModel, dict[str, Any]]:
    """The model knows the `bounds` of its tied names as further fixed values."""
    if not bounds:
        return model, per_fit
    layout = _layout_of([*bounds], model.trace_ties([*bounds], per_fit))
    fixed, each = dict(model.fixed), dict(per_fit.get("fixed", {}))
    for side, flat in enumerate(flat_bounds(bounds, layout, batch)):
        if is_per_fit := len(flat) > 1 or is_traced(flat):
            flat = namespace(flat).broadcast_to(flat, (int(np.prod(batch)), layout.size))
        for name, limit in layout.unflatten(flat if is_per_fit else flat[0]).items():
            (each if is_per_fit else fixed)[limit_names(name)[side]] = limit
    return dataclasses.replace(model, fixed=fixed, bounded=tuple(bounds)), per_fit | {"fixed": each}


def prior_block(
    given: dict[Any, Any],
    model: BoundModel,
    per_fit: dict[str, Any],
    batch: tuple[int, ...],
    shared: tuple[int, ...],
    wanted: Array,
    held: Any,
) -> tuple[Priors, Array | None, tuple[str, ...]]:
    """The block, its numbers `(B or 1, L)`, and the tied names that have priors.

    `wanted` is the mask of the fits, and `held` are the names that are fixed or tied.
    """
    if not (given or model.bounded):
        return Priors(), None, ()
    free, nothing = model.free, np.zeros((1, 0))
    is_shared = np.isin(np.arange(free.size), shared)
    named = {name: pair for name, pair in given.items() if not isinstance(pair, Earlier)}
    tied = tuple(name for name in named if model.is_tied(name))
    for name, pair in named.items():
        if name in held and name not in tied:
            raise ValueError(f"{name} is fixed, so it cannot have a prior.")
        check_names("priors", [name], dict.fromkeys([*(free.keys or ()), *free.names, *tied]))
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The prior of {name} must be a pair (mean, sd), not {pair!r:.60}.")
    # A tied entry of an array is only a placeholder among the free parameters.
    own = {name: pair for name, pair in named.items() if name not in tied}
    places, mean, weight = _by_name(own, free, batch, wanted, held)
    rows, shared_rows = np.zeros((1, 0, free.size + 1)), np.zeros(0, bool)
    for names in given.keys() - named.keys():
        values, cov = map(bare, given[names][:2])
        names = tuple("" if name in held else name for name in names)
        rows, shared_rows = _of_earlier_fit(names, values, cov, free, batch, is_shared)
    priors = Priors(free.size, tuple(map(int, places)), rows=rows.shape[1])
    arrays, by_ties = PriorArrays(mean, weight, rows, nothing, nothing, nothing), np.zeros(0, bool)
    if tied or model.bounded:
        traced = model.trace_ties([*tied, *model.bounded], per_fit)
        found = _by_name({k: named[k] for k in tied}, _layout_of(tied, traced), batch, wanted, ())
        low, high = wall_limits(model, per_fit)
        arrays = PriorArrays(
            side_by_side([mean, found[1]]),
            side_by_side([weight, found[2]]),
            rows,
            low,
            high,
            _inputs(traced),
        )
        priors = dataclasses.replace(
            priors,
            tied=len(found[0]),
            walls=low.shape[1],
            inputs=arrays.inputs.shape[1],
            ties=traced.program,
        )
        by_ties = _reads_only(traced, is_shared, free)
    if shared:
        flags = is_shared[places], by_ties[: priors.tied], shared_rows, by_ties[priors.tied :]
        priors = dataclasses.replace(priors, is_shared=tuple(map(bool, np.concatenate(flags))))
    return (priors, arrays.packed(), tied) if priors else (Priors(), None, ())


def _inputs(traced: Traced) -> Array:
    pairs = zip(traced.inputs, traced.per_fit, strict=True)
    if any(array.dtype.kind == "c" for array in traced.inputs):
        raise TypeError("A tie that has bounds or a prior must be made of real numbers.")
    return side_by_side([(a if flag else a[None]).astype(float_type()) for a, flag in pairs])


def wall_limits(model: BoundModel, per_fit: dict[str, Any]) -> list[Array]:
    """`(B or 1, walls)`: the low ones and the high."""
    limits = {k: np.asarray(v)[None] for k, v in model.fixed.items() if k.endswith(limit_names(""))}
    limits |= per_fit.get("fixed", {})
    sides = ([limits[limit_names(name)[side]] for name in model.bounded] for side in (0, 1))
    return [side_by_side([np.zeros((1, 0)), *side]) for side in sides]


def _reads_only(traced: Traced, is_shared: Array, free: Layout) -> Array:
    """For each tied value, whether it is the same in every curve."""
    program, leaves = traced.program, [leaf.all() for leaf in free.leaves(is_shared)]
    # What differs between the curves counts as a parameter of their own.
    own = tuple(v for v, flag in zip(program.inputs, traced.per_fit[1:], strict=True) if flag)
    reads = leaves_read(dataclasses.replace(program, params=program.params + own))
    flags = [all(i < len(leaves) and leaves[i] for i in each) for each in reads]
    return np.repeat(flags, [int(np.prod(shape)) for shape, _ in program.output_types])


def _by_name(
    priors: dict[str, Any], layout: Layout, batch: tuple[int, ...], wanted: Array, held: Any
) -> tuple[Array, Array, Array]:
    """The places that have priors, and their means and root weights `(B or 1, m)`."""
    if not priors:
        return np.zeros(0, int), np.zeros((1, 0)), np.zeros((1, 0))
    mean, sd, has = (
        flat_values({k: value(pair) for k, pair in priors.items()}, layout, batch, 0, "prior")
        for value in (lambda pair: pair[0], lambda pair: pair[1], lambda _: 1.0)
    )
    chosen = np.flatnonzero((has[0] != 0) & ~np.isin(layout.names, [*held]))
    xp = namespace(mean, sd)
    mean, sd = xp.broadcast_arrays(mean[:, chosen], sd[:, chosen])
    is_sound = (sd > 0) & xp.isfinite(mean)
    is_bad = ~is_sound & np.reshape(wanted, (-1, 1)) if len(sd) > 1 else ~is_sound
    if not is_traced(is_bad) and is_bad.any():
        fit, i = np.argwhere(is_bad)[0]
        where = f" at {first_position(is_bad[:, i].reshape(batch))}" if len(sd) > 1 else ""
        raise ValueError(
            f"The prior of {layout.names[chosen[i]]}{where} is {mean[fit, i]} ± {sd[fit, i]}, but "
            "its mean must be finite and its sd positive. To hold a value, use fixed."
        )
    return chosen, mean, 1 / xp.where(is_sound, sd, np.nan)


def _of_earlier_fit(
    names: tuple[str, ...],
    values: Array,
    cov: Array,
    free: Layout,
    batch: tuple[int, ...],
    is_shared: Array,
) -> tuple[Array, Array]:
    """Rows `(B or 1, k, p + 1)`, and which are of shared parameters alone.

    The others are conditional on those. What that fit held, or could not determine, gives no prior.
    """
    theirs = [i for i, name in enumerate(names) if name in free.names]
    theirs.sort(key=lambda i: not is_shared[free.names.index(names[i])])
    if not (ours := [free.names.index(names[i]) for i in theirs]):
        raise ValueError(f"The fit given as priors has none of the parameters {free.names[:12]}.")
    if values.shape[:-1] not in ((), batch):
        raise ValueError(f"priors is a batch of shape {values.shape[:-1]}, and this is {batch}.")
    xp, count, at = namespace(values), len(ours), np.array(theirs)
    values = values[..., at].reshape(-1, count)
    cov = cov[..., at[:, None], at].reshape(-1, count, count)
    variance = xp.diagonal(cov, axis1=1, axis2=2)
    is_known = (variance > 0) & (variance < np.inf)
    inverse = xp.where(is_known, xp.where(is_known, variance, 1) ** -0.5, 0)
    both = is_known[:, None] & is_known[..., None]
    corr = xp.where(both, xp.where(both, cov, 0) * inverse[:, None] * inverse[..., None], 0)
    identity, first = np.eye(count), int(is_shared[ours].sum())
    whitened = _whitened(identity[:first], corr)
    rest = identity[first:] - identity[first:] @ corr @ whitened.mT @ whitened
    slopes = xp.concatenate([whitened, _whitened(rest, corr)], axis=1) * inverse[:, None]
    side = slopes @ xp.where(is_known, values, 0)[..., None]
    return xp.concatenate([slopes @ np.eye(free.size)[ours], side], axis=2), is_shared[ours]


def _whitened(rows: Array, corr: Array) -> Array:
    """Combinations of the `rows` that are independent and of unit variance, or else zero."""
    xp, cov = namespace(rows, corr), rows @ corr @ rows.mT
    if not cov.shape[-1]:
        return cov @ rows
    # Any inverse factor of the covariance will do, so the basis needs no derivative.
    spectrum, vectors = xp.linalg.eigh(cov if xp is np else jax.lax.stop_gradient(cov))
    is_kept = (spectrum > LEAST_EIGENVALUE)[..., None]
    basis = vectors.mT * is_kept
    factor = xp.linalg.cholesky(basis @ cov @ basis.mT + np.eye(cov.shape[-1]) * ~is_kept)
    return xp.linalg.solve(factor, basis) @ rows
