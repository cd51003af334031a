"""Kernels for a processor, and how they are called."""

import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from jaxlsq.backends.fused.cpu.refilling import FitPerLane
from jaxlsq.backends.fused.ir.graph import BYTES, CACHE_LINE, DTYPES, I64, Graph, Node
from jaxlsq.backends.fused.ir.processor import MachineCode, Processor, module_text
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.curve import WholeCurve, function_of
from jaxlsq.backends.fused.model.points import Reading
from jaxlsq.backends.fused.solver.layouts import (
    MOST_TOGETHER,
    LaneLayout,
    PointsAcrossLanes,
)
from jaxlsq.backends.fused.solver.operands import Arguments, KernelSignature, Operand
from jaxlsq.backends.fused.solver.program import Evaluating, Solving

CACHED_KERNELS = 64
LEAST_DEPTH = 64
"""The turns in a block of points. A longer curve has as many blocks as they have turns."""
HASTY_WORK = 2**21
"""Points times the square of the parameters, for which unoptimised code loses what it saved."""
REFILL_POINTS = 16
"""Refilling the lanes takes about as long as the model does at so many points, and so does the
solver's own share of a turn."""
_NO_MEMORY = np.empty(0, np.uint8)

FEW_FITS = 32
"""Code is compiled in haste only if `HASTY_WORK` covers so many such fits."""


class KernelSpec(NamedTuple):
    """All that machine code depends on."""

    program: Solving | Evaluating
    fit_per_lane: bool
    vectors: bool
    processor: Processor


class ArgumentTable(Arguments):
    """The one argument points to whole numbers: the `HEADER`, and then two for each operand.

    They are its address, and the bytes from one row to the next. A row's entries are contiguous.
    """

    HEADER = (
        "count",
        "points",
        "depth",
        "lanes",
        "kept",
        "reserved",
        "curves",
        "work",
        "function",
        "sizes",
    )

    def __init__(self, graph: Graph, signature: KernelSignature) -> None:
        self.graph, self._table = graph, graph.pure("argument", I64, (), 0, varying=False)
        self._places = {operand: i for i, operand in enumerate(signature.operands)}
        for i, name in enumerate(self.HEADER):
            setattr(self, name, self._word(i))

    def _word(self, position: int) -> Node:
        return self.graph.load(self._table + 8 * position, I64, varying=False)

    def address(self, operand: Operand, fit: Any, position: Any) -> Node:
        place = len(self.HEADER) + 2 * self._places[operand]
        row = self._word(place) + (fit * self._word(place + 1) if operand.per_fit else 0)
        return row + position * BYTES[operand.type]

    def for_each_fit(self, visit: Callable[[Node], None]) -> None:
        def one(fit: Node, _: list[Node]) -> list[Node]:
            visit(fit)
            return []

        self.graph.count(0, self.count, [], one)


def layout_of(spec: KernelSpec) -> LaneLayout:
    """The layout, with the whole program written into its graph."""
    graph, signature = Graph(LIBRARY), spec.program.signature()
    width = spec.processor.vector_bytes // BYTES[signature.type] if spec.vectors else 1
    kind = FitPerLane if spec.fit_per_lane else PointsAcrossLanes
    layout = kind(graph, spec.program.model, signature, ArgumentTable(graph, signature), width)
    layout.registers = spec.processor.registers
    spec.program.write(layout)
    return layout


_optimised = lru_cache(maxsize=CACHED_KERNELS)(partial(MachineCode, optimised=True))


@lru_cache(maxsize=CACHED_KERNELS)
def _curve_code(curve: WholeCurve, fit_per_lane: bool, host: Processor) -> tuple[Any, ...]:
    """It serves every stage and length. With it go this length's bytes of memory, and its sizes.

    The code is a future: LLVM compiles it while Python writes the solver's kernel.
    """
    width = host.vector_bytes // curve.dtype.itemsize
    graph, *needs = function_of(curve, width, fit_per_lane)
    pool = ThreadPoolExecutor(1, thread_name_prefix="jaxlsq")
    code = pool.submit(_optimised, module_text(graph, width, host), host)
    pool.shutdown(wait=False)
    return code, *needs


