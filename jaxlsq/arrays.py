"""The two kinds of call: eager ones in float64 NumPy, and traced ones in the caller's precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer: most of the package serves all three."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transform, so that its value cannot be looked at."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_staging() -> bool:
    """Whether the caller is under a JAX transform, even if no argument shows it."""
    with jax.core.eval_context():
        eager = get_opaque_trace_state()
    return get_opaque_trace_state() != eager


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`, which keeps float64."""
    return (
        jnp
        if any(type(array) is not np.ndarray and isinstance(array, jax.Array) for array in arrays)
        else np
    )


@contextmanager
def precision(*, traced: bool = False, x64: bool = True) -> Iterator[None]:
    """Set this thread's precision for one call; under a transform the caller's holds.

    Matrix products are always asked for in full, because recent GPUs round float32 to TF32.
    """
    with jax.default_matmul_precision("highest"):
        if traced:
            yield
        else:
            with jax.enable_x64(x64):
                yield
