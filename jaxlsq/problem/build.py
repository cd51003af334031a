"""A user's call becomes a `Setup`. The shapes may allow several readings, which are tried."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.devices import WORTH_KEEPING, home_of, mesh_of, resident_leaves
from jaxlsq.problem import axes, constraints, measures, noises, patterns
from jaxlsq.problem.carried import plain
from jaxlsq.problem.data import as_it_is, as_numbers, is_narrow
from jaxlsq.problem.draft import Draft, curve_draft, guessed_starts, traced_draft
from jaxlsq.problem.effects import is_spread
from jaxlsq.problem.flatten import flattened
from jaxlsq.problem.integers import with_indices
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import (
    Observations,
    as_x,
    check_indexes,
    map_arrays,
)
from jaxlsq.problem.options import Request
from jaxlsq.problem.ranges import within_range
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import Signature, as_value
from jaxlsq.tracing.blackbox import Blackbox
from jaxlsq.tracing.layout import Layout

_BY_FIT = ("mask", "fixed", "bounds", "loss_scale", "priors", "x_range")


class _RowsOfOneArrayError(Exception):
    """y is a tuple, but the model returns one array."""


def named_start(model: Any, p0: Any, request: Request) -> dict[str, Any]:
    """The values in `p0` by name; none if it is a function."""
    # A random parameter whose mean is fixed is still fitted, from that mean.
    means = {k: v for k, v in request.population.get("fixed", {}).items() if not is_spread(k)}
    if p0 is None or callable(p0):
        return means
    if not (request.own or request.is_by_output):
        request = noises.with_parameters(request, 0.0)
    fixed = patterns.for_model(request, model, p0).fixed
    start = Signature.of(model).name_values(axes.bare(p0), {**fixed, **request.tied, **means})
    start = start | means
    is_marked = isinstance(p0, axes.Marked)
    return {k: axes.Marked(v, p0.is_per_fit) if is_marked else v for k, v in start.items()}


def curve_problem(model: Any, x: Any, y: Any, p0: Any, request: Request, *, batched: bool) -> Setup:
    """The problem of `fit` or, if `batched`, of `fit_many`."""
    if isinstance(x, axes.Marked):
        x, request = x.value, dataclasses.replace(request, per_fit_x=x.is_per_fit and batched)
    asked, request = request, measures.with_ties(request, [model], p0)
    request = patterns.for_model(noises.with_parameters(request, y), model, p0)
    by_name = {"p0": p0} if isinstance(p0, Mapping) else {}
    others = {name: getattr(request, name) for name in _BY_FIT} | by_name if batched else {}
    check_indexes(
        batched,
        x=x,
        y=y,
        sigma=request.sigma,
        weights=request.weights,
        sigma_x=request.sigma_x,
        groups=request.groups,
        **others,
    )
    whole = [*Signature.of(model).declared, *by_name.get("p0", ())]
    held = [name for name in request.fixed if name in request.own]
    request = constraints.with_parts_apart(noises.with_constraints(request), whole, also=held)
    # What is lazy or on disk is read once.
    x, y = map_arrays(plain, x, "x"), map_arrays(plain, y, "y")
    large = [a for a in resident_leaves([y, x]) if batched or a.size > WORTH_KEEPING]
    home = home_of(large) if request.can_leave_data and not isinstance(model, Blackbox) else None
    if request.starts and mesh_of(large):
        home = None
    if batched and not request.traced and is_narrow(y):
        numbers = as_it_is(y, home=home)
    else:
        numbers = map_arrays(partial(as_numbers, home=home), y, "y")
    if numbers is None or not all(leaf.size for leaf in jax.tree.leaves(numbers)):
        raise ValueError("y is empty: there is nothing to fit.")
    if batched and isinstance(y, list) and isinstance(numbers, tuple):
        raise ValueError("The curves in y differ in length. Pad them with NaN, or use fit_groups.")
    data = Observations(
        x, y, as_x(x, per_fit=request.per_fit_x, home=home), numbers, request.sigma,
        request.weights, request.per_fit_x, request.missing, home,
        getattr(request.loss, "is_count", False),
    )  # fmt: skip

    def read(floats: Any) -> Setup:
        own = data if floats is data.x else dataclasses.replace(data, x=floats)
        return _first_reading(model, own, p0, request, batched=batched)

    try:
        return with_indices(read, x, data.x, model)
    except _RowsOfOneArrayError:
        return curve_problem(model, x, list(y), p0, asked, batched=batched)


def _first_reading(
    model: Any, data: Observations, p0: Any, request: Request, *, batched: bool
) -> Setup:
    """The problem, by the likeliest shape of the batch that the model takes."""
    y, numbers = data.given_y, data.y
    errors: list[Exception] = []
    longest = max((leaf.shape for leaf in jax.tree.leaves(numbers)), key=len)
    start = named_start(model, p0, request)
    ranged = cache(partial(within_range, data, request.x_range))
    guesses = cache(lambda batch: guessed_starts(model, ranged(batch), p0, start, request, batch))

    def attempt(batch: tuple[int, ...], names: frozenset[str]) -> Draft:
        draft = curve_draft(model, ranged(batch), start, guesses(batch)[:2], request, batch, names)
        if not (wrong := draft.outputs.mismatch(numbers, len(batch))):
            return draft
        is_one_array = jax.tree_util.treedef_is_leaf(draft.outputs.tree)
        if type(y) is tuple and is_one_array and len(set(map(np.shape, y))) == 1:
            raise _RowsOfOneArrayError
        if batched and not request.per_fit_x and not draft.outputs.mismatch(numbers, 0):
            wrong += " If each fit has its own x, pass per_fit_x=True; for one curve, use fit."
        raise ValueError(wrong)

    for batch in batch_shapes(longest, request.mask) if batched else [()]:
        size = sum(leaf.size * (1 + (leaf.dtype.kind == "c")) for leaf in jax.tree.leaves(numbers))
        try:
            draft = axes.decide(
                start, request.fixed, batch, size // math.prod(batch), partial(attempt, batch)
            )
        except axes.AmbiguousError:
            raise
        except axes.REJECTIONS as error:
            errors.append(error)
        else:
            setup = flattened(draft, ranged(batch), request)
            is_default = p0 is None and not hasattr(model, "guess")
            return dataclasses.replace(setup, guess=guesses(batch)[2], has_default_start=is_default)
    for name, value in p0.items() if batched and isinstance(p0, Mapping) else ():
        if (shape := getattr(value, "shape", ())) and shape != longest[: len(shape)]:
            errors[0].add_note(
                f"p0 of {name} has shape {shape}, so it was taken as one array for all fits. A "
                "value for each fit must begin with the batch axes of y."
            )
    raise errors[0]


def batch_shapes(shape: tuple[int, ...], mask: Any) -> Iterator[tuple[int, ...]]:
    """The shapes that the batch could have, likeliest first; the model's output decides."""
    if len(shape) < 2:
        raise ValueError(
            f"y has shape {shape}, with no batch axis in front. For one curve, use fit."
        )
    shapes = [shape[:count] for count in range(len(shape) - 1, 0, -1)]
    if mask is not None and np.shape(mask) not in shapes:
        raise ValueError(
            f"mask has shape {np.shape(mask)}, but must have the batch axes of y {shape}, with "
            "True for each curve to fit. To leave out single points, make them NaN."
        )
    return iter(shapes if mask is None else [np.shape(mask)])


