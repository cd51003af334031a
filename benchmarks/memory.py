"""Large jobs, each in a process of its own: the time, and the most memory that it held."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxlsq as lsq
from benchmarks.timing import once, show
from benchmarks.workloads import WORKLOADS


def many_parameters():
    """Each residual mixes three of 100,000 parameters, chosen at random."""
    rng = np.random.default_rng(0)
    index, weights = rng.integers(100_000, size=(3, 1_000_000)), rng.normal(size=(3, 1_000_000))
    truth = rng.normal(0, 0.3, 100_000)
    y = np.tanh((weights * truth[index]).sum(axis=0)) + rng.normal(0, 0.01, 1_000_000)

    def residual(p):
        return jnp.tanh((weights * p[index]).sum(axis=0)) - y

    seconds, fit = once(lambda: lsq.least_squares(residual, np.zeros(100_000)))
    np.testing.assert_allclose(fit.rmse, 0.01, rtol=0.01)
    return {"job": "100,000 parameters, 1,000,000 residuals", "s": seconds}


@contextmanager
def on_disk(millions):
    """A function that fits so many decays from a mapped file, and has been compiled."""
    load = WORKLOADS["decay"]
    with tempfile.TemporaryDirectory() as folder:
        shape = (10 * millions, 100_000, 32)
        disk = np.lib.format.open_memmap(Path(folder) / "y.npy", "w+", np.float32, shape)
        disk[:] = load.simulate(100_000)[1]
        disk.flush()
        lsq.fit_many(load.model, load.x, disk[0], load.start)
        yield lambda: lsq.fit_many(load.model, load.x, disk, load.start)


def interrupted():
    """From the signal until the call has returned and its workers have ended."""
    delays = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with on_disk(10) as fit:
        for wait in np.linspace(0.05, 0.4, 8):
            began = time.perf_counter()
            threading.Timer(wait, os.kill, (os.getpid(), signal.SIGINT)).start()
            with suppress(KeyboardInterrupt):
                fit()
            for worker in threading.enumerate():
                if worker.name.startswith("jaxlsq"):
                    worker.join()
            delays.append(time.perf_counter() - began - wait)
    return {"job": "Ctrl-C to stop those, worst of 8", "s": max(delays)}


def streamed(millions):
    with on_disk(millions) as fit_all:
        seconds, fit = once(fit_all)
    assert fit.converged.mean() > 0.999
    held = sum(a.nbytes for a in vars(fit).values() if isinstance(a, np.ndarray))
    return {
        "job": f"{millions} million decays from disk",
        "s": seconds,
        "of which data and results, MB": held / 1e6,
    }


def long_curve():
    load, points = WORKLOADS["peaks"], 100_000_000
    x, y, truth = np.linspace(0, 10, points), np.empty(points), load.simulate(1)[0][0]
    rng = np.random.default_rng(0)
    for xs, ys in zip(x.reshape(1000, -1), y.reshape(1000, -1), strict=True):
        ys[:] = load.build(np)(xs, *truth) + rng.normal(0, load.noise, len(xs))
    seconds, fit = once(lambda: lsq.fit(load.model, x, y, load.start))
    assert (abs(fit.values - truth) < 5 * fit.errors).all()
    return {
        "job": "three peaks, 100 million points",
        "s": seconds,
        "of which data and results, MB": (x.nbytes + y.nbytes) / 1e6,
        "the Jacobian would take, MB": points * len(truth) * 8 / 1e6,
    }


JOBS = ("many_parameters()", "long_curve()", "streamed(1)", "streamed(10)", "interrupted()")


def watch(job):
    """Run the job, sampling anonymous memory; a mapped file's pages are the system's cache."""
    peak, done = [0.0], threading.Event()

    def sample():
        while not done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]) * 1024 / 1e6)

    threading.Thread(target=sample, daemon=True).start()
    row = eval(job)
    done.set()
    return {"job": row["job"], "s": row["s"], "peak, MB": peak[0]} | row


def run():
    if sys.platform != "linux":
        return []
    command = [sys.executable, "-m", "benchmarks.memory"]
    return [json.loads(subprocess.check_output([*command, str(i)])) for i in range(len(JOBS))]


if __name__ == "__main__":
    print(json.dumps(watch(JOBS[int(sys.argv[1])])) if sys.argv[1:] else show(run()))
