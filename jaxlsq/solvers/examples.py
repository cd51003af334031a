"""The Jacobian of a model that treats each example alone, by a reverse pass for each.

Forward mode runs the whole model once for every parameter. This costs as much as writing J down.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp

from jaxlsq.arrays import Array
from jaxlsq.tracing.analysis import allows, resized
from jaxlsq.tracing.program import Program


@lru_cache(maxsize=32)
def of_one_example(program: Program) -> Program | None:
    """The program for one example, if it has fewer real outputs than there are parameters."""
    if not (one := resized(program, 1)) or not allows(program, "reverse"):
        return None
    (shape, dtype), *_ = one.output_types
    size = sum(math.prod(program.shape(leaf)) for leaf in program.params)
    return one if dtype.kind == "f" and math.prod(shape) < size else None


def by_examples(program: Program, params: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
    """The values `(n,)` and the columns `(p, n)` of a program that has an `of_one_example`."""
    one, count = of_one_example(program), program.shape(program.outputs[0])[0]
    assert one is not None
    shapes = [(), *map(program.shape, program.inputs)]
    axes = [shape.index(count) if count in shape else None for shape in shapes]

    def slopes(*own: Array) -> tuple[Array, list[Array]]:
        own = tuple(
            a if i is None else jnp.expand_dims(a, i) for a, i in zip(own, axes, strict=True)
        )
        values, pull = jax.vjp(lambda leaves: one(leaves, own)[0].ravel(), program.leaves(params))
        return values, jax.vmap(pull)(jnp.eye(len(values), dtype=values.dtype))[0]

    values, leaves = jax.vmap(slopes, axes, axis_size=count)(*inputs)
    columns = jnp.concatenate([leaf.reshape(values.size, -1).T for leaf in leaves])
    return values.ravel().astype(params.dtype), columns
