"""Prints a graph as LLVM's text. It is already optimised, so only code generation is left."""

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, F32, F64, SHARED, Graph, Loop, Node, Region

_INSTRUCTIONS = {
    # For floats, and for whole numbers.
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", "sdiv"),
    "lt": ("fcmp olt", "icmp slt"),
    "le": ("fcmp ole", "icmp sle"),
    "eq": ("fcmp oeq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne"),
    **{name: (name, name) for name in ("and", "or", "xor", "shl", "lshr", "ashr")},
}
_EFFECTS = ("store", "invoke", "sync")
"""The instructions that have no value."""
_INTRINSICS = {
    **{name: name for name in ("sqrt", "fma", "floor", "ceil", "trunc", "copysign", "ctpop")},
    "abs": "fabs",
    "round": "roundeven",
}


@contextmanager
def parsed(text: str) -> Iterator[Any]:
    """A module in a context of its own, so that all its memory is given back."""
    from llvmlite import binding

    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.verify()
        yield module


def live_nodes(graph: Graph) -> set[Node]:
    """Those that some write to memory depends on."""
    live: set[Node] = set()

    def writes(region: Region) -> Iterator[Node]:
        for statement in region.statements:
            inner = [write for part in regions_of(statement) for write in writes(part)]
            yield from inner
            if inner or statement.op in (*_EFFECTS, "return"):
                yield statement

    stack = list(writes(graph.root))
    while stack:
        if (node := stack.pop()) in live:
            continue
        live.add(node)
        stack += node.args
        if node.op == "phi":
            stack.append(node.attr.updates[node])
        elif node.op == "loop":
            stack.append(node.attr.again)
        elif node.op == "result" and node.args[0].op == "loop":
            stack.append(node.args[0].attr.carried[node.attr])
        elif node.op == "result":
            stack += [values[node.attr] for _, values in node.args[0].attr]
    return live


def regions_of(statement: Node) -> list[Region]:
    if statement.op == "branch":
        return [region for region, _ in statement.attr]
    return [statement.attr.region] if statement.op == "loop" else []


def _interleaved(loop: Loop, live: set[Node]) -> list[Node]:
    """The work of a loop's turn that does not wait for the turn before, shallowest first.

    In this order independent chains alternate, so the processor has another to go on with while
    one waits for its last result.
    """
    stack = [loop.updates[node] for node in loop.carried if node in live]
    stack += [statement for statement in loop.region.statements if statement in live]
    nodes: set[Node] = set()
    while stack:
        if (node := stack.pop()) not in nodes and node.region is loop.region:
            nodes.add(node)
            stack += node.args
    levels: dict[Node, float] = {}
    for node in sorted(nodes, key=lambda node: node.number):
        deepest = max((levels.get(arg, 0) for arg in node.args), default=0)
        levels[node] = math.inf if node.op == "phi" and node.varying else deepest + 1
    return sorted((node for node in levels if levels[node] < math.inf), key=levels.__getitem__)


