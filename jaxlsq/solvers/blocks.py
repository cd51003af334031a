"""One long curve, a block of points at a time, so that its Jacobian is never held.

A block is dealt out over the vector lanes as if it were many short curves. If the rows are sharded,
each device goes through its own, and only what they add up to is exchanged.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.devices import by_shards
from jaxlsq.platforms import platform
from jaxlsq.problem.problem import Data, Form, map_points
from jaxlsq.solvers.lanes import CPU_RUN, SMALL, column_norms
from jaxlsq.solvers.objective import Objective

TALL = 2**16
"""A curve this long is taken in blocks."""
DEPTH = CPU_RUN
"""The points of a block that share a lane."""
CPU_BLOCK, ACCELERATOR_BLOCK = 2**12, 2**20
"""The first stays in a processor's cache, and the second fills a card."""


def is_tall(form: Form) -> bool:
    return form.points >= TALL and form.size < SMALL and form.is_divisible


def applies(objective: Objective, params: Array) -> bool:
    return params.shape[-1] == 1 and is_tall(objective.form)


def in_lanes(array: Array) -> Array:
    """`(..., DEPTH, lanes)` from a block's `(..., points, 1)`."""
    return array.reshape(*array.shape[:-2], DEPTH, -1)


def fold(
    objective: Objective, add: Callable[[Any, Objective], Any], empty: Callable[[int], Any]
) -> Any:
    """`add(total, block)` for every block, from `empty(lanes)`, with a first axis over shards."""
    form = objective.form
    axes = form.point_axes(objective.data, fits_first=False)
    most = CPU_BLOCK if platform() == "cpu" else ACCELERATOR_BLOCK

    def shard(data: Data) -> Any:
        rows = len(data.y)
        size = min(most, rows // DEPTH * DEPTH)

        def step(total: Any, first: Array) -> tuple[Any, None]:
            # The last block reaches back into the one before, and omits what that has counted.
            start = jnp.minimum(first, rows - size)
            block = map_points(lambda a, i: lax.dynamic_slice_in_dim(a, start, size, i), data, axes)
            is_new = jnp.arange(size)[:, None] >= first - start
            block = block._replace(y=jnp.where(is_new, block.y, jnp.nan))
            part = Objective(form.resized(size), block).with_loss_scale(objective.loss_scale)
            return add(total, part), None

        return lax.scan(step, empty(size // DEPTH), jnp.arange(0, rows, size))[0]

    return by_shards(shard, objective.data, axes)


def sizes(objective: Objective) -> tuple[Array, Array]:
    """The objective's count and magnitude."""
    if not (isinstance(objective, Objective) and applies(objective, objective.y)):
        return objective.count(), objective.magnitude()

    def add(sums: tuple[Array, Array], block: Objective) -> tuple[Array, Array]:
        return sums[0] + block.count(), jnp.hypot(sums[1], block.magnitude())

    counts, lengths = fold(objective, add, lambda _: (jnp.zeros(1, objective.y.dtype),) * 2)
    return counts.sum(axis=0), column_norms(lengths[None])[0]
