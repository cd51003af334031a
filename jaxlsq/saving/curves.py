"""What a fit needs in order to predict at new x without its data."""

import dataclasses
import math
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import gathered
from jaxlsq.models.joint import Joint
from jaxlsq.problem.model import BoundModel
from jaxlsq.saving import problems

MOST_POINTS = 2**22
"""Of the grid. A file states its shape in a few bytes, and so could ask for any."""
_WHOLE = {"b": bool, "i": int, "u": int}


def _span(array: Array) -> Array:
    """The least and the greatest value, and then the shape."""
    finite = array[np.isfinite(array)] if np.isfinite(array).any() else np.zeros(1, array.dtype)
    return np.array([finite.min(), finite.max(), *array.shape], np.result_type(array, float))


def _shapes(spans: list[Array]) -> list[Array]:
    """Those of x, with the longest axes cut until all of x broadcasts to no more than the limit."""
    shapes = [span[2:].real.clip(0, MOST_POINTS).astype(int) for span in spans]
    axes = [int(max(each)) for each in zip_longest(*(s[::-1] for s in shapes), fillvalue=1)]
    longest = max(axes, default=1)
    while longest > 1 and len(spans) * math.prod(min(n, longest) or 1 for n in axes) > MOST_POINTS:
        longest //= 2
    return [shape.clip(0, longest) for shape in shapes]


def _grid(span: Array, shape: Array, kind: str, dtype: Any) -> Array:
    grid = np.linspace(span[0], span[1], shape.prod()).reshape(shape)
    if kind in _WHOLE:
        return grid.round().astype(_WHOLE[kind])
    return grid if np.iscomplexobj(grid) else grid.astype(dtype)


def values_on_grid(source: Any, model: BoundModel, check: dict[str, Any]) -> Array:
    """Some values of the model on an even grid over the range of x, which tells nothing more."""
    params = check["params"][: 2 * problems.CHECKED_FITS]
    spans, tree = jax.tree.flatten(check["spans"])
    parts = zip(spans, _shapes(spans), check["kinds"], strict=True)
    with precision_of(params):
        x = jax.tree.unflatten(tree, [_grid(*part, params.dtype) for part in parts])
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
        "kinds": [leaf.dtype.kind for leaf in jax.tree.leaves(x)],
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
