"""`fit_joint`: experiments with different models, lengths and losses, that share parameters.

It is one fit of a model with an output for each experiment. An experiment whose noise is not known
is weighted by an estimate from its own residuals, and the fit is repeated until those stay.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.batch.driver import Outcome, solve_setup
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.inference import losses
from jaxlsq.inference.likelihoods import FAINT, Likelihood, Mixed
from jaxlsq.inference.wald import ratio
from jaxlsq.models import as_model
from jaxlsq.models.joint import Joint, Member
from jaxlsq.nonlinear import checked
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.observations import map_arrays
from jaxlsq.problem.options import ROBUST_LOSSES, Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import Signature
from jaxlsq.results.fit.joint import JointResult, Noise
from jaxlsq.status import Status

MOST_ROUNDS, TRACED_ROUNDS = 200, 12
SETTLED, ROUNDINGS = 1e-8, 100
"""The noise stays if it changes by less than this share, or by so many roundings."""
LEAST_DOF = 0.5
"""An experiment that the fit passes through is left this much, so its intervals are finite."""
LEAST_NOISE = 1e-7
"""As a share of the spread of y. An experiment that is fitted exactly would get all the weight."""
_OPTIONS = """bounds fixed tied priors method starts seed max_steps dtype backend check""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Experiment:
    """One data set of a joint fit. The arguments are those of `fit`."""

    model: Callable[..., Any] | str
    x: Any
    y: Any
    _: KW_ONLY
    sigma: Any = None
    weights: Any = None
    absolute_sigma: bool = False
    loss: Any = "squared"
    missing: str = "raise"


def fit_joint(experiments: Mapping[str, Experiment], p0: Any = None, **options: Any) -> JointResult:
    """Fit several experiments at once. Parameters of one name are shared between their models.

    Args:
        experiments: An `Experiment` by name. Each that has no absolute sigma, and no likelihood to
            set its noise, gets its own estimated noise, so its units do not matter.
        p0: A dict by name. Ready models guess whatever is left out.
        options: As for `fit`: `bounds`, `fixed`, `tied`, `priors`, `starts`, `check` and so on.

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
    request = Request(traced=is_staging(), **options)
    with request.precision():
        apart = {name: _alone(name, each, p0, request) for name, each in experiments.items()}
        setup, request = _together(apart, p0, request)
        noises = _noises(apart, setup)
        setup, outcome, found = _reweighted(setup, request, noises)
        result = JointResult.of(setup, outcome)
        return checked(dataclasses.replace(result, noises=noises, **found._asdict()), request)


def _alone(name: str, experiment: Experiment, p0: Any, request: Request) -> Setup:
    """One experiment's own problem, which checks its data and finds its starts."""
    given = {
        field.name: getattr(experiment, field.name) for field in dataclasses.fields(experiment)
    }
    model, x, y = as_model(given.pop("model"), given["x"]), given.pop("x"), given.pop("y")
    signature = Signature.of(model)
    try:
        if signature.star or signature.any_keyword:
            raise TypeError("In a joint fit a model must name its parameters.")
        start = {} if p0 or hasattr(model, "guess") else signature.default_start()
        start |= dict.fromkeys(request.tied, 1.0) | dict(p0 or {}) | request.fixed
        start = {key: value for key, value in start.items() if key in signature.declared}
        alone = Request(traced=request.traced, dtype=request.dtype, is_part=True, **given)
        return curve_problem(model, x, y, start, alone, batched=False)
    except (TypeError, ValueError) as error:
        error.add_note(f"This is in the experiment {name!r}.")
        raise


