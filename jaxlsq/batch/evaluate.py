"""The model's values, and their gradients, at given parameters of each fit."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, in_pieces, namespace
from jaxlsq.backends.choice import calls_model, can_evaluate
from jaxlsq.backends.fused.cpu import run as fused
from jaxlsq.backends.fused.cpu.reducing import each_fit
from jaxlsq.backends.placement import Placement
from jaxlsq.backends.xla.model import linearizer
from jaxlsq.backends.xla.tiling import map_tile
from jaxlsq.inference.wald import row_norms
from jaxlsq.problem.problem import Problem, Structure, in_order
from jaxlsq.solvers.objective import Objective
from jaxlsq.tracing.analysis import allows

CHUNK_ENTRIES = 2**18
"""Eager batches are evaluated about this many numbers at a time."""


def evaluate(problem: Problem, *, gradients: bool, traced: bool) -> tuple[Array, Array]:
    """Values `(B, n)` at `problem.start`, and perhaps their weighted gradients `(B, n, p)`."""
    if not problem.count:
        shape, dtype = (0, problem.points, problem.structure.size), problem.start.dtype
        return np.zeros(shape[:2], dtype), np.zeros(shape, dtype)
    if problem.structure.ragged:
        return _by_length(problem, gradients, traced)
    if traced:
        return _compiled(problem.structure, gradients, False)(problem.data, problem.start)
    placement = Placement(problem, alone=True)
    if found := _without_mapping(placement, gradients):
        values, slopes = found
        if not gradients:
            return values, None
        # Only XLA finds a derivative by differences.
        if _weighed_in_place(problem, values, slopes):
            return values, slopes.mT
    count, points, size = problem.count, problem.points, problem.structure.size
    if count == 1 and (padded := problem.padded_structure()):
        problem = problem.padded_to(padded)
    run = _compiled(problem.structure, gradients, True)
    chunk = max(CHUNK_ENTRIES // (points * (size if gradients else 1)), 1)
    chunk = min(chunk, 2 ** (count - 1).bit_length())
    values = np.empty((count, points), problem.start.dtype)
    slopes = np.empty((count, points, size), values.dtype) if gradients else None
    for first in range(0, count, chunk):
        part = problem.take(np.minimum(np.arange(first, first + chunk), count - 1))
        for whole, found in zip((values, slopes), run(part.data, part.start), strict=True):
            if whole is not None:
                whole[first : first + chunk] = np.asarray(found)[: count - first, :points]
    return values, slopes


def _weighed_in_place(problem: Problem, values: Array, slopes: Array) -> bool:
    """Weigh the `slopes` `(B, p, n)`. Whether they are then finite wherever the values are."""
    weight = np.where(np.isnan(problem.data.y), 0, problem.data.weight)
    weights = None if (weight == 1).all() else np.broadcast_to(weight, values.shape)[:, None]
    is_sound = []

    @np.errstate(all="ignore")
    def weigh(fits: slice) -> None:
        some = slopes[fits]
        if weights is not None:
            some[...] = np.where(weights[fits] != 0, some, 0) * weights[fits]
        is_sound.append(
            np.isfinite(np.einsum("ijk->", some))
            or np.isfinite(some.mT[np.isfinite(values[fits])]).all()
        )

    in_pieces(weigh, slopes)
    return all(is_sound)


def _by_length(problem: Problem, gradients: bool, traced: bool) -> tuple[Array, Array]:
    def padded(array: Array) -> Array:
        widths = (0, 0), (0, problem.points - array.shape[1]), *[(0, 0)] * (array.ndim - 2)
        return namespace(array).pad(array, widths)

    fits, parts = zip(*problem.by_length(), strict=True)
    found = [jax.tree.map(padded, evaluate(p, gradients=gradients, traced=traced)) for p in parts]
    return in_order(fits, found)


def _without_mapping(placement: Placement, gradients: bool) -> tuple[Array, Array] | None:
    """The values and their slopes `(B, p, n)` from a kernel, or from code that a fit shares."""
    problem, place = placement.problem, placement.place
    if can_evaluate(problem.structure, place):
        return fused.evaluate(placement.on_host(0), gradients=gradients)
    # Values alone come this way too, since a band usually follows a prediction.
    if not calls_model(problem, place) or not (
        gradients or allows(problem.structure.program, "forward")
    ):
        return None
    shared = linearizer(problem.structure.program)
    with jax.default_device(place.devices[0]):
        found = np.array([shared.of_fit(problem, i)(p) for i, p in enumerate(problem.start)])
    return found[:, 0], found[:, 1:]


def misfit_and_norms(problem: Problem, *, traced: bool) -> tuple[Array, Array]:
    """At the start, the lengths of the weighted residuals `(B,)` and of their slopes `(B, p)`."""
    if not (traced or problem.structure.ragged) and problem.count > 1:
        placement = Placement(problem, alone=True)
        if can_evaluate(problem.structure, placement.place):
            data = placement.on_host(0).data
            squares = each_fit(problem.structure, data, _squares, np.asarray(problem.start))
            return np.sqrt(squares[:, -1]), np.sqrt(squares[:, :-1])
    (values, slopes), data = evaluate(problem, gradients=True, traced=traced), problem.data
    xp = namespace(values)
    with np.errstate(all="ignore"):
        misfit = row_norms(xp.nan_to_num((values - data.y) * data.weight))
        return misfit, row_norms(xp.nan_to_num(slopes).mT)


def _squares(objective: Objective, params: Array) -> Array:
    def sums(part: Objective) -> Array:
        values, columns, _ = part.differentiate(params)
        columns = jnp.concatenate([columns, part.data.points(values).residual[None]])
        return jnp.sum(jnp.where(jnp.isnan(columns), 0, columns**2), axis=1)

    return objective.total(sums)


@lru_cache(maxsize=32)
def _compiled(structure: Structure, gradients: bool, differences: bool) -> Callable[..., Any]:
    def one(data: Any, params: Array) -> tuple[Array, Array | None]:
        objective = Objective(structure, data)
        if not gradients:
            return objective.predict(params), None
        values, columns, _ = objective.differentiate(params, differences=differences)
        return values, columns.T

    return jax.jit(lambda data, params: map_tile(one, (data, params), (structure.fit_axes, 0)))
