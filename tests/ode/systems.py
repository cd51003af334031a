"""Equations for the tests, and SciPy's solutions of them at tight tolerances."""

import numpy as np
from scipy.integrate import solve_ivp

HOURS = np.array([0.25, 0.5, 1, 2, 4, 6, 8, 12, 16, 24])


def saturable(t, y, ka, vmax, km):
    return -ka * y[0], ka * y[0] - vmax * y[1] / (km + y[1])


def absorbed(t, y, ka, ke):
    return -ka * y[0], ka * y[0] - ke * y[1]


def bateman(t, ka, ke, xp=np):
    """The second state of `absorbed`, after a unit dose at zero."""
    since = xp.maximum(t, 0)
    return ka / (ka - ke) * (xp.exp(-ke * since) - xp.exp(-ka * since))


def infused(t, start, duration, k, xp=np):
    """What is left of a unit dose that is given evenly, and is lost at the rate k."""
    begun, ended = xp.maximum(t - start, 0), xp.maximum(t - start - duration, 0)
    return (xp.exp(-k * ended) - xp.exp(-k * begun)) / (k * duration)


def robertson(t, y, k1, k2, k3):
    a, b, c = y
    return -k1 * a + k3 * b * c, k1 * a - k3 * b * c - k2 * b * b, k2 * b * b


def van_der_pol(t, y, mu):
    return y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]


def predation(t, y, a, b, c, d):
    return a * y[0] - b * y[0] * y[1], c * y[0] * y[1] - d * y[1]


def by_scipy(rates, y0, t, args=(), **options):
    options = {"method": "LSODA", "rtol": 1e-12, "atol": 1e-15} | options
    return solve_ivp(rates, (0, t[-1]), y0, t_eval=t, args=args, **options).y.T


def differences(function, params, step=1e-5):
    """Central, with the parameters along the last axis."""
    moves = np.diag(step * np.where(params == 0, 1, params))
    columns = [(function(params + m) - function(params - m)) / (2 * m.sum()) for m in moves]
    return np.stack(columns, axis=-1)


def assert_near(found, expected, share):
    """Each column, as a share of its largest entry."""
    scale = np.abs(expected).max(axis=0)
    np.testing.assert_array_less(np.abs(found - expected).max(axis=0), share * scale + 1e-300)
