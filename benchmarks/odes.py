"""Differential equations, against `curve_fit` around `odeint`. Both tools get the same function.

python -m benchmarks.odes [part of a name ...]
"""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.optimize
from scipy.integrate import odeint

import jaxlsq as lsq
from benchmarks.datasets import DATA
from benchmarks.timing import once, race, show

STAT5 = DATA / "field" / "stat5_boehm.csv"
FEW = 12
"""The curves of a batch that SciPy is timed on."""
STEP = 1e-5
"""Of SciPy's differences. At its default they drown in the integrator's error."""


def kinetics(t, p, solve):
    def rates(y, t, ka, vmax, km):
        return -ka * y[0], ka * y[0] - vmax * y[1] / (km + y[1])

    return solve(rates, [p[0], 0], t, tuple(p[1:]))[:, 1]


def epidemic(t, p, solve):
    def rates(y, t, contact, onset, recovery):
        susceptible, exposed, infectious = y
        new = contact * susceptible * infectious / 1e5
        return -new, new - onset * exposed, onset * exposed - recovery * infectious

    return solve(rates, [1e5, 0, 50], t, tuple(p))[:, 2]


def predation(t, p, solve):
    def rates(y, t, birth, kill, gain, death):
        return birth * y[0] - kill * y[0] * y[1], gain * y[0] * y[1] - death * y[1]

    return solve(rates, [10, 5], t, tuple(p)).ravel()


def enzyme(t, p, solve):
    def rates(y, t, on, off, turnover):
        free, substrate, bound, _ = y
        binding = on * free * substrate - off * bound
        return turnover * bound - binding, -binding, binding - turnover * bound, turnover * bound

    return solve(rates, [1, 5, 0, 0], t, tuple(p))[:, 2:].ravel()


def robertson(t, p, solve):
    def rates(y, t, k1, k2, k3):
        a, b, c = y
        return k3 * b * c - k1 * a, k1 * a - k3 * b * c - k2 * b * b, k2 * b * b

    return (solve(rates, [1, 0, 0], t, tuple(10**k for k in p)) * [1, 3e4, 1]).ravel()


def oregonator(t, p, solve):
    def rates(y, t, s, q, w):
        a, b, c = y
        return s * (b + a * (1 - 1e-6 * q * a - b)), (c - (1 + a) * b) / s, w * (a - c)

    return np.log(solve(rates, [1, 2, 3], t, tuple(p))[:, 1:]).ravel()


def stat5(t, p, solve):
    def rates(y, t, decay, out_mixed, out_pure, in_mixed, in_pure, strength):
        a, b, ab, aa, bb, inner_aa, inner_ab, inner_bb = y
        e, q = 1.25e-7 * strength * np.exp(-decay * t), 0.45 / 1.4
        return (
            q * (2 * out_pure * inner_aa + out_mixed * inner_ab) - e * a * (2 * a + b),
            q * (2 * out_pure * inner_bb + out_mixed * inner_ab) - e * b * (2 * b + a),
            e * a * b - in_mixed * ab,
            e * a * a - in_pure * aa,
            e * b * b - in_pure * bb,
            in_pure * aa / q - out_pure * inner_aa,
            in_mixed * ab / q - out_mixed * inner_ab,
            in_pure * bb / q - out_pure * inner_bb,
        )

    a, b, ab, aa, bb = solve(rates, [143.8668, 63.7332, *[0] * 6], t, tuple(10**k for k in p)).T[:5]
    share = 0.107
    first, second = ab + 2 * share * aa, ab + 2 * (1 - share) * bb
    all_first, all_second = first + share * a, second + (1 - share) * b
    ratios = first / all_first, second / all_second, all_first / (all_first + all_second)
    return 100 * np.concatenate(ratios)


