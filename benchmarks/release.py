"""This checkout beside the last release. Each runs in a process of its own, and they take turns."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.timing import once, show
from benchmarks.workloads import FIELD, KINETICS, WORKLOADS

RELEASE = "82662f2"
LONG_WAIT = 8
"""Seconds. A first call that takes longer is timed once."""
ROOT = Path(__file__).parents[1]


def batch(name, fits=None):
    load = (WORKLOADS | FIELD)[name]
    ys, model = load.simulate(fits)[1], load.build(np if name in WORKLOADS else jnp)
    return lambda: lsq.fit_many(model, load.x, ys, load.start, **load.options).errors


def real(name):
    data = getattr(datasets, name)()
    model = datasets.numpy_model(data.formula, data.p0)
    return lambda: lsq.fit_many(model, data.x, data.y, data.p0, bounds=data.bounds).errors


def nist():
    problems = [datasets.nist(key) for key in datasets.NIST]
    return lambda: [lsq.fit(p.model, p.x, p.y, p0).errors for p in problems for p0 in p.starts]


def single(name, *, summary=False):
    load = (WORKLOADS | FIELD)[name]
    y, model = load.simulate(1)[1][0], load.build(np if name in WORKLOADS else jnp)
    fit = partial(lsq.fit, model, load.x, y, load.start, **load.options)
    return (
        (lambda: str(fit().summary())) if summary else (lambda: [fit().errors for _ in range(20)])
    )


def with_intervals():
    load = WORKLOADS["decay"]
    y = load.simulate(1)[1][0]

    def run():
        fit = lsq.fit(load.build(np), load.x, y, load.start)
        return fit.conf_int(method="profile"), fit.band(np.linspace(0, 6, 200))

    return run


def guessed_peaks(count):
    rng, x = np.random.default_rng(0), np.linspace(0, 2 * count, 75 * count)
    model = sum(lsq.models.gaussian.prefixed(f"p{i}_") for i in range(count)) + lsq.models.line
    heights, shifts, widths = rng.uniform([5, -0.2, 0.15], [9, 0.2, 0.3], (count, 3)).T
    z = (x[:, None] - 2 * np.arange(count) - 1 - shifts) / widths
    y = np.exp(-0.5 * z**2) @ heights + 1 + 0.01 * x + rng.normal(0, 0.15, len(x))
    return lambda: lsq.fit(model, x, y).errors


def ode():
    y = KINETICS.simulate(1)[1][0]

    def run():
        fit = lsq.fit(KINETICS.model, KINETICS.x, y, KINETICS.start)
        return fit.plot(), fit.conf_int(method="profile")

    return run


def chain(poses):
    """Poses in a plane, from the moves between neighbours and a rough fix of every tenth."""
    rng = np.random.default_rng(0)
    angle = np.cumsum(rng.normal(0, 0.1, poses))
    truth = np.c_[np.cumsum(np.cos(angle)), np.cumsum(np.sin(angle)), angle]

    def measured(pose):
        (dx, dy, turn), facing = jnp.diff(pose, axis=0).T, pose[:-1, 2]
        cos, sin = jnp.cos(facing), jnp.sin(facing)
        return jnp.r_[cos * dx + sin * dy, cos * dy - sin * dx, turn, 0.1 * pose[::10].ravel()]

    seen = np.array(measured(truth), float)
    seen += rng.normal(0, 0.01, seen.shape)
    start = truth + rng.normal(0, 0.1, truth.shape)
    return lambda: lsq.least_squares(lambda pose: measured(pose) - seen, start).params


def global_fit(curves):
    load, rng = WORKLOADS["decay"], np.random.default_rng(0)
    ys = load.build(np)(load.x, rng.uniform(50, 150, (curves, 1)), 0.9, 5)
    ys += rng.normal(0, 2, ys.shape)
    return lambda: lsq.fit_many(load.model, load.x, ys, load.start, shared="k").errors


def joint():
    """A Gaussian and a Poisson experiment that share a rate."""
    rng, t, decay = np.random.default_rng(0), np.linspace(0, 5, 40), WORKLOADS["decay"].build(np)

    def rise(t, b, k):
        return b * (1 - np.exp(-k * t))

    experiments = {
        "rise": lsq.Experiment(rise, t, rng.normal(rise(t, 2, 0.9), 0.05)),
        "counts": lsq.Experiment(decay, t, rng.poisson(decay(t, 100, 0.9, 5)), loss="poisson"),
    }
    start = {"a": 80, "k": 0.5, "c": 3, "b": 1}
    return lambda: lsq.fit_joint(experiments, start).conf_int(method="profile")


def guessed_groups():
    """Dose-response curves of 8 to 40 points, each with doses of its own."""
    import pandas as pd

    rng = np.random.default_rng(0)
    group = np.arange(200).repeat(rng.integers(8, 41, 200))
    dose, middle = 10 ** rng.uniform(-2, 2, len(group)), 10 ** rng.uniform(-0.5, 0.5, 200)
    response = 100 / (1 + middle[group] / dose) + rng.normal(0, 3, len(group))
    table = pd.DataFrame({"group": group, "dose": dose, "response": response})
    return lambda: lsq.fit_groups(lsq.models.hill, table, x="dose", y="response", by="group").errors


def transformed(kind):
    load = WORKLOADS["decay"]
    ys = load.simulate(10_000)[1]

    def rates(ys):
        return lsq.fit_many(load.model, load.x, ys, load.start).params["k"]

    function = {
        "jit": rates,
        "grad": jax.grad(lambda ys: rates(ys).sum()),
        "vmap": jax.vmap(lambda y: lsq.fit(load.model, load.x, y, load.start).values),
    }[kind]
    compiled = jax.jit(function)

    def run():
        with jax.enable_x64(True):
            return jax.block_until_ready(compiled(ys))

    return run


def long_curve():
    load = WORKLOADS["peaks"]
    x = np.linspace(0, 10, 1_000_000)
    y = load.build(np)(x, *load.simulate(1)[0][0]) + np.random.default_rng(0).normal(0, 0.2, len(x))
    return lambda: lsq.fit(load.model, x, y, load.start).errors


WARM = {
    **{f"{name}, {load.fits:,} fits": partial(batch, name) for name, load in WORKLOADS.items()},
    **{f"{name}, {load.fits:,} fits": partial(batch, name) for name, load in FIELD.items()},
    "qPCR, 960 real curves": partial(real, "qpcr"),
    "sarcoma, 2,424 real curves": partial(real, "sarcoma"),
    "NIST, 54 real problems": nist,
    "one decay, 20 times": partial(single, "decay"),
    "one lifetime, 20 times": partial(single, "lifetime"),
    "three peaks, 1,000,000 points": long_curve,
    "global fit of 100 decays": partial(global_fit, 100),
    "global fit of 10,000 decays": partial(global_fit, 10_000),
    "jit(fit_many), 10,000 decays": partial(transformed, "jit"),
    "its gradient": partial(transformed, "grad"),
    "jit(vmap(fit)), 10,000 decays": partial(transformed, "vmap"),
}
FIRST = {
    **{f"{name}, 100,000 fits": partial(batch, name, 100_000) for name in WORKLOADS},
    **{
        f"one {name} and its summary": partial(single, name, summary=True)
        for name in ("decay", "spot", "peaks")
    },
    "lifetime, 1,000 fits": partial(batch, "lifetime", 1000),
    "one decay, its profile intervals and band": with_intervals,
    **{f"{count} guessed peaks": partial(guessed_peaks, count) for count in (3, 16)},
    "global fit of 30 decays": partial(global_fit, 30),
    "joint fit of values and counts, with profiles": joint,
    "guessed Hill curves, 200 groups of 8 to 40 points": guessed_groups,
    "an ODE's fit, plot and profile": ode,
    **{f"a chain of {poses:,} poses": partial(chain, poses) for poses in (300, 1000)},
}


def serve():
    """Run each job that is asked for on standard input, and print its time."""
    prepared = cache(lambda first, name: (FIRST if first else WARM)[name]())
    lsq.fit, lsq.fit_many  # noqa: B018
    for line in sys.stdin:
        print(once(prepared(*json.loads(line)))[0], flush=True)


@contextmanager
def version(folder):
    """A function that times a job, in a new process that has the package in this folder."""
    path = os.pathsep.join(map(str, (folder, ROOT)))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "benchmarks.release", "--serve"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def time(first, name):
            print(json.dumps([first, name]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time


@contextmanager
def folders():
    """This checkout and the release, which comes from git; none if git does not have it."""
    archive = subprocess.run(["git", "archive", RELEASE, "jaxlsq"], cwd=ROOT, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        if not archive.returncode:
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(folder, filter="data")
        yield () if archive.returncode else (ROOT, folder)


def row(name, times):
    now, before = np.min(times, axis=0)
    print(
        f"{name}: {1e3 * now:.1f} ms, {before / now:.2f} times faster", file=sys.stderr, flush=True
    )
    return {
        "task": name,
        "ms": 1e3 * now,
        "release, ms": 1e3 * before,
        "times faster": before / now,
    }


def chosen(jobs, words):
    usable = (name for name in jobs if "real" not in name or datasets.DATA.is_dir())
    return [name for name in usable if not words or any(word in name for word in words)]


def warm(*words, rounds=12):
    with folders() as both:
        if not both:
            return []
        with version(both[0]) as now, version(both[1]) as before:
            return [
                row(name, [(now(False, name), before(False, name)) for _ in range(rounds)][1:])
                for name in chosen(WARM, words)
            ]


def first(*words, rounds=3):
    def fresh(folder, name):
        with version(folder) as time:
            return time(True, name)

    def turns(name, both):
        times = [[fresh(folder, name) for folder in both]]
        more = rounds - 1 if sum(times[0]) < LONG_WAIT else 0
        return times + [[fresh(folder, name) for folder in both] for _ in range(more)]

    with folders() as both:
        names = chosen(FIRST, words) if both else []
        return [row(name, turns(name, both)) for name in names]


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else print(
        show({"warm": warm, "first": first}[sys.argv[1]](*sys.argv[2:]))
    )
