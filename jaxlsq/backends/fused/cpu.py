"""Machine code for a processor, from a kernel's program."""

import ctypes
import math
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from jaxlsq.backends.fused.graph import BYTES, DTYPES, Graph
from jaxlsq.backends.fused.layouts import (
    CACHE_LINE,
    MOST_TOGETHER,
    FitPerLane,
    Layout,
    PointsAcrossLanes,
)
from jaxlsq.backends.fused.llvm import Printer
from jaxlsq.backends.fused.operands import Arguments
from jaxlsq.backends.fused.program import Evaluating, Solving
from jaxlsq.backends.fused.special import LIBRARY

CACHED_KERNELS = 64
LEAST_DEPTH = 64
"""The turns in a block of points. A longer curve has as many blocks as they have turns."""
HASTY_WORK = 2**21
"""Points times the square of the parameters, for which unoptimised code loses what it saved."""
REFILL_POINTS = 32
"""Refilling the lanes takes about as long as the model does at so many points, and so does the
solver's own share of a turn."""
_NO_MEMORY = np.empty(0, np.uint8)

# Subnormal numbers take an x86 processor a hundred times as long, and the tail of any peak has
# them. So a kernel flushes them to zero, as XLA does, and then restores its thread's setting.
_FLUSHING = {
    "x86_64": (
        """%setting = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %setting)
        %before = load i32, ptr %setting
        %flushing = or i32 %before, 32832
        store i32 %flushing, ptr %setting
        call void @llvm.x86.sse.ldmxcsr(ptr %setting)
        call void @solve(i64 %table)
        store i32 %before, ptr %setting
        call void @llvm.x86.sse.ldmxcsr(ptr %setting)""",
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
    ),
    "aarch64": (
        """%before = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %before, 16777216
        call void @llvm.aarch64.set.fpcr(i64 %flushing)
        call void @solve(i64 %table)
        call void @llvm.aarch64.set.fpcr(i64 %before)""",
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
    ),
}


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_supported(self) -> bool:
        """The generated functions rest on a fused multiply-add."""
        return self.architecture == "aarch64" or (self.architecture == "x86_64" and self.has("fma"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512dq") else 32 if self.has("avx2") else 16


@cache
def host() -> Processor:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    features = binding.get_host_cpu_features().flatten() if triple.startswith("x86_64") else ""
    return Processor(triple, binding.get_host_cpu_name(), features)


class Recipe(NamedTuple):
    """All that machine code depends on."""

    program: Solving | Evaluating
    fit_per_lane: bool
    vectors: bool
    processor: Processor


def module_text(graph: Graph, width: int, processor: Processor) -> str:
    """A module whose function `kernel` takes the address of the table of `Arguments`."""
    printer, (entry, declarations) = Printer(graph, width), _FLUSHING[processor.architecture]
    bits = 8 * processor.vector_bytes
    # Probes make a large frame touch its pages in order, as a stack's guard page needs.
    return f"""target triple = "{processor.triple}"
        define void @kernel(i64 %table) nounwind {{
        {entry}
        ret void
        }}
        define internal void @solve(i64 %argument0) noinline nounwind alignstack(64) "probe-stack"="inline-asm"
            "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" {{
        {printer.body}
        ret void
        }}
        {declarations}
        """ + "\n".join(printer.declarations.values())


def object_code(text: str, processor: Processor, *, optimised: bool = True) -> tuple[Any, bytes]:
    """A target machine, and the object file that it makes of a module."""
    from llvmlite import binding

    target = binding.Target.from_triple(processor.triple)
    machine = target.create_target_machine(
        processor.name, processor.features, opt=int(optimised), jit=True
    )
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.verify()
        return machine, machine.emit_object(module)


class MachineCode:
    """Call it with the address of a table. The interpreter's lock is released meanwhile."""

    def __init__(self, text: str, processor: Processor, *, optimised: bool) -> None:
        from llvmlite import binding

        machine, code = object_code(text, processor, optimised=optimised)
        # The engine owns the code, and frees it when this object goes.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(address)

    def __call__(self, table: int) -> None:
        self._function(table)


def layout_of(recipe: Recipe) -> Layout:
    """The layout, with the whole program written into its graph."""
    graph, signature = Graph(LIBRARY), recipe.program.signature()
    width = recipe.processor.vector_bytes // BYTES[signature.type] if recipe.vectors else 1
    kind = FitPerLane if recipe.fit_per_lane else PointsAcrossLanes
    layout = kind(graph, recipe.program.model, signature, Arguments(graph, signature), width)
    recipe.program.write(layout)
    return layout


class Kernel:
    def __init__(self, recipe: Recipe) -> None:
        layout = layout_of(recipe)
        self.recipe, self.signature, self.width = recipe, layout.signature, layout.width
        self.keeps, self.reserved = layout.keeps, layout.reserved
        self._text = module_text(layout.graph, layout.width, recipe.processor)
        self._code: MachineCode | None = None
        self._allowance = HASTY_WORK
        """The work that is left before the code is worth optimising; negative once it has been."""

    def _code_for(self, count: int, points: int) -> MachineCode:
        """A few small fits get code that compiles in a third of the time, and gives the same bits."""
        with _lock:
            work = count * points * (self.recipe.program.size + 1) ** 2
            if self._allowance >= 0:
                is_small = not self.recipe.fit_per_lane and work < HASTY_WORK / 32
                self._allowance = self._allowance - work if is_small else -1
                if self._code is None or self._allowance < 0:
                    self._code = MachineCode(
                        self._text, self.recipe.processor, optimised=self._allowance < 0
                    )
            return cast(MachineCode, self._code)

    def __call__(self, count: int, points: int, arrays: Sequence[np.ndarray]) -> None:
        """Run `count` fits. There is an array for each operand, whose shape is checked here."""
        signature, size = self.signature, BYTES[self.signature.type]
        if count < 1 or points < (1 if self.recipe.fit_per_lane else self.width):
            raise ValueError(f"A kernel cannot run {count} fits of {points} points.")
        lanes, turns = 0, -(-points // self.width)
        depth = max(math.isqrt(turns) // MOST_TOGETHER * MOST_TOGETHER, LEAST_DEPTH)
        if self.recipe.fit_per_lane:
            few, along = signature.scratch_before(None)
            lanes, turns, depth = (
                self.width * (8 * (1 + few) + size * along * (points + MOST_TOGETHER)),
                points,
                self.width * REFILL_POINTS // (points + REFILL_POINTS),
            )
        kept = (turns + MOST_TOGETHER) * self.width * size * len(signature.observed[0]) * self.keeps
        scratch = scratch_memory(lanes + kept + self.reserved)
        first = _address(scratch)
        words, held = [count, points, depth, first, first + lanes, first + lanes + kept], []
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
    return array.ctypes.data


_cached = lru_cache(maxsize=CACHED_KERNELS)(Kernel)
_lock = threading.Lock()


def kernel_for(recipe: Recipe) -> Kernel:
    with _lock:
        return _cached(recipe)