def _together(apart: dict[str, Setup], p0: Any, request: Request) -> tuple[Setup, Request]:
    members, y, weights = [], {}, {}
    start: dict[str, Any] = {}
    for name, setup in apart.items():
        data, model = setup.problem.data, setup.model
        members.append(Member(name, model.function, model.names or (), setup.x))
        start = model.free.unflatten(setup.problem.start[0]) | start
        y[name] = setup.outputs.unflatten(data.y[0])
        root_weights = setup.outputs.unflatten(
            namespace(data.weight).broadcast_to(data.weight, data.y.shape)[0]
        )
        weights[name] = map_arrays(
            lambda root_weight, _: root_weight.real**2, root_weights, "weights"
        )
    held = {*request.fixed, *request.tied}
    start = {key: value for key, value in (start | dict(p0 or {})).items() if key not in held}
    # JAX puts the outputs in the order of their names.
    each = [(apart[name].problem.form.options, apart[name].outputs.size) for name in sorted(apart)]
    kinds = {options.loss for options, _ in each}
    mixed = Mixed(tuple((options.loss, size) for options, size in each))
    request = dataclasses.replace(
        request,
        weights=weights,
        loss=kinds.pop() if kinds in ({"squared"}, {"poisson"}) else mixed,
        absolute_sigma=any(options.absolute_sigma for options, _ in each),
        missing="omit",
    )
    return curve_problem(Joint(tuple(members)), {}, y, start, request, batched=False), request


def _noises(apart: dict[str, Setup], whole: Setup) -> tuple[Noise, ...]:
    """In the order of the points. Each has more than its equal share of the parameters."""
    free = whole.model.free
    sizes = {
        key: sum(map(np.size, jax.tree.leaves(v)))
        for key, v in free.unflatten(np.zeros(free.size)).items()
    }
    users = {key: sum(key in (each.model.names or ()) for each in apart.values()) for key in sizes}
    found, first = [], 0
    for name in sorted(apart):
        options, names = apart[name].problem.form.options, apart[name].model.names or ()
        y, weight = apart[name].problem.data[:2]
        count = ((y == y) & (weight != 0)).sum()
        share = sum(sizes[key] / users[key] for key in names if key in sizes)
        if not (options.absolute_sigma or is_traced(count)) and count <= share:
            raise ValueError(
                f"The experiment {name!r} has {count} usable points, too few to estimate its "
                "noise. Give its sigma, with absolute_sigma=True."
            )
        end = first + apart[name].outputs.size
        found.append(
            Noise(name, first, end, options.loss, options.absolute_sigma, apart[name].has_sigma)
        )
        first = end
    return tuple(found)


class _Estimate(NamedTuple):
    """Of the experiments' noise; see `JointResult`."""

    levels: Array
    shares: Array
    noise_dof: Array


def _level(noise: Noise, residual: Array, used: Array, dof: Array) -> Array:
    """What one experiment's sigma is to be multiplied by, for its weighted residuals."""
    xp = namespace(residual)
    if noise.is_known:
        return xp.ones((), residual.dtype)
    if noise.loss in ROBUST_LOSSES:
        level = xp.nanmedian(xp.where(used, abs(residual), np.nan)) / losses.NORMAL_MAD
        return level * xp.sqrt(used.sum() / dof)
    return xp.sqrt(residual @ residual / dof)


def _precision(noise: Noise, values: Array, weight: Array) -> Array:
    """What a likelihood multiplies its weighted slopes by. It is zero if that is not known."""
    xp = namespace(values, weight)
    if noise.loss == "poisson":
        return xp.maximum(values, FAINT) ** -0.5
    if not isinstance(noise.loss, Likelihood):
        return xp.ones_like(values)
    scale = 1 / xp.where(weight != 0, weight, 1)
    variance = noise.loss.variance(values, scale)
    return 0 * scale if variance is None else xp.nan_to_num(ratio(scale, xp.sqrt(variance)))


