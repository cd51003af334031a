"""The model and the data of a stored result, with a check that it is the fitted model."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch.verify import SLACK_POWER, agree
from jaxlsq.problem import ties
from jaxlsq.problem.correlated import Correlated
from jaxlsq.problem.measures import Measure, Scale, restored
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.orthogonal import Measured
from jaxlsq.problem.problem import Data
from jaxlsq.problem.setup import Block, Setup, Specification
from jaxlsq.problem.signature import Signature
from jaxlsq.results.fit.result import FitResult
from jaxlsq.saving import descriptions
from jaxlsq.saving.descriptions import NotGivenError
from jaxlsq.saving.problems import fingerprint
from jaxlsq.tracing.layout import Layout

MOST_SLACK = 1e-4
"""In single precision, the share of their size by which a model's values may differ."""
OTHER_MODEL = "The model is not the one that was fitted"


def slack(dtype: Any) -> float:
    return min(np.finfo(dtype).eps ** SLACK_POWER, MOST_SLACK)


def model_of(stored: dict[str, Any], given: dict[str, Any], x: Any) -> BoundModel:
    """`given` has the `model`, `tied` and `loss` of `load`."""
    function, tied = descriptions.model_of(stored["model"], given["model"], x), {}
    for name, text in stored["tied"].items():
        tie = text or (given["tied"] or {}).get(name)
        if text in (Measure.text, Scale.text):
            tie = restored(descriptions.ready_terms(stored["model"]), name, text)
        if tie is None:
            raise NotGivenError(f"{name} was tied by a function. Pass it to load again, in tied.")
        tied[name] = ties.Tie.parse(tie) if isinstance(tie, str) else tie
    return BoundModel(
        function, Signature.of(function), Layout.split(stored["free"])[0], tuple(stored["names"]),
        stored["fixed"], tied, jax.tree.structure(stored["y_structure"]),
        frozenset(stored["helpers"]), tuple(stored["bounded"]), stored["uncertain"],
    )  # fmt: skip


def restore(stored: dict[str, Any], start: Array, given: dict[str, Any]) -> dict[str, Any]:
    """The context of a `FitResult`."""
    per_fit, x, check = dict(stored["per_fit"]), stored["x"], stored["check"]
    model = model_of(stored, given, per_fit.get("x", x))
    options = descriptions.options_of(stored["options"], given["loss"], stored["blocks"])
    if measured := per_fit.get("measured"):
        each = stored["model"]["kind"] == "joint"
        per_fit["measured"] = (
            {k: Measured(**v) for k, v in measured.items()} if each else Measured(**measured)
        )
    arrays = {k: v if v is None else np.asarray(v) for k, v in stored["data"].items()}
    data, dtype = Data(**arrays, inputs=tuple(stored["whitening"])), check["params"].dtype
    with precision_of(check["params"]):
        try:
            traced = model.trace(per_fit, x, start, False)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{OTHER_MODEL}: {error}") from error
        inputs = tuple(a.astype(dtype) if a.dtype.kind == "f" else a for a in traced.inputs)
        spec = Specification(
            model=model,
            outputs=Outputs.of(traced.out_tree, traced.program.output_types),
            batch=tuple(stored["batch"]),
            shared=tuple(stored["shared"]),
            blocks=tuple(Block(**each) for each in stored["blocks"]),
            runs=tuple(Correlated(**each) for each in stored["runs"]),
            tied_priors=tuple(stored["tied_priors"]),
        )
        starts, problem = np.broadcast_to(start, (len(data.y), len(start))), None
        if spec.outputs.size == data.y.shape[1]:
            problem = spec.stated(traced._replace(inputs=inputs), per_fit, data, starts, options)
        if problem is None or not agree(*_compared(spec, problem, check), slack(dtype)):
            raise ValueError(f"{OTHER_MODEL}: it gives other values.")
    setup = Setup(**spec.specified(), problem=problem, x=x, per_fit=per_fit)
    return FitResult.context_of(setup, stored["is_part"])


def _compared(spec: Specification, problem: Any, check: dict[str, Any]) -> tuple[Array, Array]:
    values, cost = fingerprint(spec, problem, check["fits"], check["params"])
    return tuple(  # type: ignore[return-value]
        np.vstack([a, np.full(a.shape[1], 0 if check["cost"] is None else b)])
        for a, b in ((values, cost), (check["values"], check["cost"]))
    )
