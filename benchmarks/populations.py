"""Simulated populations: their time beside nlme and a plain batch, and their coverage."""

import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxlsq as lsq
from benchmarks.timing import race

SUBJECTS, VOXELS = 2000, 100_000
SAMPLES = {20: 1000, 200: 1000, 20_000: 600}
"""How many studies are simulated with so many curves."""
HOURS = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 9, 12, 24])
B_VALUES = np.array([0, 10, 20, 40, 80, 120, 200, 400, 600, 800, 1000.0])
NLME = """
library(nlme)
d <- read.csv(commandArgs(TRUE)[1])
run <- function() system.time(nlme(
  y ~ 5*exp(ke+ka-cl)*(exp(-exp(ke)*t)-exp(-exp(ka)*t))/(exp(ka)-exp(ke)), d, fixed = ke+ka+cl ~ 1,
  random = pdDiag(ka+cl ~ 1), groups = ~id, start = c(-2, 0, -3)))[["elapsed"]]
cat(min(run(), run()))
"""


def oral(t, ke, ka, cl):
    """The parameters are logarithms."""
    out, into = np.exp(ke), np.exp(ka)
    return 5 * np.exp(ke + ka - cl) * (np.exp(-out * t) - np.exp(-into * t)) / (into - out)


def diffusion(b, f, slow, fast):
    return f * np.exp(-b * np.exp(fast)) + (1 - f) * np.exp(-b * np.exp(slow))


def decay(t, a, log_k):
    return a * np.exp(-np.exp(log_k) * t)


def subjects():
    """The data, and their fit."""
    rng = np.random.default_rng(0)
    ka, cl = rng.normal([[[0.45]], [[-3.2]]], [[[0.6]], [[0.17]]], (2, SUBJECTS, 1))
    y = rng.normal(oral(HOURS, -2.45, ka, cl), 0.7)
    p0 = {"ke": -2, "ka": 0, "cl": -3}
    return y, lambda: lsq.fit_many(oral, HOURS, y, p0, shared="ke", random=["ka", "cl"])


def nlme_seconds(y):
    if not shutil.which("Rscript"):
        return None
    rows = {"id": np.arange(len(y)).repeat(len(HOURS)), "t": np.tile(HOURS, len(y)), "y": y.ravel()}
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows).to_csv(table := Path(folder, "subjects.csv"), index=False)
        (script := Path(folder, "fit.R")).write_text(NLME)
        return float(
            subprocess.run(["Rscript", script, table], capture_output=True, check=True).stdout
        )


def voxels():
    """The fit of the map, which takes further options."""
    rng = np.random.default_rng(0)
    drawn = rng.normal([0.15, -6.9, -3.7], [0.04, 0.25, 0.3], (VOXELS, 3))
    y = rng.normal(diffusion(B_VALUES, *drawn.T[..., None]), 0.02)
    p0, bounds = {"f": 0.1, "slow": -7, "fast": -4}, {"f": (0, 1), "fast": (-6, -1)}
    return lambda **more: lsq.fit_many(diffusion, B_VALUES, y, p0, bounds=bounds, **more)


def coverage(curves, points, samples, method="wald", seed=0):
    """Of the 95% intervals of a, log_k and its deviation. A fit that fails has missed."""
    rng, truth, hits = np.random.default_rng([seed, curves, points]), np.array([10, -1, 0.9]), 0
    t = np.array([0.5, 2, 5]) if points == 3 else np.geomspace(0.25, 8, points)
    for _ in range(samples):
        y = rng.normal(decay(t, 10, rng.normal(-1, 0.9, (curves, 1))), 1)
        fit = lsq.fit_many(decay, t, y, {"a": 8, "log_k": 0}, shared="a", random="log_k")
        low, high = np.transpose([*fit.shared.conf_int(method=method).values()])
        hits += (low < truth) & (truth < high)
    return hits / samples


def run():
    y, fit = subjects()
    (ours,), theirs = race(lambda: fit().shared.stderr), nlme_seconds(y)
    row = {"fit": f"{SUBJECTS:,} subjects", "seconds": ours}
    rows = [row | ({"ratio": f"{theirs / ours:.0f}× faster than nlme"} if theirs else {})]
    fit = voxels()
    ours, plain = race(
        lambda: fit(random=["f", "slow", "fast"]).stderr,
        lambda: fit(progress=False).stderr,
        rounds=3,
    )
    ratio = f"{ours / plain:.0f}× the plain batch"
    return [*rows, {"fit": f"{VOXELS:,} voxels", "seconds": ours, "ratio": ratio}]


def intervals():
    rows = []
    for (curves, samples), points in itertools.product(SAMPLES.items(), (3, 12)):
        shares = (f"{share:.1%}" for share in coverage(curves, points, samples))
        row = {"curves": curves, "points": points, "studies": samples}
        rows.append(row | dict(zip(("a", "log_k", "sd(log_k)"), shares, strict=True)))
    return rows
