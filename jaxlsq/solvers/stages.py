"""The stages that a fit passes through: the algebra of each, and how near it comes."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.settling import settles
from jaxlsq.tracing.analysis import allows, derivative_mode, is_smooth
from jaxlsq.tracing.sparsity.slopes import sparsity_of

# How near the minimum a fit must be, in standard errors.
SINGLE_TOLERANCE = 1e-10
MAPPED_TOLERANCE = 1e-9
"""For one fit under a transform. `vmap` may make a batch of it, so it begins as a batch does."""
TRACED_TOLERANCE = 1e-7
"""For batches under a transform, whose derivatives assume that the gradient is zero."""
BATCH_TOLERANCE = 1e-3
LOOSEST_ALONE = 1e-7
"""First-order and matrix-free methods pay dearly for each further digit, and stop here."""

DENSE_PARAMETERS = 2_000
DENSE_ENTRIES = 50_000_000
"""Past either size, a problem of more than `SMALL` parameters never forms a dense Jacobian."""
FEWEST_SPARSE = 200
"""From so many parameters on, a program is read for its sparsity."""
LONG_CURVE = 2**16
"""From this many points, even one fit is worth trying by the normal equations."""
MANY_CURVES = 256
"""From so many curves on, an eager global fit stops as a batch does."""
MANY_PARAMETERS = 5_000
"""So does a sparse fit from so many parameters on."""
TOGETHER_FEW, TOGETHER_MANY = 40, 8
"""A global fit that has not converged in so many steps is held back by some of its curves."""


class Stage(NamedTuple):
    """One attempt at a fit. Each but the last hands over the fits that it cannot vouch for."""

    algebra: Literal["normal equations", "QR", "sparse", "conjugate gradients", "arrow", "nested"]
    tolerance: float
    first: bool
    """Whether it begins at the start. Each that cannot take over a history does."""
    last: bool
    probes: bool = False
    """Whether it probes where the slope is silent, and makes the wall under Poisson means firm."""
    differences: bool = False
    """Whether it finds by differences the derivatives that are not finite."""
    is_traced: bool = False
    """Whether it is under a transform, whose derivative needs the solution's `basis`."""
    patience: float = np.inf
    """It hands over a fit that takes more steps than this to a minimum."""
    is_alone: bool = False
    """Whether the fit was asked for by itself, so that its code need not suit a batch."""


def stages(
    structure: Structure,
    tolerance: float,
    *,
    is_bulk: bool = True,
    is_alone: bool = False,
    fused: bool = False,
    is_traced: bool = False,
    is_stepwise: bool = False,
) -> list[Stage]:
    """A plain stage, by the normal equations if the work `is_bulk` or wide, then QR with probes.

    A `fused` kernel takes no differences, so a model that may need them has a third stage.
    Under a transform every stage is compiled, needed or not, so XLA then leaves plain QR out.
    Only a solver that `is_stepwise` can take a history from one stage to the next.
    """
    options, is_rough = structure.options, not is_smooth(structure.program)
    kinds: list[Any] = [
        ("QR", True, is_rough and not fused),
        *[("QR", True, True)] * (is_rough and fused),
    ]
    is_exact = (
        derivative_mode(structure.program) != "differences" and options.method in SECOND_ORDER
    )
    if (algebra := algebra_of(structure)) == "sparse":
        # The tolerance is of the whole step, which is the longer the more parameters it has.
        loosest = LOOSEST_ALONE * (1 if is_traced else structure.size**0.5)
        if structure.size >= MANY_PARAMETERS and not is_traced:
            loosest = BATCH_TOLERANCE
        kinds, tolerance = [(algebra, True, False)], max(tolerance, loosest)
    elif algebra != "dense":
        is_twice = not (options.history or is_traced) and options.method in SECOND_ORDER
        kinds = [(algebra, probes, False) for probes in (False, True)[1 - is_twice :]]
    elif structure.size > SMALL:
        if is_exact and (is_stepwise or not options.history):
            kinds.insert(0, ("normal equations", False, False))
    elif not options.history and is_bulk and is_exact:
        kinds.insert(0, ("normal equations", False, False))
    elif not options.history and (fused or not is_traced):
        kinds.insert(0, ("QR", False, is_rough and not fused))
    return [
        Stage(
            algebra,
            tolerance,
            i == 0 or (options.history and not is_stepwise),
            i == len(kinds) - 1,
            probes,
            differences,
            is_traced,
            is_alone=is_alone,
        )
        for i, (algebra, probes, differences) in enumerate(kinds)
    ]


def pooled_stages(
    structure: Structure, curves: int, own: int, tolerance: float, *, fused: bool, is_traced: bool
) -> list[Stage]:
    """All the curves of a global fit together; and then, if need be, each by itself at each step.

    A `fused` kernel hands over a fit whose derivatives are not finite, even from the second.
    """
    is_rough = not is_smooth(structure.program)
    last = Stage(
        "arrow", tolerance, False, not (fused and is_rough), True, is_rough and not fused, is_traced
    )
    if structure.options.method not in SECOND_ORDER:
        return [last._replace(first=True)]
    patience = (TOGETHER_MANY if curves >= MANY_CURVES else TOGETHER_FEW) if own else np.inf
    first = last._replace(first=True, last=False, probes=False, patience=patience)
    return [first, last._replace(algebra="nested") if own else last]


def algebra_of(structure: Structure) -> Literal["dense", "sparse", "conjugate gradients"]:
    """Only a dense one gives a factor of the covariance."""
    program, options, size = structure.program, structure.options, structure.size
    if size <= SMALL < FEWEST_SPARSE or options.is_dense or options.blocks.parameters:
        return "dense"
    is_large = size > DENSE_PARAMETERS or size * structure.points > DENSE_ENTRIES
    may_be_sparse = size >= FEWEST_SPARSE and (is_large or options.has_plain_errors)
    # A model whose points can be told apart has all its parameters in each.
    if (
        may_be_sparse
        and not structure.is_divisible
        and derivative_mode(program) == "forward"
        and sparsity_of(program)
    ):
        return "sparse"
    return "conjugate gradients" if is_large and allows(program, "reverse") else "dense"


def can_pause(structure: Structure, stage: Stage) -> bool:
    """Whether a fit that is paused and resumed from its `State` keeps its course."""
    options = structure.options
    return options.method in SECOND_ORDER and not (
        stage.probes or settles(options, firms_wall=False)
    )


@lru_cache(maxsize=64)
def solution_shapes(structure: Structure, *, basis: bool = False) -> Solution:
    """The shape of each field of one fit's `Solution`, or None for one that it lacks."""
    size, options = structure.size, structure.options
    square = (size, size) if algebra_of(structure) == "dense" else None
    history = (options.max_steps + 1, 1 + size) if options.history else None
    return Solution(
        (size,), square, (size,), (), (), (), (), (), (), (options.blocks.settings_length,),
        basis=square if basis else None, errors=(size,) if square and not basis else None,
        history=history,
    )  # fmt: skip
