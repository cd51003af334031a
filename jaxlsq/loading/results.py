"""`load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlsq.batch.starts import Starts
from jaxlsq.loading import problems, regressions
from jaxlsq.loading.curves import Curve
from jaxlsq.loading.migration import migrated
from jaxlsq.population.estimates import Estimate
from jaxlsq.problem.effects import Effects
from jaxlsq.results.fit.groups import GroupsResult
from jaxlsq.results.fit.holding import Stored
from jaxlsq.results.fit.joint import JointResult
from jaxlsq.results.fit.parts import Part
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import Labels
from jaxlsq.saving import container
from jaxlsq.saving.descriptions import NotGivenError
from jaxlsq.saving.estimates import ESTIMATES, FURTHER, STATISTICS
from jaxlsq.saving.labels import index_of
from jaxlsq.tracing.layout import Layout


def load(
    path: str | os.PathLike[str],
    model: Any = None,
    *,
    tied: Any = None,
    loss: Any = None,
    context: Mapping[str, Any] | None = None,
) -> Any:
    """A result that `save` wrote. Nothing in the file is run as code.

    A ready model, an expression or a regression comes back by itself. Without a function that the
    fit used, the result has its estimates, errors and statistics, but cannot predict.

    Args:
        model: The function that was fitted, which is checked against the stored fit. For a joint
            fit, a dict of them by experiment. For a regression, a formula that holds code.
        tied: The ties that were functions.
        loss: The likelihood, if that was a function or `likelihoods.gaussian`. For a joint fit, a
            dict by experiment.
        context: The functions that such a formula used.
    """
    content, given = container.read(Path(path)), {"model": model, "tied": tied, "loss": loss}
    try:
        content, lack = migrated(content), "The file holds no data."
        if "regression" in content:
            return regressions.restore(content["regression"], model, context)
        curve, described = None, content.get("curve", {}).get("model", {})
        if described.get("kind") == "terms":
            given["model"] = regressions.encoder_from(described["encoder"], model, context)
        fields, kind = _fields(content), GroupsResult if content["is_grouped"] else FitResult
        try:
            if "problem" in content or "parts" in content:
                return _with_population(_with_model(content, fields, given), content)
            curve = Curve.of(content, given) if "curve" in content else None
        except NotGivenError as error:
            lack = str(error)
        if not curve and any(value is not None for value in given.values()):
            raise ValueError(f"{path} cannot be loaded with a model. {lack}")
        known = {"prior_cost": np.zeros_like(fields["sse"])}
        known |= _known(
            content, null_space=content["null_space"], welch_terms=content.get("welch_terms")
        )
        result = kind(**fields, known=known, stored=Stored(content, lack, curve))
        return _with_population(result, content)
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its header lacks {error}.") from error


def _with_population(result: FitResult, content: dict[str, Any]) -> FitResult:
    if not (stored := content.get("population")):
        return result
    effects = Effects(tuple(map(tuple, stored["effects"]["groups"])), stored["effects"]["stated"])
    return result._of_population(Estimate(**stored | {"effects": effects}))


def _known(content: dict[str, Any], **more: Any) -> dict[str, Any]:
    """The stored statistics, each with the batch axes."""
    known = {STATISTICS.get(k, k).lstrip("_"): v for k, v in content["statistics"].items()} | more
    # An earlier release left the priors out of the degrees of freedom, and so did its files.
    known = {"prior_count": 0} | known
    batch, _ = np.shape(content["estimates"]["sse"]), known.pop("least_squares")
    return jax.tree.map(
        lambda a: np.broadcast_to(a, batch) if np.ndim(a) < len(batch) else a, known
    )


def _fields(content: dict[str, Any]) -> dict[str, Any]:
    """Those that need no model."""
    fields = {name: content["estimates"][key] for key, name in ESTIMATES.items()}
    further = {"errors": None, "bounds": None, "failed_start": None} | content["further"]
    fields |= {name: further[key] for key, name in FURTHER.items()}
    fields["layout"] = Layout.split(content["structure"])[0]
    fields["labels"] = Labels(
        content["columns"][0], content["columns"][1], index_of(content["labels"])
    )
    if starts := content["starts"]:
        fields["starts"] = Starts(**starts, layout=Layout.split(content["free"])[0])
    return fields


def _with_model(
    content: dict[str, Any], fields: dict[str, Any], given: dict[str, Any]
) -> FitResult:
    solution = fields["solution"].reshape(-1, fields["layout"].size)
    one = fields["layout"].unflatten(solution[np.argmax(np.isfinite(solution).all(axis=1))])

    def context(problem: dict[str, Any]) -> dict[str, Any]:
        leaves = Layout.split({name: one[name] for name in problem["free"]})[1]
        return problems.restore(problem, np.concatenate([*map(np.ravel, leaves)]), given)

    contexts = [context(part["problem"]) for part in content.get("parts", [content])]
    source = contexts[0]["source"]
    fields = fields | {"known": _known(content)}
    if source.is_part and source.shared:
        totals = tuple(content["shared"][name] for name in ("sse", "n_obs", "chi2"))
        fields["known"] = _known(content, totals=totals)
    if "parts" not in content:
        is_joint = content["problem"]["model"]["kind"] == "joint"
        return (JointResult if is_joint else FitResult)(**fields, **contexts[0])
    pairs = zip(content["parts"], contexts, strict=True)
    fields = fields | {"source": source, "parts": tuple(Part(p["fits"], c.copy) for p, c in pairs)}
    if not content["is_grouped"]:
        return FitResult(**fields)
    return GroupsResult(**fields, index=index_of(content["index"]), rows=tuple(content["rows"]))
