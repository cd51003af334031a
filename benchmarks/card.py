"""`python -m benchmarks.card` checks this machine's GPU against its CPU, and times it."""

import sys
import time
from functools import partial

import jax
import numpy as np

import jaxlsq as lsq
from benchmarks.batches import fitter
from benchmarks.peers import optimistix_batch
from benchmarks.timing import hardware, once, race, show
from benchmarks.workloads import FIELD, WORKLOADS

REPEATS = 20
"""The CPU's batch of curves is repeated this many times."""
SECONDS = 140
"""The command begins no further row after this long, so that it ends within three minutes."""
CASES = {
    "spot": ("spot", {}),
    "peaks": ("peaks", {}),
    "spot, uint16 counts": ("spot", {"loss": "poisson"}),
    "lifetime": ("lifetime", {}),
    "uptake": ("uptake", {}),
    "spot, float32": ("spot", {"dtype": "float32"}),
    "decay": ("decay", {}),
    "decay, Huber's loss": ("decay", {"loss": "huber"}),
    "dose": ("dose", {}),
    "biexp": ("biexp", {}),
}


def on(device, function):
    def call():
        with jax.default_device(device):
            return function()

    return call


def measure(title, fits=None):
    """A row of the report. `fits` is the number of distinct curves."""
    name, options = CASES[title]
    load, card, cpu = (WORKLOADS | FIELD)[name], jax.devices()[0], jax.devices("cpu")[0]
    options = load.options | options
    distinct = load.simulate(fits, counts=options.get("loss") == "poisson")[1]
    distinct = distinct.astype(np.uint16 if "uint16" in title else options.get("dtype", float))
    ys, x64 = np.tile(distinct, (REPEATS, 1)), "dtype" not in options
    fit = partial(fitter, load.model, load.x, p0=load.start, **options)
    first, (found, *_) = once(from_host := on(card, fit(ys)))
    expected = (on_cpu := on(cpu, fit(distinct)))()[0]
    good, rows = expected.converged, slice(-len(distinct), None)
    apart = abs(found.values[rows] - expected.values) / expected.errors
    same = (apart < 0.1).all(axis=1) & np.isclose(found.errors[rows], expected.errors, 0.01).all(1)
    with jax.enable_x64(x64):
        held = jax.device_put(ys, card)
        jitted = jax.jit(lambda ys: fit(ys)()[1:])
        calls = [from_host, fit(held), lambda: jax.block_until_ready(jitted(held)), on_cpu]
        if title == "spot":
            calls.append(partial(optimistix_batch(load.model, load.x, load.start), distinct))
        host, resident, inside, processor, *peer = race(*calls, rounds=2)
    return {
        "workload": title,
        "back end": found.backend,
        "as on the CPU": f"{same[good].mean():.2%}",
        "sound": found.backend == "fused" and bool(same[good].mean() > 0.999),
        "first call, s": first,
        "million fits/s": len(ys) / host / 1e6,
        "with y on the card": len(ys) / resident / 1e6,
        "under jit": len(ys) / inside / 1e6,
        "× CPU": processor * REPEATS / host,
    } | ({"× optimistix": peer[0] * REPEATS / host} if peer else {})


def run(seconds=np.inf):
    end = time.monotonic() + seconds
    return [measure(title) for title in CASES if time.monotonic() < end]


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
    if jax.default_backend() == "cpu":
        sys.exit('JAX finds no GPU. Install it for your card, as pip install "jax[cuda13]".')
    print(hardware(), flush=True)
    rows = run(SECONDS)
    print(show(rows))
    sys.exit(None if all(row["sound"] for row in rows) else "Some rows are not sound.")
