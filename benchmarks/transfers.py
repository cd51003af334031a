"""What a batch on a GPU costs outside its kernel: bytes on the bus, and the host's time.

No card is needed. XLA on the CPU stands in for it, and solves only the first chunk: every later one
gets the same answers at no cost. The release is measured by the same code, in its own process.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import numpy as np

import jaxlsq as lsq
from benchmarks import release
from benchmarks.timing import show
from benchmarks.workloads import WORKLOADS
from jaxlsq.backends.xla.kernels import Kernel, solve_traced

CHUNKS, CHUNK = 8, 2**18


def module(*names):
    """The first of these that the version has."""
    return next(sys.modules[full] for n in names if (full := f"jaxlsq.{n}") in sys.modules)


@contextmanager
def counted():
    """Gives the bytes that go up and come back meanwhile."""
    cuda = module("backends.fused.cuda.kernel", "backends.fused.cuda")
    first_use = module("backends.fused.cuda.first_use", "backends.fused.first_use")
    moved, answers, call, get = {"up": 0, "back": 0}, {}, Kernel.__call__, jax.device_get

    def size(tree, kind):
        return sum(a.nbytes for a in jax.tree.leaves(tree) if isinstance(a, kind))

    def launch(kernel, *arguments):
        moved["up"] += size(arguments, np.ndarray)
        if kernel not in answers:
            answers[kernel] = jax.block_until_ready(call(kernel, *arguments))
        return answers[kernel]

    def fetch(tree):
        moved["back"] += size(tree, jax.Array)
        return get(tree)

    with ExitStack() as stack:
        for owner, name, value in [
            (module("devices"), "HOST_PLATFORM", None),
            (cuda, "is_nvidia", lambda _: True),
            (cuda, "solve_traced", solve_traced),
            (first_use, "fault_on", lambda *_: None),
            (Kernel, "__call__", launch),
            (jax, "device_get", fetch),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield moved


def measure(name="spot"):
    load, count = WORKLOADS[name], CHUNKS * CHUNK
    ys, times = np.tile(load.simulate(CHUNK)[1], (CHUNKS, 1)), []
    with counted() as moved:
        for _ in range(6):
            moved.update(up=0, back=0)
            began = time.process_time()
            fits = lsq.fit_many(load.model, load.x, ys, load.start, progress=False)
            fits.params, fits.stderr, fits.status  # noqa: B018
            times.append(time.process_time() - began)
            del fits
        began = time.process_time()
        np.array(ys)
        copy = time.process_time() - began
    return {
        "bytes up": moved["up"] / count,
        "bytes back": moved["back"] / count,
        "host's ns": 1e9 * min(times) / count,
        "of which to copy y": 1e9 * copy / count,
    }


def run():
    def of(folder):
        command = [sys.executable, "-P", "-m", __spec__.name, "--one"]
        path = {"PYTHONPATH": os.pathsep.join(map(str, (folder, release.ROOT)))}
        return json.loads(subprocess.check_output(command, env=os.environ | path))

    with release.folders() as both:
        names = "this one", "the last release"
        return [{"version": name} | of(folder) for name, folder in zip(names, both, strict=False)]


if __name__ == "__main__":
    lsq.fit_many  # noqa: B018
    print(json.dumps(measure()) if sys.argv[1:] == ["--one"] else show(run()))
