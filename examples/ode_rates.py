"""The rate constants of A -> B -> C, with their errors, from simulated concentrations.

This needs diffrax: pip install diffrax
"""

import diffrax
import jax.numpy as jnp
import numpy as np

import jaxlsq as lsq


def kinetics(t, y, k):
    return jnp.array([-k[0] * y[0], k[0] * y[0] - k[1] * y[1]])


def concentrations(t, a0, k1, k2):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(kinetics),
        diffrax.Tsit5(),
        t0=0,
        t1=t[-1],
        dt0=0.1,
        y0=jnp.array([a0, 0]),
        args=(k1, k2),
        saveat=diffrax.SaveAt(ts=t),
        # The default adjoint works too; this one compiles and runs faster with few parameters.
        adjoint=diffrax.ForwardMode(),
        # A failed integration then only refuses a step of the fit.
        throw=False,
    ).ys


t = np.linspace(0, 10, 25)
a = np.exp(-0.8 * t)
b = 0.8 / (0.3 - 0.8) * (a - np.exp(-0.3 * t))
y = np.c_[a, b] + np.random.default_rng(0).normal(0, 0.01, (25, 2))

fit = lsq.fit(concentrations, t, y, {"a0": 0.5, "k1": 2, "k2": 0.1})
print(fit.summary())
print("\nThe true values are a0 = 1, k1 = 0.8 and k2 = 0.3.")
