"""Finds, in a program's list of operations, the steps that a Python loop has left there."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.tracing.program import Op, Program, freeze

LEAST_STEPS, LEAST_OPERATIONS = 6, 200
"""A shorter loop compiles quickly as it is."""
MOST_OPERATIONS = 1_500
"""Up to so many, only a loop over the points is rolled up. One over the terms of a sum is better
left, since a kernel can then take the model a point at a time."""
LARGEST_ROW = 36
"""A loop that keeps no more numbers than this from each step is taken to be over the points."""
LONGEST_STEP, LONGEST_LAG = 2_000, 4
"""The operations in a step, and how many steps back one may read."""
_WINDOW = ("start_indices", "limit_indices")


class Loop(NamedTuple):
    """`count` steps of `period` operations each, from the program's operation `start` on."""

    start: int
    period: int
    count: int  # type: ignore[assignment]
    links: dict[tuple[int, int], tuple[int, int, int]]
    """For each operand that the loop itself computes, by its operation in the step and its place:
    how many steps before, by which operation, and as which of its results."""

    @property
    def end(self) -> int:
        return self.start + self.period * self.count

    def across(self, program: Program, operation: int) -> tuple[Op, ...]:
        """This operation of each step."""
        return program.ops[self.start + operation : self.end : self.period]

    def kept(self, program: Program) -> dict[tuple[int, int], int]:
        """The results that are read after the loop, and from how many steps."""
        later = {arg for op in program.ops[self.end :] for arg in op.args}.union(program.outputs)
        counts: dict[tuple[int, int], int] = {}
        for i, op in enumerate(program.ops[self.start : self.end]):
            for which in (which for which, out in enumerate(op.outs) if out in later):
                counts[i % self.period, which] = counts.get((i % self.period, which), 0) + 1
        return counts


def find_loop(program: Program) -> Loop | None:
    """The longest that is worth rolling up. `freeze` makes an operation's params comparable."""
    if len(program.ops) < LEAST_OPERATIONS:
        return None

    def kind_of(op: Op) -> Hashable:
        """Floats may change from step to step, and so may where a slice begins."""
        args = (
            program.types[a] if isinstance(a, int) else ((), a.dtype) if a.dtype.kind in "fc" else a
            for a in op.args
        )
        moves = op.primitive.name == "slice" and op.params["strides"] is None
        params = {k: v for k, v in op.params.items() if not (moves and k in _WINDOW)}
        return op.primitive, freeze(params), *args, *(program.types[out] for out in op.outs)

    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(kind_of(op), len(numbers)) for op in program.ops])
    makers = {out: (i, k) for i, op in enumerate(program.ops) for k, out in enumerate(op.outs)}
    for length, period, start in sorted(_runs(kinds), key=lambda run: (-run[0], run[1]))[:32]:
        # What comes just before a loop can look like a step of it.
        for skipped in range(3):
            loop = _linked(program, makers, start + skipped * period, period, start + length)
            if loop and _is_worth_rolling(program, loop):
                return loop
    return None


def _runs(kinds: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The length, period and start of each long stretch that repeats itself."""
    for period in range(1, min(len(kinds) // LEAST_STEPS, LONGEST_STEP) + 1):
        breaks = np.flatnonzero(np.r_[True, kinds[period:] != kinds[:-period], True])
        lengths = np.diff(breaks) - 1 + period
        for i in np.flatnonzero(lengths >= max(LEAST_STEPS * period, LEAST_OPERATIONS)):
            yield int(lengths[i]), period, int(breaks[i])


def _linked(program: Program, makers: dict, start: int, period: int, end: int) -> Loop | None:
    """As many steps from `start` as take their operands in the way that the middle one does."""
    ops, count = program.ops, (end - start) // period

    def link(step: int, arg: Any) -> tuple[int, int, int] | None:
        place, which = makers.get(arg, (-1, 0))
        made, operation = divmod(place - start, period)
        return (step - made, operation, which) if made >= 0 else None

    def links_of(step: int) -> dict[tuple[int, int], tuple[int, int, int]]:
        body = enumerate(ops[start + step * period : start + (step + 1) * period])
        pairs = (((j, k), link(step, arg)) for j, op in body for k, arg in enumerate(op.args))
        return {slot: found for slot, found in pairs if found}

    links = links_of(count // 2)
    if any(lag > LONGEST_LAG for lag, _, _ in links.values()):
        return None
    for step in range(count):
        if links_of(step) != {slot: each for slot, each in links.items() if each[0] <= step}:
            count = step
            break
    return Loop(start, period, count, links) if count >= LEAST_STEPS else None


def _is_worth_rolling(program: Program, loop: Loop) -> bool:
    size, first = loop.end - loop.start, program.ops[loop.start :]
    rows = [first[j].outs[which] for (j, which), n in loop.kept(program).items() if n > LONGEST_LAG]
    is_over_points = rows and all(math.prod(program.shape(row)) <= LARGEST_ROW for row in rows)
    return size >= (LEAST_OPERATIONS if is_over_points else MOST_OPERATIONS)
