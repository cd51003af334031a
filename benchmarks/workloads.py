"""Simulated batches: parameters uniform in their ranges, Gaussian noise, starts at the middle."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np


def spot(xp):
    def model(x, a, u0, v0, s, b):
        return a * xp.exp(-((x[0] - u0) ** 2 + (x[1] - v0) ** 2) / (2 * s**2)) + b

    return model


def decay(xp):
    return lambda x, a, k, c: a * xp.exp(-k * x) + c


def dose(xp):
    return lambda x, lo, hi, m, h: lo + (hi - lo) / (1 + xp.exp(-h * (x - m)))


def biexp(xp):
    return lambda x, a, k1, b, k2: a * xp.exp(-k1 * x) + b * xp.exp(-k2 * x)


def peaks(xp):
    def model(x, a1, c1, w1, a2, c2, w2, a3, c3, w3, b0, b1):
        def peak(a, c, w):
            return a * xp.exp(-0.5 * ((x - c) / w) ** 2)

        return peak(a1, c1, w1) + peak(a2, c2, w2) + peak(a3, c3, w3) + b0 + b1 * x

    return model


@dataclass(frozen=True)
class Workload:
    """`build(xp)` writes the model in NumPy or in JAX, so that each tool gets its own."""

    build: Callable
    x: np.ndarray
    ranges: list
    noise: float
    fits: int = 200_000

    @property
    def model(self):
        return self.build(jnp)

    @property
    def start(self):
        return np.mean(self.ranges, axis=1)

    def simulate(self, fits=None, seed=0):
        """True parameters `(fits, p)` and noisy curves `(fits, n)`."""
        rng = np.random.default_rng(seed)
        truth = rng.uniform(*np.transpose(self.ranges), (fits or self.fits, len(self.ranges)))
        clean = self.build(np)(self.x, *truth.T[..., None])
        return truth, clean + rng.normal(0, self.noise, clean.shape)


_PEAKS = [r for c in (2.5, 5, 7.5) for r in ((5, 10), (c - 0.2, c + 0.2), (0.3, 0.5))]
WORKLOADS = {
    "spot": Workload(
        spot,
        np.indices((5, 5), float).reshape(2, 25),
        [(400, 600), (1.5, 2.5), (1.5, 2.5), (0.9, 1.2), (8, 12)],
        8,
    ),
    "decay": Workload(decay, np.linspace(0, 5, 32), [(50, 150), (0.5, 2), (2, 10)], 2),
    "dose": Workload(dose, np.linspace(-4, 4, 12), [(5, 15), (85, 105), (-1.5, 1.5), (0.8, 2)], 3),
    "biexp": Workload(biexp, np.geomspace(0.01, 5, 24), [(20, 50), (4, 10), (50, 80), (0.4, 1)], 1),
    "peaks": Workload(
        peaks, np.linspace(0, 10, 256), [*_PEAKS, (0.5, 1.5), (0.05, 0.15)], 0.2, fits=10_000
    ),
}
