"""Rolls the steps of a Python loop back up into a `scan`, which compiles as quickly as one step.

Left as they are, their time and memory in XLA's compiler grow faster than their number.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.source_info_util import user_context

from jaxlsq.arrays import Array
from jaxlsq.tracing.numpy_tracer import LongLoopError
from jaxlsq.tracing.program import Op, Program
from jaxlsq.tracing.repeats import Loop, find_loop

LONGEST_CHAIN = 1_000
"""Of operations that each wait for the last, in a program that cannot be rolled up."""
MOST_WINDOWS = 150
"""Sums of different lengths. Each is compiled on its own, in a time that grows with the others."""


class _Rows(NamedTuple):
    """Rows of a loop's results that are not yet taken out, since most are only stacked again."""

    array: Array
    first: int
    end: int | None
    """None for the one row, without its axis."""


class _Operands(NamedTuple):
    """What a step reads from outside itself, by its operation and the operand's place there."""

    fixed: dict[Any, Array]
    scanned: dict[Any, Array]
    starts: dict[int, Array]
    """Of each slice that moves from step to step."""
    carried: dict[Any, Any]
    """The key of its history, which operands share if they have one link and begin alike."""
    histories: dict[Any, list[Array]]
    """The values that stand for those of the steps before the first, oldest first."""


def rolled(program: Program, lifted: Sequence[Array]) -> Any:
    """The closed jaxpr that `lift` was given, with one loop rolled up; None if there is none."""
    if (loop := find_loop(program)) is None:
        _refuse_long_chain(program)
        _refuse_growing_sums(program)
        return None
    floats, *arrays = lifted
    args = (*program.params, *program.inputs[: len(program.inputs) - len(arrays)])

    def evaluate(*given: Array) -> list[Array]:
        variables = (*program.params, *program.inputs, *program.floats)
        run = _Run(program, dict(zip(variables, (*given, *arrays, *floats), strict=True)))
        run.straight(program.ops[: loop.start])
        with user_context(program.ops[loop.start].source):
            run.scan(loop)
        run.straight(program.ops[loop.end :])
        return [*map(run.read, program.outputs)]

    return jax.make_jaxpr(evaluate)(*(jax.ShapeDtypeStruct(*program.types[v]) for v in args))


def _refuse_long_chain(program: Program) -> None:
    """One of assignments to an array has its own limit, since a kernel takes it in linear time."""
    if len(program.ops) <= LONGEST_CHAIN or any("scatter" in o.primitive.name for o in program.ops):
        return
    depths: dict[Any, int] = {}
    for op in program.ops:
        depths |= dict.fromkeys(op.outs, 1 + max((depths.get(a, 0) for a in op.args), default=0))
    if max(depths.values()) > LONGEST_CHAIN:
        raise LongLoopError(
            f"The model has a Python loop of {len(program.ops):,} operations whose steps are not "
            "all alike, which would take minutes and gigabytes to compile. Write the loop with "
            "jax.lax.scan, or make its steps alike with np.where in place of if; or wrap the model "
            "in lsq.blackbox(model)."
        )


def _refuse_growing_sums(program: Program) -> None:
    """As an integral up to each point has, or a convolution that is written out."""
    sums = (op for op in program.ops if op.primitive.name in ("reduce_sum", "dot_general"))
    count = len({program.shape(op.args[0]) for op in sums if isinstance(op.args[0], int)})
    if count > MOST_WINDOWS:
        raise LongLoopError(
            f"The model has a Python loop of sums of {count:,} different lengths, which would take "
            "minutes to compile. Use np.cumsum, np.convolve or scipy.integrate."
            "cumulative_trapezoid; or wrap the model in lsq.blackbox(model)."
        )


