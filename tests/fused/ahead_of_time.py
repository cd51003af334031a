"""Compiles whole calls for an H100 that is not there. This needs JAX's CUDA plugin."""

from functools import partial

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxlsq as lsq
from benchmarks.workloads import FIELD, WORKLOADS
from jaxlsq.backends.fused.cuda.card import CardKernel
from jaxlsq.backends.xla.kernels import Kernel
from jaxlsq.backends.xla.tiling import Tiling
from jaxlsq.batch.reducing import each_fit
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.stages import BATCH_TOLERANCE, stages
from jaxlsq.solvers.state import State

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
dnn_version_info { major: 8 minor: 9 patch: 4 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
FITS = 2**14


def cards(count):
    shape = f"1x1x{count}"
    found = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape)
    return Mesh(np.array(found.devices), ("fits",))


def on(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def compiled(function, *arguments):
    """The optimised program's text, and its launches of a kernel of ours."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return text, text.count('custom_call_target="__gpu$xla.gpu.ptx"')


def check_traced():
    for name, backend, count, launches in [
        ("spot", "fused", 1, 2),
        ("peaks", "fused", 1, 2),
        ("decay", "fused", 4, 2),
        ("lifetime", "fused", 1, 2),
        ("decay", "xla", 1, 0),
        # With no card to check it on, the default is XLA.
        ("decay", "auto", 1, 0),
    ]:
        load = (WORKLOADS | FIELD)[name]
        fit = partial(lsq.fit_many, load.model, load.x, p0=load.start, backend=backend)
        ys = on(cards(count), (FITS, load.x.shape[-1]), float, "fits")
        text, found = compiled(lambda ys, fit=fit: fit(ys).errors, ys)
        assert found == launches, (name, backend, found)
        assert "all-gather" not in text


def check_gradient():
    load = WORKLOADS["decay"]

    def rate(y):
        return lsq.fit(load.model, load.x, y, load.start, backend="fused").params["k"]

    text, launches = compiled(jax.vmap(jax.grad(rate)), on(cards(2), (FITS, 32), float, "fits"))
    assert launches == 2 and "all-gather" not in text


def check_reduction():
    load, request = WORKLOADS["decay"], Request(traced=False)
    ys = np.ones((FITS, 32))
    problem = curve_problem(load.model, load.x, ys, load.start, request, batched=True).problem
    each = partial(each_fit, problem, frozenset({"cuda"}), Objective.normal_equations)
    assert compiled(each, on(cards(1), (FITS, 3), float))[1] == 1


def check_eager_chunks():
    """What `fit_many` runs for each chunk of camera counts, on both back ends."""
    load, mesh = WORKLOADS["spot"], cards(1)
    counts, request = np.ones((FITS, 25), np.uint16), Request(traced=False, loss="poisson")
    problem = curve_problem(load.model, load.x, counts, load.start, request, batched=True).problem
    structure, tiling = problem.structure, Tiling(FITS, FITS, 1)
    data = jax.tree.map(lambda a: on(mesh, a.shape, a.dtype), problem.data)
    first, second = stages(structure, BATCH_TOLERANCE)
    for kind, stage in [(CardKernel, first), (CardKernel, second), (Kernel, second)]:
        begin = on(
            mesh, (FITS, structure.size if stage.first else State.length(structure.size)), float
        )
        kernel = kind(structure, stage, tiling, tuple(mesh.devices))
        launches = compiled(kernel._chunk, data, begin, on(mesh, (1, 2), np.int32))[1]
        assert launches == (kind is CardKernel)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for check in (check_traced, check_gradient, check_reduction, check_eager_chunks):
        check()