class Printer:
    """A varying value is a vector of `width` lanes. The kernel's arguments are `%argument0` on."""

    def __init__(self, graph: Graph, width: int) -> None:
        self.width, self.declarations = width, {}  # type: ignore[var-annotated]
        self._steps = itertools.count()
        self._live = live_nodes(graph)
        self._names: dict[Node, str] = {}
        self._lines: dict[Region, list[str]] = {}
        self._labels: dict[Region, str] = {}
        self._results: dict[Node, list[Node]] = {}
        for node in self._live:
            if node.op == "result":
                self._results.setdefault(node.args[0], []).append(node)
        self.body = "\n".join(self._region(graph.root, "body"))

    # Text of types and values.

    def is_vector(self, node: Node) -> bool:
        return node.varying and self.width > 1

    def type(self, node: Node, kind: str | None = None) -> str:
        kind = kind or node.type
        scalar = "double" if kind == F64 else "float" if kind == F32 else kind
        return f"<{self.width} x {scalar}>" if self.is_vector(node) else scalar

    def name_of(self, node: Node) -> str:
        return self._names[node]

    def typed(self, node: Node) -> str:
        return f"{self.type(node)} {self.name_of(node)}"

    def _constant(self, node: Node) -> str:
        text = str(node.attr).lower()
        if node.type[0] == "f":
            text = "0x" + struct.pack(">d", node.attr).hex()
        if not self.is_vector(node):
            return text
        return f"splat ({self.type(node).partition(' x ')[2][:-1]} {text})"

    def intrinsic(self, name: str, result: str, *args: str) -> str:
        """A call, for typed `args`."""
        types = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args)
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(args)})"

    def emit(self, node: Node, text: str) -> None:
        """An instruction with no value, ahead of the node's own."""
        self._lines[node.region].append(text)

    # Order.

    def _name(self, wanted: Node) -> str:
        """Print what a value needs, each in its own region, as late as it can be."""
        names, stack = self._names, [wanted]
        while stack:
            node = stack[-1]
            if node in names:
                stack.pop()
            elif missing := [arg for arg in reversed(node.args) if arg not in names]:
                stack += missing
            else:
                self._define(stack.pop())
        return names[wanted]

    def _define(self, node: Node) -> None:
        if node.op == "const":
            self._names[node] = self._constant(node)
            return
        name, lines = f"%v{node.number}", self._lines[node.region]

        def step(text: str) -> str:
            lines.append(f"{name}.{next(self._steps)} = {text}")
            return lines[-1].partition(" ")[0]

        if node.op == "return":
            label = self._labels[node.region] = f"on{node.number}"
            test = f"br {self.typed(node.args[0])}, label %{label}.off, label %{label}"
            self._names[node] = name
            lines += [test, f"{label}.off:", "ret void", f"{label}:"]
            return
        text = self.instruction(node, step)
        if text[0] == "%" or " " not in text:
            self._names[node] = text
        else:
            lines.append(text if node.op in _EFFECTS else f"{name} = {text}")
            self._names[node] = name

    def _region(self, region: Region, label: str, first: Sequence[Node] = ()) -> list[str]:
        lines = self._lines[region] = [f"{label}:"]
        self._labels[region] = label
        for statement in (*first, *region.statements):
            if statement in self._live:
                {"loop": self._loop, "branch": self._branch}.get(statement.op, self._name)(
                    statement
                )
        return lines

    def _loop(self, statement: Node) -> None:
        loop: Loop = statement.attr
        label, outer = f"loop{statement.number}", statement.region
        carried = [node for node in loop.updates if node in self._live]
        initial = [self._name(node.args[0]) for node in carried]
        self._names |= {node: f"%v{node.number}" for node in carried}
        is_flat = loop.interleaves and not any(map(regions_of, loop.region.statements))
        lines = self._region(loop.region, label, _interleaved(loop, self._live) if is_flat else ())
        updates = {node: self._name(loop.updates[node]) for node in carried}
        again, before, last = self._name(loop.again), self._labels[outer], self._labels[loop.region]
        for node, first in zip(carried, initial, strict=True):
            sources = f"[{first}, %{before}], [{updates[node]}, %{last}]"
            lines.insert(1, f"%v{node.number} = phi {self.type(node)} {sources}")
        end = f"br i1 {again}, label %{label}, label %{label}.end"
        self._lines[outer] += [f"br label %{label}", *lines, end, f"{label}.end:"]
        self._labels[outer] = f"{label}.end"
        for result in self._results.get(statement, ()):
            self._names[result] = updates[loop.carried[result.attr]]

    def _branch(self, statement: Node) -> None:
        label, outer = f"if{statement.number}", statement.region
        results = sorted(self._results.get(statement, ()), key=lambda node: node.number)
        condition = self._name(statement.args[0])
        text = [f"br i1 {condition}, label %{label}.0, label %{label}.1"]
        sources = []
        for side, (region, values) in enumerate(statement.attr):
            lines = self._region(region, f"{label}.{side}")
            names = [self._name(values[result.attr]) for result in results]
            sources.append([f"[{name}, %{self._labels[region]}]" for name in names])
            text += [*lines, f"br label %{label}.end"]
        self._lines[outer] += [*text, f"{label}.end:"]
        self._labels[outer] = f"{label}.end"
        for result, *pair in zip(results, *sources, strict=True):
            self._names[result] = name = f"%v{result.number}"
            self._lines[outer].append(f"{name} = phi {self.type(result)} {', '.join(pair)}")

    # Operations.

    def instruction(self, node: Node, step: Callable[[str], str]) -> str:
        """The node's instruction, or the name of its value. `step` prints one that comes before."""
        op, args, kind = node.op, node.args, self.type(node)
        if op in _INSTRUCTIONS:
            word = _INSTRUCTIONS[op][args[0].type[0] != "f"]
            return f"{word} {self.typed(args[0])}, {self.name_of(args[1])}"
        typed = list(map(self.typed, args))
        if op in _INTRINSICS:
            suffix = f"v{self.width}" * self.is_vector(node) + node.type
            return self.intrinsic(f"llvm.{_INTRINSICS[op]}.{suffix}", kind, *typed)
        match op:
            case "argument":
                return f"%argument{node.attr}"
            case "select":
                return f"select {', '.join(typed)}"
            case "neg":
                zero = f"sub {kind} zeroinitializer, {self._names[args[0]]}"
                return f"fneg {typed[0]}" if node.type[0] == "f" else zero
            case "not":
                return f"icmp eq {typed[0]}, zeroinitializer"
            case "bitcast":
                return f"bitcast {typed[0]} to {kind}"
            case "convert":
                return f"{_conversion(args[0].type, node.type)} {typed[0]} to {kind}"
            case "invoke":
                return f"call void {step(f'inttoptr {typed[0]} to ptr')}({typed[1]})"
            case "cttz":
                return self.intrinsic("llvm.cttz.i64", kind, typed[0], "i1 false")
            case "load" | "store":
                place = f"{self.pointer(node, step)}, align {BYTES[node.type]}"
                word = "load volatile" if node.attr == SHARED else "load"
                return f"{word} {kind}, {place}" if op == "load" else f"store {typed[1]}, {place}"
        return self.across_lanes(node, step)

    def pointer(self, node: Node, step: Callable[[str], str]) -> str:
        """The typed pointer of a load or a store."""
        return f"ptr {step(f'inttoptr {self.typed(node.args[0])} to ptr')}"

    def across_lanes(self, node: Node, step: Callable[[str], str]) -> str:
        width, kind = self.width, self.type(node)
        if node.op == "lane":
            return f"bitcast {kind} <{', '.join(f'i64 {i}' for i in range(width))}> to {kind}"
        value = self.typed(source := node.args[0])

        def shuffled(vector: str, lanes: list[int]) -> str:
            order = ", ".join(f"i32 {lane}" for lane in lanes)
            return f"shufflevector {vector}, {kind} poison, <{width} x i32> <{order}>"

        if width == 1 or (node.op == "splat" and not node.varying):
            return self._names[source]
        match node.op:
            case "splat":
                one = step(f"insertelement {kind} poison, {value}, i32 0")
                return shuffled(f"{kind} {one}", [0] * width)
            case "gather":
                places = f"<{width} x ptr> {step(f'inttoptr {value} to <{width} x ptr>')}"
                rest = (
                    f"i32 {BYTES[node.type]}",
                    f"<{width} x i1> splat (i1 true)",
                    f"{kind} poison",
                )
                name = f"llvm.masked.gather.v{width}{node.type}.v{width}p0"
                return self.intrinsic(name, kind, places, *rest)
            case "first":
                return f"extractelement {value}, i32 0"
            case "pair":
                return shuffled(value, [(2 * i + node.attr) % width for i in range(width)])
            case "any":
                return f"icmp ne i{width} {step(f'bitcast {value} to i{width}')}, 0"
            case "bits":
                return f"zext i{width} {step(f'bitcast {value} to i{width}')} to i64"
            case "mask":
                return f"bitcast i{width} {step(f'trunc {value} to i{width}')} to {kind}"
        raise NotImplementedError(node.op)


