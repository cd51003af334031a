"""The user's priors, and bounds on tied names, become the block of `noise/priors.py`."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.inference.covariance import ASYMMETRY, LEAST_EIGENVALUE, whitened
from jaxlsq.noise.priors import PriorArrays, Priors, side_by_side
from jaxlsq.problem.axes import bare, common, per_fit
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.parameters import flat_bounds, flat_values
from jaxlsq.problem.signature import check_names
from jaxlsq.problem.ties import entry_of, limit_names
from jaxlsq.tracing.composing import leaves_read
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.trace import Traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Multivariate:
    """A prior on several parameters together, such as an earlier fit gives."""

    values: Any
    cov: Any
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    is_earlier: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether it is a fit's, which may have parameters that this one lacks."""
    labels: Any = None
    """As a Series, those of a batch are held to those of y as any other argument's are."""
    shared: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    """Of an earlier batch, the names that its curves shared, if it says so."""

    def is_apart(self, name: str) -> bool:
        """Whether each curve of an earlier batch has measured this parameter by itself."""
        values = bare(self.values)[..., self.names.index(name)]
        if not (self.is_earlier and values.ndim):
            return False
        if self.shared is not None:
            return name not in self.shared and (entry_of(name) or [name])[0] not in self.shared
        return bool(np.fmin.reduce(values, None) < np.fmax.reduce(values, None))

    def mapped(self, function: Callable[[Any], Any]) -> "Multivariate":
        values, cov = function(self.values), function(self.cov)
        return dataclasses.replace(self, values=values, cov=cov, labels=None)


Stated = tuple[dict[Any, Any] | Multivariate, ...]
"""Priors that are independent of each other. A dict has pairs (mean, sd) by name."""


def as_priors(given: Any) -> Stated:
    """From a dict, an earlier result, or a list of them."""
    if given is None or isinstance(given, Multivariate):
        return (given,) if given else ()
    if hasattr(type(given), "_as_prior"):
        if not (given.batch_shape or is_traced(given.sse) or given.converged):
            raise ValueError("The fit that is given as priors did not converge.")
        mark, labels = per_fit if given.batch_shape else common, given._fit_labels
        labels = None if labels is None else labels.to_series()
        values, cov = map(mark, given._as_prior)
        shared = () if getattr(given, "global_dof", None) is None else (*given.shared.params,)
        return (Multivariate(values, cov, given.names, labels=labels, shared=shared),)
    if type(given) in (list, tuple) and not any(np.isscalar(each) for each in given):
        return sum(map(as_priors, given), ())
    if not isinstance(given, Mapping):
        raise TypeError(
            f"priors must be a dict, such as {{'k': (1.2, 0.1)}}, an earlier result, or a list of "
            f"those, not {given!r:.60}."
        )
    for name, pair in given.items():
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            kind = "(means, covariance)" if type(name) is tuple else "(mean, sd)"
            raise ValueError(f"The prior of {name} must be a pair {kind}, not {pair!r:.60}.")
    named = {name: pair for name, pair in given.items() if type(name) is not tuple}
    together = (_multivariate(names, *given[names]) for names in given if names not in named)
    return (*[named] * bool(named), *together)


def _multivariate(names: tuple[str, ...], values: Any, cov: Any) -> Multivariate:
    values, cov = (as_numbers(bare(each), f"The prior of {names}") for each in (values, cov))
    # A name may be that of an array or a slice, whose size is not yet known.
    _check_shapes(names, values, cov, max([len(names), *values.shape[-1:]]))
    if not is_traced(values, cov):
        values, cov = np.asarray(values), np.asarray(cov)
        with np.errstate(all="ignore"):
            sd = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
            corr = cov / sd[..., None] / sd[..., None, :]
        is_sound = np.isfinite(values).all() and (abs(corr - corr.mT) <= ASYMMETRY).all()
        if not (is_sound and (np.linalg.eigvalsh(corr) > LEAST_EIGENVALUE).all()):
            raise ValueError(
                f"The prior of {names} needs finite means, and a covariance that is symmetric and "
                "positive definite. To hold a value, use fixed."
            )
    marks = (per_fit if array.ndim > axes else common for array, axes in ((values, 1), (cov, 2)))
    return Multivariate(next(marks)(values), next(marks)(cov), names, is_earlier=False)


