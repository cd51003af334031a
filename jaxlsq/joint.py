"""`fit_joint`: experiments with different models, lengths and losses, that share parameters.

It is one fit of a model with an output for each experiment, whose points are a block of their own.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from jaxlsq.arrays import is_staging, is_traced
from jaxlsq.batch.driver import heeded_start, solve_setup
from jaxlsq.models import as_model
from jaxlsq.models.joint import Joint, Member
from jaxlsq.nonlinear import checked
from jaxlsq.problem import measures
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.noises import with_parameters
from jaxlsq.problem.options import Request
from jaxlsq.problem.outputs import prefix_of
from jaxlsq.problem.patterns import has_patterns, written_out
from jaxlsq.problem.priors import marginals
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import Signature
from jaxlsq.problem.ties import Tie
from jaxlsq.results.fit.joint import JointResult

_OPTIONS = """bounds fixed tied priors cov groups method starts seed max_steps history batch_size
    dtype backend check""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Experiment:
    """One data set of a joint fit. The arguments are those of `fit`."""

    model: Callable[..., Any] | str
    x: Any
    y: Any
    _: KW_ONLY
    sigma: Any = None
    sigma_x: Any = None
    weights: Any = None
    y_cov: Any = None
    absolute_sigma: bool = False
    loss: Any = "squared"
    loss_scale: Any = None
    loss_axis: Any = None
    noise: Any = None
    censored: Any = None
    correlation: Any = None
    missing: str = "raise"
    x_range: Any = None


def fit_joint(experiments: Mapping[str, Experiment], p0: Any = None, **options: Any) -> JointResult:
    """Fit several experiments at once. Parameters of one name are shared between their models.

    Args:
        experiments: An `Experiment` by name. Each that has no absolute sigma, and no likelihood to
            set its noise, gets its own estimated noise, so its units do not matter.
        p0: A dict by name. Ready models guess whatever is left out.
        options: As for `fit`: `bounds`, `fixed`, `tied`, `priors`, `cov`, `starts` and so on.
            `groups` is a dict by experiment.

    Returns:
        The result of the whole. `result[name]` is one experiment's view of it.
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(
            f"fit_joint takes no {min(unknown)!r}; it may be an argument of Experiment."
        )
    is_sound = isinstance(experiments, Mapping) and all(
        isinstance(name, str) and isinstance(each, Experiment) for name, each in experiments.items()
    )
    if not (is_sound and experiments):
        raise TypeError("experiments must be a dict from names to lsq.Experiment(model, x, y).")
    if not isinstance(p0, Mapping | None):
        raise TypeError("p0 of a joint fit must be a dict, since parameters are shared by name.")
    # Until they are set up, it only matters whether the experiments have a use for `groups`.
    are_serial = any(each.correlation for each in experiments.values())
    request = Request(traced=is_staging(), experiments=are_serial, **options)
    # Each experiment has its own parameters of a ready noise, which then go by its name.
    modelled = [name for name, each in experiments.items() if _has_noise_names(each)]
    prefixes = {name: prefix_of((name,)) * (len(modelled) > 1) for name in experiments}
    every = [as_model(each.model, each.x) for each in experiments.values()]
    request = _without_patterns(measures.with_ties(request, every, p0), experiments, p0, prefixes)
    with request.precision():
        apart = {
            name: _alone(name, each, p0, dataclasses.replace(request, prefix=prefixes[name]))
            for name, each in experiments.items()
        }
        setup = _together(apart, p0, request)
        return checked(JointResult.of(setup, solve_setup(setup, request)), request)


def _has_noise_names(experiment: Experiment) -> bool:
    has_level = experiment.loss == "squared" and not experiment.absolute_sigma
    return bool(experiment.noise or experiment.correlation) or (
        experiment.censored is not None and has_level
    )


def _options_of(experiment: Experiment) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(experiment) if field.kw_only)
    return {name: getattr(experiment, name) for name in names}


def _without_patterns(
    request: Request, experiments: Mapping[str, Experiment], p0: Any, prefixes: dict[str, str]
) -> Request:
    if not has_patterns(request):
        return request
    start: dict[str, Any] = {}
    for name, each in experiments.items():
        alone = Request(request.traced, prefix=prefixes[name], **_options_of(each))
        start |= dict.fromkeys(with_parameters(alone, each.y).own, 1.0)
        signature = Signature.of(as_model(each.model, each.x))
        is_default = not p0 and signature.declared and not signature.star
        start |= signature.default_start(is_part=True) if is_default else {}
        start |= dict.fromkeys(signature.required, 1.0)
    return written_out(request, start | dict(p0 or {}))


def _alone(name: str, experiment: Experiment, p0: Any, request: Request) -> Setup:
    """One experiment's own problem, which checks its data and finds its starts."""
    given, x, y = _options_of(experiment), experiment.x, experiment.y
    given["prefix"] = request.prefix
    if experiment.correlation and request.groups is not None:
        given["groups"] = (
            request.groups.get(name) if isinstance(request.groups, Mapping) else request.groups
        )
    model = as_model(experiment.model, x)
    signature = Signature.of(model)
    try:
        if signature.star or signature.any_keyword:
            raise TypeError("In a joint fit a model must name its parameters.")
        start = {} if p0 or hasattr(model, "guess") else signature.default_start(is_part=True)
        # A ready model guesses what is tied too, and heeds what is said of its own parameters.
        is_ready, ours = (
            hasattr(model, "prefixed") and hasattr(model, "guess"),
            {*signature.declared},
        )
        start |= (
            dict.fromkeys(() if is_ready else request.tied, 1.0) | dict(p0 or {}) | request.fixed
        )
        start = {key: value for key, value in start.items() if key in ours}
        if is_ready:
            given |= _said_of(ours, request)
        # Of the kind of errors, its points need to know only whether it is a sandwich.
        cov = "classical" if request.cov == "classical" else "HC0"
        alone = Request(
            traced=request.traced, dtype=request.dtype, cov=cov, may_be_short=True, **given
        )
        setup = curve_problem(model, x, y, start, alone, batched=False)
        best = heeded_start(setup, setup.problem.start, traced=request.traced)
        return dataclasses.replace(setup, problem=setup.problem.with_start(best))
    except (TypeError, ValueError) as error:
        error.add_note(f"This is in the experiment {name!r}.")
        raise


