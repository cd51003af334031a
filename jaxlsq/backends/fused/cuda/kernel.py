"""The same scalar program as PTX, which XLA launches: a whole stage of every fit at once."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cuda.parking import park
from jaxlsq.backends.fused.ir.graph import (
    BYTES,
    DTYPES,
    F32,
    I8,
    I32,
    I64,
    SCRATCH,
    SHARED,
    Graph,
    Node,
)
from jaxlsq.backends.fused.ir.llvm import Printer, parsed
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.reading import reading_of
from jaxlsq.backends.fused.solver.binding import Binding
from jaxlsq.backends.fused.solver.layouts import PointsAcrossLanes
from jaxlsq.backends.fused.solver.operands import Arguments, KernelSignature, Operand
from jaxlsq.backends.fused.solver.program import Solving
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.solve import Stage, solution_shapes
from jaxlsq.solvers.state import State
from jaxlsq.status import Status

CACHED_KERNELS = 64
WARP, BLOCK = 32, 64
"""Threads. A small block has more shared memory for each, and waits for fewer slow fits."""
MOST_IN_A_THREAD = 6
"""With more parameters, the sums and the solver's state no longer fit in a thread's registers."""
LONGEST_IN_A_THREAD = 1024
BLOCK_TURNS = 256
"""A warp adds up so many points in each thread before it adds those sums to its total."""
MOST_SHARED = 48 * 2**10
"""The bytes of shared memory that every card gives a block."""
ADDRESS_SPACES = {None: 1, SHARED: 3, SCRATCH: 5}
ARCHITECTURE = "sm_70"
"""The oldest that JAX runs on. PTX for it is compiled for any later card."""


class Launch(Arguments):
    """The arguments are pointers: to the counts of fits and points, to flags, and to each operand.

    Neighbouring threads are to touch neighbouring memory. So with a fit in each thread an operand
    has the fits last, and with a fit in each warp it has them first.
    """

    def __init__(self, graph: Graph, signature: KernelSignature, threads: int) -> None:
        self.graph, self.threads = graph, threads
        sizes, self._flags, *pointers = (
            graph.pure("argument", I64, (), i, varying=False)
            for i in range(2 + len(signature.operands))
        )
        self._pointers = dict(zip(signature.operands, pointers, strict=True))
        self.count, self.points = (
            graph.load(sizes + 4 * i, I32, varying=False).convert(I64) for i in (0, 1)
        )
        self.depth = graph.constant(BLOCK_TURNS, I64)
        self.reserved = graph.pure("local", I64, (), varying=False)

    def address(self, operand: Operand, fit: Any, position: Any) -> Node:
        if operand.per_fit and self.threads == 1:
            position = position * self.count + fit
        elif operand.per_fit:
            position = fit * (self.points if operand.size is None else operand.size) + position
        return self._pointers[operand] + position * BYTES[operand.type]

    def for_each_fit(self, visit: Callable[[Node], None]) -> None:
        """All the threads of a warp that shares a fit go the same way here, and everywhere."""
        graph = self.graph
        block, thread = (graph.pure("register", I64, (), r, False) for r in ("ctaid.x", "tid.x"))
        fit = block * BLOCK + thread >> self.threads.bit_length() - 1

        def if_chosen() -> None:
            chosen = graph.load(self._flags + fit, I8, varying=False).ne(0)
            graph.when(chosen, lambda: visit(fit))

        graph.when(fit < self.count, if_chosen)


class InThreads(PointsAcrossLanes):
    """A lane is a thread. There is one for each fit, or a warp of them."""

    can_keep, most_unrolled, shared = False, 3500, 0

    @property
    def has_vectors(self) -> bool:
        return False

    def build(self, program: Callable[[], list[list[Node]]]) -> None:
        super().build(program)
        graph, size, fits = self.graph, BYTES[self.type], BLOCK // self.width
        fit = graph.pure("register", I64, (), "tid.x", False) >> self.width.bit_length() - 1
        first = graph.pure("shared", I64, (), varying=False) + fit * size
        slots = park(graph, MOST_SHARED // (fits * size), lambda slot: first + slot * fits * size)
        self.shared = slots * fits * size


class PtxPrinter(Printer):
    """Every value is a scalar of one thread. A varying one differs between those of a warp."""

    def is_vector(self, node: Node) -> bool:
        return False

    def _register(self, name: str, step: Callable[[str], str]) -> str:
        return step(self.intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}", "i32"))

    def pointer(self, node: Node, step: Callable[[str], str]) -> str:
        address = self.name_of(node.args[0])
        if node.varying and self.width > 1:
            lane = step(f"zext i32 {self._register('laneid', step)} to i64")
            address = step(f"add i64 {address}, {step(f'mul i64 {lane}, {BYTES[node.type]}')}")
        if node.op == "store" and node.attr == SHARED and self.width > 1:
            # The warp has one copy, and none of its threads may still be reading that.
            self.emit(node, self.intrinsic("llvm.nvvm.bar.warp.sync", "void", "i32 -1"))
        kind = f"ptr addrspace({ADDRESS_SPACES[node.attr]})"
        return f"{kind} {step(f'inttoptr i64 {address} to {kind}')}"

    def across_lanes(self, node: Node, step: Callable[[str], str]) -> str:
        match node.op:
            case "local":
                return "ptrtoint ptr addrspace(5) %local to i64"
            case "shared":
                return "ptrtoint ptr addrspace(3) @shared to i64"
            case "register":
                return f"zext i32 {self._register(node.attr, step)} to i64"
            case "lane":
                return f"zext i32 {self._register('laneid', step)} to i64"
            case "any" if self.width > 1:
                return self.intrinsic(
                    "llvm.nvvm.vote.any.sync", "i1", "i32 -1", self.typed(node.args[0])
                )
            case "pair":
                return self._paired(node, step)
        # Once the lanes are joined each has the total, so the first is as good as its own.
        return self.name_of(node.args[0])

    def _paired(self, node: Node, step: Callable[[str], str]) -> str:
        """A shuffle moves 32 bits, and takes its lane modulo the warp."""
        twice = step(f"shl i32 {self._register('laneid', step)}, 1")
        source = step(f"add i32 {twice}, {node.attr}")

        def shuffled(word: str) -> str:
            operands = ("i32 -1", f"i32 {word}", f"i32 {source}", f"i32 {WARP - 1}")
            return step(self.intrinsic("llvm.nvvm.shfl.sync.idx.i32", "i32", *operands))

        value = self.typed(node.args[0])
        if node.type == F32:
            return f"bitcast i32 {shuffled(step(f'bitcast {value} to i32'))} to float"
        words, both = step(f"bitcast {value} to <2 x i32>"), "poison"
        for i in (0, 1):
            word = shuffled(step(f"extractelement <2 x i32> {words}, i32 {i}"))
            both = step(f"insertelement <2 x i32> {both}, i32 {word}, i32 {i}")
        return f"bitcast <2 x i32> {both} to double"


class CudaRecipe(NamedTuple):
    """All that the PTX depends on."""

    program: Solving
    threads: int


class CudaKernel(NamedTuple):
    signature: KernelSignature
    threads: int
    """For each fit."""
    text: str
    """LLVM's."""
    ptx: str


