"""Inputs that the regression tests share. All but `table` are made up or simulated."""

import numpy as np
import pandas as pd

from tests.reference import DATA

i = np.arange(12.0)
e = np.array([3, -1, 4, -1, -5, 9, -2, 6, -5, 3, -5, -8]) / 100
yl = 2 + 0.5 * i + e


def simulate(n=60, q=3, seed=0):
    """X, y with slopes 1..q and an intercept of 4, and weights."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, q)) + 0.5 * rng.normal(size=(n, 1))
    return X, 4 + X @ np.arange(1, q + 1) + rng.normal(size=n), rng.uniform(0.3, 3, n)


def frame(n=80, seed=0):
    rng = np.random.default_rng(seed)
    x, z, g = rng.uniform(1, 5, n), rng.normal(size=n), rng.choice(list("abc"), n)
    y = 1 + 2 * x + z + (g == "b") + rng.normal(size=n)
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "w": rng.uniform(0.5, 2, n)})


def table(name):
    return pd.read_csv(DATA / "tables" / f"{name}.csv").rename(
        columns=lambda c: c.replace(".", "_")
    )


def close(ours, theirs, rtol=1e-8, atol=0.0):
    ours = list(ours.values()) if isinstance(ours, dict) else ours
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=rtol, atol=atol)
