"""Simulated problems, and the options that they may have. A new option is one more line."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import optax

import jaxlsq as lsq

N, CURVES = 24, 3
X = np.linspace(0.2, 4, N)
SD = np.linspace(1.5, 3, N)
PER_POINT = ("sigma", "weights", "sigma_x", "groups")
MODELS = {
    "decay": lambda x, a, k, c: a * jnp.exp(-k * x) + c,
    "saturation": lambda x, a, k, c: a * x / (k + x) + c,
    "peak": lambda x, a, k, c: a * jnp.exp(-k * (x - 2) ** 2) + c,
}
CORRELATED = 0.5 ** abs(np.arange(N) - np.arange(N)[:, None]) * SD * SD[:, None]
TOGETHER = np.array([[0.01, 0.1], [0.1, 9]])


def logistic(mean, y, width):
    return jnp.log(width) + 2 * jnp.log(jnp.cosh((y - mean) / (20 * width)))


OWN = {
    "proportional": ["noise_cv"],
    "combined": ["noise_sd", "noise_cv"],
    "power": ["noise_sd", "noise_power"],
    "scatter": ["noise_sd"],
    "censored": [],
    "ar1": ["noise_rho"],
    "exponential": ["noise_length"],
    "a fitted sd": ["gain"],
    "a loss with a parameter": ["width"],
}
"""The options whose noise has parameters, and those of them that a global fit is to share."""
OPTIONS = {
    "sigma": {"sigma": SD},
    "absolute_sigma": {"sigma": SD, "absolute_sigma": True},
    "zero weights": {"weights": SD**-2 * (np.arange(N) % 7 != 3)},
    "gaps": {"missing": "omit"},
    "x_range": {"x_range": [(0.3, 1.5), (1.8, 3.9)]},
    "y_cov": {"y_cov": CORRELATED},
    "sigma_x": {"sigma": SD, "sigma_x": SD / 100},
    "bounds": {"bounds": {"k": (0.1, 1.05), "a": (0, None)}},
    "fixed": {"fixed": {"c": 20.0}},
    "tied": {"tied": {"c": "a / 5"}},
    "bounds on a tie": {"tied": {"c": "a / 5"}, "bounds": {"c": (None, 19.0)}},
    "priors": {"priors": {"k": (1.1, 0.05), "a": (95.0, 4.0)}},
    "a list of priors": {"priors": [{"k": (1.1, 0.1)}, {("k", "a"): ([1.2, 97], TOGETHER)}]},
    "a prior on a tie": {"tied": {"c": "a / 5"}, "priors": {"c": (19.0, 0.5)}},
    "huber": {"loss": "huber"},
    "loss_scale": {"loss": "cauchy", "loss_scale": 4.0},
    "poisson": {"loss": "poisson"},
    "rician": {"loss": lsq.likelihoods.rician(2.5)},
    "proportional": {"noise": "proportional"},
    "combined": {"noise": "combined"},
    "power": {"noise": "power"},
    "scatter": {"sigma": SD, "noise": "scatter"},
    "censored": {"censored": (22.5, 95)},
    "ar1": {"correlation": "ar1", "groups": np.arange(N) // 12},
    "exponential": {"correlation": "exponential", "groups": np.arange(N) // 12},
    "a fitted sd": {"loss": lsq.likelihoods.gaussian(lambda mean, gain: gain * jnp.sqrt(mean))},
    "a loss with a parameter": {"loss": logistic},
    "HC1": {"cov": "HC1"},
    "HC3": {"cov": "HC3"},
    "cluster": {"cov": "cluster", "groups": np.arange(N) % 8},
    "an ODE": {},
    "starts": {"starts": 4},
    "gauss-newton": {"method": "gauss-newton"},
    "optax": {"method": optax.lbfgs()},
    "history": {"history": True, "max_steps": 500},
}
COUNTS, ROBUST = {"poisson", "rician"}, {"huber", "loss_scale"}
NAMED, WRITTEN = {"proportional", "combined", "power"}, {"a fitted sd", "a loss with a parameter"}
WEIGHTED, SANDWICH = {"sigma", "absolute_sigma", "sigma_x", "scatter"}, {"HC1", "HC3", "cluster"}
SERIAL = {"ar1", "exponential"}
REFUSED = {
    "A likelihood sets the noise itself": [
        (COUNTS | WRITTEN, WEIGHTED | {"y_cov"} | NAMED),
        ({"rician", "a fitted sd"}, {"zero weights"}),
    ],
    "The noise of y is stated once": [
        ({"y_cov", "zero weights"}, WEIGHTED),
        ({"y_cov"}, {"zero weights"}),
    ],
    "Noise that is known is not estimated": [({"absolute_sigma"}, ROBUST | SANDWICH | NAMED)],
    "Noise that is fitted or censored is Gaussian, point by point": [
        (NAMED | SERIAL | {"scatter", "censored"}, ROBUST | COUNTS | {"y_cov", "sigma_x"}),
        ({"censored"} | SERIAL, {"a loss with a parameter"}),
        ({"censored"}, SERIAL),
    ],
}
"""The manual's reasons, and the pairs of options that each forbids."""


