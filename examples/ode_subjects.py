"""Simulated subjects, each with their own times and doses, fitted with an ODE. They share km."""

import numpy as np
import pandas as pd

import jaxlsq as lsq


def rates(t, y, ka, vmax, km):
    gut, plasma = y
    return -ka * gut, ka * gut - vmax * plasma / (km + plasma)


def concentration(t, ka, vmax, km, dose):
    """A second dose, half as large, is taken after 8 hours."""
    doses = {"time": [0, 8], "amount": [dose, dose / 2]}
    return lsq.solve_ode(rates, [0, 0], t, (ka, vmax, km), doses=doses)[:, 1]


rng, doses, parts = np.random.default_rng(0), np.array([5.0, 5, 10, 10, 15, 15]), []
for subject, dose in enumerate(doses, 1):
    hours = np.array([0.25, 0.5, 1, 2, 4, 7, 9, 10, 12, 16, 20]) * rng.uniform(0.9, 1.1, 11)
    clean = concentration(hours, rng.uniform(1, 2), rng.uniform(1.5, 2.5), 4, dose)
    parts.append(pd.DataFrame({"subject": subject, "hours": hours, "mg/L": rng.normal(clean, 0.1)}))

subjects = lsq.fit_groups(
    concentration,
    pd.concat(parts),
    {"ka": 1, "vmax": 1, "km": 2},
    x="hours",
    y="mg/L",
    by="subject",
    shared="km",
    fixed={"dose": doses},
)
print(subjects.summary())
subjects.plot()[0].figure.savefig("ode_subjects.png")
