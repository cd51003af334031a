"""What `ptxas` makes of the GPU's kernels. This needs no card."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.timing import show
from benchmarks.workloads import WORKLOADS
from jaxlsq.backends.fused import cuda
from jaxlsq.backends.fused.binding import Binding
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import LOSSES, Request
from jaxlsq.solvers.solve import BATCH_TOLERANCE, stages

ARCHITECTURES = ("sm_80", "sm_90")


def ptxas():
    """That of the package `nvidia-cuda-nvcc`, or one on the path; None if there is neither."""
    files = (f for package in distributions(name="nvidia-cuda-nvcc") for f in package.files)
    return next((str(f.locate()) for f in files if f.stem == "ptxas"), shutil.which("ptxas"))


def kernels(name, loss="squared", dtype="float64"):
    """Those of a batch: for the normal equations, and for QR."""
    load, request = WORKLOADS[name], Request(traced=False, loss=loss, dtype=dtype)
    with request.precision():
        problem = curve_problem(load.model, load.x, load.simulate(2)[1], load.start, request, batched=True).problem
    form, binding = problem.form, Binding(problem.form, problem.data)
    for stage in stages(form, BATCH_TOLERANCE):
        yield cuda.kernel_for(form, stage, binding, keeps_basis=False)


def assembled(kernel, architecture):
    """The registers of a thread, and the bytes that it stores in spilling them."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "kernel.ptx").write_text(kernel.ptx)
        command = [ptxas(), "-v", f"-arch={architecture}", source, "-o", source.with_suffix(".cubin")]
        done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    return tuple(int(re.search(pattern, done.stderr)[1]) for pattern in patterns)


def cell(kernel):
    """The worse of the two architectures."""
    registers, spills = map(max, *(assembled(kernel, each) for each in ARCHITECTURES))
    return f"{registers}" + f" + {spills:,} B" * (spills > 0)


def run(names=WORKLOADS):
    rows = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, dtype in ((n, d) for n in names for d in ("float64", "float32") if ptxas()):
            first, qr = kernels(name, dtype=dtype)
            each = {loss: next(kernels(name, loss, dtype)) for loss in LOSSES} | {"squared, QR": qr}
            row = {"workload": name, "precision": dtype, "threads a fit": first.threads}
            rows.append(row | dict(zip(each, pool.map(cell, each.values()), strict=True)))
    return rows


if __name__ == "__main__":
    print(show(run()))
