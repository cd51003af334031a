"""Prints a kernel's graphs for an NVIDIA GPU, as LLVM's text and then as PTX."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from jaxlsq.backends.fused.cuda.launching import WARP
from jaxlsq.backends.fused.cuda.layouts import FitPerWarp
from jaxlsq.backends.fused.ir.graph import BYTES, F32, SCRATCH, SHARED, Graph, Node
from jaxlsq.backends.fused.ir.llvm import Printer, parsed

CACHED_MODULES = 64
TRIPLE, ARCHITECTURE = "nvptx64-nvidia-cuda", "sm_70"
"""The oldest that JAX runs on. PTX for it is compiled for any later card."""
_ATTRIBUTES = 'convergent nounwind "denormal-fp-math-f32"="preserve-sign,preserve-sign"'


class PtxPrinter(Printer):
    """Every value is a scalar of one thread. A varying one differs between those of a warp."""

    SPACES: ClassVar[dict[Any, int]] = {None: 1, SHARED: 3, SCRATCH: 5}

    def is_vector(self, node: Node) -> bool:
        return False

    def _register(self, name: str, step: Callable[[str], str]) -> str:
        return step(self.intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}", "i32"))

    def _sync(self) -> str:
        return self.intrinsic("llvm.nvvm.bar.warp.sync", "void", "i32 -1")

    def instruction(self, node: Node, step: Callable[[str], str]) -> str:
        if node.op == "invoke":
            return f"call void @curve({self.typed(node.args[1])})"
        return super().instruction(node, step)

    def pointer(self, node: Node, step: Callable[[str], str]) -> str:
        address = self.name_of(node.args[0])
        if node.varying and self.width > 1:
            lane = step(f"zext i32 {self._register('laneid', step)} to i64")
            address = step(f"add i64 {address}, {step(f'mul i64 {lane}, {BYTES[node.type]}')}")
        if node.op == "store" and node.attr == SHARED and self.width > 1:
            # The warp has one copy, and none of its threads may still be reading that.
            self.emit(node, self._sync())
        kind = f"ptr addrspace({self.SPACES[node.attr]})"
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
            case "gather":
                place = step(f"inttoptr {self.typed(node.args[0])} to ptr addrspace(1)")
                return f"load {self.type(node)}, ptr addrspace(1) {place}, align {BYTES[node.type]}"
            case "sync":
                return self._sync()
            case "ballot":
                return self.intrinsic(
                    "llvm.nvvm.vote.ballot.sync", "i32", *map(self.typed, node.args)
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


class CurvePrinter(PtxPrinter):
    """The function of a model that mixes its points has all its memory from the launch."""

    SPACES: ClassVar[dict[Any, int]] = {None: 1, SCRATCH: 1}


class Text(NamedTuple):
    """A function in LLVM's text, and the declarations of what it calls."""

    definition: str
    declarations: tuple[str, ...]


def kernel_text(layout: FitPerWarp) -> Text:
    """The loop of the solver's steps is named, for those who count or profile it."""
    printer, numbers = PtxPrinter(layout.graph, layout.width), 3 + len(layout.signature.operands)
    lines = [
        f"@shared = internal addrspace(3) global [{max(layout.shared, 8)} x i8] undef, align 8",
        f"define ptx_kernel void @kernel({', '.join(f'i64 %argument{i}' for i in range(numbers))})",
        _ATTRIBUTES + " {",
        f"%memory = alloca [{layout.reserved} x i8], align 8",
        "%local = addrspacecast ptr %memory to ptr addrspace(5)",
        "br label %body",
        re.sub(rf"\bloop{layout.steps}\b", "steps", printer.body),
        "ret void\n}",
    ]
    return Text("\n".join(lines), tuple(printer.declarations.values()))


def curve_text(graph: Graph, threads: int) -> Text:
    printer = CurvePrinter(graph, threads)
    head = f"define internal void @curve(i64 %argument0) noinline {_ATTRIBUTES} {{"
    return Text(f"{head}\n{printer.body}\nret void\n}}", tuple(printer.declarations.values()))


def module_text(*parts: Text) -> str:
    declarations = dict.fromkeys(line for part in parts for line in part.declarations)
    return "\n".join([f'target triple = "{TRIPLE}"', *(p.definition for p in parts), *declarations])


@lru_cache(maxsize=CACHED_MODULES)
def assembly(text: str) -> str:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(TRIPLE)
    with target.create_target_machine(ARCHITECTURE, "+ptx70") as machine, parsed(text) as module:
        return machine.emit_assembly(module)
