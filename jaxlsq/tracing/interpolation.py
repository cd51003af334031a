"""`interp` in a table that is almost evenly spaced, where a division stands for the search."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing.matrices import is_call_of

EVEN_WITHIN = 0.4
"""In steps. The nearest of evenly spaced places is then an end of the interval that is sought."""
_ENDS = ((), ("left",), ("right",), ("left", "right"))


def without_search(eqn: Any, places: Array | None) -> Any:
    """Our closed jaxpr for a `jit`, if it is `interp` and its known `places` allow; else None."""
    avals = [atom.aval for atom in eqn.invars]
    if places is None or is_traced(places) or not _is_even(np.asarray(places)):
        return None
    if len({aval.dtype for aval in avals[:3]}) > 1:
        return None
    for ends in (ends for ends in _ENDS if len(ends) == len(avals) - 3):
        if is_call_of(eqn, partial(_with_ends, jnp.interp, ends)):
            return jax.make_jaxpr(partial(_with_ends, _interp, ends))(*avals)
    return None


def _with_ends(function: Any, ends: tuple[str, ...], *args: Array) -> Array:
    return function(*args[:3], **dict(zip(ends, args[3:], strict=True)))


def _is_even(places: np.ndarray) -> bool:
    if places.dtype.kind != "f" or places.ndim != 1 or len(places) < 3:
        return False
    # A place is found to within its number times the rounding.
    has_digits = len(places) * np.finfo(places.dtype).eps < 0.01
    with np.errstate(all="ignore"):
        even, step = np.linspace(places[0], places[-1], len(places), retstep=True, dtype=float)
        return bool(has_digits and (abs(places - even) < EVEN_WITHIN * step).all())


def _interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    def at(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="clip", wrap_negative_indices=False)

    last = len(xp) - 1
    steps = lax.stop_gradient((x - xp[0]) * (last / (xp[-1] - xp[0])))
    nearest = jnp.where(steps > 0, jnp.minimum(steps + 0.5, last), 0).astype(np.int32)
    first = jnp.clip(nearest - (x < at(xp, nearest)), 0, last - 1)
    slopes = (fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1])
    found = at(fp, first) + (x - at(xp, first)) * at(slopes, first)
    found = jnp.where(x < xp[0], fp[0] if left is None else left, found)
    return jnp.where(x > xp[-1], fp[-1] if right is None else right, found)