def _check_shapes(names: tuple[str, ...], values: Array, cov: Array, size: int) -> None:
    if values.shape[-1:] != (size,) or cov.shape[-2:] != (size, size):
        raise ValueError(
            f"The prior of {names} must be {size} means and their {size}×{size} covariance, but "
            f"has the shapes {values.shape} and {cov.shape}."
        )


def marginals(given: Stated) -> dict[Any, tuple[Any, Any]]:
    """A mean and a deviation for each name that has a prior: the last, if it has several."""
    found: dict[Any, tuple[Any, Any]] = {}
    for each in given:
        if isinstance(each, dict):
            found |= {name: (bare(mean), bare(sd)) for name, (mean, sd) in each.items()}
            continue
        values, cov = bare(each.values), bare(each.cov)
        if len(each.names) == values.shape[-1]:
            found |= {k: (values[..., i], cov[..., i, i] ** 0.5) for i, k in enumerate(each.names)}
    return found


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
    given: Stated,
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
    dicts = [each for each in given if isinstance(each, dict)]
    tied = tuple(name for named in dicts for name in named if model.is_tied(name))
    for name in (name for named in dicts for name in named):
        if name in held and name not in tied:
            raise ValueError(f"{name} is fixed, so it cannot have a prior.")
        check_names("priors", {name} - {*tied}, free.places)

    # A tied entry of an array is only a placeholder among the free parameters.
    own = [{k: v for k, v in named.items() if k not in tied} for named in dicts or [{}]]
    found = [_by_name(named, free, batch, wanted, held) for named in own]
    places = np.concatenate([each[0] for each in found])
    mean, weight = (side_by_side([each[i] for each in found]) for i in (1, 2))
    several = [
        _rows_of(each, model, per_fit, batch, is_shared)
        for each in given
        if isinstance(each, Multivariate)
    ]
    shared_rows = np.concatenate([np.zeros(0, bool), *(flags for _, flags in several)])
    rows = side_by_side([nothing, *(rows for rows, _ in several)])
    priors = Priors(free.size, tuple(places.tolist()), rows=len(shared_rows))
    arrays, by_ties = PriorArrays(mean, weight, rows, nothing, nothing, nothing), np.zeros(0, bool)
    if tied or model.bounded:
        traced = model.trace_ties([*tied, *model.bounded], per_fit)
        shapes = dict(zip(tied, traced.program.output_types, strict=False))
        found = [
            _by_name(
                {name: named[name]}, Layout.split({name: np.zeros(shapes[name][0])})[0],
                batch, wanted, (),
            )
            for named in dicts
            for name in named
            if name in tied
        ]  # fmt: skip
        low, high = wall_limits(model, per_fit)
        arrays = PriorArrays(
            side_by_side([mean, *(each[1] for each in found)]),
            side_by_side([weight, *(each[2] for each in found)]),
            rows,
            low,
            high,
            _inputs(traced),
        )
        priors = dataclasses.replace(
            priors,
            tied=sum(len(each[0]) for each in found),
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
    chosen = np.flatnonzero((has[0] != 0) & ~layout.among(held))
    xp = namespace(mean, sd)
    mean, sd = xp.broadcast_arrays(mean[:, chosen], sd[:, chosen])
    is_sound = (sd > 0) & xp.isfinite(mean)
    is_bad = ~is_sound & np.reshape(wanted, (-1, 1)) if len(sd) > 1 else ~is_sound
    if not is_traced(is_bad) and is_bad.any():
        fit, i = np.argwhere(is_bad)[0]
        where = f" at {first_position(is_bad[:, i].reshape(batch))}" if len(sd) > 1 else ""
        raise ValueError(
            f"The prior of {layout.name(chosen[i])}{where} is {mean[fit, i]} ± {sd[fit, i]}, but "
            "its mean must be finite and its sd positive. To hold a value, use fixed."
        )
    return chosen, mean, 1 / xp.where(is_sound, sd, np.nan)


def _fixed_values(model: BoundModel, per_fit: dict[str, Any]) -> dict[str, Array]:
    """`(B or 1,)`, by the name of each entry."""
    each = {k: jax.tree.map(lambda a: np.asarray(a)[None], v) for k, v in model.fixed.items()}
    found: dict[str, Array] = {}
    for name, value in (each | per_fit.get("fixed", {})).items():
        leaves = jax.tree.leaves(value)
        if leaves and all(leaf.dtype.kind in "iuf" for leaf in leaves):
            one = jax.tree.map(lambda a: np.zeros(a.shape[1:]), value)
            found |= zip(Layout.split({name: one})[0].names, side_by_side(leaves).T, strict=True)
    return found


def _rows_of(
    prior: Multivariate,
    model: BoundModel,
    per_fit: dict[str, Any],
    batch: tuple[int, ...],
    is_shared: Array,
) -> tuple[Array, Array]:
    """Rows `(B or 1, k, p + 1)`, and which are the same in all the curves of a global fit.

    The others are conditional on those. What is now fixed takes its value in the rows, so that the
    rest are conditioned on it. What an earlier fit held, or could not determine, gives no prior.
    """
    names, free, fixed = prior.names, model.free, _fixed_values(model, per_fit)
    values, cov, is_tied = bare(prior.values), bare(prior.cov), model.is_tied_entry
    if not prior.is_earlier:
        each = (
            map(free.name, np.ravel(free.places[k])) if k in free.places else [k] for k in names
        )
        names = tuple(itertools.chain(*each))
        _check_shapes(prior.names, values, cov, len(names))
    places = {k: i for k in names if (i := free.place(k)) is not None and not is_tied[i]}
    if not prior.is_earlier:
        known = dict.fromkeys([*(free.keys or ()), *places, *fixed])
        check_names("priors", names, known, "parameters that are not tied")
        if len({*names}) < len(names):
            raise ValueError(f"The prior of {prior.names} names an entry twice.")
    if not places:
        raise ValueError(
            f"The fit given as priors has none of the parameters {free.first_names(12)}."
        )
    for shape in {values.shape[:-1], cov.shape[:-2]} - {(), batch}:
        raise ValueError(f"priors is a batch of shape {shape}, and this is {batch}.")
    is_common = {k: len(v) == 1 for k, v in fixed.items()}
    is_common |= {k: bool(is_shared[i]) for k, i in places.items()}
    if is_shared.any():
        is_common = {k: is_common[k] and not prior.is_apart(k) for k in names if k in is_common}
    used = sorted((k for k in names if k in is_common), key=lambda k: not is_common[k])
    at, count, first = (
        np.array([*map(names.index, used)]),
        len(used),
        sum(is_common[k] for k in used),
    )
    now = side_by_side([fixed.get(k, np.zeros(1)) for k in used])
    xp, values = namespace(values, cov, now), values[..., at].reshape(-1, count) - now
    cov = cov[..., at[:, None], at].reshape(-1, count, count)
    variance = xp.diagonal(cov, axis1=1, axis2=2)
    is_known = (variance > 0) & (variance < np.inf)
    inverse = xp.where(is_known, xp.where(is_known, variance, 1) ** -0.5, 0)
    both = is_known[:, None] & is_known[..., None]
    corr = xp.where(both, xp.where(both, cov, 0) * inverse[:, None] * inverse[..., None], 0)
    identity = np.eye(count)
    common_rows = whitened(identity[:first], corr)
    rest = identity[first:] - identity[first:] @ corr @ common_rows.mT @ common_rows
    slopes = xp.concatenate([common_rows, whitened(rest, corr)], axis=1) * inverse[:, None]
    side = slopes @ xp.where(is_known, values, 0)[..., None]
    picks = np.arange(free.size) == np.array([places.get(k, -1) for k in used])[:, None]
    slopes = xp.broadcast_to(slopes @ (picks * 1.0), (len(side), count, free.size))
    return xp.concatenate([slopes, side], axis=2), np.arange(count) < first
