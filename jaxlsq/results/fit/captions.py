"""The words and figures around the table in a nonlinear result's summary."""

from typing import Any

import numpy as np

from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.results.tables import listed
from jaxlsq.status import Role

_METHOD_NAMES = {
    "lm": "Levenberg-Marquardt",
    "gauss-newton": "Gauss-Newton",
    "gd": "gradient descent",
}


def statistics(result: Any, usual: dict[str, Any]) -> dict[str, Any]:
    figures, options = usual, result.source.options
    loss = options.loss
    if omitted := result.source.outputs.size - int(result.n_obs):
        figures = {"points": result.n_obs, "omitted": omitted} | figures
    if loss == "poisson":
        figures["deviance"] = result._data_cost
    elif loss in ROBUST_LOSSES:
        figures["loss scale"] = result.loss_scale
    if options.is_scored and loss != "poisson":
        figures = {k: v for k, v in figures.items() if k not in ("sse", "rmse")} | {
            "log-likelihood": result.loglik
        }
    known = {label: value for label, value in figures.items() if not np.isnan(value)}
    return known | {"steps": result.steps}


def heading(result: Any) -> str:
    function, options = result.source.model.function, result.source.options
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    method = _METHOD_NAMES[options.method] if isinstance(options.method, str) else "optax"
    loss = "" if options.loss == "squared" else f", {options.loss} loss"
    return f"Fit{'' if name == '<lambda>' else ' of ' + name} by {method}{loss}"


def footnotes(result: Any, usual: list[str]) -> list[str]:
    options = result.source.options
    if result.cov_root is None:
        notes = ["The errors of so many parameters are worked out when you ask for stderr."]
    elif result.cluster_dof is not None:
        notes = ["Errors are clustered: they allow for any correlation within a group."]
    elif options.cov != "classical":
        notes = [f"Errors are {options.cov}, which allow for uneven noise."]
    elif options.loss == "poisson":
        notes = ["Errors take the counts to be Poisson."]
    elif options.is_scored:
        notes = [f"Errors come from the information of the {options.loss} likelihood."]
    elif options.loss in ROBUST_LOSSES:
        notes = ["Errors are Huber's for a robust loss, scaled by the residuals."]
    else:
        notes = usual
    if "measured" in result.per_fit:
        notes.append("x has errors too, so the sse is that of the distances to the curve.")
    if options.priors:
        has_prior: Any = np.reshape(result.data.prior, (-1, result.source.model.free.size + 1)).any(
            0
        )
        notes.append(f"With priors on {listed(result.source.model.free.names, has_prior[:-1])}.")
    if result.source.shared:
        names, best = result.source.model.free.names, np.argmax(np.ravel(result.converged))
        values, errors = (
            np.reshape(a, (-1, result.layout.size))[best][result._free]
            for a in (result.values, result.errors)
        )
        shared = (f"{names[i]} = {values[i]:.6g} ± {errors[i]:.3g}" for i in result.source.shared)
        notes.append(f"A global fit with pooled noise, sharing {', '.join(shared)}.")
    if result._is_biased:
        pinned = np.reshape(result.roles == Role.AT_BOUND, (-1, result.layout.size))
        sometimes = pinned.any(axis=0) & ~pinned.all(axis=0)
        which = listed(result.names, sometimes) if sometimes.any() else "the background"
        notes.append(
            f"Many curves have {which} on a bound, which biases the shared parameters. Their "
            f"errors carry that bias. Sharing {which} too, if that is true of the data, removes it."
        )
    if result.backend_reason and options.backend == "auto" and result.batch_shape:
        notes.append(f"This ran on the slower back end, XLA: {result.backend_reason}.")
    return notes + ([] if result.starts is None else [str(result.starts)])