class _Run:
    """Traces a program's operations again. Floats are NumPy's scalars, to be lifted once more."""

    def __init__(self, program: Program, values: dict[Any, Any]) -> None:
        self.program, self.values = program, values

    def read(self, operand: Any) -> Array:
        if not isinstance(operand, int):
            return operand.dtype.type(operand.value)
        if isinstance(rows := self.values[operand], _Rows):
            return _taken(rows)
        return rows

    def straight(self, ops: Sequence[Op]) -> None:
        for op in ops:
            with user_context(op.source):
                found = self._rearranged(op)
                if found is None:
                    params = op.primitive.get_bind_params(op.params)
                    found = op.primitive.bind(*map(self.read, op.args), **params)
            outs = found if op.primitive.multiple_results else [found]
            self.values.update(zip(op.outs, outs, strict=True))

    def _rearranged(self, op: Op) -> Any:
        """The result, if the operation only puts rows of a loop's results together again."""
        name = op.primitive.name
        parts: list[Any] = [*map(self.values.get, op.args)]
        if not any(isinstance(part, _Rows) for part in parts):
            return None
        rows, (shape, dtype) = parts[0], self.program.types[op.outs[0]]
        if name in ("convert_element_type", "copy") and dtype == rows.array.dtype:
            return rows
        if name in ("broadcast_in_dim", "reshape") and shape == (1, *rows.array.shape[1:]):
            is_plain = op.params.get("dimensions") is None
            return rows._replace(end=rows.first + 1) if is_plain else None
        if name in ("concatenate", "stack") and not op.params.get(
            "dimension", op.params.get("axis")
        ):
            return self._joined(op.args, adds_axis=name == "stack")
        return None

    def _joined(self, operands: Sequence[Any], *, adds_axis: bool) -> Any:
        parts: list[Any] = []
        for operand in operands:
            rows = self.values.get(operand)
            if not (isinstance(rows, _Rows) and (rows.end is None) == adds_axis):
                parts.append(self.read(operand)[None] if adds_axis else self.read(operand))
                continue
            last, end = parts[-1] if parts else None, rows.end or rows.first + 1
            if isinstance(last, _Rows) and last.array is rows.array and last.end == rows.first:
                parts[-1] = last._replace(end=end)
            else:
                parts.append(rows._replace(end=end))
        if len(parts) == 1:
            return parts[0]
        return jnp.concatenate([_taken(p) if isinstance(p, _Rows) else p for p in parts])

    def _column(self, operands: Sequence[Any]) -> tuple[Array, bool]:
        """An operand from outside the loop, and whether it has a row for each step."""
        values = {operand: self.read(operand) for operand in dict.fromkeys(operands)}
        is_known = all(isinstance(value, np.ndarray | np.generic) for value in values.values())
        if len({value.tobytes() for value in values.values()} if is_known else values) > 1:
            return (np if is_known else jnp).stack([values[each] for each in operands]), True
        value = values[operands[0]]
        if isinstance(value, np.generic) and isinstance(operands[0], int):
            # From an array, so that a float stays an input and is not written into the body.
            value = lax.index_in_dim(np.array([value]), 0, keepdims=False)
        return value, False

    def _operands(self, loop: Loop, steps: list[tuple[Op, ...]]) -> _Operands:
        found = _Operands({}, {}, {}, {}, {})
        for j, ops in enumerate(steps):
            if ops[0].primitive.name == "slice":
                firsts = [op.params["start_indices"] for op in ops]
                if len(set(firsts)) > 1:
                    found.starts[j] = np.array(firsts, np.int32)
            for k, operands in enumerate(zip(*(op.args for op in ops), strict=True)):
                if (link := loop.links.get((j, k))) is None:
                    value, changes = self._column(operands)
                    (found.scanned if changes else found.fixed)[j, k] = value
                elif lag := link[0]:
                    found.carried[j, k] = key = link, operands[:lag]
                    found.histories[key] = [*map(self.read, operands[:lag])]
        return found

    def scan(self, loop: Loop) -> None:
        program, kept = self.program, [*loop.kept(self.program)]
        steps = [loop.across(program, j) for j in range(loop.period)]
        fixed, scanned, starts, carried, histories = self._operands(loop, steps)

        def step(carry: list[list[Array]], rows: Any) -> Any:
            (row, firsts), past = rows, dict(zip(histories, carry, strict=True))
            given = fixed | row | {slot: past[key][0] for slot, key in carried.items()}
            outs: list[list[Array]] = []

            def operand(*slot: int) -> Array:
                if slot in given:
                    return given[slot]
                _, maker, which = loop.links[slot[0], slot[1]]
                return outs[maker][which]

            for j, (op, *_) in enumerate(steps):
                args = [operand(j, k) for k in range(len(op.args))]
                if j in firsts:
                    outs.append(
                        [lax.dynamic_slice(args[0], [*firsts[j]], program.shape(op.outs[0]))]
                    )
                else:
                    outs.append(_guarded(program, op, args))
            carry = [[*values[1:], outs[j][which]] for ((_, j, which), _), values in past.items()]
            return carry, [outs[j][which] for j, which in kept]

        results = lax.scan(step, [*histories.values()], (scanned, starts), loop.count)[1]
        for (j, which), array in zip(kept, results, strict=True):
            self.values |= {op.outs[which]: _Rows(array, i, None) for i, op in enumerate(steps[j])}


def _guarded(program: Program, op: Op, args: list[Array]) -> list[Array]:
    """The operation as a program of its own, which has a program's rules for derivatives."""
    slots = tuple(range(-len(args), 0))
    alone = replace(
        program, ops=(op._replace(args=slots),), params=slots, floats=(), inputs=(), outputs=op.outs
    )
    with user_context(op.source):
        return alone(args, [None], for_xla=False)


def _taken(rows: _Rows) -> Array:
    if rows.end is None:
        return lax.index_in_dim(rows.array, rows.first, keepdims=False)
    return lax.slice_in_dim(rows.array, rows.first, rows.end)
