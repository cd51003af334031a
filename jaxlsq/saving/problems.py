"""What a result keeps of its problem, as plain values."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import gathered
from jaxlsq.problem.correlated import decorrelated, inputs_of
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.orthogonal import Measured
from jaxlsq.problem.problem import AXES_OF_ONE_FIT, Problem
from jaxlsq.problem.setup import Specification
from jaxlsq.saving import descriptions

CHECKED_FITS, CHECKED_POINTS = 4, 1024
NUDGE = 0.01
"""The share by which the parameters are moved for the second check of each fit."""


def fingerprint(
    spec: Specification, problem: Problem, fits: Array, params: Array
) -> tuple[Array, Any]:
    """Some values of the model at these parameters, and a likelihood's cost at the first."""
    if not len(fits):
        return np.zeros((0, 1)), None
    some, blocks = problem.take(fits).with_start(params), problem.structure.options.blocks
    values, data = evaluate(some, gradients=False, traced=False)[0], gathered(some.data)
    plain = decorrelated(spec.runs, data.inputs, values, undo=True)
    plain = np.where(np.isnan(data.y), 0, plain) if spec.runs else plain
    sample = plain[:, :: values.shape[1] // CHECKED_POINTS + 1]
    if not blocks.is_scored:
        return sample, None
    data = problem.structure.widened(problem.structure.map_per_fit(lambda array: array[0], data))
    with np.errstate(all="ignore"):
        settings = blocks.at(data.settings, params[0], data.prior)
        terms = blocks.weigh(data.block, data.points(values[0]), settings).terms
    return sample, float(terms.sum())


def probes(result: Any) -> tuple[Array, Array]:
    """Some fits, each twice: at its estimates, and near them to show what each parameter means."""
    fits = np.flatnonzero(result.converged)[:CHECKED_FITS].repeat(2)
    start = result._free_values
    nudge = np.arange(len(fits))[:, None] % 2 * np.linspace(NUDGE, 2 * NUDGE, start.shape[1])
    limits = (np.broadcast_to(a, start.shape)[fits] for a in gathered(result.data.bounds))
    return fits, np.clip(start[fits] * (1 + nudge), *limits).astype(start.dtype)


def describe_model(model: BoundModel) -> dict[str, Any]:
    """With its parameters, and which of them are fixed or tied."""
    return {
        "model": descriptions.describe_model(model.function),
        "names": list(model.names or ()),
        "free": model.free.unflatten(np.zeros(model.free.size)),
        "fixed": model.fixed,
        "tied": {name: getattr(tie, "text", None) for name, tie in model.tied.items()},
        "helpers": sorted(model.helpers),
        "bounded": [*model.bounded],
        "uncertain": model.uncertain,
    }


def describe(result: Any) -> dict[str, Any]:
    source, (fits, params) = result.source, probes(result)
    with precision_of(result.solution):
        values, cost = fingerprint(source, result._problem(), fits, params)
    per_fit = jax.tree.map(
        lambda v: v._asdict() if isinstance(v, Measured) else v,
        result.per_fit,
        is_leaf=lambda v: isinstance(v, Measured),
    )
    return describe_model(source.model) | {
        "options": descriptions.describe_options(source.options),
        "batch": [*source.batch],
        "shared": [*source.shared],
        "is_part": source.is_part,
        "x": result.x,
        "per_fit": per_fit,
        "tied_priors": [*source.tied_priors],
        "y_structure": source.outputs.tree.unflatten([0] * len(source.outputs.shapes)),
        "data": {name: getattr(result.data, name) for name in AXES_OF_ONE_FIT},
        "blocks": [block._asdict() for block in source.blocks],
        "runs": [run._asdict() for run in source.runs],
        "whitening": [*inputs_of(source.runs, result.data.inputs)],
        "check": {"fits": fits, "params": params, "values": values, "cost": cost},
    }
