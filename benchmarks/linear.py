"""Linear regression beside statsmodels and NumPy, on simulated data.

Run as `python -m benchmarks.linear`. Times are the best of several calls after a first, whose own
time, compiling included, is `first_s`. `ratio` is the peer's time over ours, and `agreement` is
the largest relative difference in anything that both compute.
"""

import time

import numpy as np
import statsmodels.api as sm

import jaxlsq as lsq

LOOPED = 5000
"""The statsmodels loop runs over this many of the fits, and its time is scaled to all of them."""


def timed(call, repeats):
    """The first time, the best of the later ones, and the value."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:]), value


def row(task, ours, peer_name, peer, scale=1.0):
    (first_s, ours_s, mine), (_, peer_s, theirs) = ours, peer
    gaps = [np.max(abs(a[: len(b)] / b - 1)) for a, b in zip(mine, theirs, strict=False)]
    return {
        "task": task,
        "ours_s": ours_s,
        "peer": peer_name,
        "peer_s": peer_s * scale,
        "ratio": peer_s * scale / ours_s,
        "agreement": float(max(gaps)),
        "first_s": first_s,
    }


def with_errors(fit):
    return fit.values, fit.errors


def statsmodels(design, y):
    fit = sm.OLS(y, design).fit()
    return fit.params, fit.bse


def tall(rng, n=1_000_000, q=30):
    X = rng.normal(size=(n, q))
    y = 1 + X @ rng.uniform(1, 2, q) + rng.normal(size=n)
    design, task = sm.add_constant(X), f"ols, {n:,} × {q}, with standard errors"
    ours = timed(lambda: with_errors(lsq.ols(X, y)), 3)
    bare = timed(lambda: np.linalg.lstsq(design, y)[:1], 2)
    return [
        row(task, ours, "statsmodels", timed(lambda: statsmodels(design, y), 2)),
        row(task, ours, "numpy.linalg.lstsq (no errors)", bare),
    ]


def many(rng, shared, fits=100_000, n=50, q=4):
    X = rng.normal(size=(n, q) if shared else (fits, n, q))
    Y = 3 + X @ rng.uniform(2, 3, q) + rng.normal(size=(fits, n))
    some = np.broadcast_to(X, (fits, n, q))[:LOOPED]
    designs = np.concatenate([np.ones((LOOPED, n, 1)), some], axis=-1)

    def loop():
        return np.swapaxes([statsmodels(designs[k], Y[k]) for k in range(LOOPED)], 0, 1)

    what = "responses to one design" if shared else "designs"
    task = f"ols_many, {fits:,} {what} of {n} × {q}, with standard errors"
    ours = timed(lambda: with_errors(lsq.ols_many(X, Y)), 5)
    return [row(task, ours, "statsmodels loop", timed(loop, 2), fits / LOOPED)]


def run() -> list[dict]:
    rng = np.random.default_rng(0)
    return [*tall(rng), *many(rng, shared=False), *many(rng, shared=True)]


if __name__ == "__main__":
    for line in run():
        print(
            "{task}: {ours_s:.3f} s (first {first_s:.2f} s); {peer} {peer_s:.2f} s; "
            "{ratio:.1f}×; agreement {agreement:.0e}".format(**line)
        )
