"""What `ptxas` makes of the GPU's kernels. This needs no card."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import distributions
from itertools import product
from pathlib import Path

from benchmarks.timing import show
from benchmarks.workloads import WORKLOADS
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import LOSSES, Request
from jaxlsq.solvers.solve import BATCH_TOLERANCE, stages

ARCHITECTURES = ("sm_80", "sm_90")
TOOLS = os.environ.get("JAXLSQ_CUDA_TOOLS")
"""A folder with NVIDIA's tools and JAX's CUDA plugin, if they are not installed."""


def ptxas():
    """That of the package `nvidia-cuda-nvcc`, or one on the path; None if there is neither."""
    packages = distributions(name="nvidia-cuda-nvcc", path=[*filter(None, [TOOLS]), *sys.path])
    files = (f for package in packages for f in package.files)
    return next((str(f.locate()) for f in files if f.stem == "ptxas"), shutil.which("ptxas"))


def kernels(name, loss="squared", dtype="float64", *, with_qr=False):
    """Those of a batch: for the normal equations, and perhaps for QR."""
    load, request = WORKLOADS[name], Request(traced=False, loss=loss, dtype=dtype)
    with request.precision():
        problem = curve_problem(
            load.model, load.x, load.simulate(2)[1], load.start, request, batched=True
        ).problem
        found = stages(problem.structure, BATCH_TOLERANCE, fused=True)
    for stage in found[: 1 + with_qr]:
        yield cuda.kernel_for(cuda.spec_for(problem.structure, stage, problem.data, load.fits))


def assembled(kernel, architecture):
    """The registers of a thread, and the bytes that it stores in spilling them."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "kernel.ptx").write_text(kernel.ptx)
        command = [
            ptxas(),
            "-v",
            f"-arch={architecture}",
            source,
            "-o",
            source.with_suffix(".cubin"),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    return tuple(int(re.search(pattern, done.stderr)[1]) for pattern in patterns)


def worst(kernel):
    with ThreadPoolExecutor() as pool:
        return tuple(map(max, *pool.map(partial(assembled, kernel), ARCHITECTURES)))


def cell(kernel):
    registers, spills = worst(kernel)
    return f"{registers}" + f" + {spills:,} B" * (spills > 0)


def run():
    rows = []
    for name, dtype in product(WORKLOADS, ("float64", "float32")) if ptxas() else ():
        first, qr = kernels(name, dtype=dtype, with_qr=True)
        each = {loss: next(kernels(name, loss, dtype)) for loss in LOSSES} | {"squared, QR": qr}
        row = {"workload": name, "precision": dtype, "threads a fit": first.threads}
        rows.append(row | {title: cell(kernel) for title, kernel in each.items()})
    return rows


if __name__ == "__main__":
    print(show(run()))
