"""Rough times of a batch in host memory, on the host and on NVIDIA cards, to choose between them.

The rates are fitted to docs/benchmarks-gpu.md, in `operations` a second. They are good to a factor
of two or so, and where the choice is closer than that it matters little.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxlsq.arrays import cores
from jaxlsq.backends.fused.ir import processor
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.solvers.stages import LONG_CURVE

HOST_LANE = 1.3e8
"""The rate of one vector lane of one core."""
MULTIPROCESSOR = {8: 2.5e9, 4: 6.5e9}
"""That of an H200's, by the bytes of a float. It waits for results more than for its units."""
FLOAT64_UNIT = 1.6e8
"""That of a unit that is never idle, at 1.7 GHz. It is worked out, and not measured."""
FLOAT64_UNITS = {"6.0": 32, "7.0": 32, "8.0": 32, "9.0": 64, "10.0": 64}
"""In a multiprocessor, by compute capability. A T4 or a consumer card has two."""
WARPS = 8
"""A multiprocessor needs so many fits to be busy."""
TO_CARD, TO_HOST = 1.4e10, 2.4e9
"""Bytes a second."""
LEAST_SAVING = 0.01
"""Seconds. A card takes longer to compile for, and to launch."""
SOLVER, WITH_SLOPES, TAPS_AT_ONCE = 400, 3, 8
"""The solver's own operations; those for each value in a model; and a convolution's taps in one."""
PASSES = 10
"""A global fit fetches each curve's sums about so many times."""


def _entries(op: Any, args: Sequence[Any], outs: Sequence[Any]) -> float:
    """What an operation on arrays of these shapes computes."""
    bodies: list[Any] = list(jaxprs_in_params(op.params))
    if bodies:
        return op.params.get("length", 1) * math.fsum(
            _entries(eqn, *([v.aval.shape for v in each] for each in (eqn.invars, eqn.outvars)))
            for body in bodies
            for eqn in body.eqns
        )
    sizes = [*map(math.prod, args)]
    if op.primitive.name == "conv_general_dilated":
        return math.prod(sizes) / TAPS_AT_ONCE
    return (
        max(map(math.prod, outs), default=0) if op.primitive.name != "dot_general" else max(sizes)
    )


def operations(structure: Structure) -> float:
    """Those of one step of one fit."""
    program, size = structure.program, structure.size
    model = sum(
        _entries(op, [*map(program.shape, op.args)], [*map(program.shape, op.outs)])
        for op in program.ops
    )
    return SOLVER + WITH_SLOPES * model + structure.points * (size + 1) * (size + 2) / 2


def is_sooner_on_host(
    problem: Problem, cards: Sequence[Any], repeats: int, *, is_global: bool
) -> bool:
    """For `repeats` fits of each curve, by a kernel."""
    structure, fits = problem.structure, problem.count * repeats
    work, width = fits * operations(structure), structure.dtype.itemsize
    on_host = work / (HOST_LANE * min(cores(), fits) * processor.host().vector_bytes / width)

    rate, multiprocessors = MULTIPROCESSOR[width], cards[0].core_count * len(cards)
    if width == 8:
        rate = min(rate, FLOAT64_UNIT * FLOAT64_UNITS.get(cards[0].compute_capability, 2))
    busy = multiprocessors if structure.points >= LONG_CURVE else min(multiprocessors, fits / WARPS)
    sent = sum(array.nbytes for array in jax.tree.leaves(problem.data))
    fetched = PASSES * (structure.size + 1) ** 2 if is_global else 2 * (structure.size + 1)
    on_bus = sent / TO_CARD + fits * fetched * width / TO_HOST
    return on_host < work / (rate * busy) + on_bus / len(cards) + LEAST_SAVING
