"""What traced code does differently on the CPU and on an accelerator."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.scheduling_groups import xla_metadata_call

from jaxlsq.arrays import Array


def platform() -> str:
    """That of the device for which code is now being traced."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


@jax.custom_jvp
def stored(tree: Any) -> Any:
    """Have the CPU compiler keep these arrays, where it would compute them anew for each use.

    It copies any chain of cheap operations into every consumer, even a larger one. A call that may
    not be inlined stops that; `optimization_barrier` is dropped too early to, before JAX 0.12.
    """
    on_cpu = platform() == "cpu"
    return xla_metadata_call(lambda tree: tree, inlineable="false")(tree) if on_cpu else tree


# Tangents pass by: inside the call, JAX could not tell them from the values.
stored.defjvp(lambda primals, tangents: (stored(*primals), tangents[0]))


def matrix_by_matrix(function: Callable[[Array], Array], matrices: Array) -> Array:
    """A LAPACK `function` of each of `(*batch, m, n)`, in turn if on the CPU.

    JAX hands a batch to its thread pool and waits. When every thread of the pool does so, as with
    several devices or several chunks in flight, none is left to do the work.
    """
    batch = matrices.shape[:-2]
    if platform() != "cpu" or math.prod(batch) == 1:
        return function(matrices)
    found = jax.lax.map(function, matrices.reshape(-1, *matrices.shape[-2:]))
    return found.reshape(batch + found.shape[1:])
