"""`xp` and `flow` are `jax.numpy` and `jax.lax` while JAX is tracing, and else NumPy and Python.

Code that is written with them can be compiled for many fits, or run at once for a few.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_staging


class _Either:
    def __init__(self, traced: Any, plain: Any) -> None:
        self._modules = plain, traced

    def __getattr__(self, name: str) -> Any:
        return getattr(self._modules[is_staging()], name)


class _Python:
    """Those of `jax.lax` that are needed, for NumPy's arrays."""

    @staticmethod
    def cond(condition: Array, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return yes() if condition else no()

    @staticmethod
    def while_loop(holds: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        while holds(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def fori_loop(first: int, end: int, body: Callable[[int, Any], Any], carry: Any) -> Any:
        for i in range(first, end):
            carry = body(i, carry)
        return carry

    @staticmethod
    def scan(body: Any, carry: Any, xs: Any, reverse: bool = False, unroll: Any = 1) -> Any:
        """`xs` and what the body stacks are tuples of arrays; the second may be None."""
        found, way = [], -1 if reverse else 1
        for x in [*zip(*xs, strict=True)][::way]:
            carry, y = body(carry, x)
            found.append(y)
        return carry, found[0] and tuple(map(np.array, zip(*found[::way], strict=True)))

    @staticmethod
    def map(function: Callable[[Array], Array], xs: Array) -> Array:
        return np.stack([function(x) for x in xs])

    @staticmethod
    def stop_gradient(tree: Any) -> Any:
        return tree

    @staticmethod
    def rsqrt(array: Array) -> Array:
        return 1 / np.sqrt(array)

    @staticmethod
    def cummax(array: Array) -> Array:
        return np.maximum.accumulate(array)

    @staticmethod
    def logistic(array: Array) -> Array:
        return 1 / (1 + np.exp(-array))


xp: Any = _Either(jnp, np)
flow: Any = _Either(lax, _Python)


SOLVER_LOOP, ELIMINATION = "jaxlsq_solver_loop", "jaxlsq_elimination"


def solver_loop(holds: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    """A `while_loop` that carries a fit's state. A kernel may pause it, or keep that in memory."""
    if not is_staging():
        return _Python.while_loop(holds, body, carry)
    with jax.named_scope(SOLVER_LOOP):
        return lax.while_loop(holds, body, carry)


def eliminate(step: Any, matrix: Array, xs: Any, unroll: bool = False) -> Any:
    """A `scan` whose step j changes only the rows after j, each by itself and by row j.

    A kernel then works in place, and skips the other rows.
    """
    if not is_staging():
        return _Python.scan(step, matrix, xs)
    with jax.named_scope(ELIMINATION):
        return lax.scan(step, matrix, xs, unroll=unroll)


def select(condition: Array, yes: Any, no: Any) -> Any:
    """Choose between two pytrees."""
    if not is_staging():
        return yes if condition else no
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), yes, no)


def with_entries(array: Array, index: Any, values: Array) -> Array:
    """A copy with these entries replaced."""
    if is_staging():
        return jnp.asarray(array).at[index].set(values)
    array = np.array(array)
    array[index] = values
    return array


def binned(shape: Any, index: Any, values: Array) -> Array:
    """The sum of the `values` in each cell."""
    if is_staging():
        return jnp.zeros(shape).at[index].add(values)
    np.add.at(sums := np.zeros(shape), index, values)
    return sums
