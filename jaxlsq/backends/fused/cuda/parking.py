"""Moves the long-lived values of the solver's loops out of registers and into memory.

A GPU's thread has at most 255 registers, or 127 doubles. A parked value is read where it is first
needed, and written as soon as it is known.
"""

import bisect
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from jaxlsq.backends.fused.ir.graph import Loop, Node, Region

Slot = tuple[Node, str]
"""An address, and the kind of memory that it is in."""


class SolverLoop(NamedTuple):
    loop: Loop
    statement: Node
    """The loop's own, or that of the branch which may skip it."""
    results: Sequence[Node]
    """What it carries, after that statement."""
    paused: Sequence[Node] = ()
    """The same, as an outer loop carries them to where this one is resumed."""


def _store(region: Region, slot: Slot, number: int, value: Node, *earlier: Node) -> Node:
    """It has the place in the order that its `number` gives, and follows the `earlier` reads."""
    node = value.graph.node("store", value.type, (slot[0], value, *earlier), slot[1], False, region)
    node.number = number
    return node


def park(solver: SolverLoop, live: set[Node], slots: Iterator[Slot]) -> None:
    """Give each float that the loop carries the next of the `slots`."""
    loop, statement, results, paused = solver
    body, outer = loop.region, statement.region
    for i, result in enumerate(results):
        if (node := loop.carried[i]) not in live or node.type[0] != "f":
            continue
        slot, copies = next(slots), [node, result, *paused[i : i + 1]]
        first = _store(outer, slot, statement.number, node.args[0])
        outer.statements.insert(outer.statements.index(statement), first)
        if (update := loop.updates.pop(node)) is not node:
            store = _store(body, slot, update.number, update, node)
            bisect.insort(body.statements, store, key=attrgetter("number"))
        if paused:
            del paused[i].attr.updates[paused[i]]
        for each in copies:
            each.op, each.args, each.attr = "load", slot[:1], slot[1]
