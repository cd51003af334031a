"""`solve_ode` with plain numbers, by a kernel of its own, which compiles sooner than XLA's code."""

import ctypes
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.backends.fused.cpu.kernel import CACHED_KERNELS, scratch_memory
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.ir.graph import F64, I64, Graph
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.lazy import Lazy, UnsupportedError, flat_index
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.odes import integrated
from jaxlsq.backends.fused.model.points import as_floats, carried
from jaxlsq.backends.fused.model.stored import Buffer, Memory, as_node
from jaxlsq.ode.primitives import integrator_of
from jaxlsq.ode.system import System
from jaxlsq.problem.problem import standard_length


@lru_cache(maxsize=CACHED_KERNELS)
def _code(system: System, types: tuple[Any, ...]) -> tuple[processor.MachineCode, int] | None:
    """It takes a table of addresses: its memory, the two results and the operands."""
    graph, host = Graph(LIBRARY), processor.host()
    if not host.is_supported or any(dtype.kind == "c" for _, dtype in types):
        return None
    table = graph.pure("argument", I64, (), 0, varying=False)
    work, *addresses = (
        graph.load(table + 8 * i, I64, varying=False) for i in range(3 + len(types))
    )
    buffers, memory = (
        [Buffer(address, [F64], False, 1) for address in addresses],
        Memory(graph, work, 1),
    )

    def given(buffer: Buffer, shape: Any, dtype: np.dtype) -> tuple[Lazy, np.dtype]:
        def at(index: Any) -> Any:
            entry = buffer.read(flat_index([*map(as_node, index)], shape))
            return carried(entry, scalars.type_of(dtype))

        return Lazy(shape, at, is_addressed=True), dtype

    args = [given(buffer, *each) for buffer, each in zip(buffers[2:], types, strict=True)]
    try:
        found = integrated(memory, system, (), (), args, varying=False, writes_out=False)
    except (UnsupportedError, RecursionError):
        return None
    for array, buffer in zip(found, buffers, strict=False):
        memory.each(array, buffer.write)
    text = processor.module_text(graph, 1, host)
    return processor.MachineCode(text, host, optimised=False), memory.size


def solved_at_once(system: System, leaves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The states `(m, n)`, and the time reached and the steps taken."""
    # Times that are NaN cost next to nothing, and let many lengths share their code.
    count, times = len(leaves[0]), np.full(standard_length(len(leaves[0])), np.nan)
    times[:count], leaves = leaves[0], [times, *leaves[1:]]
    if (found := _code(system, tuple((leaf.shape, leaf.dtype) for leaf in leaves))) is None:
        states, progress = jax.device_get(integrator_of(system, ())(*leaves))
        return np.array(states[:count, 0]), progress
    results = np.empty((len(leaves[0]), len(leaves[1]))), np.empty(2)
    operands = (np.ascontiguousarray(as_floats(leaf, 0, results[1].dtype)) for leaf in leaves)
    arrays = [scratch_memory(found[1]), *results, *operands]
    table = (ctypes.c_int64 * len(arrays))(*(array.ctypes.data for array in arrays))
    found[0](ctypes.addressof(table))
    return results[0][:count], results[1]
