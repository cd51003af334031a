"""A graph of scalar operations, with value numbering, constant folding and structured control flow.

A value is *uniform* if it is the same in every vector lane, and else *varying*. A pure operation
belongs to the outermost region in which its operands exist, so what a loop does not change is
computed before it. Memory writes, loops and branches are statements, and keep their order.

The folding rules keep IEEE results, with two exceptions that are made on purpose:

- A constant zero is structural, as in a sparse matrix or a tangent: times anything it is zero.
  The floats that a user writes are inputs of the kernel, so this never applies to them.
- Under `contracting`, a product and a sum become one fused multiply-add. That is for the solver.
  A model's own arithmetic is rounded as it is written.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

F64, F32, I64, I32, I8, BOOL = "f64", "f32", "i64", "i32", "i8", "i1"
BYTES = {F64: 8, F32: 4, I64: 8, I32: 4, I8: 1}
CACHE_LINE = 64
DTYPES = {kind: np.dtype(f"{kind[0]}{size}") for kind, size in BYTES.items()}
SCRATCH, SHARED = "scratch", "shared"
"""Kinds of memory beside that of the operands. Only a GPU tells them apart."""
MODERATE = 1e30
"""Up to this, the reciprocal of a power of two is exact in both precisions."""


class Region:
    """The body of the kernel, of a loop, or of one side of a branch."""

    def __init__(self, parent: "Region | None", *, is_branch: bool = False) -> None:
        self.is_branch, self.is_open = is_branch, True
        self.depth: int = parent.depth + 1 if parent else 0
        self.statements: list[Node] = []


def _binary(op: str, *, flip: bool = False) -> Callable[["Node", Any], "Node"]:
    def method(self: "Node", other: Any) -> "Node":
        if type(other) is not Node:
            other = self.graph.constant(other, self.type)
        return self.graph.apply(op, other, self) if flip else self.graph.apply(op, self, other)

    return method


class Node:
    """One value. `==` is identity; `eq` and `ne` compare."""

    __slots__ = ("args", "attr", "graph", "number", "op", "region", "type", "varying")
    graph: "Graph"
    op: str
    type: str
    args: tuple["Node", ...]
    attr: Any
    """The value of a constant, or whatever else the operation needs."""
    varying: bool
    region: Region
    number: int

    __add__, __radd__ = _binary("add"), _binary("add")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", flip=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul")
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", flip=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", flip=True)
    __le__, __ge__ = _binary("le"), _binary("le", flip=True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __invert__(self) -> "Node":
        return self.graph.apply("not", self)

    def __abs__(self) -> "Node":
        return self.graph.apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("A node has no value yet; use select or a branch.")

    def is_constant(self, value: Any = None) -> bool:
        return self.op == "const" and (value is None or self.attr == value)

    def like(self, value: Any) -> "Node":
        """`value` as a node of this one's type."""
        return value if type(value) is Node else self.graph.constant(value, self.type)

    def then(self, op: str, *others: Any) -> "Node":
        """An operation that has no operator, such as `x.then("sqrt")`."""
        return self.graph.apply(op, self, *map(self.like, others))

    def convert(self, kind: str) -> "Node":
        if self.is_constant() and (kind[0] == "f" or math.isfinite(self.attr)):
            return self.graph.constant(self.attr, kind)
        if self.type == BOOL and kind[0] == "f":
            return select(self, self.graph.constant(1, kind), 0)
        return self if kind == self.type else self.graph.pure("convert", kind, (self,))

    def bitcast(self, kind: str) -> "Node":
        return self if kind == self.type else self.graph.pure("bitcast", kind, (self,))


def select(condition: Node, yes: Any, no: Any) -> Node:
    """One of the two may be a plain number."""
    yes, no = (no.like(yes), no) if type(no) is Node else (yes, yes.like(no))
    return condition.graph.apply("select", condition, yes, no)


def fma(a: Node, b: Any, c: Any) -> Node:
    """a b + c, rounded once."""
    return a.then("fma", b, c)


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})