class CpuKernel:
    def __init__(self, spec: KernelSpec) -> None:
        layout = layout_of(spec)
        self.spec, self.signature, self.width = spec, layout.signature, layout.width
        self.keeps, self.reserved, self.curves = layout.keeps, layout.reserved, layout.curves
        self._text = module_text(layout.graph, layout.width, spec.processor)
        self._code: MachineCode | None = None
        self._allowance = HASTY_WORK
        """The work that is left before the code is worth optimising; negative once it has been."""

    def _code_for(self, count: int, points: int) -> MachineCode:
        """A few small fits get code that compiles in half the time, and gives the same bits."""
        with _lock:
            work = count * points * (self.spec.program.size + 1) ** 2
            if self._allowance >= 0:
                is_small = not self.spec.fit_per_lane and work < HASTY_WORK / FEW_FITS
                self._allowance = self._allowance - work if is_small else -1
                if self._code is None or self._allowance < 0:
                    self._code = MachineCode(
                        self._text, self.spec.processor, optimised=self._allowance < 0
                    )
            return cast(MachineCode, self._code)

    def __call__(
        self,
        count: int,
        points: int,
        arrays: Sequence[np.ndarray],
        function: int = 0,
        work: int = 0,
        sizes: np.ndarray = _NO_MEMORY,
    ) -> None:
        """Run `count` fits. There is an array for each operand, whose shape is checked here.

        A whole curve's `function` is given by its address, with the bytes that it needs to `work`.
        """
        signature, size = self.signature, BYTES[self.signature.type]
        if count < 1 or points < (1 if self.spec.fit_per_lane else self.width):
            raise ValueError(f"A kernel cannot run {count} fits of {points} points.")
        lanes, turns = 0, -(-points // self.width)
        depth = max(math.isqrt(turns) // MOST_TOGETHER * MOST_TOGETHER, LEAST_DEPTH)
        if self.spec.fit_per_lane:
            few, along = signature.scratch_before(None)
            lanes, turns, depth = (
                self.width * (8 * (1 + few) + size * along * (points + MOST_TOGETHER)),
                points,
                self.width * REFILL_POINTS // (points + REFILL_POINTS),
            )
        kept = (turns + MOST_TOGETHER) * self.width * size * len(signature.observed[0]) * self.keeps
        # Each part begins on a line of the cache.
        lengths = [
            -(-part // CACHE_LINE) * CACHE_LINE
            for part in (lanes, kept, self.reserved, self.curves * points)
        ]
        scratch = scratch_memory(sum(lengths) + work)
        parts = itertools.accumulate(lengths, initial=_address(scratch))
        words, held = (
            [count, points, depth, *parts, function, _address(sizes) if function else 0],
            [],
        )
        for i, (operand, array) in enumerate(zip(signature.operands, arrays, strict=True)):
            length = points if operand.size is None else operand.size
            shape = (count, length) if operand.per_fit else (length,)
            if array.shape != shape or array.dtype != DTYPES[operand.type]:
                raise ValueError(f"{operand} was given {array.dtype} of shape {array.shape}.")
            if not (array.flags.aligned and (length == 1 or array.strides[-1] == array.itemsize)):
                if i >= len(signature.inputs):
                    raise ValueError(f"The rows of {operand} are not contiguous.")
                held.append(array := np.array(array, order="C"))
            words += _address(array), array.strides[0]
        table = (ctypes.c_int64 * len(words))(*words)
        self._code_for(count, points)(ctypes.addressof(table))


def scratch_memory(size: int) -> np.ndarray:
    """Aligned bytes that read as NaN: a missing y, in a lane with no fit or past a curve's end."""
    if not size:
        return _NO_MEMORY
    memory = np.full(size + CACHE_LINE, 255, np.uint8)
    return memory[-_address(memory) % CACHE_LINE :][:size]


def _address(array: np.ndarray) -> int:
    """The first way takes a quarter of the time, but only for a whole array that can be written."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(Any, array)))
    return array.ctypes.data


_cached = lru_cache(maxsize=CACHED_KERNELS)(CpuKernel)
_lock = threading.Lock()


def kernel_for(spec: KernelSpec) -> CpuKernel:
    with _lock:
        return _cached(spec)


def launch(spec: KernelSpec, reading: Reading, count: int, arrays: Sequence[np.ndarray]) -> None:
    """Run `count` fits of this model, and compile what that needs."""
    if reading.curve is None:
        return kernel_for(spec)(count, reading.points, arrays)
    with _lock:
        code, *needs = _curve_code(reading.curve, spec.fit_per_lane, spec.processor)
    return kernel_for(spec)(count, reading.points, arrays, code.result().address, *needs)
