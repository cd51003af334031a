"""The same scalar program as PTX, which XLA launches: a whole stage of every fit at once."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cuda import ptx
from jaxlsq.backends.fused.cuda.curve import MemoryOfThread, MemoryOfWarp
from jaxlsq.backends.fused.cuda.launching import (
    BLOCK,
    MOST_MEMORY,
    WARP,
    Launch,
    WarpMemory,
    layers,
)
from jaxlsq.backends.fused.cuda.layouts import MOST_IDLE_FOR_SANDWICH, FitPerThread, FitPerWarp
from jaxlsq.backends.fused.ir.graph import DTYPES, Graph
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.curve import WholeCurve, function_of
from jaxlsq.backends.fused.model.mixing import is_sequential
from jaxlsq.backends.fused.model.reading import reading_of
from jaxlsq.backends.fused.solver.binding import Binding
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.fused.solver.operands import KernelSignature, Operand
from jaxlsq.backends.fused.solver.program import Solving
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.stages import Stage, solution_shapes
from jaxlsq.solvers.state import State
from jaxlsq.status import Status

CACHED_KERNELS = 64
FEW_PARAMETERS, FEW_FITS = 6, 2**12
"""So few fits of more parameters end sooner in a warp each than in a few warps' threads."""
LONGEST_IN_A_THREAD = 1024
"""A chunk of longer curves has too few fits to fill a card's threads."""
MOST_CALLS = 16
"""No kernel has as many places that call for a whole curve and its slopes."""
_MEMORY = {1: MemoryOfThread, WARP: MemoryOfWarp}


class CudaRecipe(NamedTuple):
    """All that the PTX depends on."""

    program: Solving
    threads: int
    curve: WholeCurve | None


class CudaKernel(NamedTuple):
    signature: KernelSignature
    threads: int
    """For each fit."""
    transposed: frozenset[Operand]
    """The operands that have the fits last."""
    memory: WarpMemory
    """Its `curves` are for one point."""
    sizes: tuple[int, ...]
    """Those of a whole curve."""
    text: str
    """LLVM's."""
    ptx: str


def _threads_for(structure: Structure, task: Any, count: int) -> int:
    reading, is_large = reading_of(structure), structure.size > FEW_PARAMETERS
    if reading.curve:
        is_shared = not any(map(is_sequential, structure.program.ops))
    elif reading.points > LONGEST_IN_A_THREAD:
        is_shared = True
    elif isinstance(task, Reduction):
        is_shared = count <= FEW_FITS
    else:
        # Few of a launch's fits come to a later stage.
        is_shared = is_large and (count <= FEW_FITS or not task.first)
    return WARP if is_shared and reading.points > WARP else 1


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(program: Solving, threads: int) -> tuple[Any, ...]:
    """For any length: the operands, the bytes for calls and for each point, and the text."""
    graph, signature = Graph(LIBRARY), program.signature()
    # The function of a whole curve is given the address of a fit's row.
    rows = signature.scalars if program.model.mixes_points else ()
    transposed = frozenset(
        o for o in signature.operands if threads == 1 and o.per_fit and o not in rows
    )
    kind = FitPerThread if threads == 1 else FitPerWarp
    arguments = Launch(graph, signature, threads, transposed)
    layout = kind(graph, program.model, signature, arguments, threads)
    if isinstance(layout, FitPerThread) and program.solver.options.has_sandwich:
        layout.most_idle = MOST_IDLE_FOR_SANDWICH
    program.write(layout)
    return signature, transposed, layout.calls, layout.curves, ptx.kernel_text(layout)


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(program: Solving, threads: int, curve: WholeCurve | None) -> CudaKernel:
    signature, transposed, calls, curves, *parts = _solver(program, threads)
    memory, sizes = WarpMemory(calls, curves), ()
    if curve:
        function = function_of(curve, threads, False, _MEMORY[threads])
        memory, sizes = memory._replace(work=function.work), tuple(function.sizes)
        parts.append(ptx.curve_text(function.graph, threads))
    text = ptx.module_text(*parts)
    return CudaKernel(signature, threads, transposed, memory, sizes, text, ptx.assembly(text))


_lock = threading.Lock()


