"""A seeded survey of verdicts: is a converged fit at a minimum, and do its intervals cover?

Each ready model and each workload is fitted from ordinary starts, at high and at low signal, with
and without bounds. SciPy's `least_squares` is the judge of the minima. It knows nothing of how they
were found: it goes on from a point 0.3 standard errors away, and also fits from the same start.

`grids.py` and `calibration.py` go on to judge profiles, contours, tests and derivatives.
"""

import sys
import warnings
from collections import Counter
from itertools import product

import jax
import numpy as np
import scipy.optimize
from scipy.special import xlogy

import jaxlsq as lsq
from benchmarks import guesses
from benchmarks.timing import show
from benchmarks.workloads import FIELD, WORKLOADS

CURVES, JUDGED = 200, 25
"""For each of the four conditions: all count for coverage, and so many are shown to SciPy."""
BETTER = 0.1
"""In variances. A point is better if it gains this much, as a move of 0.3 errors would."""
NEARBY = 3
"""In standard errors."""
LOW_SIGNAL = 6
"""The noise is so many times larger, or the counts so many times fewer squared."""


class Sample:
    """Simulated curves. `x` has a row for each if `per_fit_x`, and `scale` is a value's range."""

    def __init__(self, model, x, clean, noise, truth, scale, loss="squared", per_fit_x=False):
        vars(self).update(locals())

    def x_of(self, i):
        return jax.tree.map(lambda x: x[i], self.x) if self.per_fit_x else self.x


def of_workload(load, curves, seed):
    truth = load.simulate(curves, seed)[0]
    clean = np.array([load.build(np)(load.x, *params) for params in truth])
    scale = np.broadcast_to(np.ptp(load.ranges, axis=1), truth.shape)
    loss = load.options.get("loss", "squared")
    return Sample(load.model, load.x, clean, load.noise, truth, scale, loss)


def of_ready_model(case, curves, seed):
    draw = guesses.Draw(curves, case.points, seed).shift(min(case.shift, 1))
    truths, cleans = zip(*(term(draw) for term in case.terms), strict=True)
    truth, noise = np.hstack([v for values in truths for v in values]), abs(draw.size) * case.noise
    clean = sum(cleans) + 0 * draw.u
    # An ordinary start is off by what changes the curve by a third of its size, or by half itself.
    start = dict(zip(case.model.param_names, truth.T, strict=True))
    exact = lsq.fit_many(
        case.model, draw.x, clean, start, per_fit_x=True, sigma=abs(draw.size), absolute_sigma=True
    )
    with np.errstate(all="ignore"):
        alone = 1 / np.sqrt(np.einsum("bii->bi", np.linalg.pinv(np.nan_to_num(exact.corr))))
    scale = np.fmin(
        np.where(truth, abs(truth) / 2, np.inf), alone * exact.errors * np.sqrt(case.points) / 3
    )
    return Sample(case.model, draw.x, clean, noise / 3, truth, scale, per_fit_x=True)


def residual_function(sample):
    """Of `(params, x, y)`, with its Jacobian. For counts these are the deviance residuals."""

    def values(params, x):
        return sample.model(x, *params)

    model, slopes = jax.jit(values), jax.jit(jax.jacfwd(values))

    def residuals(params, x, y):
        mean = np.asarray(model(params, x))
        if sample.loss != "poisson":
            return mean - y
        deviance = 2 * (mean - y + xlogy(y, y) - xlogy(y, mean))
        return np.sign(mean - y) * np.sqrt(np.where(mean > 0, abs(deviance), np.nan))

    def jacobian(params, x, y):
        columns = np.asarray(slopes(params, x))
        if sample.loss == "poisson":
            mean = np.asarray(model(params, x))
            columns = columns * ((1 - y / mean) / residuals(params, x, y))[:, None]
        return np.nan_to_num(columns, posinf=0, neginf=0)

    return residuals, jacobian


def scipy_fit(functions, start, limits, scale, x, y):
    """Its cost and parameters. It works in units of `scale`, and of y, to be at its best."""
    residuals, jacobian = functions
    size = np.linalg.norm(np.nan_to_num(residuals(start, x, y))) + 1e-300
    # Its first step is no longer than its start.
    origin = start - scale
    try:
        found = scipy.optimize.least_squares(
            lambda u: residuals(origin + u * scale, x, y) / size,
            np.clip(1, *(limits - origin) / scale),
            lambda u: jacobian(origin + u * scale, x, y) * scale / size,
            (limits - origin) / scale,
            x_scale="jac",
            max_nfev=200,
        )
    except (ValueError, np.linalg.LinAlgError):
        return np.inf, start
    return 2 * found.cost * size**2, origin + found.x * scale


