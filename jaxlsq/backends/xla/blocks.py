"""One long curve, a block of points at a time, so that its Jacobian is never held.

If the rows are sharded, each device goes through its own, and only their sums are exchanged.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.devices import by_shards, platform
from jaxlsq.problem.problem import Data, Structure, map_points
from jaxlsq.solvers import stages
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.objective import Objective

CPU_BLOCK, ACCELERATOR_BLOCK = 2**12, 2**20
"""The first stays in a processor's cache, and the second fills a card."""


def objective_of(structure: Structure, data: Data) -> Objective:
    """That of one fit, in blocks if it is long and its points can be told apart."""
    is_long = (
        structure.points >= stages.LONG_CURVE and structure.size < SMALL and structure.is_divisible
    )
    return (InBlocks if is_long else Objective)(structure, data)


class InBlocks(Objective):
    def total(self, sums: Callable[[Objective], Any]) -> Any:
        shards = self._fold(sums, lambda total, more: jax.tree.map(jnp.add, total, more))
        return jax.tree.map(lambda a: a.sum(axis=0), shards)

    def triangle(self, rows: Callable[[Objective], tuple[Array, Any]]) -> tuple[Array, Any]:
        def factor(columns: Array) -> Array:
            return Objective.triangle(self, lambda _: (columns, ()))[0]

        def merge(total: Any, more: Any) -> Any:
            return factor(jnp.hstack([total[0], more[0]])), jax.tree.map(jnp.add, total[1], more[1])

        triangles, sums = self._fold(lambda part: part.triangle(rows), merge)
        return factor(jnp.hstack(list(triangles))), jax.tree.map(lambda a: a.sum(axis=0), sums)

    def _fold(self, summarise: Callable[[Objective], Any], merge: Callable[[Any, Any], Any]) -> Any:
        """The merged summaries of the blocks, from zeros, with a first axis over the shards."""
        axes = self.structure.point_axes(self.data, one_fit=True)
        most = CPU_BLOCK if platform() == "cpu" else ACCELERATOR_BLOCK

        def shard(data: Data) -> Any:
            rows = len(data.y)
            size = min(most, rows)

            @jax.jit
            def summary(first: Array) -> Any:
                # The last block reaches back into the one before, and omits what that has counted.
                start = jnp.minimum(first, rows - size)
                part = map_points(
                    lambda a, i: lax.dynamic_slice_in_dim(a, start, size, i), data, axes
                )
                part = part._replace(
                    y=jnp.where(jnp.arange(size) >= first - start, part.y, jnp.nan)
                )
                return summarise(self.over(self.structure.resized(size), part))

            firsts = jnp.arange(0, rows, size)
            zeros = jax.tree.map(jnp.zeros_like, summary.eval_shape(firsts[0]))
            return lax.scan(lambda total, i: (merge(total, summary(i)), None), zeros, firsts)[0]

        return by_shards(shard, self.data, axes)
