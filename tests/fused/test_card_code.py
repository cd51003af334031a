"""NVIDIA's own tools take the GPU's code. These tests need no card."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import registers
from benchmarks.workloads import WORKLOADS
from jaxlsq.problem.options import LOSSES

pytestmark = pytest.mark.long


@pytest.mark.skipif(not registers.HAS_TOOLS, reason="needs ptxas and nvdisasm")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_ptxas_assembles_every_loss_and_the_small_workloads_spill_nothing(name, dtype):
    for loss in LOSSES:
        first, *later = registers.kernels(name, loss, dtype, with_qr=loss == "squared")
        for kernel in (first, *later):
            # An operation with no rounding mode is one that ptxas may fuse with another.
            assert not re.search(r"\b(add|sub|mul)(\.ftz)?\.f(32|64)", kernel.ptx)
            used, spilled, at_a_point = registers.worst(kernel)
            assert 0 < used <= 255
            assert not spilled or name == "peaks" or kernel is not first
            # The one is in the pass that sums y, before the first step.
            assert at_a_point <= 1 or loss != "squared" or kernel is not first


@pytest.mark.skipif(not (registers.TOOLS or find_spec("jax_plugins")), reason="needs jax[cuda]")
def test_whole_calls_compile_for_an_h100():
    path = os.pathsep.join(filter(None, [registers.TOOLS, os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-m", "tests.fused.ahead_of_time"], Path(__file__).parents[2]
    assert subprocess.call(command, cwd=root, env=os.environ | env, timeout=600) == 0