class Graph:
    """`library` has the functions that `call` writes out. Any other stays one node."""

    def __init__(self, library: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.library = library or {}
        self.root = Region(None)
        self.size = 0
        self._open = [self.root]
        self._known: dict[Any, Any] = {}
        self._contracts = False

    # Values.

    def node(
        self, op: str, kind: str, args: tuple[Node, ...], attr: Any, varying: bool, region: Region
    ) -> Node:
        node = Node()
        node.graph, node.op, node.type, node.args, node.attr = self, op, kind, args, attr
        node.varying, node.region, node.number = varying, region, self.size
        self.size += 1
        return node

    def constant(self, value: Any, kind: str, *, varying: bool = False) -> Node:
        if kind[0] == "f":
            with np.errstate(over="ignore"):
                value = float(value if kind == F64 else np.float32(value))
        elif kind == BOOL:
            value = bool(value)
        else:
            half = 1 << 8 * BYTES[kind] - 1
            value = (int(value) + half) % (2 * half) - half
        key = kind, repr(value), varying
        if key not in self._known:
            self._known[key] = self.node("const", kind, (), value, varying, self.root)
        return self._known[key]

    def _home(self, args: Sequence[Node]) -> Region:
        """Work may leave a loop, but not a branch that it would then cost time outside."""
        depth = max([arg.region.depth for arg in args], default=0)
        regions = self._open
        while depth + 1 < len(regions) and regions[depth + 1].is_branch:
            depth += 1
        return regions[depth]

    def pure(
        self, op: str, kind: str, args: tuple[Node, ...], attr: Any = None, varying: Any = None
    ) -> Node:
        """An operation with no effect. By default it is varying if any operand is."""
        key = op, kind, args, attr, varying
        node = self._known.get(key)
        if node is None or not node.region.is_open:
            if varying is None and (varying := any([arg.varying for arg in args])):
                args = tuple(map(self.splat, args))
            node = self._known[key] = self.node(op, kind, args, attr, varying, self._home(args))
        return node

    def splat(self, value: Node) -> Node:
        """The same value in every lane."""
        if value.varying:
            return value
        if value.is_constant():
            return self.constant(value.attr, value.type, varying=True)
        return self.pure("splat", value.type, (value,), varying=True)

    def any(self, mask: Node) -> Node:
        """Whether it is true in some lane."""
        if mask.is_constant():
            return self.constant(mask.attr, BOOL)
        return self.pure("any", BOOL, (mask,), varying=False) if mask.varying else mask

    def apply(self, op: str, *args: Node) -> Node:
        kind = BOOL if op in _COMPARISONS else args[-1].type
        if op in _COMMUTATIVE and (args[1].op != "const") and (
            args[0].op == "const" or args[0].number > args[1].number
        ):  # fmt: skip
            args = args[::-1]
        if op in _FOLDS and args[0].op == args[-1].op == "const":
            return self.constant(_FOLDS[op](*[arg.attr for arg in args]), kind)
        simpler = _RULES[op](*args) if op in _RULES else None
        if simpler is None and self._contracts and kind[0] == "f" and op in ("add", "sub"):
            simpler = _contracted(op, *args)
        return self.pure(op, kind, args) if simpler is None else simpler

    @contextmanager
    def contracting(self, wanted: bool = True) -> Iterator[None]:
        before, self._contracts = self._contracts, wanted
        try:
            yield
        finally:
            self._contracts = before

    @property
    def region(self) -> Region:
        """The one that statements now go in."""
        return self._open[-1]

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Put statements in this outer region, ahead of any loop that is open."""
        inner, self._open = self._open, self._open[: region.depth + 1]
        try:
            yield region
        finally:
            self._open = inner

    def beside(self, values: Sequence[Node]) -> AbstractContextManager[Region]:
        """Put statements where work on these values belongs."""
        return self.inside(self._home(values))

    def call(self, name: str, *args: Node) -> Any:
        """A function of the library, which is placed as a whole, with any loop that it has."""
        if name not in self.library:
            return self.pure("call", args[0].type, args, name)
        return self.once(name, args, lambda: self.library[name](*args))

    def once(self, name: str, values: tuple[Node, ...], make: Callable[[], Any]) -> Any:
        """What `make` gives for these values. It is put `beside` them, and is not made twice."""
        found, region = self._known.get((name, values), (None, None))
        if region is None or not region.is_open:
            with self.beside(values) as region, self.contracting(False):
                found = make()
            self._known[name, values] = found, region
        return found

    # Statements.

    def statement(
        self, op: str, kind: str, *args: Node, attr: Any = None, varying: bool = False
    ) -> Node:
        node = self.node(op, kind, args, attr, varying, self._open[-1])
        node.region.statements.append(node)
        return node

    def load(self, address: Node, kind: str, *, varying: bool, changes: bool = False) -> Node:
        """One number, or one for each lane. Memory that `changes` is read here, and not earlier."""
        if changes:
            return self.statement("load", kind, address, attr=SCRATCH, varying=varying)
        return self.pure("load", kind, (address,), varying=varying)

    def store(self, address: Node, value: Node, *, space: str | None = None) -> None:
        self.statement("store", value.type, address, value, attr=space, varying=value.varying)

    @contextmanager
    def _region(self, *, is_branch: bool = False) -> Iterator[Region]:
        self._open.append(region := Region(self._open[-1], is_branch=is_branch))
        try:
            yield region
        finally:
            self._open.pop().is_open = False

    def _results(self, statement: Node, like: Sequence[Node]) -> list[Node]:
        return [
            self.node("result", node.type, (statement,), i, node.varying, statement.region)
            for i, node in enumerate(like)
        ]

    @contextmanager
    def loop(self) -> Iterator["Loop"]:
        """The body runs once, and then again for as long as `Loop.again` is true."""
        with self._region() as region:
            yield (loop := Loop(self, region))
        statement = self.statement("loop", BOOL, attr=loop)
        loop.results = dict(zip(loop.carried, self._results(statement, loop.carried), strict=True))

    def count(
        self,
        first: Any,
        end: Node,
        initial: Sequence[Node],
        body: Callable[..., Sequence[Node]],
        step: int = 1,
    ) -> list[Node]:
        """`carried = body(i, carried)` for i from `first` up to `end`, which must be beyond it."""
        with self.loop() as loop:
            i, carried = loop.carry(end.like(first)), list(map(loop.carry, initial))
            loop.update([i, *carried], [i + step, *body(i, carried)])
            loop.again = i + step < end
        return [loop.results[each] for each in carried]

    def branch(
        self, condition: Node, yes: Callable[[], Sequence[Node]], no: Callable[[], Sequence[Node]]
    ) -> list[Node]:
        """The values of one side, for a uniform `condition`. Only that side is run."""
        if condition.is_constant():
            return list(yes() if condition.attr else no())
        sides = []
        for side in (yes, no):
            with self._region(is_branch=True) as region:
                sides.append((region, list(side())))
        pairs = list(zip(sides[0][1], sides[1][1], strict=True))
        for (region, values), others in zip(sides, (sides[1][1], sides[0][1]), strict=True):
            region.is_open = True
            self._open.append(region)
            values[:] = [
                self.splat(a) if b.varying else a for a, b in zip(values, others, strict=True)
            ]
            self._open.pop().is_open = False
        statement = self.statement("branch", BOOL, condition, attr=sides)
        results = self._results(statement, sides[0][1])
        same = [a is b or (a.is_constant() and b.is_constant(a.attr)) for a, b in pairs]
        return [pair[0] if s else new for pair, s, new in zip(pairs, same, results, strict=True)]

    def when(self, condition: Node, statements: Callable[[], object]) -> None:
        def run() -> list[Node]:
            statements()
            return []

        self.branch(condition, run, list)


class Loop:
    """`updates` has the next value of each carried one, and `results` its value after the loop."""

    again: Node
    results: dict[Node, Node]
    interleaves = False
    """Whether the body may be reordered: it reads no memory that it writes."""

    def __init__(self, graph: Graph, region: Region) -> None:
        self.graph, self.region = graph, region
        self.carried: list[Node] = []
        self.updates: dict[Node, Node] = {}

    def carry(self, initial: Node) -> Node:
        """A value that starts as `initial`, and is uniform if that is."""
        node = self.graph.node("phi", initial.type, (initial,), self, initial.varying, self.region)
        self.carried.append(node)
        self.updates[node] = node
        return node

    def update(self, carried: Sequence[Node], values: Sequence[Node]) -> None:
        for node, value in zip(carried, values, strict=True):
            if value.varying and not node.varying:
                raise TypeError("A uniform value cannot become varying in a loop.")
            self.updates[node] = self.graph.splat(value) if node.varying else value


def _add(a: Node, b: Node) -> Node | None:
    return a if b.is_constant(0) else None


def _sub(a: Node, b: Node) -> Node | None:
    return a if b.is_constant(0) else -b if a.is_constant(0) else None


def _mul(a: Node, b: Node) -> Node | None:
    return {0: b, 1: a}.get(b.attr, -a if b.attr == -1 else None) if b.is_constant() else None


def _div(a: Node, b: Node) -> Node | None:
    is_moderate = b.is_constant() and b.type[0] == "f" and 1 / MODERATE < abs(b.attr) < MODERATE
    if is_moderate and abs(math.frexp(b.attr)[0]) == 0.5:
        return a * (1 / b.attr)
    return a if a.is_constant(0) and not b.is_constant() else None


def _fma(a: Node, b: Node, c: Node) -> Node | None:
    return c if a.is_constant(0) or b.is_constant(0) else a * b if c.is_constant(0) else None


def _and(a: Node, b: Node) -> Node | None:
    return a if a is b else (a if b.attr else b) if b.type == BOOL and b.is_constant() else None


def _or(a: Node, b: Node) -> Node | None:
    return a if a is b else (b if b.attr else a) if b.type == BOOL and b.is_constant() else None


def _not(a: Node) -> Node | None:
    if a.op in ("eq", "ne"):
        return a.args[0].then("ne" if a.op == "eq" else "eq", a.args[1])
    return a.args[0] if a.op == "not" else None


def _select(condition: Node, yes: Node, no: Node) -> Node | None:
    if condition.is_constant():
        return yes if condition.attr else no
    if yes is no or (yes.is_constant() and no.is_constant(yes.attr)):
        return yes
    if condition.op == "not":
        return select(condition.args[0], no, yes)
    if yes.op == "select" and yes.args[0] is condition:
        return select(condition, yes.args[1], no)
    return (condition & yes) | (~condition & no) if yes.type == BOOL else None


def _contracted(op: str, a: Node, b: Node) -> Node | None:
    if b.op == "mul":
        return fma(b.args[0] if op == "add" else -b.args[0], b.args[1], a)
    return fma(a.args[0], a.args[1], b if op == "add" else -b) if a.op == "mul" else None


_RULES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "fma": _fma,
    "and": _and,
    "or": _or,
    "select": _select,
    "neg": lambda a: a.args[0] if a.op == "neg" else None,
    "not": _not,
    "abs": lambda a: abs(a.args[0]) if a.op in ("neg", "abs") else None,
}
