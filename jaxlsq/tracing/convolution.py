"""The convolution of two vectors, for XLA.

XLA's CPU back end has no fast float64 convolution, so a long one is a matrix product. An FFT would
be faster still, but its rounding error is that of the largest value, and swamps a decay's tail.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array

SHORTEST_KERNEL = 16
"""For the matrix product."""


def is_of_vectors(params: dict[str, Any], shapes: list[tuple[int, ...]]) -> bool:
    """Whether a `conv_general_dilated` is what `convolve` or `correlate` makes of two vectors."""
    simple = all(params[key] == (1,) for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    vectors = all(shape[:-1] == (1, 1) for shape in shapes)
    in_order = all(spec == (0, 1, 2) for spec in params["dimension_numbers"])
    return simple and vectors and in_order and min(params["padding"][0]) >= 0


def correlate(signal: Array, kernel: Array, padding: tuple[int, int]) -> Array:
    """out[i] = Σ signal[i + k - padding[0]] kernel[k], for `(1, 1, n)` operands.

    The zeros of the padding would carry a NaN to results that have no term with it. So what is not
    finite is left out, and makes NaN of just the results that do.
    """
    signal, kernel = signal[0, 0], kernel[0, 0]
    count = signal.size + sum(padding) - kernel.size + 1
    finite = [jnp.where(jnp.isfinite(each), each, 0) for each in (signal, kernel)]
    if kernel.size < SHORTEST_KERNEL:
        out = lax.conv_general_dilated(
            finite[0][None, None], finite[1][None, None], (1,), [padding]
        )[0, 0]
    else:
        out = _as_product(*finite, padding=padding, count=count)
    first = jnp.arange(count) - padding[0]
    spoiled = _has_gap(signal, first, kernel.size) | _has_gap(kernel, -first, signal.size)
    return jnp.where(spoiled, jnp.nan, out)[np.newaxis, np.newaxis]


def _has_gap(vector: Array, first: Array, length: int) -> Array:
    """Whether some entry is not finite, of those that exist in each window of this `length`."""
    gaps = jnp.pad(jnp.cumsum(~jnp.isfinite(vector)), (1, 0))
    return gaps[jnp.clip(first + length, 0, vector.size)] > gaps[jnp.clip(first, 0, vector.size)]


def _as_product(signal: Array, kernel: Array, *, padding: tuple[int, int], count: int) -> Array:
    """With k split as q·width + r."""
    width = math.isqrt(kernel.size)
    blocks = -(-kernel.size // width)
    rows = count + (blocks - 1) * width
    signal = jnp.pad(signal, (padding[0], padding[1] + blocks * width - kernel.size))
    kernel = jnp.pad(kernel, (0, blocks * width - kernel.size)).reshape(blocks, width)
    partial = kernel @ jnp.stack([signal[r : r + rows] for r in range(width)])
    # Reading the rows with a longer stride shifts row q by q·width, which lines up its terms.
    skewed = jnp.pad(partial.ravel(), (0, blocks * width)).reshape(blocks, rows + width)
    return skewed[:, :count].sum(axis=0)
