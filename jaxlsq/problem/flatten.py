"""A draft and its data become the flat, checked arrays of a `Problem`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.devices import resident_leaves
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem import axes, parameters
from jaxlsq.problem.constraints import check_fixed_within
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.draft import Draft, as_mask
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import (
    Observations,
    Outputs,
    whitener,
)
from jaxlsq.problem.options import Request
from jaxlsq.problem.priors import prior_rows
from jaxlsq.problem.problem import Data, Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import check_names
from jaxlsq.tracing.layout import Layout


def flattened(draft: Draft, given: Observations, request: Request) -> Setup:
    batch, model, layout = draft.batch, draft.model, draft.model.free
    count, dtype = math.prod(batch), float_type()
    mask = as_mask(request.mask)
    chosen = np.True_ if mask is None else mask
    y, weight = given.flatten(draft.outputs, batch, chosen)
    shared, held = _shared_positions(model, request.shared), {*request.fixed, *request.tied}
    prior = prior_rows(request.priors, layout, held, batch, shared, chosen)
    priors, has_y = 0 if prior is None else prior.shape[1], model.signature is not None
    options = request.options(layout, batched=bool(batch), has_y=has_y, priors=priors)
    if isinstance(options.loss, Likelihood):
        _check_possible(options.loss, y, weight, draft.outputs, batch, chosen)
    if options.loss == "poisson":
        _check_counts(y, request, draft.outputs, batch)

    limits = parameters.flat_bounds(_bounds_of_free(model, request.bounds), layout, batch)
    guessed = np.zeros(layout.size, bool)
    if draft.guessed:
        flags = {
            k: jax.tree.map(lambda a, k=k: np.full(np.shape(a), k in draft.guessed), v)
            for k, v in layout.unflatten(guessed).items()
        }
        guessed = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(list(flags.values()))])
    start = parameters.within_bounds(draft.start, limits, guessed, layout, batch, chosen)
    if options.has_y and not (request.is_part or is_traced(y, weight, limits)):
        points = draft.outputs.size if batch else ((y == y) & (weight != 0)).sum()
        size = (limits[0] < limits[1]).sum(axis=1).min() - len(shared) - priors
        _check_enough(int(points), int(size), batch)

    scale = _loss_scale(request.loss_scale, batch)
    if request.y_cov is not None and (given.sigma is not None or given.weights is not None):
        raise ValueError("Give y_cov, sigma or weights, but only one of them.")
    white = None if request.y_cov is None else whitener(request.y_cov, y)
    lower, upper = (limit if len(limit) > 1 else limit[0] for limit in limits)
    data = Data(
        y,
        weight,
        lower,
        upper,
        scale.reshape(-1) if scale.shape else scale,
        draft.traced.inputs,
        white,
        prior if prior is None or len(prior) > 1 else prior[0],
    )
    if dtype != np.float64:
        data, start = jax.tree.map(lambda a: _in_precision(a, dtype), (data, start))
    if len(start) != count:
        start = namespace(start).broadcast_to(start, (count, layout.size))
    return Setup(
        **draft.specified(shared=shared, has_sigma=given.sigma is not None),
        problem=Problem.of(draft.traced._replace(inputs=data.inputs), data, start, options),
        x=None if given.per_fit_x else given.x,
        per_fit=draft.per_fit,
        mask=None if mask is None else mask.reshape(-1),
        needs_check=draft.traced.needs_check,
        clusters=None if request.groups is None else _clusters(request.groups, given.y, batch),
    )


def _loss_scale(given: Any, batch: tuple[int, ...]) -> Array:
    if given is None:
        return np.array(1.0)
    scale = as_numbers(given, "loss_scale")
    if scale.shape in ((), batch) and (is_traced(scale) or ((scale > 0) & (scale < np.inf)).all()):
        return scale.copy()
    raise ValueError(f"loss_scale={given!r} must be one positive number, or one for each fit.")


def _shared_positions(model: BoundModel, shared: Any) -> tuple[int, ...]:
    if not shared:
        return ()
    names = [shared] if isinstance(shared, str) else list(shared)
    check_names("shared", names, model.free.keys or (), "free parameters")
    numbered = model.free.unflatten(np.arange(model.free.size))
    leaves = Layout.split([numbered[name] for name in names])[1]
    return tuple(map(int, np.unique(np.concatenate([np.ravel(leaf) for leaf in leaves]))))


def _in_precision(array: Array, dtype: np.dtype) -> Array:
    is_host_float = isinstance(array, np.ndarray | np.generic) and array.dtype == np.float64
    return np.asarray(array, dtype) if is_host_float else array


def _bounds_of_free(model: BoundModel, bounds: Any) -> Any:
    """The user's bounds over the model's own, less those of parameters that are not fitted."""
    if model.signature and not isinstance(bounds, Mapping | None):
        raise TypeError(f"bounds must be a dict, such as {{'k': (0, None)}}, not {bounds!r:.60}.")
    if not isinstance(bounds, Mapping | None):
        return tuple(bounds)
    bounds = bounds or {}
    for name in bounds.keys() & model.tied.keys() - {*model.tied_entries}:
        raise ValueError(f"{name} is tied, so it cannot have bounds. Bound what it is tied to.")
    for name in bounds.keys() & model.fixed.keys():
        check_fixed_within(name, model.fixed[name], bounds[name])
    natural = getattr(model.function, "natural_bounds", {})
    held = set(model.names or ()) - set(model.free.keys or ())
    return {name: pair for name, pair in (natural | dict(bounds)).items() if name not in held}


def _clusters(groups: Any, y: Any, batch: tuple[int, ...]) -> Array:
    import pandas as pd

    if not hasattr(y, "shape") or y.dtype.kind == "c":
        raise ValueError("Clustered errors need a y that is one real array.")
    labels = np.asarray(axes.along_points("groups", groups, y.shape, batch))
    is_per_fit = labels.ndim > y.ndim - len(batch)
    labels = np.broadcast_to(labels, y.shape if is_per_fit else y.shape[len(batch) :])
    codes = pd.factorize(labels.ravel())[0].reshape(math.prod(batch) if is_per_fit else 1, -1)
    if (codes < 0).any():
        raise ValueError(
            f"groups has no label at {first_position(codes.reshape(labels.shape) < 0)}."
        )
    if codes.max() < 1 and not is_per_fit:
        raise ValueError("Clustered errors need at least two groups.")
    # Each fit numbers its own clusters from zero, however many labels the batch has.
    order = np.argsort(codes, axis=1)
    ranks = np.cumsum(np.diff(np.take_along_axis(codes, order, 1), prepend=-1) > 0, axis=1) - 1
    np.put_along_axis(codes, order, ranks, 1)
    return codes


def _check_possible(
    loss: Likelihood,
    y: Array,
    weight: Array,
    outputs: Outputs,
    batch: tuple[int, ...],
    chosen: Array,
) -> None:
    if any(outputs.is_complex):
        raise ValueError(f"The {loss} likelihood is for a real y.")
    if is_traced(y, weight, chosen) or resident_leaves((y, weight)):
        return
    bad, rule = loss.fault(y, 1 / np.where(weight != 0, weight, 1))
    if np.any(bad) and (bad := bad & (weight != 0) & np.reshape(chosen, (-1, 1))).any():
        raise ValueError(
            f"The {loss} likelihood is for {rule}, but y is {y[bad][0]} at "
            f"{first_position(bad.reshape(*batch, -1))}."
        )


def _check_enough(points: int, size: int, batch: tuple[int, ...]) -> None:
    if points < max(size, 1):
        hint = f" A value of p0 for each fit must have the shape {batch}." if batch else ""
        raise ValueError(
            f"There are {points} usable points, fewer than the {size} parameters to fit. "
            f"Fix some parameters or add data.{hint}"
        )


def _check_counts(y: Array, request: Request, outputs: Outputs, batch: tuple[int, ...]) -> None:
    if request.sigma is not None or request.y_cov is not None or any(outputs.is_complex):
        raise ValueError(
            "loss='poisson' takes real counts, and no sigma or y_cov: counts set their own."
        )
    if not batch and not is_traced(y) and (negative := y[0] < 0).any():
        raise ValueError(
            f"loss='poisson' needs counts, but y is negative at {first_position(negative)}."
        )
