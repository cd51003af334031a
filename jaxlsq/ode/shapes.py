"""Which of the values in the rates may rise and fall as the time or a state runs on."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from jaxlsq.ode.inlining import CARRIED
from jaxlsq.tracing.dependence import after
from jaxlsq.tracing.program import Op, Program, freeze

SUMS = ("add", "sub", CARRIED)
CORNERS = ("min", "max", "abs")
_FOLDS = ("abs", "square", "integer_pow", "pow")
_JOINS = ("mul", "dot_general", "min", "max")
_PICKS = ("slice", "split", "unstack", "gather", "dynamic_slice")


def shifted(program: Program, moving: set[Any]) -> set[Any]:
    """What is made from a sum with one of these, and so may be zero anywhere."""
    sums = (op.outs[0] for op in program.ops if op.primitive.name in SUMS)
    return after(program, moving.intersection(sums))


def folded(program: Program, moving: set[Any]) -> set[Any]:
    """What may rise and fall about a place of its own, as the square of a difference does."""
    placed, found = shifted(program, moving), []
    for op in program.ops:
        name = op.primitive.name
        is_fold = name in _FOLDS and op.args[0] in placed and op.params.get("y") not in (-1, 1)
        is_join = name in _JOINS and moving.issuperset(op.args) and not placed.isdisjoint(op.args)
        if is_fold or is_join:
            found.append(op.outs[0])
    return after(program, found)


def paired(program: Program, moving: set[Any], edges: Iterable[Op], least: int = 2) -> list[int]:
    """The results of the `edges` where at `least` so many are functions of one value.

    One may then undo the other.
    """
    makers = {v: op for op in program.ops for v in op.outs}

    def root(op: Op) -> tuple[Hashable, int]:
        """A key, which is the same however often a state is picked out; and the variable."""
        while len(args := moving.intersection(op.args)) == 1:
            if (variable := args.pop()) not in makers:
                return variable, variable
            op = makers[variable]
            if op.primitive.name in CORNERS + _PICKS:
                return (op.primitive, freeze(op.params), op.args, op.outs.index(variable)), variable
        return op.outs, op.outs[0]

    keys, counts = {}, Counter[Hashable]()
    for op in edges:
        keys[op.outs[0]], variable = root(op)
        is_one, is_each_one = (set(program.shape(v)) <= {1} for v in (variable, op.outs[0]))
        counts[keys[op.outs[0]]] += 1 + (is_one and not is_each_one)
    return [variable for variable, key in keys.items() if counts[key] >= least]
