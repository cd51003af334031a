"""The integrator as a kernel of its own: for plain numbers, and within XLA's code on one CPU.

XLA would take a second or more to compile each of its copies of the integrator, and a fit has many.
"""

import ctypes
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from jaxlsq import buffers
from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cpu.kernel import CACHED_KERNELS, scratch_memory
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.ir.graph import F64, I64, Graph
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.lazy import Lazy, UnsupportedError, flat_index
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.odes import integrated
from jaxlsq.backends.fused.model.points import as_floats, carried
from jaxlsq.backends.fused.model.stored import Buffer, Memory, as_node
from jaxlsq.ode.primitives import IMPLEMENTATIONS, Mapped, integrator_of, on_xla
from jaxlsq.ode.system import System
from jaxlsq.problem.problem import standard_length


class _Code(NamedTuple):
    machine: processor.MachineCode
    work: int
    """The bytes of memory that it needs."""
    shapes: list[tuple[int, ...]]

    def __call__(self, args: Iterable[np.ndarray]) -> list[np.ndarray]:
        """What `integrate` gives, in double precision."""
        results = [np.empty(shape) for shape in self.shapes]
        operands = (np.ascontiguousarray(as_floats(arg, 0, results[0].dtype)) for arg in args)
        arrays = [scratch_memory(self.work), *results, *operands]
        table = (ctypes.c_int64 * len(arrays))(*(array.ctypes.data for array in arrays))
        self.machine(ctypes.addressof(table))
        return results


@lru_cache(maxsize=CACHED_KERNELS)
def _code(
    system: System, moving: tuple[int, ...], mapped: Mapped, types: Any, *, optimised: bool
) -> _Code | None:
    """It takes a table of addresses: its memory, the two results and the operands."""
    graph, host = Graph(LIBRARY), processor.host()
    if not host.is_supported or any(dtype.kind == "c" for _, dtype in types):
        return None
    table = graph.pure("argument", I64, (), 0, varying=False)
    work, *addresses = (
        graph.load(table + 8 * i, I64, varying=False) for i in range(3 + len(types))
    )
    places, memory = (
        [Buffer(address, [F64], False, 1) for address in addresses],
        Memory(graph, work, 1),
    )

    def given(buffer: Buffer, shape: Any, dtype: np.dtype) -> tuple[Lazy, np.dtype]:
        def at(index: Any) -> Any:
            entry = buffer.read(flat_index([*map(as_node, index)], shape))
            return carried(entry, scalars.type_of(dtype))

        return Lazy(shape, at, is_addressed=True), dtype

    args = [given(buffer, *each) for buffer, each in zip(places[2:], types, strict=True)]
    try:
        found = integrated(memory, system, moving, mapped, args, varying=False, writes_out=False)
    except (UnsupportedError, RecursionError):
        return None
    for array, buffer in zip(found, places, strict=False):
        memory.each(array, buffer.write)
    machine = processor.MachineCode(
        processor.module_text(graph, 1, host), host, optimised=optimised
    )
    return _Code(machine, memory.size, [array.shape for array in found])


def solved_at_once(system: System, leaves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The states `(m, n)`, and the time reached and the steps taken."""
    # Times that are NaN cost next to nothing, and let many lengths share their code.
    count, times = len(leaves[0]), np.full(standard_length(len(leaves[0])), np.nan)
    times[:count], leaves = leaves[0], [times, *leaves[1:]]
    code = _code(system, (), (), tuple((a.shape, a.dtype) for a in leaves), optimised=False)
    states, progress = code(leaves) if code else jax.device_get(integrator_of(system, ())(*leaves))
    return np.array(states[:count, 0]), progress


def _called(system: System, moving: tuple[int, ...], mapped: Mapped, *args: Array) -> Any:
    """As `on_xla`."""
    types = tuple((arg.shape, arg.dtype) for arg in args)
    if not (buffers.EXISTS and (code := _code(system, moving, mapped, types, optimised=True))):
        return on_xla(system, moving, mapped, *args)

    def call(_: Any, outs: list[Any], *args: Any) -> None:
        for out, found in zip(outs, code(map(np.asarray, args)), strict=True):
            np.asarray(out)[...] = found

    shapes = [jax.ShapeDtypeStruct(shape, args[0].dtype) for shape in code.shapes]
    return buffers.on_buffers(call, shapes)(*args)


def _lowering(function: Any, is_multiple: bool, context: Any, *args: Any, **params: Any) -> Any:
    """Code that calls Python can neither be exported nor be shared between devices."""
    module = context.module_context
    is_exported = getattr(getattr(module, "lowering_parameters", None), "for_export", True)
    is_alone = getattr(getattr(module, "axis_context", None), "num_devices", None) == 1
    run = _called if is_alone and not is_exported else on_xla
    return mlir.lower_fun(partial(function, run=run), is_multiple)(context, *args, **params)


for _primitive, _function in IMPLEMENTATIONS.items():
    mlir.register_lowering(
        _primitive, partial(_lowering, _function, _primitive.multiple_results), "cpu"
    )