def condition(sample, functions, is_low, is_bounded, rng, judged):
    truth, scale, noise = sample.truth, sample.scale, sample.noise * (LOW_SIGNAL if is_low else 1)
    y = sample.clean + noise * rng.normal(size=sample.clean.shape)
    if sample.loss == "poisson":
        # Every parameter of these but the lifetimes scales with the light.
        light = np.array([1, 0, 1, 0, 1]) * (LOW_SIGNAL**-2 - 1) * is_low + 1
        truth, scale, y = truth * light, scale * light, 1.0 * rng.poisson(sample.clean * light[0])
    # The truth is inside the bounds, and often near enough to one for the fit to end on it.
    limits = truth + scale * rng.uniform(0.02, 1, (2, *truth.shape)) * [[[-1]], [[1]]]
    start = truth + scale * rng.uniform(-0.8, 0.8, truth.shape)
    names = lsq.fit_many(
        sample.model, sample.x, y, list(start.T), per_fit_x=sample.per_fit_x, mask=0 * y[:, 0]
    ).names
    if not is_bounded:
        natural = getattr(sample.model, "natural_bounds", {})
        pairs = [natural.get(name, (None, None)) for name in names]
        ends = np.nan_to_num(np.array(pairs, float) * [-1, 1], nan=np.inf, posinf=np.inf) * [-1, 1]
        limits = np.broadcast_to(ends.T[:, None], limits.shape)
    start = np.clip(np.where(truth > 0, np.maximum(start, truth / 3), start), *limits)
    bounds = {name: limits[..., j] for j, name in enumerate(names)} if is_bounded else {}
    fits, from_truth = (
        lsq.fit_many(
            sample.model, sample.x, y, list(p0.T), per_fit_x=sample.per_fit_x, loss=sample.loss,
            bounds={name: tuple(pair) for name, pair in bounds.items()}, progress=False,
        )
        for p0 in (start, truth)
    )  # fmt: skip
    variances = np.ones(len(y)) if sample.loss == "poisson" else fits.cost / fits.dof
    is_stuck = fits.converged & (fits.cost > from_truth.cost + BETTER * variances)
    low, high = np.transpose(list(fits.conf_int().values()), (1, 2, 0))
    has_interval, covers = ~np.isnan(low), (low <= truth) & (truth <= high)
    tally = Counter(
        fits=len(y),
        converged=fits.converged.sum(),
        intervals=has_interval.sum(),
        covering=covers.sum(),
        stuck=is_stuck.sum(),
        other_intervals=has_interval[~is_stuck].sum(),
        other_covering=covers[~is_stuck].sum(),
    )
    for i in range(judged):
        others = limits[:, i], scale[i], sample.x_of(i), y[i]
        variance = variances[i]
        theirs, ours = scipy_fit(functions, start[i], *others)[0], fits.cost[i]
        tally["judged"] += 1
        tally["theirs better"] += not theirs >= ours - BETTER * variance
        tally["ours better"] += ours < theirs - BETTER * variance
        if fits.converged[i]:
            error = np.fmin(fits.errors[i], np.maximum(scale[i], abs(fits.values[i])) / 10)
            beside = np.clip(fits.values[i] + 0.3 * error * rng.normal(size=len(names)), *others[0])
            cost, found = scipy_fit(functions, beside, *others)
            is_near = (abs(found - fits.values[i]) <= NEARBY * error).all()
            tally["no minimum"] += bool(is_near and cost < ours - BETTER * variance)
    return tally


def measure(name, curves=CURVES, judged=JUDGED, seed=0):
    loads = WORKLOADS | FIELD
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        if name in loads:
            sample = of_workload(loads[name], curves, seed)
        else:
            sample = of_ready_model(guesses.CASES[name], curves, seed)
        functions, rng, total = residual_function(sample), np.random.default_rng(seed), Counter()
        for is_low, is_bounded in product((False, True), repeat=2):
            tally = condition(sample, functions, is_low, is_bounded, rng, judged)
            total.update(tally)
            total.update({(key, is_low): count for key, count in tally.items()})
    return {
        "model": name,
        "converged": f"{total['converged'] / total['fits']:.1%}",
        "judged": total["judged"],
        "a nearby point is better": int(total["no minimum"]),
        "SciPy's optimum is better": int(total["theirs better"]),
        "ours is better": int(total["ours better"]),
        **{
            f"coverage, {signal} signal": f"{total['covering', low] / total['intervals', low]:.1%}"
            for low, signal in enumerate(("high", "low"))
        },
        "in a worse minimum": f"{total['stuck'] / total['fits']:.1%}",
        "coverage of the rest": f"{total['other_covering'] / total['other_intervals']:.1%}",
    }


def run(names=()):
    return [measure(name) for name in names or [*WORKLOADS, *FIELD, *guesses.CASES]]


if __name__ == "__main__":
    print(show(run(sys.argv[1:])))
