"""Takes the sizes of a curve's arrays out of its function, so that one code serves any length.

A constant that stays is still part of the text, so a wrong guess here costs only a compilation.
"""

from operator import attrgetter

import numpy as np

from jaxlsq.backends.fused.ir.graph import I32, I64, SCRATCH, Graph, Node
from jaxlsq.backends.fused.ir.llvm import live_nodes

MOST_STEP = 8
"""A smaller whole number is taken to be a step or a neighbour's place, unless it is compared."""
_COMPARED = frozenset({"lt", "le", "eq", "ne"})
_SIZED = _COMPARED | {"add", "sub", "mul", "select", "phi", "store"}


def _may_be_size(value: int, op: str) -> bool:
    is_width = op == "mul" and value.bit_count() == 1
    return (1 if op in _COMPARED else MOST_STEP) < value < 2**31 and not is_width


def lift_sizes(graph: Graph, address: Node) -> np.ndarray:
    """Gives the numbers that the graph now reads at this `address`, one for each use."""
    nodes = sorted((n for n in live_nodes(graph) if not n.is_constant()), key=attrgetter("number"))
    # In a loop, the last term of an address is a tap's, which an instruction adds for nothing.
    accesses = (n for n in nodes if n.op in ("load", "store"))
    places = {n.args[0] for n in accesses if (n if n.attr == SCRATCH else n.args[0]).region.depth}
    sizes: list[int] = []

    def lifted(arg: Node, op: str) -> Node:
        if not (arg.is_constant() and arg.type in (I32, I64) and _may_be_size(abs(arg.attr), op)):
            return arg
        place = graph.constant(4 * len(sizes), I64)
        sizes.append(arg.attr)
        steps = [("add", I64), ("load", I32), *[("convert", I64)] * (arg.type == I64)]
        args: tuple[Node, ...] = (address, place)
        for op, kind in [*steps, *[("splat", arg.type)] * arg.varying]:
            nodes.append(node := graph.node(op, kind, args, None, op == "splat", graph.root))
            args = (node,)
        return args[0]

    for node in [n for n in nodes if n.op in _SIZED and n not in places]:
        node.args = tuple(lifted(arg, node.op) for arg in node.args)
    # The names in the text are these numbers, which must not count constants or dead nodes.
    for number, node in enumerate(dict.fromkeys([*nodes, address, *address.args])):
        node.number = number
    return np.array(sizes, np.int32)
