"""The rate constants of A -> B -> C, with their errors, from simulated concentrations."""

import numpy as np

import jaxlsq as lsq


def rates(t, y, k1, k2):
    a, b = y
    return -k1 * a, k1 * a - k2 * b


def concentrations(t, a0, k1, k2):
    a, b = lsq.solve_ode(rates, [a0, 0], t, (k1, k2)).T
    return {"A": a, "B": b}


# Each time is measured twice, and each species has its own noise.
t, rng = np.tile(np.r_[0, np.geomspace(0.005, 10, 15)], 2), np.random.default_rng(0)
a = np.exp(-30 * t)
b = 30 / (0.3 - 30) * (a - np.exp(-0.3 * t))
y = {"A": rng.normal(a, 0.005), "B": rng.normal(b, 0.02)}

fit = lsq.fit(concentrations, t, y, {"a0": 0.5, "k1": 5, "k2": 0.1})
print(fit.summary())
print("\nThe true values are a0 = 1, k1 = 30 and k2 = 0.3.")