def integrated(x, a, k, c):
    """The decay. If each point has parameters of its own, they cannot be those of one equation."""
    if np.ndim(a) or np.ndim(k) or np.ndim(c):
        return a * lsq.solve_ode(lambda t, y: -y, 1, k * x)[..., 0] + c
    return lsq.solve_ode(lambda t, y: k * (c - y), a + c, x)[..., 0]


def is_refused(names):
    return any(a & {*names} and b & {*names} for pairs in REFUSED.values() for a, b in pairs)


def are_distinct(names):
    """Whether they do not give one argument, or one parameter, two values."""
    seen = {}
    if "fixed" in names and any("tied" in OPTIONS[name] for name in names):
        return False
    return all(seen.setdefault(k, v) is v for name in names for k, v in OPTIONS[name].items())


@dataclass(frozen=True)
class Problem:
    model: object
    x: np.ndarray
    ys: np.ndarray
    """Several curves. Most laws are about the first."""
    p0: dict | None
    options: dict
    own: tuple = ()
    """The parameters of its noise."""

    @classmethod
    def drawn(cls, names, rng):
        model = MODELS[rng.choice([*MODELS])]
        model = MODELS["decay"] if "an ODE" in names else model
        mean = np.asarray(model(X, rng.normal(100, 1, (CURVES, 1)), 1.2, 20), float)
        is_uneven = {"proportional", "combined", "power"} & {*names}
        sd = np.hypot(1, mean / 20) if is_uneven else SD * (1 + ("scatter" in names))
        sd = 0.4 * np.sqrt(mean) if "a fitted sd" in names else sd
        errors = rng.standard_normal(mean.shape)
        if SERIAL & {*names}:
            errors = errors @ np.linalg.cholesky(CORRELATED / SD / SD[:, None]).T
        ys = np.round(mean + sd * errors)
        if "gaps" in names:
            ys[np.arange(CURVES), rng.integers(N, size=CURVES)] = np.nan
        options = {k: v for name in names for k, v in OPTIONS[name].items()}
        if {"zero weights", "a loss with a parameter"} <= {*names}:
            # Weights count as repeats, and these would add up to as few as there are parameters.
            options["weights"] = options["weights"] / options["weights"].mean()
        problem = cls(integrated if "an ODE" in names else model, X, ys, None, options)
        own = tuple(name for option in names for name in OWN.get(option, ()))
        return replace(problem, p0=problem.start, own=own)

    @property
    def start(self):
        """A good one, of the free parameters."""
        held = {*self.options.get("fixed", ()), *self.options.get("tied", ())}
        return {k: v for k, v in {"a": 90.0, "k": 1.0, "c": 15.0}.items() if k not in held}

    def fit(self, **more):
        return lsq.fit(self.model, self.x, self.ys[0], self.p0, **self.options | more)

    def at(self, points):
        """Of these points alone, in this order."""
        options = {k: v[points] if k in PER_POINT else v for k, v in self.options.items()}
        if "y_cov" in options:
            options["y_cov"] = options["y_cov"][np.ix_(points, points)]
        return replace(self, x=self.x[points], ys=self.ys[:, points], options=options)
