"""What each feature costs, as the ratio of two times taken in turn."""

import dataclasses
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.optimize
import scipy.signal

import jaxlsq as lsq
from benchmarks.batches import fitter
from benchmarks.peers import optimistix_batch
from benchmarks.timing import race, show
from benchmarks.workloads import FIELD, WORKLOADS

DECAY, SPOT = WORKLOADS["decay"], WORKLOADS["spot"]
START = dict(zip("akc", DECAY.start, strict=True))


def row(task, against, ours, theirs, rounds=5, repeats=1):
    def repeated(function):
        return lambda: [function() for _ in range(repeats)]

    seconds, other = race(repeated(ours), repeated(theirs), rounds=rounds)
    return {
        "task": task,
        "ms": 1e3 * seconds / repeats,
        "against": against,
        "its ms": 1e3 * other / repeats,
        "ratio": seconds / other,
    }


def small_fit():
    y, model = DECAY.simulate(1)[1][0], DECAY.build(np)
    theirs, params = lmfit.Model(model), lmfit.create_params(**START)

    def ours():
        return lsq.fit(model, DECAY.x, y, START).stderr

    def bare():
        return lmfit.minimize(lambda p: model(DECAY.x, **p.valuesdict()) - y, params)

    yield row(
        "one decay fit, repeated",
        "lmfit.Model.fit",
        ours,
        lambda: theirs.fit(y, x=DECAY.x, **START),
        9,
        30,
    )
    yield row("one decay fit, repeated", "lmfit.minimize", ours, bare, 9, 30)
    plain = partial(scipy.optimize.curve_fit, model, DECAY.x, y, DECAY.start)
    yield row("one decay fit, repeated", "curve_fit", ours, plain, 9, 30)


def importing():
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    yield row(
        "from jaxlsq import fit",
        "import jax",
        python("from jaxlsq import fit"),
        python("import jax"),
    )


def zero_dose():
    def hill(x, top, k, n):
        return top / (1 + (x / k) ** n)

    rng, doses = np.random.default_rng(0), np.geomspace(0.01, 100, 12)
    truth = rng.uniform([90, 0.5, 0.6], [110, 2, 1.2], (100_000, 3)).T[..., None]
    noise = rng.normal(0, 2, (100_000, 12))
    fits = (
        fitter(hill, x, hill(x, *truth) + noise, (100, 1, 0.9))
        for x in (np.r_[0, doses[1:]], doses)
    )
    yield row("100,000 Hill fits with a zero dose", "without", *fits)


def poisson():
    truth = SPOT.simulate()[0]
    counts = np.random.default_rng(0).poisson(SPOT.build(np)(SPOT.x, *truth.T[..., None])) * 1.0
    fits = (
        fitter(SPOT.model, SPOT.x, counts, SPOT.start, loss=loss) for loss in ("poisson", "squared")
    )
    yield row("200,000 Poisson spot fits", "squared loss", *fits)


def correlation():
    truth, rng = DECAY.simulate(100_000)[0], np.random.default_rng(0)
    noise = scipy.signal.lfilter([1], [1, -0.5], rng.normal(0, 3**0.5, (100_000, 64)))[:, 32:]
    ys = DECAY.build(np)(DECAY.x, *truth.T[..., None]) + noise
    gapped = np.where(rng.random(ys.shape) < 0.05, np.nan, ys)
    for kind, y, words in ("ar1", ys, ""), ("exponential", ys, ""), ("ar1", gapped, ", 5% missing"):
        fits = (fitter(DECAY.model, DECAY.x, y, START, correlation=each) for each in (kind, None))
        yield row(f"100,000 decays with correlation='{kind}'{words}", "without", *fits)


def global_fit():
    model, rng = DECAY.build(np), np.random.default_rng(0)
    ys = model(DECAY.x, rng.uniform(50, 150, (10_000, 1)), 0.9, 5) + rng.normal(0, 2, (10_000, 32))
    params = lmfit.create_params(
        k=START["k"], **{f"{n}{i}": START[n] for i in range(100) for n in "ac"}
    )

    def residual(p):
        values = np.array([parameter.value for parameter in p.values()])
        return (
            model(DECAY.x, values[1::2, None], values[0], values[2::2, None]) - ys[:100]
        ).ravel()

    small, medium, large = (
        fitter(DECAY.model, DECAY.x, ys[:n], START, shared="k") for n in (100, 1000, 10_000)
    )
    np.testing.assert_allclose(small()[0].shared.sse, lmfit.minimize(residual, params).chisqr, 1e-7)
    yield row(
        "global fit of 100 curves",
        "lmfit, vectorised",
        small,
        lambda: lmfit.minimize(residual, params),
        9,
    )
    yield row("global fit of 10,000 curves", "1,000 curves", large, medium, 3)


def global_lifetimes():
    load, rng = FIELD["lifetime"], np.random.default_rng(0)
    for name, sizes, background in ("1,400", (30, 60), 0.7), ("500", (4, 30), 0.1):
        means = [
            load.build(np)(load.x, a, 0.5, a / 3, 2.5, background)
            for a in rng.uniform(*sizes, 2000)
        ]
        fits = partial(
            fitter, load.model, load.x, rng.poisson(means), load.start * 1.1, **load.options
        )
        task = f"global fit of 2,000 lifetime pixels of {name} photons"
        yield row(task, "their separate fits", fits(shared=["t1", "t2"]), fits(), 3)


def long_curve():
    load = dataclasses.replace(WORKLOADS["peaks"], x=np.linspace(0, 10, 1_000_000))
    y = load.simulate(1)[1][0]

    def ours():
        return lsq.fit(load.model, load.x, y, load.start).values

    def theirs():
        return scipy.optimize.curve_fit(load.build(np), load.x, y, load.start)[0]

    np.testing.assert_allclose(ours(), theirs(), rtol=1e-6)
    yield row("three peaks, 1,000,000 points", "curve_fit", ours, theirs, 2)


def transforms():
    ys = DECAY.simulate(10_000)[1]

    def rates(ys):
        return lsq.fit_many(DECAY.model, DECAY.x, ys, START).params["k"]

    def timed(function):
        compiled = jax.jit(function)
        return lambda: jax.block_until_ready(compiled(ys))

    with jax.enable_x64(True):
        gradient = timed(jax.grad(lambda ys: jnp.sum(rates(ys))))
        yield row(
            "gradient through 10,000 decay fits", "the fits, jitted", gradient, timed(rates), 15
        )
        mapped = timed(jax.vmap(lambda y: lsq.fit(DECAY.model, DECAY.x, y, START).values))
        theirs = optimistix_batch(DECAY.model, DECAY.x, DECAY.start)
        yield row("jit(vmap(fit)), 10,000 decays", "optimistix", mapped, lambda: theirs(ys), 3)


PARTS = (
    small_fit,
    importing,
    zero_dose,
    poisson,
    correlation,
    global_fit,
    global_lifetimes,
    long_curve,
    transforms,
)


def run(names=()):
    return [row for part in PARTS if not names or part.__name__ in names for row in part()]


if __name__ == "__main__":
    print(show(run(sys.argv[1:])))
