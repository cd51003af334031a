"""A simulated dosing study with four samples a subject, and the dose that it suggests."""

import numpy as np
import pandas as pd

import jaxlsq as lsq


def rates(t, y, ka, ke):
    gut, body = y
    return -ka * gut, ka * gut - ke * body


def concentration(t, log_ka, log_cl, log_v, dose):
    """Three doses, 12 hours apart."""
    doses = {"time": [0, 12, 24], "amount": [dose, dose, dose]}
    body = lsq.solve_ode(rates, [0, 0], t, (np.exp(log_ka), np.exp(log_cl - log_v)), doses=doses)
    return body[:, 1] / np.exp(log_v)


rng, doses, parts = np.random.default_rng(0), np.resize([80.0, 100, 120], 36), []
for subject, dose in enumerate(doses):
    hours = rng.uniform([0.3, 3, 13, 26], [3, 12, 24, 40])
    clean = concentration(hours, 0, rng.normal(1, 0.3), rng.normal(3.4, 0.2), dose)
    seen = clean * rng.normal(1, 0.08, 4)
    parts.append(pd.DataFrame({"subject": subject, "hours": hours, "mg/L": seen}))

study = lsq.fit_groups(
    concentration,
    pd.concat(parts),
    {"log_ka": 0.5, "log_cl": 0.5, "log_v": 3},
    x="hours",
    y="mg/L",
    by="subject",
    shared="log_ka",
    random=["log_cl", "log_v"],
    noise="proportional",
    fixed={"dose": doses},
)
print(study.shared)

low, _ = study.shared.band([36.0], 0.8, "curve", given={"dose": 100})
print(f"{100 / low[0]:.0f} mg keeps nine in ten new subjects above 1 mg/L at 36 hours.")
study.plot().figure.savefig("dosing_study.png")
