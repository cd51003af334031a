"""Simulated batches: parameters uniform in their ranges, Gaussian noise, starts at the middle."""

from collections.abc import Callable
from dataclasses import dataclass, field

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


def ringdown(xp):
    return lambda x, a, k, w, phase: a * xp.exp(-k * x) * xp.sin(w * x + phase)


def impedance(xp):
    """The size of a depressed arc's impedance."""
    return lambda x, r0, r, tau, n: xp.abs(r0 + r / (1 + (1j * x * tau) ** n))


def spectra(xp):
    def model(x, *p):
        peaks = (p[i] / (1 + ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(0, 18, 3))
        return sum(peaks) + p[18] + p[19] * x

    return model


def lifetime(xp):
    def model(t, a1, t1, a2, t2, background):
        response = np.exp(-0.5 * ((_BINS - 1) / 0.1) ** 2)
        decay = a1 * xp.exp(-t / t1) + a2 * xp.exp(-t / t2)
        return xp.convolve(response / response.sum(), decay)[: len(t)] + background

    return model


def uptake(xp, times=120):
    minutes = np.linspace(0, 5, times)
    blood = 40 * minutes * np.exp(-4 * minutes) + np.tanh(3 * minutes) * np.exp(-minutes / 6)

    def model(t, k, ve, vp, lag):
        c = xp.interp(t - lag, t, blood)
        return vp * c + k * (t[1] - t[0]) * xp.convolve(c, xp.exp(-k / ve * t))[: len(t)]

    return model


def kinetics(xp):
    """First-order absorption and saturable elimination, by diffrax or by `odeint`."""

    def slope(t, state, ka, vmax, km):
        return -ka * state[0], ka * state[0] - vmax * state[1] / (km + state[1])

    def by_scipy(t, dose, *rates):
        from scipy.integrate import odeint

        return odeint(slope, [dose, 0], np.r_[0, t], rates, tfirst=True)[1:, 1]

    def by_diffrax(t, dose, *rates):
        import diffrax

        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, rates: slope(t, state, *rates)),
            diffrax.Tsit5(), 0.0, t[-1], 0.1, (dose, 0 * dose), rates,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-8),
            adjoint=diffrax.ForwardMode(), throw=False,
        ).ys[1]  # fmt: skip

    def model(t, dose, ka, vmax, km):
        return (by_scipy if xp is np else by_diffrax)(t, dose, ka, vmax, km)

    return model


_BINS, _MINUTES = np.linspace(0, 12.5, 256), np.linspace(0, 5, 120)


@dataclass(frozen=True, eq=False)
class Workload:
    """`build(xp)` writes the model in NumPy or in JAX, so that each tool gets its own."""

    build: Callable
    x: np.ndarray
    ranges: list
    noise: float
    fits: int = 200_000
    options: dict = field(default_factory=dict)
    """For the fit. With a Poisson loss the noise is Poisson too."""

    @property
    def model(self):
        return self.build(jnp)

    @property
    def start(self):
        return np.mean(self.ranges, axis=1)

    def simulate(self, fits=None, seed=0, *, counts=False):
        """True parameters `(fits, p)` and noisy curves `(fits, n)`, or Poisson `counts`."""
        rng = np.random.default_rng(seed)
        truth = rng.uniform(*np.transpose(self.ranges), (fits or self.fits, len(self.ranges)))
        model = self.build(np)
        if self not in WORKLOADS.values():
            clean = np.array([model(self.x, *params) for params in truth])
        else:
            clean = model(self.x, *truth.T[..., None])
        if counts or self.options.get("loss") == "poisson":
            return truth, rng.poisson(clean) * 1.0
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

_LORENTZIANS = [r for c in range(1, 12, 2) for r in ((5, 9), (c - 0.05, c + 0.05), (0.15, 0.25))]
_COUNTS = {
    "loss": "poisson",
    "bounds": dict.fromkeys(("a1", "t1", "a2", "t2", "background"), (1e-3, None)),
}
FIELD = {
    "ringdown": Workload(
        ringdown, np.linspace(0, 5, 32), [(8, 12), (0.3, 0.6), (2.9, 3.1), (0, 0.6)], 0.2, 100_000
    ),
    "impedance": Workload(
        impedance,
        np.geomspace(0.01, 100, 24),
        [(8, 12), (80, 120), (0.5, 2), (0.7, 0.9)],
        0.5,
        20_000,
    ),
    "spectra": Workload(
        spectra, np.linspace(0, 12, 450), [*_LORENTZIANS, (0.5, 1.5), (0.05, 0.15)], 0.15, 2000
    ),
    "lifetime": Workload(
        lifetime, _BINS, [(30, 60), (0.4, 0.6), (10, 20), (2, 3), (0.5, 1)], 0, 500, _COUNTS
    ),
    "uptake": Workload(
        uptake, _MINUTES, [(0.2, 0.8), (0.2, 0.5), (0.02, 0.1), (0, 0.15)], 0.01, 1000
    ),
}
"""Further kinds of model. The last two mix their points."""
KINETICS = Workload(
    kinetics,
    np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24]),
    [(9, 11), (1, 2), (1.5, 2.5), (3, 5)],
    0.05,
)
