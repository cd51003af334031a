"""The same scalar program as PTX, which XLA launches: a whole stage of every fit at once."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.binding import Binding
from jaxlsq.backends.fused.graph import BYTES, DTYPES, F32, I8, I32, I64, Graph, Node
from jaxlsq.backends.fused.layouts import PointsAcrossLanes
from jaxlsq.backends.fused.llvm import Printer, parsed
from jaxlsq.backends.fused.operands import Arguments, Operand, Signature
from jaxlsq.backends.fused.program import Solving
from jaxlsq.backends.fused.special import LIBRARY
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers.conclusion import WHOLE_NUMBERS, Solution
from jaxlsq.solvers.levenberg import State
from jaxlsq.solvers.solve import Stage, solution_shapes
from jaxlsq.status import Status

CACHED_KERNELS = 64
WARP, BLOCK = 32, 128
"""Threads. Two such blocks fit on a multiprocessor even at 255 registers a thread."""
MOST_IN_A_THREAD = 6
"""With more parameters, the sums and the solver's state no longer fit in a thread's registers."""
LONGEST_IN_A_THREAD = 1024
BLOCK_TURNS = 256
"""A warp adds up so many points in each thread before it adds those sums to its total."""
ARCHITECTURE = "sm_70"
"""The oldest that JAX runs on. PTX for it is compiled for any later card."""


class Launch(Arguments):
    """The arguments are pointers: to the counts of fits and points, to flags, and to each operand.

    Neighbouring threads are to touch neighbouring memory. So with a fit in each thread an operand
    has the fits last, and with a fit in each warp it has them first.
    """

    def __init__(self, graph: Graph, signature: Signature, threads: int) -> None:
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
        fit = graph.pure("thread", I64, (), varying=False) >> self.threads.bit_length() - 1

        def if_chosen() -> None:
            chosen = graph.load(self._flags + fit, I8, varying=False).ne(0)
            graph.when(chosen, lambda: visit(fit))

        graph.when(fit < self.count, if_chosen)


class InThreads(PointsAcrossLanes):
    """A lane is a thread. There is one for each fit, or a warp of them."""

    can_keep, most_unrolled = False, 3500

    @property
    def has_vectors(self) -> bool:
        return False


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
        kind = "ptr addrspace(5)" if node.attr else "ptr addrspace(1)"
        return f"{kind} {step(f'inttoptr i64 {address} to {kind}')}"

    def across_lanes(self, node: Node, step: Callable[[str], str]) -> str:
        match node.op:
            case "local":
                return "ptrtoint ptr addrspace(5) %local to i64"
            case "thread":
                block, thread = (
                    step(f"zext i32 {self._register(r, step)} to i64") for r in ("ctaid.x", "tid.x")
                )
                return f"add i64 {step(f'mul i64 {block}, {BLOCK}')}, {thread}"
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


class Kernel(NamedTuple):
    signature: Signature
    threads: int
    """For each fit."""
    text: str
    """LLVM's."""
    ptx: str


def threads_for(size: int, points: int) -> int:
    is_large = size > MOST_IN_A_THREAD or points > LONGEST_IN_A_THREAD
    return WARP if is_large and points >= WARP else 1


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(program: Solving, threads: int) -> Kernel:
    from llvmlite import binding

    graph, signature = Graph(LIBRARY), program.signature()
    layout = InThreads(graph, program.model, signature, Launch(graph, signature, threads), threads)
    program.write(layout)
    printer, numbers = PtxPrinter(graph, threads), range(2 + len(signature.operands))
    text = "\n".join(
        [
            'target triple = "nvptx64-nvidia-cuda"',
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
        return Kernel(signature, threads, text, machine.emit_assembly(module))


_lock = threading.Lock()


def kernel_for(form: Form, stage: Stage, binding: Binding, *, keeps_basis: bool) -> Kernel:
    program = Solving.of(form, stage, is_weighted=binding.is_weighted, keeps_basis=keeps_basis)
    with _lock:
        return _compiled(program, threads_for(form.size, binding.reading.points))


def launch(kernel: Kernel, blocks: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
    """XLA passes the kernel pointers to the inputs and then to the outputs."""
    # The configuration is an MLIR dictionary, whose strings escape a byte by its hexadecimal code.
    ptx = kernel.ptx.translate({ord(c): f"\\{ord(c):02X}" for c in '\\"\n\t'})
    shape = {
        "grid_x": blocks,
        "grid_y": 1,
        "grid_z": 1,
        "block_x": BLOCK,
        "block_y": 1,
        "block_z": 1,
    }
    sizes = ", ".join(
        f"{name} = {size}" for name, size in (shape | {"shared_mem_bytes": 0}).items()
    )
    config = f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{ptx}", {sizes}}}'
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", outputs, custom_call_api_version=2, legacy_backend_config=config
    )
    return call(*inputs)


def solve_traced(
    form: Form, stage: Stage, data: Data, begin: Array, chosen: Array, *, keeps_basis: bool = True
) -> tuple[Solution, Array]:
    """As `xla.kernels.solve_traced`, in one launch."""
    binding, count = Binding(form, data), len(begin)
    kernel = kernel_for(form, stage, binding, keeps_basis=keeps_basis)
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
        blank = Status.MASKED if name == "status" else 0 if name in WHOLE_NUMBERS else np.nan
        return jnp.where(chosen[:, None], found[name].astype(form.dtype), blank).reshape(
            count, *shape
        )

    solution = Solution._make(
        map(field, Solution._fields, solution_shapes(form, basis=keeps_basis))
    )
    return solution, found.get("state", jnp.zeros((count, State.length(form.size)), form.dtype))