def _said_of(names: set[str], request: Request) -> dict[str, Any]:
    """The ties and the priors that are of these names alone."""
    tied = {
        name: tie
        for name, tie in request.tied.items()
        if isinstance(tie, Tie) and {name, *tie.formula.variables} <= names
    }
    priors = {
        name: (mean, sd)
        for name, (mean, sd) in marginals(request.priors).items()
        if name in names - request.fixed.keys() and not np.ndim(sd) and (is_traced(sd) or sd > 0)
    }
    return {"tied": tied, "priors": priors}


def _together(apart: dict[str, Setup], p0: Any, request: Request) -> Setup:
    members = (
        Member(
            k,
            s.model.function,
            tuple(n for n in s.model.names or () if n not in s.model.helpers),
            s.x,
        )
        for k, s in apart.items()
    )
    start: dict[str, Any] = {}
    # By name, so that the order of the experiments has no say in a start that several guess.
    for _, setup in sorted(apart.items()):
        own = setup.model.free.unflatten(setup.problem.start[0])
        start = {key: own[key] for key in own if key not in setup.model.helpers} | start
    held = {*request.fixed, *request.tied}
    start = {key: value for key, value in (start | dict(p0 or {})).items() if key not in held}
    y = {name: each.outputs.unflatten(each.problem.data.y[0]) for name, each in apart.items()}
    request = dataclasses.replace(request, experiments=apart)
    setup = curve_problem(Joint(tuple(members)), {}, y, start, request, batched=False)
    is_default = not p0 and not all(hasattr(s.model.function, "guess") for s in apart.values())
    return dataclasses.replace(setup, has_default_start=is_default)
