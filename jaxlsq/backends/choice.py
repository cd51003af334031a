"""The plan of a call: its stages, which back end takes each, and why, if that is the slower."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from jaxlsq.backends.fused.cpu import callback
from jaxlsq.backends.fused.cuda import first_use
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.placement import Place
from jaxlsq.backends.reasons import MOST_PARAMETERS, refusal_of_call, refusal_of_model
from jaxlsq.backends.xla.model import FEW_FITS
from jaxlsq.devices import resident_leaves
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.stages import (
    BATCH_TOLERANCE,
    LONG_CURVE,
    MANY_CURVES,
    MAPPED_TOLERANCE,
    SINGLE_TOLERANCE,
    TRACED_TOLERANCE,
    Stage,
    algebra_of,
    pooled_stages,
    stages,
)
from jaxlsq.tracing.analysis import derivative_mode, is_smooth


class Backend(NamedTuple):
    """What ran."""

    name: str
    """`"fused"` or `"xla"`."""
    reason: str | None = None
    """Why XLA took the fits, or finished some of them."""


class Plan(NamedTuple):
    steps: tuple[tuple[Stage, Literal["kernel", "calling", "stepwise", "xla"]], ...]
    """Each stage and what runs it. XLA has only the model if the solver is a `"calling"` kernel's,
    or runs `"stepwise"` in NumPy."""
    reason: str | None = None
    """Why no kernel holds the model."""
    platforms: frozenset[str] = frozenset()
    """Under a transform it is not yet known which the code is compiled for. These get the steps.

    A global fit has them only on a card, since on the CPU its solver is NumPy's.
    """
    elsewhere: tuple[Stage, ...] = ()
    """The stages that XLA runs on any other."""

    @property
    def backend(self) -> Backend:
        return Backend("fused" if self.reason is None else "xla", self.reason)


@lru_cache(maxsize=64)
def _steps(structure: Structure, tolerance: float, runner: Any, **how: bool) -> tuple[Any, ...]:
    """Only XLA takes differences, or QR of many parameters."""
    if runner == "stepwise":
        return tuple((s, runner) for s in stages(structure, tolerance, is_stepwise=True, **how))
    takes_qr = runner != "xla" and structure.size <= MOST_PARAMETERS["QR"]
    return tuple(
        (stage, runner if stage.algebra != "QR" or (takes_qr and not stage.differences) else "xla")
        for stage in stages(structure, tolerance, fused=takes_qr, **how)
    )


def why_handed_over(structure: Structure) -> str:
    """Why a kernel leaves a fit to XLA."""
    if structure.size > (most := MOST_PARAMETERS["QR"]):
        return f"a fit in doubt needs QR, which a kernel does for up to {most} parameters"
    return "a slope of the model is not finite"


def plan_of(problem: Problem, place: Place, *, alone: bool, tolerance: float | None = None) -> Plan:
    """That of an eager batch, or of one fit `alone`. On a card, this checks the first kernel."""
    structure = problem.structure
    # A kernel takes so many parameters only by the normal equations, as a batch begins.
    is_wide = MOST_PARAMETERS["QR"] < structure.size <= SMALL
    usual = BATCH_TOLERANCE if not alone else MAPPED_TOLERANCE if is_wide else SINGLE_TOLERANCE
    how = {"is_alone": alone, "is_bulk": not alone or is_wide or structure.points >= LONG_CURVE}
    steps = _steps(structure, tolerance := tolerance or usual, "kernel", **how)
    if not (
        reason := _refusal(problem, place, how["is_bulk"]) or fault_of(problem, steps[0][0], place)
    ):
        return Plan(steps)
    if len(place.devices) == 1 and calls_model(problem, place):
        # A few such fits have the time to be exact, and so share the stages of one.
        return Plan(
            _steps(structure, SINGLE_TOLERANCE, "calling", is_alone=True, is_bulk=False), reason
        )
    runner = "stepwise" if _is_stepwise(problem, place) else "xla"
    return Plan(_steps(structure, tolerance, runner, **how), reason)


def _is_stepwise(problem: Problem, place: Place) -> bool:
    """Whether a step is so much work that Python may as well take it, and spare the compiling."""
    structure = problem.structure
    if structure.size <= SMALL or len(place.devices) > 1:
        return False
    if (algebra := algebra_of(structure)) == "sparse":
        return structure.options.method in SECOND_ORDER
    is_few = problem.count <= FEW_FITS and not resident_leaves(problem.data)
    is_exact = derivative_mode(structure.program) != "differences"
    return algebra == "dense" and place.is_host and is_few and is_exact


def plan_under_trace(problem: Problem, tolerance: float, *, is_bulk: bool = True) -> Plan:
    structure, place = problem.structure, Place.under_trace(problem)
    how = {"is_alone": problem.count == 1, "is_bulk": is_bulk, "is_traced": True}
    steps, elsewhere = (_steps(structure, tolerance, runner, **how) for runner in ("kernel", "xla"))
    reason = _refusal(problem, place, is_bulk)
    if place.is_host and not (reason or callback.EXISTS):
        reason = _checked(structure, "this version of JAX cannot call a kernel from its own code")
    for stage in (stage for stage, runner in steps if runner == "kernel"):
        reason = reason or fault_of(problem, stage, place)
    # Code for a card that is not at hand cannot be checked, so it has a kernel only on request.
    on_card = not place.is_host or structure.options.backend == "fused"
    platforms = frozenset(() if reason else ("cpu", "cuda") if on_card else ("cpu",))
    return Plan(elsewhere if reason else steps, reason, platforms, tuple(s for s, _ in elsewhere))


def platforms_for_hessian(problem: Problem) -> frozenset[str]:
    """Those on which a kernel takes the Hessians of a traced problem that `is_curved`."""
    structure, blocks = problem.structure, problem.structure.options.blocks
    is_plain = all(noise.is_expected for noise in blocks.noises) and not blocks.priors.ties
    # It takes each score to depend on its own residual alone.
    is_plain &= blocks.rows == 1 and not blocks.parameters
    place, free = Place.under_trace(problem), structure.options.backend != "xla"
    if not (is_plain and free and structure.size <= MOST_PARAMETERS["Hessian"] and callback.EXISTS):
        return frozenset()
    if (
        refusal_of_call(structure, True)
        or _of_place(structure, place)
        or refusal_of_model(structure)
    ):
        return frozenset()
    return frozenset(("cpu",) if place.is_host else ("cpu", "cuda"))


def plan_of_global(
    problem: Problem, shared: tuple[int, ...], place: Place, reason: str | None = None
) -> Plan:
    """A kernel can go through the curves. With a `reason`, XLA is to."""
    structure, is_traced = problem.structure, place.is_traced
    for _, part in () if reason else problem.by_length():
        reason = reason or _refusal(part, place, False, is_global=True)
    if is_traced and not (reason or is_smooth(structure.program)):
        reason = _checked(
            structure, "it is a global fit under a transform, whose slopes may be infinite"
        )
    for _, part in () if reason or place.is_host else problem.by_length():
        # Each further reduction is checked when it is first needed.
        cost = Reduction.of(Objective.own_cost, (part.start,))
        reason = reason or fault_of(part, cost, place)
    tolerance = (
        BATCH_TOLERANCE if problem.count >= MANY_CURVES and not is_traced else TRACED_TOLERANCE
    )
    own = structure.size - len(shared)
    found = pooled_stages(
        structure, problem.count, own, tolerance, fused=not reason, is_traced=is_traced
    )
    platforms = frozenset(() if reason or place.is_host else ("cpu", "cuda"))
    return Plan(tuple((stage, "xla" if reason else "kernel") for stage in found), reason, platforms)


def _refusal(
    problem: Problem, place: Place, is_bulk: bool, *, is_global: bool = False
) -> str | None:
    structure = problem.structure
    if structure.options.backend == "xla":
        return "backend='xla' was asked for"
    reason = (
        _of_width(problem, place)
        or refusal_of_call(structure, is_bulk)
        or _of_place(structure, place)
        or refusal_of_model(structure)
    )
    if structure.options.history and not is_global and (place.is_traced or not place.is_host):
        reason = reason or "it keeps a history, under a transform or on a GPU"
    return _checked(structure, reason)


def _of_width(problem: Problem, place: Place) -> str | None:
    """A kernel for more than `SMALL` parameters takes seconds to compile, which few fits repay."""
    structure, most = problem.structure, MOST_PARAMETERS["normal equations"]
    is_repaid = problem.count > FEW_FITS or structure.options.backend == "fused"
    is_served = place.is_host and is_repaid and structure.options.has_plain_errors
    is_served &= not structure.options.has_sandwich
    if structure.size <= SMALL or (is_served and structure.size <= most):
        return None
    return (
        f"it has {structure.size:,} parameters, and a kernel takes up to {SMALL}, or {most} in a "
        f"batch of over {FEW_FITS} fits with classical errors on the CPU"
    )


def fault_of(problem: Problem, task: Stage | Reduction, place: Place) -> str | None:
    """What this task's kernel fails its check by, on one of the cards."""
    for device in () if place.is_host else place.devices:
        if fault := first_use.fault_on(device, problem, task):
            return _checked(problem.structure, fault)
    return None