@dataclass
class Case:
    """A batch has each parameter within a tenth of the `truth`, and starts from that."""

    equations: Callable
    t: np.ndarray
    truth: list
    noise: float | np.ndarray
    fits: int = 20_000
    start: list | None = None
    bounds: tuple = (-np.inf, np.inf)
    measured: np.ndarray | None = None

    def model(self, **tolerances):
        equations, solve = self.equations, partial(odeint, mxstep=50_000, **tolerances)
        return lambda t, p: equations(t, p, solve)

    def curves(self):
        if self.measured is not None:
            return self.measured[None]
        rng, model = np.random.default_rng(0), self.model()
        each = self.truth * rng.uniform(0.9, 1.1, (100, len(self.truth)))
        clean = np.array([model(self.t, p) for p in (each if self.fits > 1 else [self.truth])])
        return rng.normal(np.resize(clean, (self.fits, clean.shape[1])), self.noise)

    def ours(self, model, ys):
        start = {"p": np.array(self.start or self.truth, float)}
        options = {"sigma": self.noise, "bounds": {"p": self.bounds}}
        if self.fits == 1:
            return lsq.fit(model, self.t, ys[0], start, **options)
        return lsq.fit_many(model, self.t, ys, start, progress=False, **options)

    def theirs(self, model, y, start=None, **options):
        options |= {"epsfcn": STEP**2} if np.isinf(self.bounds[0]) else {"diff_step": STEP}
        start = self.start or self.truth if start is None else start
        sigma = np.broadcast_to(self.noise, y.shape)
        return scipy.optimize.curve_fit(
            lambda t, *p: model(t, p), self.t, y, start, sigma, bounds=self.bounds, **options
        )[0]


def cases():
    hours = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    found = {
        "kinetics, 2 states": Case(kinetics, hours, [10, 1.5, 2, 4], 0.05),
        "predation, 2 states": Case(predation, np.linspace(0, 15, 20), [1.1, 0.4, 0.1, 0.4], 0.2),
        "epidemic, 3 states": Case(epidemic, np.linspace(0, 90, 31), [0.6, 0.25, 0.15], 200),
        "enzyme, 4 states": Case(enzyme, np.r_[0, np.geomspace(0.05, 12, 15)], [1, 0.6, 0.8], 0.01),
        "Robertson, 3 states": Case(
            robertson, np.r_[0, np.logspace(-3, 4, 20)], [-1.4, 7.48, 4], 0.005, 1, [-1.7, 7, 4.3]
        ),
        "Oregonator, 3 states": Case(
            oregonator, np.linspace(0, 250, 26), [77.27, 8.375, 0.161], 0.02, 1, [70, 9, 0.15]
        ),
    }
    if STAT5.exists():
        t, *columns = np.loadtxt(STAT5, delimiter=",", skiprows=1).T
        noise, start = np.repeat([3.8526, 6.5915, 3.1527], len(t)), [-1.5, -4, -2, -2, 4, 4]
        found["STAT5, 8 states"] = Case(
            stat5, t, start, noise, 1, start, (-5, 5), np.ravel(columns)
        )
    return found


def first_call(name):
    case = cases()[name]
    ys, _ = case.curves(), (lsq.fit, lsq.fit_many, lsq.solve_ode)
    print(once(lambda: case.ours(case.model(), ys))[0])


def run(*words):
    rows = []
    for name, case in cases().items():
        if words and not any(word in name for word in words):
            continue
        ys, model, fine = case.curves(), case.model(), case.model(rtol=1e-12, atol=1e-14)
        ours = partial(case.ours, model, ys)

        def theirs(case=case, model=model, ys=ys):
            return np.array([case.theirs(model, y) for y in ys[:FEW]])

        (seconds, loop), fit, peer = race(ours, theirs, rounds=3), ours(), theirs()
        found, errors = (np.atleast_2d(each)[:FEW] for each in (fit.solution, fit.errors))
        pairs = zip(ys, found, strict=False)
        exact = np.array([case.theirs(fine, *pair, xtol=1e-12, ftol=1e-12) for pair in pairs])
        code = f"from benchmarks.odes import first_call; first_call({name!r})"
        rows.append({
            "model": name,
            "fits": len(ys),
            "fits/s": len(ys) / seconds,
            "× SciPy": loop / len(peer) / seconds * len(ys),
            "off by": f"{np.nanmax(abs(found - exact) / errors):.0e}",
            "SciPy off by": f"{np.nanmax(abs(peer - exact) / errors):.0e}",
            "first call, s": float(subprocess.check_output([sys.executable, "-c", code])),
        })  # fmt: skip
    return rows


if __name__ == "__main__":
    print(show(run(*sys.argv[1:])))
