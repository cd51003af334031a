"""Which back end takes a problem; and, if it is the slower, why."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxlsq.backends.fused.cpu import callback
from jaxlsq.backends.fused.cuda import first_use
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.lowering.lazy import UnsupportedError
from jaxlsq.backends.fused.model.reading import reading_of, refusal_of
from jaxlsq.backends.placement import Place
from jaxlsq.backends.reasons import explained
from jaxlsq.backends.xla.model import FEW_FITS
from jaxlsq.devices import resident_leaves
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.solve import LONG_CURVE, Stage, is_bulk, stages
from jaxlsq.tracing.analysis import derivative_mode

MOST_PARAMETERS = {"normal equations": SMALL, "QR": 16}
"""Beyond these, a kernel takes longer to compile than XLA does."""


class Backend(NamedTuple):
    name: str
    """`"fused"` or `"xla"`."""
    reason: str | None = None
    """Why it is not the fused one."""


FUSED = Backend("fused")


def route(
    form: Structure, tolerance: float, fused: bool, *, is_traced: bool = False
) -> Iterator[tuple[Stage, bool]]:
    """Each of the `stages`, and whether a fused kernel runs it. Only XLA repairs derivatives."""
    takes_qr = fused and form.size <= MOST_PARAMETERS["QR"]
    for stage in stages(form, tolerance, fused=takes_qr, is_traced=is_traced):
        yield stage, takes_qr and not stage.repairs if stage.algebra == "QR" else fused


def choose(problem: Problem, tolerance: float | None, place: Place) -> Backend:
    """No tolerance stands for a global fit. On a card, this checks the first stage's kernel."""
    form = problem.form
    if form.options.backend == "xla":
        return Backend("xla", "backend='xla' was asked for")
    reason = _of_call(form, tolerance) or _of_place(form, place) or _of_model(form)
    if not (reason or place.is_host or is_pointwise(form)):
        reason = "the model mixes its points, and a GPU's kernel takes them one at a time"
    if tolerance is None and (place.is_traced or not place.is_host):
        reason = "it is a global fit " + ("under a transform" if place.is_traced else "on a GPU")
    if place.is_host and (place.is_traced or tolerance is None) and not (reason or callback.EXISTS):
        reason = "this version of JAX cannot call a kernel from its own code"
    if reason or tolerance is None:
        return _refused(form, reason) if reason else FUSED
    return checked(problem, next(route(form, tolerance, True, is_traced=place.is_traced))[0], place)


def checked(problem: Problem, stage: Stage, place: Place) -> Backend:
    """The fused back end, unless this stage's kernel fails its check on one of the cards."""
    for device in () if place.is_host else place.devices:
        if fault := first_use.fault_on(device, problem, stage):
            return _refused(problem.form, fault)
    return FUSED


def _refused(form: Structure, reason: str | None) -> Backend:
    if form.options.backend == "fused":
        raise ValueError(f"backend='fused' cannot take this fit: {reason}. Leave backend out.")
    return Backend("xla", reason)


def is_pointwise(form: Structure) -> bool:
    """Whether a model that a kernel takes is taken a point at a time."""
    return not reading_of(form).model.mixes_points


def calls_model(problem: Problem, place: Place) -> bool:
    """Whether a model that a kernel cannot hold is compiled apart, for a kernel's solver to call.

    One that can be padded to a standard length shares more by staying with XLA's solver.
    """
    form = problem.form
    is_few = (
        problem.count <= FEW_FITS and form.points < LONG_CURVE and not resident_leaves(problem.data)
    )
    if not (
        is_few
        and place.is_host
        and form.options.backend == "auto"
        and processor.host().is_supported
    ):
        return False
    is_exact = not _of_call(form, None) and derivative_mode(form.program) != "differences"
    return is_exact and not form.is_divisible


def can_evaluate(form: Structure, place: Place) -> bool:
    """Whether a kernel on the CPU can give the model's values, however it was fitted."""
    is_plain = (
        form.per_fit.whitener is None and form.size <= SMALL and form.options.backend != "xla"
    )
    return is_plain and place.is_host and not (_of_place(form, place) or _of_model(form))


def _of_call(form: Structure, tolerance: float | None) -> str | None:
    if form.options.method not in SECOND_ORDER:
        return "its method is a first-order one"
    if form.options.history:
        return "it keeps a history"
    if form.per_fit.whitener is not None:
        return "y_cov mixes the points"
    if isinstance(form.options.loss, Likelihood) and (
        why := refusal_of(form.options.loss, form.dtype)
    ):
        return why
    most = MOST_PARAMETERS["normal equations" if tolerance and is_bulk(form, tolerance) else "QR"]
    if form.size > most:
        return f"it has {form.size:,} parameters, and a kernel takes up to {most}"
    return None


def _of_place(form: Structure, place: Place) -> str | None:
    if place.rows_are_sharded:
        return "the points of the one curve are sharded"
    if place.is_host:
        return None
    if not cuda.is_nvidia(place.devices[0]):
        return f"{place.devices[0].device_kind} is no NVIDIA GPU"
    if form.points >= LONG_CURVE:
        return "a GPU's kernel would give a curve this long only 32 threads"
    return None


def _of_model(form: Structure) -> str | None:
    try:
        reading_of(form)
    except UnsupportedError as error:
        return explained(form.program, error)
    return processor.refusal(processor.host())