def spec_for(structure: Structure, task: Stage | Reduction, data: Data, count: int) -> CudaRecipe:
    """That for a launch of `count` fits."""
    program = Solving.of(structure, task, is_weighted=structure.has_weights(data))
    return CudaRecipe(program, _threads_for(structure, task, count), reading_of(structure).curve)


def kernel_for(spec: CudaRecipe) -> CudaKernel:
    with _lock:
        return _compiled(*spec)


def has_room(structure: Structure) -> bool:
    """Whether a launch has the memory for a warp of this model, at any stage."""
    if (reading := reading_of(structure)).curve is None:
        return True
    threads = _threads_for(structure, None, 1)
    entries = structure.points * (structure.size + 1) * (WARP // threads)
    work = function_of(reading.curve, threads, False, _MEMORY[threads]).work
    return work + MOST_CALLS * entries * structure.dtype.itemsize <= MOST_MEMORY


def is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def launch(kernel: CudaKernel, blocks: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
    """XLA passes the kernel pointers to the inputs and then to the outputs."""
    # The configuration is an MLIR dictionary, whose strings escape a byte by its hexadecimal code.
    code = kernel.ptx.translate({ord(c): f"\\{ord(c):02X}" for c in '\\"\n\t'})
    config = (
        f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{code}", shared_mem_bytes = 0, '
        f"grid_x = {blocks}, grid_y = 1, grid_z = 1, block_x = {BLOCK}, block_y = 1, block_z = 1}}"
    )
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", outputs, custom_call_api_version=2, legacy_backend_config=config
    )
    return call(*inputs)


def run_task(
    spec: CudaRecipe,
    structure: Structure,
    data: Data,
    begin: Array,
    chosen: Array,
    most_warps: int = 2**31,
) -> dict[str, Array]:
    """The kernel's outputs by name, with a row for each fit, in one launch."""
    binding, count = Binding(structure, data), len(begin)
    kernel = kernel_for(spec)
    signature, memory = kernel.signature, kernel.memory.for_points(binding.reading.points)

    def turned(operand: Operand, array: Array) -> Array:
        return array.T if operand in kernel.transposed else array

    def like(operand: Operand) -> Any:
        shape = (count, operand.size)[:: -1 if operand in kernel.transposed else 1]
        return jax.ShapeDtypeStruct(shape, DTYPES[operand.type])

    warps = layers(-(-count * kernel.threads // WARP), min(most_warps, memory.most_warps))
    table = Launch.table(count, binding.reading.points, memory, warps, kernel.sizes)
    inputs = map(turned, signature.inputs, binding.of_solver(slice(None), begin))
    scratch = jax.ShapeDtypeStruct((max(warps[0] * sum(memory), 1),), np.uint8)
    outputs = launch(
        kernel,
        -(-warps[0] * WARP // BLOCK),
        [table, chosen.astype(np.int8), *inputs],
        [*map(like, signature.outputs), scratch],
    )
    return {o.name: turned(o, a) for o, a in zip(signature.outputs, outputs, strict=False)}


def reduce_traced(structure: Structure, task: Reduction, data: Data, rows: Array) -> Array:
    """A row of results for each row of arguments."""
    spec = spec_for(structure, task, data, len(rows))
    return next(iter(run_task(spec, structure, data, rows, jnp.ones(len(rows), bool)).values()))


def solve_traced(
    structure: Structure, stage: Stage, data: Data, begin: Array, chosen: Array
) -> tuple[Solution, Array]:
    """As `xla.kernels.solve_traced`, in one launch."""
    spec = spec_for(structure, stage, data, len(begin))
    return concluded(structure, stage, chosen, run_task(spec, structure, data, begin, chosen))


def concluded(
    structure: Structure, stage: Stage, chosen: Array, found: dict[str, Array]
) -> tuple[Solution, Array]:
    """The solutions and states among a stage's outputs."""
    count = len(chosen)

    def field(name: str, shape: Any) -> Array:
        """Nothing is written for a fit that is not chosen."""
        if shape is None:
            return None
        blank = Status.MASKED if name == "status" else 0 if name in INTEGER_TYPES else np.nan
        return jnp.where(chosen[:, None], found[name].astype(structure.dtype), blank).reshape(
            count, *shape
        )

    solution = Solution._make(
        map(field, Solution._fields, solution_shapes(structure, basis=stage.is_traced))
    )
    return solution, found.get(
        "state", jnp.zeros((count, State.length(structure.size)), structure.dtype)
    )
