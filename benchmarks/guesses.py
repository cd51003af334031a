"""How often a ready model finds the optimum without p0, on simulated curves.

Each curve has its own units (1e-9 to 1e9, in x and in y), sign, noise and design: x is even,
random, denser at one end or replicated, in any order, with up to 15% of the points missing. Where
the formula allows it, x and y have offsets too. A fit is right if it converges to a sum of squares
no larger than that of a fit started at the truth. A curve is well-posed if that second fit
converges with every parameter determined.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import expit, ndtr, voigt_profile
from scipy.stats import exponnorm, skewnorm

import jaxlsq as lsq
from jaxlsq import models

SAME_SSE = 1e-6
KNOTS = (0, 0.3, 0.7, 1)


class Draw:
    """Random numbers for a batch, each `(curves, 1)`; x is `start + span*u` for u in 0..1."""

    def __init__(self, curves, points, seed, one_x=False):
        self.rng, self.curves, self.one_x = np.random.default_rng(seed), curves, one_x
        even = np.linspace(0, 1, points)
        designs = [
            np.broadcast_to(even, (curves, points)),
            self.rng.uniform(size=(curves, points)),
            np.broadcast_to(even**1.5, (curves, points)),
            np.broadcast_to(np.linspace(0, 1, points // 2).repeat(2), (curves, points)),
        ]
        self.u = np.choose(self.rng.integers(4, size=(curves, 1)), designs)
        self.u = np.where(self.sign() > 0, self.u, self.rng.permuted(self.u, axis=1))
        self.span, self.size = self.log(1e-9, 1e9), self.log(1e-9, 1e9) * self.sign()
        self.u, self.span = self.of_x(self.u), self.of_x(self.span)

    def of_x(self, values):
        return np.broadcast_to(values[:1], values.shape) if self.one_x else values

    def uniform(self, low, high):
        return self.rng.uniform(low, high, (self.curves, 1))

    def log(self, low, high):
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def sign(self):
        return np.sign(self.uniform(-1, 1))

    def offset(self, most):
        """Zero for a third of the curves, else up to `most` either way."""
        return (self.uniform(0, 3) > 1) * self.sign() * self.log(most / 1000, most)

    def shift(self, most):
        self.start = self.of_x(self.offset(most)) * self.span
        self.x = self.start + self.span * self.u
        return self


# Each returns the true parameters and the clean curves, in NumPy and apart from the library.


def constant(d):
    offset = d.size * d.offset(1000)
    return [offset], offset


def line(d):
    slope = d.size * d.uniform(-1, 1) / d.span
    intercept = d.size * d.offset(100) - slope * d.start
    return [slope, intercept], slope * d.x + intercept


def cubic(d):
    c = [d.size * d.uniform(-1, 1) / d.span**k for k in range(4)]
    return c, sum(c[k] * d.x**k for k in range(4))


def decay(d, folds, size):
    rate = folds / d.span
    amplitude = size * np.exp(rate * d.start + np.minimum(folds, 0))
    return [amplitude, rate], amplitude * np.exp(-rate * d.x)


def exponential(d):
    return decay(d, d.log(1, 12) * np.sign(d.uniform(-1, 3)), d.size)


def biexponential(d):
    slow = d.log(0.7, 3)
    # A quarter rise before they fall, as a drug's concentration does.
    size = d.size * d.log(0.5, 2) * np.sign(d.uniform(-1, 3))
    (first, a), (second, b) = decay(d, slow * d.log(4, 10), size), decay(d, slow, d.size)
    return first + second, a + b


def stretched_exponential(d):
    rate, beta = d.log(2, 12) / d.span, d.log(0.4, 2)
    d.x = d.span * d.u
    return [d.size, rate, beta], d.size * np.exp(-((rate * d.x) ** beta))


def spline(d):
    """Its knots belong to the model, so x has their unit."""
    d.span, d.start, d.x = 1 + 0 * d.span, 0 * d.span, d.u
    values = [d.size * d.uniform(-0.15, 0.15) for _ in KNOTS]
    columns = CubicSpline(KNOTS, np.eye(len(KNOTS)), bc_type="natural")(d.x)
    return values, sum(value * columns[..., i] for i, value in enumerate(values))


def power_law(d):
    decades, exponent = d.of_x(d.uniform(0.5, 3)), d.log(0.3, 3) * d.sign()
    d.x = d.span * 10 ** (decades * d.u)
    amplitude = d.size / np.max(d.x**exponent, axis=1, keepdims=True)
    return [amplitude, exponent], amplitude * d.x**exponent


def sine(d, fewest=0.7):
    frequency, phase = d.log(fewest, d.u.shape[1] / 5) / d.span, d.uniform(-np.pi, np.pi)
    return [d.size, frequency, phase], d.size * np.sin(2 * np.pi * frequency * d.x + phase)


def damped_sine(d):
    (_, frequency, phase), wave = sine(d, 1.5)
    (amplitude, rate), envelope = decay(d, d.log(0.3, 6), d.size)
    return [amplitude, frequency, phase, rate], wave * envelope / d.size


FORMS = {
    "pseudo_voigt": (
        lambda d: d.uniform(0.1, 0.9),
        lambda z, a: a * voigt_profile(z, 0, 1) + (1 - a) * voigt_profile(z, np.log(4) ** -0.5, 0),
    ),
    "skewed_gaussian": (lambda d: d.log(1.5, 6) * d.sign(), skewnorm.pdf),
    "exponential_gaussian": (
        lambda d: d.log(0.7, 3) * d.sign(),
        lambda z, a: exponnorm.pdf(z * np.sign(a), abs(a)),
    ),
    "doniach_sunjic": (
        lambda d: d.uniform(0.05, 0.4) * d.sign(),
        lambda z, a: (1j ** abs(a) * (1 - 1j * z * np.sign(a)) ** (abs(a) - 1)).real,
    ),
    "fano": (lambda d: d.uniform(-0.9, 0.9), lambda z, a: abs((1 / a + z) / (z + 1j)) ** 2),
}
"""Of the peaks that have a fourth parameter: how it is drawn, and the shape for a width of 1."""


def peak(kind, place=(0.1, 0.9), widths=(0.025, 0.2), heights=(1, 1)):
    def simulate(d):
        center, width = d.start + d.span * d.uniform(*place), d.span * d.log(*widths)
        height, z = d.size * d.log(*heights), (d.x - center) / width
        if kind == "voigt":
            share = d.uniform(0.25, 0.75)
            shape = voigt_profile(z, share, 1 - share) / voigt_profile(0, share, 1 - share)
            return [height, center, share * width, (1 - share) * width], height * shape
        if kind in FORMS:
            draw, profile = FORMS[kind]
            form = draw(d)
            last = form * width if kind == "exponential_gaussian" else form
            return [height, center, width, last], height * profile(z, form) / profile(0, form)
        shape = np.exp(-0.5 * z**2) if kind == "gaussian" else 1 / (1 + z**2)
        return [height, center, width], height * shape

    return simulate


def step(d):
    center, sigma = d.start + d.span * d.uniform(0.15, 0.85), d.span * d.log(0.02, 0.15)
    return [d.size, center, sigma], d.size * ndtr((d.x - center) / sigma)


def arctan_step(d):
    (_, center, gamma), _ = step(d)
    return [d.size, center, gamma], d.size * np.arctan2(gamma, center - d.x) / np.pi


def rectangle(d):
    left, right = (d.start + d.span * d.uniform(*ends) for ends in ((0.1, 0.4), (0.55, 0.9)))
    sigmas = [d.span * d.log(0.015, 0.05) for _ in range(2)]
    clean = ndtr((d.x - left) / sigmas[0]) - ndtr((d.x - right) / sigmas[1])
    return [d.size, (left + right) / 2, right - left, *sigmas], d.size * clean


def rotated_spot(d):
    """A covariance in the units of the axes, whose eigenvectors give the parameters."""
    (height, *centres, wide, tall), _ = spot(d)
    rho = d.uniform(-0.8, 0.8)
    u, v = ((x - c) / s for x, c, s in zip(d.x, centres, (wide, tall), strict=True))
    cov = np.hstack([wide**2, rho * wide * tall, rho * wide * tall, tall**2]).reshape(-1, 2, 2)
    variances, vectors = np.linalg.eigh(cov)
    angle = np.arctan(vectors[:, 1, :1] / vectors[:, 0, :1])
    clean = height * np.exp(-(u**2 - 2 * rho * u * v + v**2) / (2 - 2 * rho**2))
    return [height, *centres, *np.sqrt(variances.T[..., None]), angle], clean


def spot(d):
    side = int(np.sqrt(d.u.shape[1]))
    pixels = np.indices((side, side)).reshape(2, 1, -1) / (side - 1)
    u = map(d.of_x, np.where(d.sign() > 0, pixels, d.rng.uniform(size=(2, *d.u.shape))))
    spans = [d.span, d.span * d.of_x(d.log(1e-3, 1e3))]
    starts = [span * d.of_x(d.offset(1000)) for span in spans]
    d.x = tuple(a + b * c for a, b, c in zip(starts, spans, u, strict=True))
    centres = [a + b * d.uniform(0.15, 0.85) for a, b in zip(starts, spans, strict=True)]
    sigmas = [span * d.log(0.07, 0.25) for span in spans]
    square = sum(((x - c) / s) ** 2 for x, c, s in zip(d.x, centres, sigmas, strict=True))
    return [d.size, *centres, *sigmas], d.size * np.exp(-square / 2)


def logistic(d):
    bottom, midpoint = d.size * d.offset(1000), d.start + d.span * d.uniform(0.2, 0.8)
    rate = d.log(6, 40) * d.sign() / d.span
    clean = bottom + d.size * expit(rate * (d.x - midpoint))
    return [bottom, bottom + d.size, midpoint, rate], clean


def hill(d):
    decades, slope, bottom = d.of_x(d.uniform(3, 6)), d.log(0.6, 3), d.size * d.offset(1000)
    d.x = np.where(d.u == 0, 0, d.span * 10 ** (decades * d.u))
    ec50 = d.span * 10 ** (decades * d.uniform(0.25, 0.75))
    rise = (d.x / ec50) ** slope
    return [bottom, bottom + d.size, ec50, slope], bottom + d.size * rise / (1 + rise)


def michaelis_menten(d):
    km = d.span * d.log(0.03, 1.5)
    return [d.size, km], d.size * d.x / (km + d.x)


def several(kinds, background):
    """Peaks that differ up to threefold in height and width; neighbours may be shoulders."""
    room = 0.8 / len(kinds)
    places = [(0.1 + room * (i + 0.25), 0.1 + room * (i + 0.75)) for i in range(len(kinds))]
    widths = (room / 12, room / 4)
    return *(peak(k, p, widths, (0.33, 1)) for k, p in zip(kinds, places, strict=True)), background


def peaks(*kinds):
    return sum(getattr(models, kind).prefixed(f"p{i}_") for i, kind in enumerate(kinds, 1))


class Case(NamedTuple):
    model: models.Model
    terms: tuple[Callable, ...]
    points: int = 60
    shift: float = 1000
    """The largest offset of x, in spans."""
    noise: float = 0.05
    """The largest, as a share of the signal."""


_PEAKS = ("gaussian", "lorentzian", "voigt")
_CASES = [
    Case(models.constant, (constant,)),
    Case(models.line, (line,)),
    Case(models.polynomial(3), (cubic,), shift=10),
    Case(models.exponential, (exponential,), 30, shift=10),
    Case(models.exponential + models.constant, (exponential, constant), 30, shift=10),
    Case(models.biexponential, (biexponential,), shift=1, noise=0.01),
    Case(models.biexponential + models.constant, (biexponential, constant), 100, 1, 0.003),
    Case(models.power_law, (power_law,), 30),
    Case(models.sine, (sine,)),
    Case(models.sine + models.line, (sine, line)),
    Case(models.damped_sine, (damped_sine,), 100, shift=10),
    Case(models.damped_sine + models.constant, (damped_sine, constant), 100, shift=10),
    *(Case(getattr(models, kind), (peak(kind),), 100) for kind in _PEAKS),
    *(Case(getattr(models, kind) + models.line, (peak(kind), line), 100) for kind in _PEAKS),
    Case(models.gaussian + models.constant, (peak("gaussian"), constant), 100),
    Case(models.gaussian2d, (spot,), 144),
    Case(models.gaussian2d + models.constant, (spot, constant), 144),
    Case(models.rotated_gaussian2d + models.constant, (rotated_spot, constant), 144),
    *(
        Case(getattr(models, kind) + models.line, (peak(kind, (0.2, 0.8), (0.025, 0.1)), line), 100)
        for kind in FORMS
    ),
    Case(models.step + models.line, (step, line), 100),
    Case(models.arctan_step + models.constant, (arctan_step, constant), 100),
    Case(models.rectangle + models.constant, (rectangle, constant), 100),
    Case(
        models.stretched_exponential + models.constant,
        (stretched_exponential, constant),
        60,
        noise=0.02,
    ),
    Case(
        models.spline(KNOTS) + models.gaussian,
        (spline, peak("gaussian", widths=(0.015, 0.05))),
        200,
        noise=0.03,
    ),
    Case(models.logistic, (logistic,), 30),
    Case(models.hill, (hill,), 24),
    Case(models.michaelis_menten, (michaelis_menten,), 12, shift=1e-300),
    Case(models.gaussian + models.exponential, several(["gaussian"], exponential), 200, 1, 0.03),
    Case(peaks(*_PEAKS[:2]) + models.constant, several(_PEAKS[:2], constant), 200, noise=0.03),
    Case(peaks(*["gaussian"] * 3) + models.line, several(["gaussian"] * 3, line), 200, noise=0.03),
]
CASES = {case.model.__name__: case for case in _CASES}


def simulate(case, curves, seed=0, one_x=False):
    """x and y, each `(curves, points)`, and the true parameters by name."""
    d = Draw(curves, case.points, seed, one_x).shift(case.shift)
    truths, cleans = zip(*(term(d) for term in case.terms), strict=True)
    y = sum(cleans) + d.size * d.log(case.noise / 30, case.noise) * d.rng.normal(size=d.u.shape)
    y[d.rng.uniform(size=y.shape) < d.uniform(-0.15, 0.15)] = np.nan
    values = (value[:, 0] for truth in truths for value in truth)
    return d.x, y, dict(zip(case.model.param_names, values, strict=True))


def measure(case, curves=1000, seed=0, one_x=False):
    x, y, truth = simulate(case, curves + curves // 10, seed, one_x)
    found, best = (lsq.fit_many(case.model, x, y, p0, per_fit_x=True) for p0 in (None, truth))
    posed = best.converged & np.all(list(best.identified.values()), axis=0)
    right = found.converged & (found.sse <= best.sse * (1 + SAME_SSE))
    chosen = np.flatnonzero(posed)[:curves]
    return {
        "model": case.model.__name__,
        "curves": len(chosen),
        "ill-posed": int(chosen[-1] + 1 - len(chosen)),
        "right": int(right[chosen].sum()),
        "wrong optimum": int((found.converged & ~right)[chosen].sum()),
    }


def run(curves=1000, seed=0):
    return [row(case, curves, seed) for case in CASES.values()]


def row(case, curves=1000, seed=0):
    """Four batches, each with one x for all its curves, give the last column."""
    batches = [measure(case, curves // 4, seed + i, one_x=True) for i in range(4)]
    return measure(case, curves, seed) | {"right on one x": sum(b["right"] for b in batches)}


def microseconds(case, curves=1000):
    """Processor time a curve, for the guess and the fit, when each curve has its own x."""
    x, y, _ = simulate(case, curves)
    lsq.fit_many(case.model, x, y, per_fit_x=True)
    begun = time.process_time()
    lsq.fit_many(case.model, x, y, per_fit_x=True)
    return round(1e6 * (time.process_time() - begun) / curves)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        found = row(CASES[name]) | {"µs a curve": microseconds(CASES[name])}
        print(", ".join(f"{key}: {value}" for key, value in found.items()), flush=True)
