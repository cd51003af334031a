"""Writes a model's code into a kernel's graph: its values, and their slopes by each parameter."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import F64, Node, select
from jaxlsq.backends.fused.math.elementary import maximum, minimum, quotient
from jaxlsq.backends.fused.model.curve import curve_at
from jaxlsq.backends.fused.model.points import Code
from jaxlsq.backends.fused.solver.layouts import LaneLayout, Point

_FOLDS: dict[str, tuple[float, Callable[[Node, Node], Node]]] = {
    "sum": (0.0, operator.add),
    "max": (-math.inf, maximum),
    "min": (math.inf, minimum),
}
_SMOOTH = frozenset(
    """param tangent scalar column const splat add sub mul div neg fma strict_product exp expm1 sin
    cos tanh logistic erf erfc atan""".split()  # noqa: SIM905
)
_SATURATING = frozenset({"div", "exp", "expm1", "tanh", "logistic", "erf", "erfc", "atan"})
"""These can be finite where their last operand is not."""
_STEPS = frozenset({"lt", "le", "eq", "ne", "and", "or", "not", "select", "abs"})
Folded = dict[tuple[int, int], Node]
"""By the number of the instruction, and by that of the `_seeds`."""


class _Replayed(NamedTuple):
    entries: list[Node]
    terms: Folded
    """Those of the folds that are not yet known, but wait for no other."""


def model_at(
    layout: LaneLayout, point: Point, params: Sequence[Node], *, slopes: bool
) -> list[Node]:
    """The values of the point's rows; then each parameter's slopes, at least if wanted.

    If the model was read with them, the lower triangle of its second derivatives follows.
    """
    if layout.model.mixes_points:
        return curve_at(layout, point, params, slopes=slopes)
    graph, (first, *others) = layout.graph, layout.model.pieces
    if not others:
        folded = graph.once("folds", tuple(params), partial(_folded, layout, first, params))
        return _replay(layout, first, point, params, folded).entries
    count = 1 + len(params) + len(_seeds(first, len(params))) * bool(first.curvatures)
    found = [graph.constant(0, layout.type)] * (layout.model.rows * count)
    piece = layout.column(layout.signature.columns[-1], point)

    def merged(code: Code, here: Node, rest: list[Node]) -> list[Node]:
        ours = _replay(layout, code, point, params, {}).entries
        return [select(here, *pair) for pair in zip(ours, rest, strict=True)]

    for number, code in enumerate(layout.model.pieces):
        here = piece.eq(number)
        found = graph.branch(graph.any(here), partial(merged, code, here, found), found.copy)
    return found


def _folded(layout: LaneLayout, code: Code, params: Sequence[Node]) -> Folded:
    """The model's own sums over the points. Those that do not wait for each other share a loop."""
    graph, known = layout.graph, {}  # type: ignore[var-annotated]
    if all(op != "fold" for op, *_ in code.instructions):
        return known
    # Only to learn which terms there are: nothing uses these nodes.
    while terms := _replay(layout, code, layout.point(layout.integer(0)), params, known).terms:
        known |= {key: term for key, term in terms.items() if term.is_constant(0)}
        rules = {key: _FOLDS[code.instructions[key[0]][3]] for key in terms if key not in known}

        def merge(ours: list[Node], theirs: list[Node], rules: Any = rules) -> list[Node]:
            return [
                rule[1](*pair) for rule, *pair in zip(rules.values(), ours, theirs, strict=True)
            ]

        def add(
            point: Point, found: list[Node], rules: Any = rules, known: Any = known
        ) -> list[Node]:
            terms, counts = _replay(layout, code, point, params, known).terms, layout.counts(point)
            return merge(found, [select(counts, terms[key], rules[key][0]) for key in rules])

        initial = [graph.constant(rules[key][0], terms[key].type, varying=True) for key in rules]
        known |= zip(rules, layout.reduce(initial, layout.sweep(add), merge), strict=True)
    return known


def _seeds(code: Code, size: int) -> list[tuple[int, ...]]:
    """The tangents that are one, in each run of the code."""
    if not code.curvatures:
        return [(i,) for i in range(size)]
    return [(i, size + j) for i in range(size) for j in range(i + 1)]


