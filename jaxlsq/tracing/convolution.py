"""A long one-dimensional convolution as a matrix product.

XLA's CPU back end has no fast float64 convolution. An FFT would be faster still, but its rounding
error is that of the largest value, and swamps the tail of a decay.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array

SHORTEST_KERNEL = 16


def is_of_vectors(params: dict[str, Any], shapes: list[tuple[int, ...]]) -> bool:
    """Whether a `conv_general_dilated` is what `convolve` or `correlate` makes of two vectors."""
    simple = all(params[key] == (1,) for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    vectors = all(shape[:-1] == (1, 1) for shape in shapes)
    in_order = all(spec == (0, 1, 2) for spec in params["dimension_numbers"])
    return simple and vectors and in_order and min(params["padding"][0]) >= 0


def is_long_and_plain(params: dict[str, Any], shapes: list[tuple[int, ...]]) -> bool:
    return is_of_vectors(params, shapes) and shapes[1][-1] >= SHORTEST_KERNEL


def correlate(signal: Array, kernel: Array, padding: tuple[int, int]) -> Array:
    """out[i] = Σ signal[i + k] kernel[k] for `(1, 1, n)` operands, with k split as q·width + r."""
    width = math.isqrt(kernel.size)
    blocks = -(-kernel.size // width)
    count = signal.size + sum(padding) - kernel.size + 1
    rows = count + (blocks - 1) * width
    signal = jnp.pad(signal[0, 0], (padding[0], padding[1] + blocks * width - kernel.size))
    kernel = jnp.pad(kernel[0, 0], (0, blocks * width - kernel.size)).reshape(blocks, width)
    partial = kernel @ jnp.stack([signal[r : r + rows] for r in range(width)])
    # Reading the rows with a longer stride shifts row q by q·width, which lines up its terms.
    skewed = jnp.pad(partial.ravel(), (0, blocks * width)).reshape(blocks, rows + width)
    return skewed[:, :count].sum(axis=0)[np.newaxis, np.newaxis]
