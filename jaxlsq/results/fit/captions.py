"""The words and figures around the table in a nonlinear result's summary."""

from typing import Any

import numpy as np

from jaxlsq.problem.measures import measures_of
from jaxlsq.results.fit import faults
from jaxlsq.results.tables import listed
from jaxlsq.status import Role

_METHOD_NAMES = {
    "lm": "Levenberg-Marquardt",
    "gauss-newton": "Gauss-Newton",
    "gd": "gradient descent",
}


def statistics(result: Any, usual: dict[str, Any]) -> dict[str, Any]:
    figures, blocks = usual, result.source.options.blocks
    if omitted := result.source.outputs.size - int(result.n_obs):
        figures = {"points": result.n_obs, "omitted": omitted} | figures
    if blocks.is_scored and blocks.has_misfit and blocks.is_known:
        figures["deviance"] = result._data_cost
    elif len(blocks) == 1 and blocks.robust.any():
        figures["loss scale"] = result.loss_scale
    if not blocks.has_misfit:
        figures = {k: v for k, v in figures.items() if k not in ("sse", "rmse")} | {
            "log-likelihood": result.loglik
        }
    known = {label: value for label, value in figures.items() if not np.isnan(value)}
    return known | {"steps": result.steps}


def heading(result: Any) -> str:
    function, options = result.source.model.function, result.source.options
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    method = _METHOD_NAMES[options.method] if isinstance(options.method, str) else "optax"
    loss = _loss(options.blocks.noises[0]) if len({*map(_loss, options.blocks.noises)}) == 1 else ""
    return f"Fit{'' if name == '<lambda>' else ' of ' + name} by {method}{loss}"


def _loss(noise: Any) -> str:
    vectors = f" on vectors of {noise.length}" * bool(noise.vectors)
    return "" if str(noise) == "squared" else f", {noise} loss{vectors}"


def _noises(result: Any) -> list[str]:
    """A sentence for each block that has a name."""
    source = result.source
    if not source.blocks[0].path:
        return []
    if result.batch_shape:
        return [
            f"Each output has a {'loss' if source.options.blocks.levels else 'noise'} of its own."
        ]
    levels, found = [*found.values()] if isinstance(found := result.noise, dict) else [found], []
    for block, noise, level in zip(
        source.blocks, source.options.blocks.noises, levels, strict=True
    ):
        size = (
            "known" if noise.is_known else f"estimated as {'sigma × ' * block.has_sigma}{level:.4g}"
        )
        size = "fitted" if noise.fits_level else size
        found.append(f"{' '.join(map(str, block.path))}: noise {size}{_loss(noise)}.")
    order = [*getattr(source.model.function, "experiments", ())]
    pairs = zip(source.blocks, found, strict=True)
    return [
        line for _, line in sorted(pairs, key=lambda p: order.index(p[0].path[0]) if order else 0)
    ]


def footnotes(result: Any, usual: list[str]) -> list[str]:
    options, free, named = result.source.options, result.source.model.free, _noises(result)
    noise, priors = options.blocks.noises[0], options.blocks.priors
    if not result._shows_errors:
        notes = ["The errors of so many parameters are worked out when you ask for stderr."]
    elif result.population:
        notes = ["Each curve has its most probable parameters, given the population."]
    elif result.cluster_dof is not None:
        notes = ["Errors are clustered: they allow for any correlation within a group."]
    elif options.cov != "classical":
        notes = [f"Errors are {options.cov}, which allow for uneven noise."]
    elif named:
        notes = []
    elif noise.has_wall:
        notes = ["Errors take the counts to be Poisson."]
    elif noise.is_scored:
        notes = [f"Errors come from the information of the {noise} likelihood."]
    elif options.blocks.robust.any():
        notes = ["Errors are Huber's for a robust loss, scaled by the residuals."]
    else:
        notes = usual
    notes = named + notes
    if (sample := result._sample)._measured:
        notes.append("x has errors too, so the sse is that of the distances to the curve.")
    if priors.count:
        rows = priors.unpacked(np.asarray(sample.data.prior)).rows[..., :-1]
        has_prior = np.isin(np.arange(free.size), priors.places) | rows.reshape(-1, free.size).any(
            axis=0
        )
        weights = priors.unpacked(np.asarray(sample.data.prior)).root_weight[
            ..., len(priors.places) :
        ]
        tied = [*result.source.tied_priors] * bool(weights.any())
        if named := [listed(free.name, has_prior)] * bool(has_prior.any()) + tied:
            notes.append(f"With priors on {', '.join(named)}.")
    helpers = result.source.model.helpers - {each.name for each in options.blocks.parameters}
    helpers = helpers.difference(measures_of(result.source.model.function))
    if unused := [name for name in result.source.model.tied if name in helpers]:
        notes.append(f"Tied, but no parameter of the model: {', '.join(unused)}.")
    if result.population:
        notes.append(result.population._in_words())
    elif result.source.shared:
        names, best = result.source.model.free.names, np.argmax(np.ravel(result.converged))
        values, errors = (
            np.reshape(a, (-1, result.layout.size))[best][result._free]
            for a in (result.values, result.errors)
        )
        shared = (f"{names[i]} = {values[i]:.6g} ± {errors[i]:.3g}" for i in result.source.shared)
        is_pooled = all(each.place in result.source.shared for each in options.blocks.parameters)
        notes.append(
            f"A global fit{' with pooled noise' * is_pooled}, sharing {', '.join(shared)}."
        )
    if (bias := result._noise_bias) is not None and not result._is_traced:
        bias, values = (
            np.reshape(a, (-1, result.layout.size))
            for a in (bias, result._restricted_fields().value)
        )
        has_bias = bias.any(axis=0)
        values = np.nanmedian(values[:, has_bias], axis=0)
        each = zip(np.flatnonzero(has_bias), values, strict=True)
        notes.append(
            "So many parameters bias those of the noise, whose errors carry that bias. Their "
            "intervals are about the restricted estimates (REML): "
            f"{', '.join(f'{result.layout.name(i)} = {value:.4g}' for i, value in each)}."
        )
    root = None if result._is_traced else result._restricted_root
    if root is not None and np.isnan(root[result.converged]).any():
        notes.append(
            "Some errors are missing: the fit passes through points whose noise has run off. "
            "Share or fix the noise's parameters, or use a simpler noise."
        )
    if result._pinned_bias is not None:
        pinned = np.reshape(result.roles == Role.AT_BOUND, (-1, result.layout.size))
        sometimes = pinned.any(axis=0) & ~pinned.all(axis=0)
        which = listed(result.layout.name, sometimes) if sometimes.any() else "the background"
        notes.append(
            f"Many curves have {which} on a bound, which biases the shared parameters. Their "
            f"errors carry that bias. Sharing {which} too, if that is true of the data, removes it."
        )
    if result.backend_reason and options.backend == "auto" and result.batch_shape:
        notes.append(f"This ran on the slower back end, XLA: {result.backend_reason}.")
    if not result._is_traced and np.any(result.converged):
        notes += filter(None, [faults.doubt(result)])
    return notes + ([] if result.starts is None else [str(result.starts)])