def threads_for(size: int, points: int) -> int:
    is_large = size > MOST_IN_A_THREAD or points > LONGEST_IN_A_THREAD
    return WARP if is_large and points >= WARP else 1


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(program: Solving, threads: int) -> CudaKernel:
    from llvmlite import binding

    graph, signature = Graph(LIBRARY), program.signature()
    layout = InThreads(graph, program.model, signature, Launch(graph, signature, threads), threads)
    program.write(layout)
    printer, numbers = PtxPrinter(graph, threads), range(2 + len(signature.operands))
    text = "\n".join(
        [
            'target triple = "nvptx64-nvidia-cuda"',
            f"@shared = internal addrspace(3) global [{max(layout.shared, 8)} x i8] undef, align 8",
            f"define ptx_kernel void @kernel({', '.join(f'i64 %argument{i}' for i in numbers)})",
            'nounwind "denormal-fp-math-f32"="preserve-sign,preserve-sign" {',
            f"%memory = alloca [{layout.reserved} x i8], align 8",
            "%local = addrspacecast ptr %memory to ptr addrspace(5)",
            "br label %body",
            printer.body,
            "ret void",
            "}",
            *printer.declarations.values(),
        ]
    )
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    with target.create_target_machine(ARCHITECTURE, "+ptx70") as machine, parsed(text) as module:
        return CudaKernel(signature, threads, text, machine.emit_assembly(module))


_lock = threading.Lock()


def spec_for(structure: Structure, stage: Stage, data: Data) -> CudaRecipe:
    program = Solving.of(structure, stage, is_weighted=structure.has_weights(data))
    return CudaRecipe(program, threads_for(structure.size, reading_of(structure).points))


def kernel_for(spec: CudaRecipe) -> CudaKernel:
    with _lock:
        return _compiled(*spec)


def is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def launch(kernel: CudaKernel, blocks: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
    """XLA passes the kernel pointers to the inputs and then to the outputs."""
    # The configuration is an MLIR dictionary, whose strings escape a byte by its hexadecimal code.
    ptx = kernel.ptx.translate({ord(c): f"\\{ord(c):02X}" for c in '\\"\n\t'})
    config = (
        f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{ptx}", shared_mem_bytes = 0, '
        f"grid_x = {blocks}, grid_y = 1, grid_z = 1, block_x = {BLOCK}, block_y = 1, block_z = 1}}"
    )
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", outputs, custom_call_api_version=2, legacy_backend_config=config
    )
    return call(*inputs)


def solve_traced(
    structure: Structure, stage: Stage, data: Data, begin: Array, chosen: Array
) -> tuple[Solution, Array]:
    """As `xla.kernels.solve_traced`, in one launch."""
    binding, count = Binding(structure, data), len(begin)
    kernel = kernel_for(spec_for(structure, stage, data))
    signature, fits_last = kernel.signature, kernel.threads == 1
    pairs = zip(signature.inputs, binding.of_solver(slice(None), begin), strict=True)
    inputs = [array.T if operand.per_fit and fits_last else array for operand, array in pairs]
    shapes = [
        (operand.size, count) if fits_last else (count, operand.size)
        for operand in signature.outputs
    ]
    outputs = launch(
        kernel,
        -(-count * kernel.threads // BLOCK),
        [np.array([count, binding.reading.points], np.int32), chosen.astype(np.int8), *inputs],
        [
            jax.ShapeDtypeStruct(s, DTYPES[o.type])
            for s, o in zip(shapes, signature.outputs, strict=True)
        ],
    )
    found = {
        o.name: a.T if fits_last else a for o, a in zip(signature.outputs, outputs, strict=True)
    }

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
