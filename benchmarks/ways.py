"""Every way into a batch, beside the plain call; and models from the field, beside SciPy."""

import sys
import warnings
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
import xarray

import jaxlsq as lsq
import jaxlsq.xarray
from benchmarks.timing import race, show
from benchmarks.workloads import FIELD, KINETICS, uptake

X = np.linspace(-5, 5, 41)
START = {"height": 100.0, "center": 0.0, "gamma": 1.0, "offset": 10.0}


def lorentzian(x, height, center, gamma, offset):
    return height / (1 + ((x - center) / gamma) ** 2) + offset


def ways(count):
    """For each: the most that it may take, in plain calls, and the call."""
    rng = np.random.default_rng(0)
    clean = lorentzian(
        X, *rng.uniform([60, -1, 0.6, 5], [140, 1, 1.4, 15], (count, 4)).T[..., None]
    )
    y, counts = clean + rng.normal(0, 2, clean.shape), rng.poisson(clean).astype(np.uint16)
    table = pd.DataFrame({"g": np.arange(count).repeat(41), "x": np.tile(X, count), "y": y.ravel()})
    ragged, xs = table[rng.uniform(size=len(table)) > 0.2], np.tile(X, (count, 1))
    labelled, sigma = xarray.DataArray(y, {"x": X}, ("curve", "x")), rng.uniform(1, 3, y.shape)
    ready = lsq.models.lorentzian + lsq.models.constant

    def many(x=X, y=y, p0=START, model=lorentzian, **options):
        return lsq.fit_many(model, x, y, p0, progress=False, **options)

    def groups(table):
        return lsq.fit_groups(lorentzian, table, START, x="x", y="y", by="g", progress=False)

    def compiled(function):
        function = jax.jit(function)

        def call():
            with jax.enable_x64(True):
                return jax.block_until_ready(function(y))

        return call

    def guess(x, y):
        return START | {"height": y.max() - y.min(), "offset": y.min()}

    return {
        "plain": (1, lambda: many().stderr),
        "fit_groups, a fifth of the rows missing": (8, lambda: groups(ragged).stderr),
        "fit_groups, regular": (6, lambda: groups(table).stderr),
        'loss="huber"': (4, lambda: many(loss="huber").stderr),
        "jit(vmap(fit))": (
            4,
            compiled(jax.vmap(lambda y: lsq.fit(lorentzian, X, y, START).stderr)),
        ),
        "jit(fit_many)": (3, compiled(lambda y: many(y=y).stderr)),
        "grad": (4, compiled(jax.grad(lambda y: jnp.sum(many(y=y).params["gamma"])))),
        "a ready model with no p0": (5, lambda: many(p0=None, model=ready).stderr),
        "starts=8": (20, lambda: many(starts=8).stderr),
        "HC3": (3, lambda: many(cov="HC3").stderr),
        "xarray": (3, lambda: jaxlsq.xarray.fit(lorentzian, labelled, "x", START)),
        "residuals": (3, lambda: many().residuals),
        "to_frame()": (4, lambda: many().to_frame()),
        "band": (4, lambda: many().band(X)),
        "bounds": (2, lambda: many(bounds={"gamma": (0, 5), "height": (0, None)}).stderr),
        "sigma": (2, lambda: many(sigma=sigma).stderr),
        "own x": (2, lambda: many(lsq.per_fit(xs)).stderr),
        "Poisson on uint16": (2, lambda: many(y=counts, loss="poisson").stderr),
        "a p0 function": (2, lambda: many(p0=guess).stderr),
    }


def run(*words, count=50_000):
    (_, (_, plain)), *others = ways(count).items()
    rows = []
    for name, (limit, call) in others:
        if not words or any(word in name for word in words):
            seconds, base = race(call, plain, rounds=7)
            rows.append(
                {"way in": name, "ms": 1e3 * seconds, "× plain": seconds / base, "aim": limit}
            )
    return rows


def scipy_loop(load, ys):
    """The cost that SciPy reaches on each curve, from the same good start."""
    model, is_counts = load.build(np), load.options.get("loss") == "poisson"

    def residuals(params, y):
        mean = model(load.x, *params)
        if not is_counts:
            return mean - y
        return np.sign(mean - y) * np.sqrt(2 * abs(scipy.special.kl_div(y, mean)))

    how = {"bounds": (1e-3, np.inf)} if is_counts else {"method": "lm"}
    with warnings.catch_warnings(action="ignore"):
        fits = [scipy.optimize.least_squares(residuals, load.start, args=(y,), **how) for y in ys]
    return 2 * np.array([fit.cost for fit in fits])


def field(*words, few=40):
    peaks = sum(lsq.models.lorentzian.prefixed(f"p{i}_") for i in range(6)) + lsq.models.line
    loads = {name: (FIELD[name], None) for name in ("lifetime", "uptake", "spectra")}
    shorter = replace(FIELD["uptake"], build=partial(uptake, times=90), x=np.linspace(0, 5, 90))
    loads |= {"uptake, 90 points": (shorter, None)}
    loads |= {"spectra, guessed": (FIELD["spectra"], peaks), "kinetics": (KINETICS, None)}
    rows = []
    for name, (load, ready) in loads.items():
        if words and not any(word in name for word in words):
            continue
        ys = load.simulate(2000)[1]

        def ours(load=load, ready=ready, ys=ys):
            model, start = (ready, None) if ready else (load.model, load.start)
            return lsq.fit_many(model, load.x, ys, start, progress=False, **load.options)

        def theirs(load=load, ys=ys):
            return scipy_loop(load, ys[:few])

        (seconds, loop), fit = race(ours, theirs, rounds=3), ours()
        rows.append({
            "workload": name,
            "fits/s": len(ys) / seconds,
            "× SciPy": loop / few / seconds * len(ys),
            "converged": f"{fit.converged.mean():.2%}",
            "cost as good": f"{np.mean(fit.cost[:few] <= theirs() * (1 + 1e-3)):.0%}",
            "back end": fit.backend,
        })  # fmt: skip
    return rows


if __name__ == "__main__":
    print(show({"run": run, "field": field}[sys.argv[1]](*sys.argv[2:])))