def _replay(
    layout: LaneLayout, code: Code, point: Point, params: Sequence[Node], folded: Folded
) -> _Replayed:
    """The code is run for each unit tangent. Values are shared, and what zeros multiply folds."""
    graph, signature, count = layout.graph, layout.signature, len(code.instructions)
    inputs: dict[str, Any] = {
        "param": params.__getitem__,
        "scalar": lambda group, position: layout.entry(signature.scalars[group], position),
        "column": lambda slot: layout.column(signature.columns[slot], point),
    }
    nodes: list[Any] = [None] * count
    moving, slopes, curvatures = [False] * count, [], []
    terms: Folded = {}
    steep = _steep(code) if layout.is_hasty else [True] * count
    # With no step or branch point in the model, nothing rests on how its arithmetic is rounded.
    is_smooth = layout.is_hasty and all(
        _is_smooth(op, attr) for op, _, _, attr in code.instructions
    )
    with graph.contracting(is_smooth):
        for turn, seed in enumerate(_seeds(code, len(params))):
            for i, (op, kind, operands, attr) in enumerate(code.instructions):
                if not turn:
                    moving[i] = op == "tangent" or any(moving[j] for j in operands)
                elif not moving[i]:
                    continue
                args = [nodes[j] for j in operands]
                if None in args:
                    nodes[i] = None
                elif op == "fold":
                    nodes[i] = folded.get((i, turn))
                    terms |= {(i, turn): args[0]} if nodes[i] is None else {}
                elif op in inputs:
                    nodes[i] = inputs[op](*attr)
                elif op in ("tangent", "const"):
                    value = attr[0] in seed if op == "tangent" else attr
                    nodes[i] = graph.constant(float(value) if kind[0] == "f" else value, kind)
                elif is_smooth and (op == "mul" or (attr == "strict_product" and not steep[i])):
                    nodes[i] = _regrouped(*args)
                elif is_smooth and op == "neg":
                    nodes[i] = _regrouped(args[0], args[0].like(-1))
                elif attr == "strict_product" and not steep[i]:
                    nodes[i] = args[0] * args[1]
                elif op == "div" and is_smooth and _takes_reciprocal(*args, is_steep=steep[i]):
                    nodes[i] = _regrouped(args[0], 1 / args[1])
                else:
                    nodes[i] = _applied(op, kind, attr, args)
            slopes += [nodes[i] for i in code.tangents if seed[1:] in ((), (len(params),))]
            curvatures += [nodes[i] for i in code.curvatures]
    return _Replayed([nodes[i] for i in code.values] + slopes + curvatures, terms)


def _regrouped(a: Node, b: Node) -> Node:
    """Their product, in which the factors that are the same at every point are taken together."""
    if a.type != F64:
        # Single precision has too little range for products in an order that was not written.
        return a * b
    depth = max(a.region.depth, b.region.depth)

    def parts(node: Node) -> tuple[Node, Node]:
        if node.region.depth < depth:
            return node, node.like(1)
        if node.op == "neg":
            return -parts(node.args[0])[0], parts(node.args[0])[1]
        outer = [arg for arg in node.args if arg.region.depth < depth]
        if node.op != "mul" or len(outer) != 1:
            return node.like(1), node
        return outer[0], node.args[node.args[0] is outer[0]]

    (outer, inner), (other_outer, other_inner) = parts(a), parts(b)
    return (inner * other_inner) * (outer * other_outer)


def _takes_reciprocal(top: Node, bottom: Node, *, is_steep: bool) -> bool:
    """A quotient's slopes need it anyway. But it is zero if the divisor is close to overflow."""
    return bottom.region.depth < top.region.depth or (top.type == F64 and not is_steep)


def _is_smooth(op: str, attr: Any) -> bool:
    return (attr if op == "call" else op) in _SMOOTH


def _steep(code: Code) -> list[bool]:
    """Which instructions may meet zero times infinity where the model's value is finite.

    That is at a branch point, and where a pole or an overflow is made finite again, as in
    1/(1 + k/x) or exp(-exp(x)).
    """
    steep, varies, soars = [], [], []  # type: ignore[var-annotated]
    for op, _, operands, attr in code.instructions:
        name = attr if op == "call" else op
        varies.append(op == "column" or any(varies[j] for j in operands))
        has_pole = op == "div" and varies[operands[1]]
        can_overflow = name in ("exp", "expm1") and varies[-1]
        soars.append(has_pole or can_overflow or any(soars[j] for j in operands))
        if name in _SATURATING:
            is_own = soars[operands[-1]]
        else:
            is_own = name not in _SMOOTH and op not in _STEPS
        steep.append(is_own or any(steep[j] for j in operands))
    return steep


def _applied(op: str, kind: str, attr: Any, args: list[Node]) -> Node:
    match op:
        case "splat":
            return args[0]
        case "convert" | "bitcast":
            return getattr(args[0], op)(kind)
        case "div" if kind[0] == "f":
            return quotient(*args)
        case "call":
            return args[0].graph.call(attr, *args)
    return args[0].graph.apply(op, *args)
