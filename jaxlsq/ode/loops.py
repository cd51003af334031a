"""The few forms of loop and array in which the integrator is written.

They are plain JAX, and tell a kernel what it may do. An array from `blank` is kept in memory and
changed in place, so only its latest version may be read. Any other is held in registers. Whole
numbers that a loop carries are the same in all the fits that run side by side.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array

T = TypeVar("T")
BLANK, WRITTEN_OUT = "jaxlsq_blank", "jaxlsq_written_out"
"""The names by which a kernel knows the two."""


@partial(jax.jit, static_argnums=(0, 1))
def jaxlsq_blank(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return lax.full(shape, 0, dtype)


def blank(like: Array, *leading: int) -> Array:
    """Room for so many such arrays. Each must be written before it is read."""
    return jaxlsq_blank((*leading, *like.shape), like.dtype)


def written_out(wanted: bool) -> AbstractContextManager[Any]:
    """Within this, a kernel may unroll the counted loops and keep `blank` arrays in registers."""
    return jax.named_scope(WRITTEN_OUT) if wanted else nullcontext()


def _starts(array: Array, index: tuple[Any, ...]) -> list[Any]:
    return [np.int32(i) if type(i) is int else i for i in index + (0,) * (array.ndim - len(index))]


def get(array: Array, *index: Any) -> Array:
    """`array[index]`, for an index that is known to be inside."""
    sizes = (1,) * len(index) + array.shape[len(index) :]
    found = lax.dynamic_slice(array, _starts(array, index), sizes, allow_negative_indices=False)
    return lax.squeeze(found, range(len(index)))


def put(array: Array, value: Array, *index: Any) -> Array:
    value = lax.expand_dims(value, range(len(index)))
    return lax.dynamic_update_slice(
        array, value, _starts(array, index), allow_negative_indices=False
    )


def repeat(count: Any, body: Callable[[Array, T], T], carry: T) -> T:
    """`carry = body(i, carry)` for i up to `count`."""
    if type(count) is int and not count:
        return carry
    end, one = np.int32(count) if type(count) is int else count, np.int32(1)
    first: Array = np.int32(0)
    return lax.while_loop(
        lambda pair: lax.lt(pair[0], end),
        lambda pair: (lax.add(pair[0], one), body(*pair)),
        (first, carry),
    )[1]


def where(condition: Array, yes: Any, no: Any) -> Array:
    """As NumPy's, but traced as one operation."""
    dtype, shape = jnp.result_type(yes, no), max(map(np.shape, (condition, yes, no)), key=len)

    def full(value: Any) -> Array:
        value = value if isinstance(value, jax.Array) else np.asarray(value, dtype)
        return value if value.shape == shape else lax.broadcast(value, shape)

    return lax.select(condition, full(yes), full(no))


def at_least(x: Array, least: Any) -> Array:
    """`maximum` in one instruction: a NaN `x` stays, and a NaN `least` is ignored."""
    return where(x < least, least, x)


def at_most(x: Array, most: Any) -> Array:
    return where(x > most, most, x)
