"""Simulated subjects, each sampled at their own times and fitted with an ODE. They share km.

This needs diffrax: pip install diffrax
"""

import diffrax
import jax
import numpy as np
import pandas as pd

import jaxlsq as lsq


def change(t, state, rates):
    (gut, plasma), (ka, vmax, km) = state, rates
    return -ka * gut, ka * gut - vmax * plasma / (km + plasma)


def concentration(t, ka, vmax, km):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=0.0,
        t1=t[-1],
        dt0=0.1,
        y0=(10.0, 0.0),
        args=(ka, vmax, km),
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-9),
        adjoint=diffrax.ForwardMode(),
        throw=False,
    ).ys[1]


rng, count = np.random.default_rng(0), 6
times = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 16]) * rng.uniform(0.9, 1.1, (count, 10))
ka, vmax = rng.uniform(1, 2, count), rng.uniform(1.5, 2.5, count)
clean = jax.vmap(concentration, (0, 0, 0, None))(times, ka, vmax, 4.0)
table = pd.DataFrame(
    {
        "subject": np.arange(1, count + 1).repeat(10),
        "hours": times.ravel(),
        "mg/L": np.ravel(clean) + rng.normal(0, 0.1, times.size),
    }
)

start = {"ka": 1, "vmax": 1, "km": 2}
subjects = lsq.fit_groups(
    concentration, table, start, x="hours", y="mg/L", by="subject", shared="km"
)
print(subjects.summary())
subjects.plot()[0].figure.savefig("ode_subjects.png")
