"""A draft and its data become the flat, checked arrays of a `Problem`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.serial import Serial
from jaxlsq.problem import blocks, noises, parameters, series
from jaxlsq.problem.constraints import check_fixed_within
from jaxlsq.problem.draft import Draft, as_mask
from jaxlsq.problem.effects import Effects
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Observations
from jaxlsq.problem.options import Request
from jaxlsq.problem.priors import prior_block
from jaxlsq.problem.problem import Data
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.problem.signature import check_names
from jaxlsq.tracing.trace import Memo


def flattened(draft: Draft, given: Observations, request: Request) -> Setup:
    batch, model, layout = draft.batch, draft.model, draft.model.free
    count, dtype, has_y = math.prod(batch), float_type(), model.signature is not None
    mask = as_mask(request.mask)
    chosen = np.True_ if mask is None else mask
    if request.experiments:
        found = blocks.of_experiments(request.experiments)
    else:
        found = blocks.observed(given, draft.outputs, request, batch, chosen, has_y=has_y)
    y, weight = found.y, found.weight
    shared, effects = _shared_positions(model, request.shared), None
    if request.random:
        effects = Effects.of(request.random, request.shared, request.population, layout)
        shared = tuple(sorted({*shared, *effects.places}))
    held = {*request.fixed, *request.tied, *request.held_parts}
    priors, prior, tied = prior_block(
        request.priors, model, draft.per_fit, batch, shared, chosen, held
    )
    placed = noises.located(found.noises, request, model, draft.traced.program, priors, tied)
    found = found._replace(noises=placed)
    shares: tuple[float, ...] = ()
    if len(found.blocks) > 1:
        reads = blocks.parameters_read(found, draft.outputs, draft.traced.program)
        # What a prior or other curves determine takes nothing from a block.
        is_charged = ~np.isin(np.arange(layout.size), [*shared, *priors.places]) & (not priors.rows)
        found = blocks.estimable(found, reads & is_charged, is_joint=bool(request.experiments))
        shares = blocks.shares_read(found, reads) if len(found.blocks) > 1 else shares
    keeps_noise, is_sandwich = (
        request.cov == "cluster" or bool(shared),
        request.cov.startswith("HC"),
    )
    noise = Blocks.of(
        found.noises,
        priors,
        shares,
        found.levels,
        found.short,
        keeps_noise=keeps_noise,
        is_sandwich=is_sandwich,
    )
    if effects and not noise.is_likelihood:
        raise ValueError(
            "random needs a likelihood, which a robust loss is not. For outliers, give that of "
            "Student's t as the loss."
        )
    if effects and priors.walls:
        raise ValueError("With random, a tie can have no bounds; clip its value in the tie itself.")
    options = request.options(layout, noise, batched=bool(batch), has_y=has_y)

    limits = parameters.flat_bounds(_bounds_of_free(model, request.bounds), layout, batch)
    limits = parameters.with_held(limits, request.held_parts, layout, batch)
    for block, own in zip(found.blocks, found.noises, strict=True):
        limits = noises.with_least_floor(own, y, slice(block.first, block.end), limits)
    guessed = layout.among(draft.guessed)
    start = parameters.within_bounds(draft.start, limits, guessed, layout, batch, chosen)
    links: Array = found.links
    for block, own in zip(found.blocks, found.noises, strict=True):
        if isinstance(own, Serial):
            gap = links[:, 1, block.first : block.end]
            start, limits = series.started(own, gap, draft.unstarted, start, limits)
    if options.has_y and not (request.may_be_short or is_traced(y, weight, limits)):
        points = draft.outputs.size if batch else ((y == y) & (weight != 0)).sum()
        if points < layout.size:
            size = (limits[0] < limits[1]).sum(axis=1).min() - len(shared) - priors.count
            _check_enough(int(points), int(size), batch)

    lower, upper = (limit if len(limit) > 1 else limit[0] for limit in limits)
    settings = noise.first_settings(found.scale, found.constants)
    prior, links = (a if a is None or len(a) > 1 else a[0] for a in (prior, links))
    inputs = (*draft.traced.inputs, *found.run_inputs)
    data = Data(y, weight, lower, upper, settings, inputs, found.numbers, prior, links)
    if dtype != np.float64:
        data, start = jax.tree.map(lambda a: _in_precision(a, dtype), (data, start))
    if len(start) != count:
        start = namespace(start).broadcast_to(start, (count, layout.size))
    specified = draft.specified(
        shared=shared, blocks=found.blocks, runs=found.runs, tied_priors=tied
    )
    traced = draft.traced._replace(inputs=data.inputs[: len(draft.traced.inputs)])
    groups = request.groups if request.cov == "cluster" else None
    return Setup(
        **specified,
        problem=Specification(**specified).stated(traced, draft.per_fit, data, start, options),
        x=None if given.per_fit_x else given.x,
        per_fit=draft.per_fit,
        effects=effects,
        mask=None if mask is None else mask.reshape(-1),
        unstarted=tuple(k for k in draft.unstarted if k not in request.held_parts),
        needs_check=draft.traced.needs_check,
        memo=draft.traced.memo or Memo(),
        clusters=None if groups is None else blocks.clusters(groups, given.y, draft.outputs, batch),
    )


def _shared_positions(model: BoundModel, shared: Any) -> tuple[int, ...]:
    if not shared:
        return ()
    check_names("shared", shared, model.free.keys or (), "free parameters")
    places = [np.ravel(model.free.places[name]) for name in shared]
    return tuple(map(int, np.unique(np.concatenate(places))))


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
    for name in bounds.keys() & model.fixed.keys():
        check_fixed_within(name, model.fixed[name], bounds[name])
    natural = getattr(model.function, "natural_bounds", {})
    held = set(model.names or ()) - set(model.free.keys or ())
    return {name: pair for name, pair in (natural | dict(bounds)).items() if name not in held}


def _check_enough(points: int, size: int, batch: tuple[int, ...]) -> None:
    if points < max(size, 1):
        hint = f" A value of p0 for each fit must have the shape {batch}." if batch else ""
        raise ValueError(
            f"There are {points} usable points, fewer than the {size} parameters to fit. "
            f"Fix some parameters or add data.{hint}"
        )
