"""Batches on a GPU beside vmapped optimistix on the same card, and one long curve."""

import jax
import numpy as np

import jaxlsq as lsq
from benchmarks.batches import fitter
from benchmarks.peers import curve_fit_loop, optimistix_batch
from benchmarks.timing import once, race, show
from benchmarks.workloads import WORKLOADS

REPEATS = 50
"""The CPU's batch of curves is repeated this many times."""


def workload(name):
    load = WORKLOADS[name]
    distinct = load.simulate()[1]
    ys = np.tile(distinct, (REPEATS, 1))
    ours = fitter(load.model, load.x, ys, load.start)
    first, (fit, *_) = once(ours)
    best = curve_fit_loop(load.build(np), load.x, ys[:400], load.start)
    batch = optimistix_batch(load.model, load.x, load.start)
    with jax.enable_x64(True):
        on_device = fitter(load.model, load.x, jax.device_put(ys), load.start)

    def optimistix():
        with jax.enable_x64(True):
            return batch(distinct)

    host, resident, vmapped = race(ours, on_device, optimistix, rounds=3)
    return {
        "workload": name,
        "million fits/s": len(ys) / host / 1e6,
        "with y on the card": len(ys) / resident / 1e6,
        "× optimistix": vmapped * REPEATS / host,
        "converged": f"{fit.converged.mean():.2%}",
        "sse as good": f"{np.mean(fit.sse[:400] <= best * (1 + 1e-5)):.2%}",
        "first call, s": first,
    }


def run():
    return [workload(name) for name in WORKLOADS]


def long_curve():
    load, rng = WORKLOADS["peaks"], np.random.default_rng(0)
    truth, x = load.simulate(1)[0][0], np.linspace(0, 10, 100_000_000)
    with jax.enable_x64(True):
        y = np.asarray(jax.jit(load.model)(x, *truth)) + rng.normal(0, load.noise, len(x))
        places = {"host": (x, y), "card": jax.device_put((x, y))}
    rows = []
    for place, data in places.items():
        fit = lsq.fit(load.model, *data, load.start)
        assert (abs(fit.values - truth) < 5 * fit.errors).all()
        seconds = once(lambda data=data: lsq.fit(load.model, *data, load.start))[0]
        rows.append({"data on the": place, "s": seconds})
    return rows


if __name__ == "__main__":
    for table in (run, long_curve):
        print(show(table()), end="\n\n", flush=True)
