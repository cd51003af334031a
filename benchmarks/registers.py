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
from benchmarks.workloads import FIELD, WORKLOADS
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from jaxlsq.solvers.stages import BATCH_TOLERANCE, stages

ARCHITECTURES = ("sm_80", "sm_90")
SHOWN, LARGER = ("squared", "huber", "poisson"), ("spectra", "lifetime", "uptake")
TOOLS = os.environ.get("JAXLSQ_CUDA_TOOLS")
"""A folder with NVIDIA's tools and JAX's CUDA plugin, if they are not installed."""


def tool(name, package):
    """That of NVIDIA's package, or one on the path; None if there is neither."""
    packages = distributions(name=package, path=[*filter(None, [TOOLS]), *sys.path])
    files = (f for package in packages for f in package.files)
    return next((str(f.locate()) for f in files if f.stem == name), shutil.which(name))


PTXAS, NVDISASM = tool("ptxas", "nvidia-cuda-nvcc"), tool("nvdisasm", "nvidia-cuda-nvdisasm")
HAS_TOOLS = bool(PTXAS and NVDISASM)


def kernels(name, loss="squared", dtype="float64", *, with_qr=False):
    """Those of a large batch: for the normal equations, and perhaps for QR."""
    load, request = (WORKLOADS | FIELD)[name], Request(traced=False, loss=loss, dtype=dtype)
    with request.precision():
        problem = curve_problem(
            load.model, load.x, abs(load.simulate(2)[1]), load.start, request, batched=True
        ).problem
        found = stages(problem.structure, BATCH_TOLERANCE, fused=True)
    for stage in found[: 1 + with_qr]:
        yield cuda.kernel_for(cuda.spec_for(problem.structure, stage, problem.data, 2**18))


def _spills_at_a_point(listing):
    """The stores to local memory in the innermost loops that read data and multiply."""
    lines = listing.splitlines()
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L_")}
    jumps = ((re.search(r"@.*BRA.*`\((\S+)\)", line), i) for i, line in enumerate(lines))
    loops = [(labels[jump[1]], i) for jump, i in jumps if jump and labels[jump[1]] < i]
    inner = ((a, b) for a, b in loops if not any(a <= c and d < b for c, d in loops))
    bodies = ("\n".join(lines[a:b]) for a, b in inner)
    return sum(body.count(" STL") for body in bodies if "LDG" in body and "FMA" in body)


def assembled(kernel, architecture):
    """The registers of a thread; the bytes of its spill stores; and those stores at each point."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "kernel.ptx").write_text(kernel.ptx)
        command = [PTXAS, "-v", f"-arch={architecture}", source, "-o", code := f"{source}.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        used = int(re.search(r"Used (\d+) registers", done.stderr)[1])
        spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))
        listing = subprocess.check_output([NVDISASM, "-c", code], text=True) if spills else ""
    return used, spills, _spills_at_a_point(listing)


def worst(kernel):
    with ThreadPoolExecutor() as pool:
        return tuple(map(max, *pool.map(partial(assembled, kernel), ARCHITECTURES)))


def cell(kernel):
    registers, spills, at_a_point = worst(kernel)
    return f"{registers}" + f" + {spills:,} B ({at_a_point})" * (spills > 0)


def run():
    rows = []
    cases = [*product(WORKLOADS, ("float64", "float32")), *product(LARGER, ["float64"])]
    for name, dtype in cases if HAS_TOOLS else ():
        first, *qr = kernels(name, dtype=dtype, with_qr=name in WORKLOADS)
        each = {loss: next(kernels(name, loss, dtype)) for loss in SHOWN}
        each |= dict(zip(["squared, QR"], qr, strict=False))
        row = {"workload": name, "precision": dtype, "threads a fit": first.threads}
        rows.append(row | {title: cell(kernel) for title, kernel in each.items()})
    return rows


if __name__ == "__main__":
    print(show(run()))
