"""Moves the long-lived values of the solver's loop out of registers and into shared memory.

A GPU's thread has at most 255 registers, or 127 doubles, and the rest would spill to memory that is
far away. A parked value is read where a turn first needs it, and written as soon as it is known.
"""

import bisect
from collections.abc import Callable, Iterator
from operator import attrgetter

from jaxlsq.backends.fused.ir.graph import SHARED, Graph, Node, Region
from jaxlsq.backends.fused.ir.llvm import live_nodes, regions_of
from jaxlsq.solvers.state import State

_NUMBER = attrgetter("number")


def _is_of_one_fit(node: Node) -> bool:
    return node.type[0] == "f" and not node.varying and not node.is_constant()


def _solver_loops(region: Region) -> Iterator[Node]:
    """The loops that carry a whole `State`, inner ones first."""
    for statement in region.statements:
        for inner in regions_of(statement):
            yield from _solver_loops(inner)
        carried = statement.attr.carried if statement.op == "loop" else ()
        if sum(map(_is_of_one_fit, carried)) >= State.length(1):
            yield statement


def _store(region: Region, place: Node, value: Node, *earlier: Node) -> Node:
    """It takes its value's place in the order, and follows the `earlier` reads."""
    node = place.graph.node("store", value.type, (place, value, *earlier), SHARED, False, region)
    node.number = value.number
    return node


def park(graph: Graph, most: int, address: Callable[[int], Node]) -> int:
    """Park up to `most` values, each at the `address` of its slot. Gives the number of slots."""
    statement, live = next(_solver_loops(graph.root)), live_nodes(graph)
    loop, body = statement.attr, statement.attr.region
    parked = [node for node in loop.carried if node in live and _is_of_one_fit(node)][:most]
    before, after = [], []
    for slot, node in enumerate(parked):
        place = address(slot)
        before.append(_store(statement.region, place, node.args[0]))
        if (update := loop.updates.pop(node)) is not node:
            bisect.insort(body.statements, _store(body, place, update, node), key=_NUMBER)
        after.append(result := loop.results[node])
        for each in (node, result):
            each.op, each.args, each.attr = "load", (place,), SHARED
    at = statement.region.statements.index(statement)
    statement.region.statements[at : at + 1] = [*before, statement, *after]
    return len(parked)
