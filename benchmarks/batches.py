"""`fit_many` beside a SciPy loop and vmapped optimistix: NumPy in and out, errors included."""

import jax
import numpy as np

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.peers import curve_fit_loop, optimistix_batch
from benchmarks.timing import once, race, show
from benchmarks.workloads import WORKLOADS

PEER_SHARE = 100
"""The SciPy loop is timed on this share of the curves, and optimistix on ten times as many."""


def fitter(model, x, ys, p0, **options):
    def fit():
        result = lsq.fit_many(model, x, ys, p0, progress=False, **options)
        return result, result.params, result.stderr

    return fit


def workload(name):
    load = WORKLOADS[name]
    ys, few = load.simulate()[1], max(load.fits // PEER_SHARE, 400)
    ours = fitter(load.model, load.x, ys, load.start)
    first, (fit, *_) = once(ours)
    batch = optimistix_batch(load.model, load.x, load.start)

    def optimistix(count=10 * load.fits // PEER_SHARE):
        with jax.enable_x64(True):
            return batch(ys[:count])

    def scipy():
        return curve_fit_loop(load.build(np), load.x, ys[:few], load.start)

    their_first = once(lambda: optimistix(load.fits))[0]
    seconds, loop, vmapped = race(ours, scipy, optimistix, rounds=3)
    rate = load.fits / seconds
    return {
        "workload": name,
        "fits/s": rate,
        "× curve_fit": rate * loop / few,
        "× optimistix": rate * vmapped / len(optimistix()),
        "converged": f"{fit.converged.mean():.2%}",
        "sse as good": f"{np.mean(fit.sse[:few] <= scipy() * (1 + 1e-5)):.2%}",
        "first call, s": first,
        "optimistix's, s": their_first,
    }


def run():
    return [workload(name) for name in WORKLOADS]


def hopeless():
    """The time of a batch in which 1% of the curves are spoilt, over that of the clean one."""
    rows = []
    for name, load in WORKLOADS.items():
        clean = load.simulate()[1]
        noise, gaps = clean.copy(), clean.copy()
        noise[::100] = np.random.default_rng(1).normal(0, load.noise, noise[::100].shape)
        gaps[::100] = np.nan
        base, *spoilt = race(
            *(fitter(load.model, load.x, y, load.start) for y in (clean, noise, gaps))
        )
        rows.append(
            {"workload": name, "1% pure noise": spoilt[0] / base, "1% NaN": spoilt[1] / base}
        )
    return rows


def real():
    rows = []
    for name in ("qpcr", "sarcoma") if datasets.DATA.is_dir() else ():
        data = getattr(datasets, name)()
        model = datasets.numpy_model(data.formula, data.p0)
        starts = np.stack([np.broadcast_to(v, len(data.y)) for v in data.p0.values()], axis=1)
        ours = fitter(model, data.x, data.y, data.p0, bounds=data.bounds)
        limits = list(data.bounds.values())
        loop, theirs = once(lambda: curve_fit_loop(model, data.x, data.y, starts, limits))  # noqa: B023
        (seconds,), fit = race(ours), ours()[0]
        good = fit.converged & (fit.sse <= theirs * (1 + 1e-3))
        rows.append({
            "data": name,
            "curves": len(data.y),
            "fits/s": len(data.y) / seconds,
            "× curve_fit": loop / seconds,
            "curve_fit returns": int(np.isfinite(theirs).sum()),
            "of those, converged and as good": f"{good[np.isfinite(theirs)].mean():.1%}",
        })  # fmt: skip
    return rows


if __name__ == "__main__":
    for table in (run, hopeless, real):
        print(show(table()), end="\n\n", flush=True)
