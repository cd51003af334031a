"""What a fit needs in order to predict at new x without its data."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import gathered
from jaxlsq.models.joint import Joint
from jaxlsq.problem.model import BoundModel
from jaxlsq.saving import problems


def _span(array: Array) -> Array:
    """The least and the greatest value, and then the shape."""
    finite = array[np.isfinite(array)] if np.isfinite(array).any() else np.zeros(1, array.dtype)
    return np.array([finite.min(), finite.max(), *array.shape], np.result_type(array, float))


def _grid(span: Array, dtype: Any) -> Array:
    shape = span[2:].real.astype(int)
    grid = np.linspace(span[0], span[1], shape.prod()).reshape(shape)
    return grid if np.iscomplexobj(grid) else grid.astype(dtype)


def values_on_grid(source: Any, model: BoundModel, check: dict[str, Any]) -> Array:
    """Some values of the model on an even grid over the range of x, which tells nothing more."""
    params = check["params"]
    with precision_of(params):
        x = jax.tree.map(lambda span: _grid(span, params.dtype), check["spans"])
        problem = source.prediction(model, x, {"fixed": check["fixed"]}, params)[0]
        values = evaluate(problem, gradients=False, traced=False)[0]
    model.raise_pending()
    return values[:, :: values.shape[1] // problems.CHECKED_POINTS + 1]


def describe(result: Any) -> dict[str, Any]:
    """Of a result that has its data at hand."""
    source, model, (fits, params) = result.source, result.source.model, problems.probes(result)
    per_fit = gathered(jax.tree.map(lambda array: array[fits], result.per_fit))
    x = jax.tree.map(lambda a: a[:1].sum(0), per_fit["x"]) if "x" in per_fit else result.x
    function = model.function
    if isinstance(function, Joint):
        x = x if function.only else {member.name: member.x for member in function.members}
        members = tuple(member._replace(x=None) for member in function.members)
        function = dataclasses.replace(function, members=members)
    check = {
        "spans": jax.tree.map(_span, gathered(x)),
        "fixed": per_fit.get("fixed", {}),
        "params": params,
    }
    try:
        values = values_on_grid(source, model, check) if len(fits) else None
    except (TypeError, ValueError, IndexError):
        values = None  # The model takes no x but one of the data's own pattern.
    ends = np.cumsum([0, *source.outputs.sizes]).tolist()
    return problems.describe_model(dataclasses.replace(model, function=function)) | {
        "y_structure": source.outputs.tree.unflatten([0] * len(source.outputs.shapes)),
        "shared": [*source.shared],
        "blocks": [
            block._replace(first=ends.index(block.first), end=ends.index(block.end))._asdict()
            for block in source.blocks
        ],
        "has_errors_in_x": bool(result._measured),
        "check": check | {"values": values},
    }
