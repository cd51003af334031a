"""What priors, likelihoods and errors in x cost, and what priors do to a diffusion map."""

import sys

import numpy as np
import odrpack

import jaxlsq as lsq
from benchmarks.timing import race, show
from benchmarks.workloads import WORKLOADS
from jaxlsq import likelihoods

DECAY = WORKLOADS["decay"]
decay = DECAY.build(np)


def run(count=50_000):
    rng, truth = np.random.default_rng(0), DECAY.simulate(count)[0]
    mean = decay(DECAY.x, *truth.T[..., None])
    noise, other = rng.normal(0, 2, (2, *mean.shape))
    cases = {
        "priors": (1.5, mean + noise, {"priors": {"k": (1.2, 0.5)}}),
        "a prior for each fit": (1.5, mean + noise, {"priors": {"k": (truth[:, 1], 0.1)}}),
        "rician": (3, np.hypot(mean + noise, other), {"loss": likelihoods.rician(2)}),
        "poisson_gaussian": (
            3,
            rng.poisson(mean) + noise,
            {"loss": likelihoods.poisson_gaussian(2)},
        ),
        "binomial": (3, rng.binomial(400, mean / 400) * 1.0, {"loss": likelihoods.binomial(400)}),
        "gaussian": (
            3,
            mean + noise * (0.5 + mean / 100),
            {"loss": likelihoods.gaussian(lambda m: 1 + m / 50)},
        ),
        "a function": (3, mean + noise, {"loss": lambda m, y: 4 * np.log1p((m - y) ** 2 / 28)}),
        'noise="proportional"': (4, mean * (1 + noise / 20), {"noise": "proportional"}),
        'noise="combined"': (4, mean + noise * np.hypot(0.5, mean / 40), {"noise": "combined"}),
        'noise="power"': (4, mean + noise * mean**0.7 / 10, {"noise": "power"}),
        'noise="scatter"': (4, mean + noise, {"noise": "scatter", "sigma": 1 + DECAY.x / 5}),
        "censored": (4, mean + noise, {"censored": (np.quantile(mean + noise, 0.2), None)}),
    }
    rows = []
    for name, (aim, y, options) in cases.items():

        def fit(y=y, **options):
            return lsq.fit_many(decay, DECAY.x, y, DECAY.start, progress=False, **options)

        seconds, plain = race(lambda: fit(**options).stderr, lambda: fit().stderr, rounds=7)  # noqa: B023
        converged = f"{fit(**options).converged.mean():.2%}"
        rows.append({"with": name, "× plain": seconds / plain, "aim": aim, "converged": converged})
    return rows


def errors_in_x():
    rng, rows = np.random.default_rng(0), []
    for fits, points in (20_000, 32), (1, 10_000), (1, 100_000), (1, 1_000_000):
        true_x = np.linspace(0, 5, points)
        x = true_x + rng.normal(0, 0.02, (fits, points))
        y = decay(true_x, 100, 1.2, 5) + rng.normal(0, 2, x.shape)
        options = {"p0": DECAY.start, "sigma": 2, "sigma_x": 0.02}

        def ours(x=x, y=y, options=options):
            if len(y) == 1:
                return lsq.fit(decay, x[0], y[0], **options)
            return lsq.fit_many(decay, lsq.per_fit(x), y, progress=False, **options)

        def theirs(x=x, y=y):
            weights = {"weight_x": 0.02**-2, "weight_y": 2.0**-2}
            return [
                odrpack.odr_fit(lambda x, p: decay(x, *p), *curve, DECAY.start, **weights).beta
                for curve in zip(x[:200], y[:200], strict=True)
            ]

        (seconds, peer), fit, found = race(ours, theirs, rounds=2), ours(), theirs()
        values, errors = (np.atleast_2d(a)[:200] for a in (fit.values, fit.errors))
        rows.append({
            "fits": fits,
            "points": points,
            "ms": 1e3 * seconds,
            "× odrpack": peer / len(found) * fits / seconds,
            "apart": np.max(abs(values - found) / errors),
        })  # fmt: skip
    return rows


def diffusion(count=20_000):
    def signal(b, s0, f, slow, fast):
        return s0 * (f * np.exp(-b * fast) + (1 - f) * np.exp(-b * slow))

    rng, b = np.random.default_rng(0), np.array([0, 10, 20, 40, 80, 120, 200, 400, 600, 800, 1000])
    population = {"f": (0.12, 0.04), "slow": (1e-3, 2e-4), "fast": (0.025, 0.007)}
    truth = {name: abs(rng.normal(*pair, count)) for name, pair in population.items()}
    y = signal(b, 1, *(value[:, None] for value in truth.values()))
    y += rng.normal(0, 1 / 30, y.shape)
    start = {"s0": 1, "f": 0.1, "slow": 1e-3, "fast": 0.02}
    bounds, rows = {"f": (0, 0.5), "slow": (0, 3e-3), "fast": (3e-3, 0.1)}, []
    for name, priors in ("no priors", None), ("priors", population):
        fit = lsq.fit_many(signal, b, y, start, bounds=bounds, priors=priors, progress=False)
        on_bound = np.any([*fit.at_bound.values()], axis=0).mean()
        errors = {
            f"error of {k}": np.sqrt(np.nanmean((fit.params[k] - v) ** 2)) for k, v in truth.items()
        }
        rows.append(
            {
                "fit": name,
                "converged": f"{fit.converged.mean():.1%}",
                "on a bound": f"{on_bound:.1%}",
            }
            | errors
        )
    return rows


if __name__ == "__main__":
    print(show(globals()[sys.argv[1]]()))