class WideMasks(Printer):
    """For processors with no registers of masks: a vector of flags has all ones or zeros in a lane.

    Given vectors of single bits, LLVM packs and unpacks them around every use.
    """

    def __init__(self, graph: Graph, width: int, lane: str) -> None:
        self._lane, self._wide, self._bits = lane, f"<{width} x {lane}>", f"<{width} x i1>"
        self._narrowed: dict[Node, str] | None = None
        """While an instruction is printed: its operands that are flags, as bits."""
        super().__init__(graph, width)

    def _is_mask(self, node: Node) -> bool:
        return node.type == BOOL and self.is_vector(node)

    def type(self, node: Node, kind: str | None = None) -> str:
        is_wide = self._narrowed is None and self._is_mask(node)
        return self._wide if is_wide else super().type(node, kind)

    def name_of(self, node: Node) -> str:
        return (self._narrowed or {}).get(node) or super().name_of(node)

    def _constant(self, node: Node) -> str:
        if not self._is_mask(node):
            return super()._constant(node)
        return f"splat ({self._lane} {-node.attr})"

    def instruction(self, node: Node, step: Callable[[str], str]) -> str:
        if self._is_mask(node) and node.op in ("and", "or", "xor"):
            return super().instruction(node, step)
        if self._is_mask(node) and node.op == "not":
            return f"xor {self.typed(node.args[0])}, splat ({self._lane} -1)"
        self._narrowed = {
            arg: step(f"icmp slt {self.typed(arg)}, zeroinitializer")
            for arg in filter(self._is_mask, node.args)
        }
        text, self._narrowed = super().instruction(node, step), None
        if not self._is_mask(node):
            return text
        return f"sext {self._bits} {text if text[0] == '%' else step(text)} to {self._wide}"


def _conversion(source: str, target: str) -> str:
    if source == BOOL:
        return "uitofp" if target[0] == "f" else "zext"
    if source[0] != target[0]:
        return "sitofp" if target[0] == "f" else "fptosi"
    wider = BYTES[target] > BYTES[source]
    return ("fpext" if wider else "fptrunc") if target[0] == "f" else "sext" if wider else "trunc"