def residual_problem(function: Any, p0: Any, args: Any, request: Request) -> Setup:
    """The problem of `least_squares`."""
    if not callable(function):
        raise TypeError(f"residual must be a function (p, *args), not {function!r:.60}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as args=(data,), not {type(args).__name__}.")
    # Without names, every key of `fixed` is that of a part.
    whole = [*p0] if type(p0) is dict else []
    # The outputs are not yet known, so each loss is read by itself.
    for loss in jax.tree.leaves(request.loss, is_leaf=callable):
        alone = dataclasses.replace(request, loss=loss, loss_scale=None, loss_axis=None)
        if own := next(iter(noises.with_parameters(alone, 0.0).own), None):
            raise ValueError(
                f"The loss of least_squares has no parameters, such as {own}; use fit."
            )
    request = patterns.written_out(request, p0)
    parts = [name for name in request.fixed if name not in whole]
    request = constraints.with_parts_apart(request, whole, parts)
    fixed, names = {name: axes.bare(value) for name, value in request.fixed.items()}, None
    if type(p0) is dict:
        p0 = {name: as_value(value) for name, value in p0.items()}
        tied = (name for name in request.tied if not constraints.is_part(name, whole))
        names = tuple(dict.fromkeys([*p0, *tied]))
        p0 = {name: p0[name] for name in p0 if name not in fixed and name not in request.tied}
    elif request.tied:
        raise ValueError("tied needs p0 to be a dict, so that parameters have names.")
    model = BoundModel(function, None, Layout.split(p0)[0], names, fixed, request.tied, None)
    constraints.check_ties(model, p0, fixed, {}, request)
    draft = traced_draft(model, p0, frozenset(), {}, args, (), request)
    if not draft.outputs.size:
        raise ValueError("The residual function returns nothing: there is nothing to fit.")
    zeros = draft.outputs.unflatten(np.zeros(draft.outputs.size))
    data = Observations(None, None, None, zeros, request.sigma, request.weights, False, "omit")
    return dataclasses.replace(flattened(draft, data, request), x=args)
