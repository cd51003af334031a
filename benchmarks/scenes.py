"""The simulated experiments on which intervals, contours, tests and derivatives are judged.

Each model has two parameters that a grid can span. Any others are linear, so that the least cost at
each point of the grid has a closed form. None of this uses the library.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from scipy.special import xlogy

import jaxlsq as lsq

T, LOG_DOSE = np.linspace(0, 5, 24), np.log(np.geomspace(0.01, 10, 7)).repeat(2)


def decay(xp, x, u, v):
    return u * xp.exp(-v * x), []


def decay_on_offset(xp, x, u, v):
    return u * xp.exp(-v * x), [1 + 0 * x]


def two_decays(xp, x, u, v):
    return 0, [xp.exp(-u * x), xp.exp(-v * x)]


def hill(xp, x, u, v):
    return 100 / (1 + xp.exp(v * (xp.log(u) - x))), []


def hill_with_plateaus(xp, x, u, v):
    return 0, [hill(xp, x, u, v)[0] / 100, 1 + 0 * x]


def peak(xp, x, u, v):
    return 0, [xp.exp(-(((x - u) / v) ** 2) / 2), 1 + 0 * x]


def two_peaks(xp, x, u, v):
    return 0, [xp.exp(-(((x - centre) / 0.5) ** 2) / 2) for centre in (u, v)]


def core_and_wings(xp, x, u, v):
    core, wings = (xp.exp(-(((x - 2.5) / width) ** 2) / 2) / width for width in (0.5, v))
    return 0, [u * core + (1 - u) * wings]


def folded(xp, x, u, v):
    return 10 * xp.exp(-u * x) + v**2, []


@dataclass(frozen=True, eq=False)
class Scene:
    """The model is `rest + sum(c * columns)`, where `terms(xp, x, u, v)` is `(rest, columns)`."""

    terms: Callable
    truth: tuple[float, ...]
    """u, v and then c."""
    box: tuple[tuple[float, float], ...]
    """The bounds of u and v. A grid over two decades or more is logarithmic."""
    noise: float | str
    """A deviation, or `"poisson"`, or `"binomial"` for 100 trials."""
    x: np.ndarray = field(default_factory=lambda: T)
    is_known: bool = False
    prior: float | None = None
    """The deviation of an outside measurement of v."""

    @property
    def names(self):
        return ("u", "v", "c", "d")[: len(self.truth)]

    def mean(self, xp, x, u, v, *linear):
        rest, columns = self.terms(xp, x, u, v)
        return rest + sum(c * column for c, column in zip(linear, columns, strict=True))

    def simulate(self, count, seed=0):
        """y `(count, n)`, and the outside measurements."""
        rng, mean = np.random.default_rng(seed), self.mean(np, self.x, *self.truth)
        shape, outside = (count, len(mean)), rng.normal(self.truth[1], self.prior or 0, count)
        if self.noise == "poisson":
            return 1.0 * rng.poisson(mean, shape), outside
        if self.noise == "binomial":
            return 1.0 * rng.binomial(100, mean / 100, shape), outside
        return rng.normal(mean, self.noise, shape), outside

    def fit(self, y, outside, is_known=False, **more):
        """From the truth. The noise is given to the fit if either says that it `is_known`."""
        options = {"bounds": dict(zip("uv", self.box, strict=True))}
        if isinstance(self.noise, str):
            options["loss"] = (
                "poisson" if self.noise == "poisson" else lsq.likelihoods.binomial(100)
            )
        elif is_known or self.is_known:
            options |= {"sigma": self.noise, "absolute_sigma": True}
        if self.prior:
            options["priors"] = {"v": (outside, self.prior)}

        def model(x, **params):
            return self.mean(jnp, x, *(params[name] for name in self.names))

        start = dict(zip(self.names, self.truth, strict=True))
        return lsq.fit_many(model, self.x, y, start, progress=False, **options, **more)

    @np.errstate(all="ignore")
    def cost(self, y, outside, u, v):
        """The least over the linear parameters, for arrays of u and v."""
        rest, columns = self.terms(np, self.x, u[..., None], v[..., None])
        if isinstance(self.noise, str):
            pairs = [(y, rest), (100 - y, 100 - rest)][: 1 + (self.noise == "binomial")]
            return 2 * sum(xlogy(a, a) - xlogy(a, b) + b - a for a, b in pairs).sum(axis=-1)
        left, basis = y - rest, []
        for column in columns:
            for unit in basis * 2:
                column = column - np.vecdot(column, unit)[..., None] * unit
            length = np.linalg.norm(column, axis=-1, keepdims=True)
            basis.append(np.where(length > 0, column / length, 0))
            left = left - np.vecdot(left, basis[-1])[..., None] * basis[-1]
        cost = np.vecdot(left, left) / (self.noise**2 if self.is_known else 1)
        return cost + (((v - outside) / self.prior) ** 2 if self.prior else 0)


_DECAY, _HILL = ((0.1, 1e3), (0.01, 100)), ((1e-3, 1e4), (0.05, 20))
SCENES = {
    "decay": Scene(decay_on_offset, (100, 1.2, 5), _DECAY, 2),
    "decay, weak signal": Scene(decay_on_offset, (100, 1.2, 5), _DECAY, 20),
    "decay, near its bounds": Scene(decay_on_offset, (100, 1.2, 5), ((0, 108), (1, 5)), 6),
    "decay, with a prior": Scene(decay_on_offset, (100, 1.2, 5), _DECAY, 15, T, True, 0.3),
    "two decays": Scene(two_decays, (3, 0.6, 50, 50), ((1.5, 200), (0, 1.2)), 1.5),
    "counts": Scene(decay, (200, 0.6), _DECAY, "poisson"),
    "few counts": Scene(decay, (4, 0.6), _DECAY, "poisson"),
    "proportions": Scene(hill, (0.5, 1.2), _HILL, "binomial", LOG_DOSE),
    "Hill, with little block": Scene(hill, (60, 1), _HILL, 4, LOG_DOSE),
    "Hill, with no plateau": Scene(hill_with_plateaus, (6, 1, 100, 0), _HILL, 4, LOG_DOSE),
    "peak, weak signal": Scene(peak, (2.5, 0.5, 4, 0), ((0, 5), (0.15, 2)), 1),
    "overlapping peaks": Scene(two_peaks, (2, 3, 10, 6), ((0.5, 2.5), (2.5, 4.5)), 0.7),
    "core and wings": Scene(core_and_wings, (0.5, 0.7, 20), ((0, 1), (0.53, 1.2)), 0.7, T, True),
    "a fold": Scene(folded, (1.2, 0.3), ((0.5, 3), (0, 2)), 0.2),
}