def _checked(structure: Structure, reason: str | None) -> str | None:
    if reason and structure.options.backend == "fused":
        raise ValueError(f"backend='fused' cannot take this fit: {reason}. Leave backend out.")
    return reason


def calls_model(problem: Problem, place: Place) -> bool:
    """Whether a model that a kernel cannot hold is compiled apart, for a kernel's solver to call.

    One that can be padded to a standard length shares more by staying with XLA's solver.
    """
    structure = problem.structure
    is_few = (
        problem.count <= FEW_FITS
        and structure.points < LONG_CURVE
        and not resident_leaves(problem.data)
    )
    if not (
        is_few
        and place.is_host
        and structure.options.backend == "auto"
        and processor.host().is_supported
    ):
        return False
    is_exact = (
        not refusal_of_call(structure, False)
        and derivative_mode(structure.program) != "differences"
    )
    rows = structure.options.blocks.rows
    return is_exact and not (structure.is_divisible or rows is None or structure.points % rows)


def can_evaluate(structure: Structure, place: Place) -> bool:
    """Whether a kernel on the CPU can give the model's values, however it was fitted."""
    is_plain = structure.size <= SMALL and structure.options.backend != "xla"
    return (
        is_plain
        and place.is_host
        and not (_of_place(structure, place) or refusal_of_model(structure))
    )


def _of_place(structure: Structure, place: Place) -> str | None:
    if place.rows_are_sharded:
        return "the points of the one curve are sharded"
    if place.is_host:
        return None
    if not cuda.is_nvidia(place.devices[0]):
        return f"{place.devices[0].device_kind} is no NVIDIA GPU"
    if structure.points >= LONG_CURVE:
        return "a GPU's kernel would give a curve this long only 32 threads"
    if not (refusal_of_model(structure) or cuda.has_room(structure)):
        return "the model's arrays are too large for a GPU's kernel"
    return None
