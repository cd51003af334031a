"""Rules for integrals over a response that is known only at its samples.

A sum over the samples will not do: a peak or a decay may be narrower than their step, and would
then count for too much or too little. So the response is interpolated, and the model is sampled
more finely.
"""

import math
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.models.curve import Values
from jaxlsq.portable import xp
from jaxlsq.tracing.numpy_tracer import unwrap

PARTS = 8
"""The most into which a step is divided."""
STENCIL = np.arange(-3, 5)
"""The samples through which a polynomial gives the response from sample 0 to sample 1."""
RESOLVED = 32
"""A response with so many samples across its width needs no more."""
CORE = 0.01
"""Of a response's height: what is well away from this keeps its own samples."""
REACH, NEAR = 10, np.linspace(-1, 1, 41)[1:-1]
"""In steps, the end of a window that they sum to nine digits; and the nodes of integrals in it."""

_NODES, _SHARES = np.polynomial.legendre.leggauss(PARTS)
GAUSS = (_NODES + 1) / 2
HERMITE = (_SHARES / 2) * np.array(
    [
        (1 - GAUSS) ** 2 * (1 + 2 * GAUSS),
        GAUSS**2 * (3 - 2 * GAUSS),
        -GAUSS * (1 - GAUSS) ** 2,
        GAUSS**2 * (1 - GAUSS),
    ]
)
"""For a function at `GAUSS` steps before a sample, times a cubic: the weights of the cubic's
value at that sample and at the one before, and of its slopes there."""


def lagrange(parts: Array) -> Array:
    """`(len(STENCIL), len(parts))`: the weights of the samples at these parts of a step."""
    return np.array(
        [math.prod((parts - k) / (m - k) for k in STENCIL if k != m) for m in STENCIL.tolist()]
    )


def gentle_slopes(values: Array) -> Array:
    """Too gentle to take a cubic across zero. The values are zero beyond their ends."""
    on = namespace(values)
    wide, most = on.pad(values, 2), 3 * abs(values)
    return on.clip((8 * (wide[3:-1] - wide[1:-3]) - (wide[4:] - wide[:-4])) / 12, -most, most)


def parts_for(density: Array) -> int:
    """Into how many a step of this response is divided."""
    if is_traced(density):
        return PARTS
    return min(math.ceil(RESOLVED / (density > density.max() / 2).sum()), PARTS)


def support(weights: Array) -> slice:
    """Without the ends that are below the rounding of the response's top."""
    if is_traced(weights):
        return slice(0, len(weights))
    low, high = np.flatnonzero(abs(weights) > np.finfo(float).eps * weights.max())[[0, -1]]
    return slice(int(low), int(high) + 1)


def refined(x: Array, weights: Array) -> tuple[Array, Array]:
    """A response's x and weights, with more samples where it has few for its width."""
    on, count, margin = namespace(x, weights), len(x), STENCIL[-1]
    density, first, last = weights / on.gradient(x), -margin, count + margin - 1
    parts = parts_for(density)
    if not is_traced(x, weights):
        low, high = np.flatnonzero(density > CORE * density.max())[[0, -1]]
        wing = (high - low) // 2 + margin
        first, last = max(low - wing, first), min(high + wing, last)
    if parts == 1:
        return x, weights
    places = np.union1d(np.arange(count), np.arange(first * parts, last * parts + 1) / parts)
    whole = np.floor(places).astype(int)
    samples = on.pad(density, 2 * margin)[whole + 2 * margin + STENCIL[:, None]]
    near = whole.clip(0, count - 2)
    fine = x[near] + (places - near) * on.diff(x)[near]
    shares = (samples * lagrange(places - whole)).sum(axis=0) * on.gradient(fine)
    return fine, shares / shares.sum()


def missed(peak: Any, values: Values, step: Array, offset: Array) -> dict[float, Array]:
    """What a peak's samples lack to have its area and centroid, by steps from its centre.

    One of them lies `offset` steps from there. Sums and integrals are taken under a window,
    the integrals on nodes that crowd as closely as the peak is narrow.
    """
    height, _, *shape = (unwrap(values[name]) for name in peak.names)

    def windowed(steps: Array) -> Array:
        return peak.formula(steps * step, height, 0, *shape) * (1 - (steps / REACH) ** 2) ** 8

    width = sum(abs(each) for each in shape[: len(peak.widths)]) / abs(step)
    scale = width / (1 + width)
    end = xp.arcsinh(REACH / scale)
    lengths = scale * xp.cosh(end * NEAR) * end * (NEAR[1] - NEAR[0])
    near = scale * xp.sinh(end * NEAR)
    even = xp.asarray(offset - xp.floor(offset))[..., None] + np.arange(-REACH, REACH)
    exact, summed = windowed(near) * lengths, windowed(even)
    moment = (exact * near).sum(axis=-1) - (summed * even).sum(axis=-1)
    return {0.0: exact.sum(axis=-1) - summed.sum(axis=-1), 0.5: moment, -0.5: -moment}