def _reweighted(
    setup: Setup, request: Request, noises: tuple[Noise, ...]
) -> tuple[Setup, Outcome, _Estimate]:
    """The problem weighted by each experiment's noise, its solution, and that noise.

    Each is charged its leverage, so this is the estimate of restricted maximum likelihood.
    """
    problem, data = setup.problem, setup.problem.data
    xp, dtype = jax.numpy if request.traced else np, problem.form.dtype
    used, spans = (data.y[0] == data.y[0]) & (data.weight != 0), [slice(*n[1:3]) for n in noises]
    sizes, is_known = (
        np.array([n.end - n.first for n in noises]),
        np.array([n.is_known for n in noises]),
    )
    counts = xp.stack([used[span].sum() for span in spans]).astype(dtype)

    def levels_of(values: Array, dof: Array) -> Array:
        residual = xp.where(used, xp.where(used, data.y[0], 0) - values, 0) * data.weight
        each = zip(noises, spans, dof, strict=True)
        return xp.stack([_level(n, residual[s], used[s], d) for n, s, d in each]).astype(dtype)

    def weighted(levels: Array, start: Array) -> Setup:
        weight = (data.weight / xp.repeat(levels, sizes)).astype(dtype)
        return dataclasses.replace(
            setup, problem=Problem(problem.form, data._replace(weight=weight), start)
        )

    # The first levels are the spreads of y, which already make the fit free of units.
    means = xp.stack([xp.nanmean(xp.where(used, data.y[0], np.nan)[span]) for span in spans])
    spreads, sizes_of_y = levels_of(xp.repeat(means, sizes), counts), levels_of(0.0, counts)
    spreads = xp.where(spreads > 0, spreads, xp.where(sizes_of_y > 0, sizes_of_y, 1))
    once = dataclasses.replace(request, starts=None)

    def refit(levels: Array, start: Array, request: Request = once) -> tuple[_Estimate, Outcome]:
        solution = (outcome := solve_setup(weighted(levels, start), request)).solution
        if solution.cov_root is None:
            raise ValueError(
                "This joint fit has too many parameters for its Jacobian to be formed."
            )
        at = weighted(levels, solution.params).problem
        values, slopes = evaluate(at, gradients=True, traced=request.traced)
        variance = 1 if problem.form.options.absolute_sigma else ratio(solution.cost, solution.dof)
        with np.errstate(all="ignore"):
            basis = xp.nan_to_num(
                slopes[0] @ solution.cov_root[0] / xp.sqrt(variance), False, 0, 0, 0
            )
            bases = [
                basis[s] * _precision(n, values[0, s], at.data.weight[s])[:, None]
                for n, s in zip(noises, spans, strict=True)
            ]
        shares = xp.stack([each.T @ each for each in bases])
        dof = xp.maximum(counts - xp.trace(shares, axis1=1, axis2=2), LEAST_DOF)
        found = levels_of(values[0], dof)
        found = xp.where(found == found, xp.maximum(found, LEAST_NOISE * spreads), levels)
        return _Estimate(found, shares, xp.where(is_known, np.inf, dof)), outcome

    levels, (found, first) = spreads, refit(spreads, problem.start, request)
    outcome, steps = first, first.solution.steps
    if request.traced and not is_known.all():

        def again(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
            found, outcome = refit(*last)
            return found.levels, outcome.solution.params

        last = found.levels, first.solution.params
        levels, start = jax.lax.fori_loop(0, TRACED_ROUNDS, again, last)
        found, outcome = refit(levels, start)
    for _ in range(0 if request.traced else MOST_ROUNDS):
        has_failed = outcome.solution.status[0] > Status.STALLED
        if has_failed or np.allclose(
            found.levels, levels, max(SETTLED, ROUNDINGS * np.finfo(dtype).eps), 0
        ):
            break
        levels, (found, outcome) = found.levels, refit(found.levels, outcome.solution.params)
        steps = steps + outcome.solution.steps
    outcome = outcome._replace(solution=outcome.solution._replace(steps=steps), starts=first.starts)
    return weighted(levels, problem.start), outcome, found._replace(levels=levels)
