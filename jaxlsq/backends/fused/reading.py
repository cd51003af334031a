"""How a kernel takes a model: a point at a time if it can, and else as a whole curve."""

from functools import lru_cache

import jax
import numpy as np

from jaxlsq.backends.fused import mixing, processor
from jaxlsq.backends.fused.interpret import PRIMITIVES, primitives_in
from jaxlsq.backends.fused.lazy import UnsupportedError
from jaxlsq.backends.fused.points import CACHED_READINGS, TOO_LARGE, PointReader, Reading
from jaxlsq.backends.fused.whole import WholeCurve, read_whole
from jaxlsq.problem.problem import Form
from jaxlsq.tracing.program import Program

MOST_OPERATIONS = 4_000
"""JAX takes seconds to differentiate more, before it is known whether a kernel takes them."""


def reading_of(form: Form) -> Reading:
    """Raises `UnsupportedError` if no kernel can be made of the model."""
    found = _read(form.program, form.per_fit.inputs, form.dtype)
    if isinstance(found, Reading):
        return found
    raise UnsupportedError(*found)


@lru_cache(maxsize=CACHED_READINGS)
def _read(
    program: Program, per_fit: tuple[bool, ...], dtype: np.dtype
) -> Reading | tuple[str, ...]:
    """The reading, or what to refuse the model with."""
    names = dict.fromkeys(name for op in program.ops for name in primitives_in(op))
    if unknown := [name for name in names if name not in mixing.PRIMITIVES]:
        return "a kernel has no form of it", *unknown
    if len(program.ops) > MOST_OPERATIONS:
        return (TOO_LARGE,)
    width = processor.host().vector_bytes // dtype.itemsize
    ways = [lambda: PointReader(program, per_fit, dtype).read()] * (names.keys() <= PRIMITIVES)
    for way in (*ways, lambda: read_whole(WholeCurve(program, per_fit, dtype), width)):
        try:
            with jax.enable_x64(dtype == np.float64):
                return way()
        except UnsupportedError as error:
            refusal = (error.why, *error.primitives)
        except RecursionError:
            refusal = (TOO_LARGE,)
    return refusal
