"""What a result keeps of its problem, as plain values, and back again with a check of the model."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.verify import SLACK_POWER, agree
from jaxlsq.devices import gathered
from jaxlsq.problem import ties
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import Options
from jaxlsq.problem.orthogonal import Measured
from jaxlsq.problem.problem import AXES_OF_ONE_FIT, Data, Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import Signature
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import Labels, precision_of
from jaxlsq.saving import descriptions
from jaxlsq.saving.descriptions import NotGivenError
from jaxlsq.solvers.objective import Objective
from jaxlsq.tracing.layout import Layout

CHECKED_FITS, CHECKED_POINTS = 4, 1024
MOST_SLACK = 1e-4
"""In single precision, the share of their size by which a model's values may differ."""
NUDGE = 0.01
"""The share by which the parameters are moved for the second check of each fit."""


def _fingerprint(problem: Problem, fits: Array, params: Array) -> Array:
    """Some values of the model at these parameters, and of a likelihood's cost there."""
    if not len(fits):
        return np.zeros((0, 1))
    some = problem.take(fits).with_start(params)
    values = evaluate(some, gradients=False, traced=False)[0]
    sample = values[:, :: values.shape[1] // CHECKED_POINTS + 1]
    if not problem.form.options.is_scored:
        return sample
    data = problem.form.map_per_fit(lambda array: array[0], some.data)
    cost = float(Objective(problem.form, data).weigh(values[0]).cost)
    return np.vstack([sample, np.full(sample.shape[1], cost)])


def describe(result: FitResult) -> dict[str, Any]:
    source, model = result.source, result.source.model
    with precision_of(result.solution):
        problem = result._problem()
        # Beside the estimates, a point near them shows a change in the meaning of a parameter.
        fits = np.flatnonzero(result.converged)[:CHECKED_FITS].repeat(2)
        nudge = np.arange(len(fits))[:, None] % 2 * np.linspace(NUDGE, 2 * NUDGE, problem.form.size)
        limits = (
            np.broadcast_to(a, problem.start.shape)[fits] for a in gathered(problem.data.bounds)
        )
        params = np.clip(problem.start[fits] * (1 + nudge), *limits).astype(problem.form.dtype)
        check = {"fits": fits, "params": params, "values": _fingerprint(problem, fits, params)}
    per_fit = {k: v._asdict() if k == "measured" else v for k, v in result.per_fit.items()}
    return {
        "model": descriptions.describe_model(model.function),
        "options": descriptions.describe_options(source.options),
        "batch": [*source.batch],
        "names": list(model.names or ()),
        "free": model.free.unflatten(np.zeros(model.free.size)),
        "fixed": model.fixed,
        "tied": {name: getattr(tie, "text", None) for name, tie in model.tied.items()},
        "helpers": sorted(model.helpers),
        "shared": [*source.shared],
        "is_part": source.is_part,
        "x": result.x,
        "per_fit": per_fit,
        "x_by_length": model.examples,
        "uncertain": model.uncertain,
        "y_structure": source.outputs.tree.unflatten([0] * len(source.outputs.shapes)),
        "data": {name: getattr(result.data, name) for name in AXES_OF_ONE_FIT},
        "has_sigma": source.has_sigma,
        "labels": [None if label is None else str(label) for label in source.labels[:2]],
        "index": descriptions.describe_index(source.labels.fits),
        "check": check,
    }


def restore(stored: dict[str, Any], start: Array, given: dict[str, Any]) -> dict[str, Any]:
    """The context of a `FitResult`. `given` has the `model`, `tied` and `loss` of `load`."""
    x = stored["per_fit"].get("x", stored["x"])
    function, tied = descriptions.model_of(stored["model"], given["model"], x), {}
    for name, text in stored["tied"].items():
        tie = text or (given["tied"] or {}).get(name)
        if tie is None:
            raise NotGivenError(f"{name} was tied by a function. Pass it to load again, in tied.")
        tied[name] = ties.Tie.parse(tie) if isinstance(tie, str) else tie
    plain = stored["options"]
    loss = descriptions.loss_of(plain["loss"], given["loss"])
    method = "lm" if plain["method"] == "optax" else plain["method"]
    options = Options(**plain | {"loss": loss, "method": method})
    per_fit = {k: Measured(**v) if k == "measured" else v for k, v in stored["per_fit"].items()}
    model = BoundModel(
        function, Signature.of(function), Layout.split(stored["free"])[0], tuple(stored["names"]),
        stored["fixed"], tied, jax.tree.structure(stored["y_structure"]), stored["x_by_length"],
        frozenset(stored["helpers"]), stored["uncertain"],
    )  # fmt: skip
    check = stored["check"]
    arrays = {k: v if v is None else np.asarray(v) for k, v in stored["data"].items()}
    data = Data(**arrays, inputs=())
    with precision_of(check["params"]):
        try:
            traced = model.trace(per_fit, stored["x"], start, False)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"The model is not the one that was fitted: {error}") from error
        dtype = check["params"].dtype
        inputs = jax.tree.map(
            lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, traced.inputs
        )
        starts = np.broadcast_to(start, (len(data.y), len(start)))
        problem = Problem.of(traced._replace(inputs=inputs), data, starts, options)
        if problem.points != data.y.shape[1] or not agree(
            _fingerprint(problem, check["fits"], check["params"]),
            check["values"],
            min(np.finfo(dtype).eps ** SLACK_POWER, MOST_SLACK),
        ):
            raise ValueError("The model is not the one that was fitted: it gives other values.")
    setup = Setup(
        model=model,
        outputs=Outputs.of(traced.out_tree, traced.program.output_types),
        batch=tuple(stored["batch"]),
        shared=tuple(stored["shared"]),
        has_sigma=stored["has_sigma"],
        problem=problem,
        x=stored["x"],
        per_fit=per_fit,
    )
    x, y = stored["labels"]
    return FitResult.context_of(
        setup, Labels(x, y, descriptions.index_of(stored["index"])), stored["is_part"]
    )
