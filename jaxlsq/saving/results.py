"""`save` and `load`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxlsq
from jaxlsq.arrays import is_traced
from jaxlsq.batch.starts import Starts
from jaxlsq.results.base import Result
from jaxlsq.results.fit.joint import ExperimentResult, JointResult, Noise
from jaxlsq.results.fit.large import LargeResult
from jaxlsq.results.fit.parts import GroupsResult, Part, PartedResult
from jaxlsq.results.fit.result import FitResult
from jaxlsq.saving import container, descriptions, problems
from jaxlsq.saving.container import NotPlainError
from jaxlsq.saving.descriptions import NotGivenError
from jaxlsq.saving.estimates import BareResult, Stored
from jaxlsq.status import Role
from jaxlsq.tracing.layout import Layout

_ESTIMATES = {
    "values": "solution",
    "status": "status_code",
    **{
        name: name
        for name in ("cov_root", "roles", "steps", "sse", "n_obs", "dof", "absolute_sigma")
    },
}
_STATISTICS = {
    "sst": "sst",
    "loglik": "loglik",
    "log_weight": "_log_weight",
    "parameter_count": "_parameter_count",
    "chi2": "_misfit",
    "test_dof": "_test_dof",
    "parameter_dof": "_parameter_dof",
    "is_least_squares": "_least_squares",
}
"""By their names in a file."""
_FURTHER = ("cost", "loss_scale", "pooled_dof", "cluster_dof", "path", "backend", "backend_reason")


def _is_plain(value: Any) -> bool:
    try:
        container.encoded(value, lambda _: "")
    except NotPlainError:
        return False
    return True


def save(result: Any, path: str | os.PathLike[str], data: bool) -> None:
    if is_traced(result) or not isinstance(result.solution, np.ndarray):
        raise TypeError("save needs a fit that was made outside jit, vmap and grad.")
    if isinstance(result, LargeResult) and result._fits_in_memory:
        result = result._dense
    structure = result.layout.unflatten(np.zeros(result.layout.size))
    first = result._part(result.parts[0]) if isinstance(result, PartedResult) else result
    starts, is_curve = getattr(result, "starts", None), isinstance(first, FitResult)
    content = {
        "versions": {module.__name__: module.__version__ for module in (jaxlsq, jax, np)},
        "names": [*result.names],
        "structure": structure if _is_plain(structure) else dict.fromkeys(result.names, 0.0),
        "estimates": {key: getattr(result, name) for key, name in _ESTIMATES.items()},
        "statistics": {key: getattr(result, name) for key, name in _STATISTICS.items()},
        "further": {name: getattr(result, name, None) for name in _FURTHER},
        "heading": result._heading(),
        "notes": result._notes(),
        "figures": {} if result.batch_shape else result._statistics(),
        "options": descriptions.describe_options(first.source.options) if is_curve else {},
        "starts": starts and {k: v for k, v in vars(starts).items() if k != "layout"},
        "labels": descriptions.describe_index(result._fit_labels),
        "is_grouped": isinstance(result, GroupsResult),
        "shared": first.shared._asdict() if is_curve and first.source.shared else None,
        "null_space": result._null_space() if (result.roles == Role.UNDETERMINED).any() else None,
    }
    is_whole = data and is_curve and first.source.args is None and _is_plain(structure)
    if is_whole and not isinstance(result, ExperimentResult):
        content |= _with_data(result)
    container.write(Path(path), content)


def _with_data(result: Any) -> dict[str, Any]:
    if not isinstance(result, PartedResult):
        noises = getattr(result, "noises", ())
        joint = [n._asdict() | {"loss": descriptions.describe_loss(n.loss)} for n in noises]
        return {
            "problem": problems.describe(result),
            "experiments": joint,
            "noise": {
                name: getattr(result, name, None) for name in ("levels", "shares", "noise_dof")
            },
        }
    # Data on disk are read and written one part at a time.
    parts = (
        {"fits": np.r_[part.fits], "problem": problems.describe(result._part(part))}
        for part in result.parts
    )
    if not isinstance(result, GroupsResult):
        return {"parts": parts}
    return {
        "parts": parts,
        "rows": [*result.rows],
        "index": descriptions.describe_index(result.index),
    }


def load(
    path: str | os.PathLike[str], model: Any = None, *, tied: Any = None, loss: Any = None
) -> Result:
    """A result that `save` wrote. Nothing in the file is run as code.

    A ready model or an expression comes back by itself. Without a function that the fit used, the
    result has its estimates, errors and statistics, but cannot predict.

    Args:
        model: The function that was fitted, which is checked against the stored fit. For a joint
            fit, a dict of them by experiment.
        tied: The ties that were functions.
        loss: The likelihood, if that was a function or `likelihoods.gaussian`.
    """
    content, given = container.read(Path(path)), {"model": model, "tied": tied, "loss": loss}
    try:
        fields = {name: content["estimates"][key] for key, name in _ESTIMATES.items()}
        fields["layout"], lack = Layout.split(content["structure"])[0], "The file holds no data."
        try:
            if "problem" in content or "parts" in content:
                return _whole(content, fields, given)
        except NotGivenError as error:
            lack = str(error)
        if any(value is not None for value in given.values()):
            raise ValueError(f"{path} cannot be loaded with a model. {lack}")
        return BareResult(
            **fields, stored=Stored(content | {"problem": None, "parts": None, "lack": lack})
        )
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its header lacks {error}.") from error


def _whole(content: dict[str, Any], fields: dict[str, Any], given: dict[str, Any]) -> Result:
    further, solution = content["further"], fields["solution"].reshape(-1, fields["layout"].size)
    one = fields["layout"].unflatten(solution[np.argmax(np.isfinite(solution).all(axis=1))])

    def context(problem: dict[str, Any]) -> dict[str, Any]:
        leaves = Layout.split({name: one[name] for name in problem["free"]})[1]
        found = problems.restore(problem, np.concatenate([*map(np.ravel, leaves)]), given)
        return found | {"pooled_dof": further["pooled_dof"]}

    contexts = [context(part["problem"]) for part in content.get("parts", [content])]
    starts = content["starts"]
    fields["starts"] = starts and Starts(**starts, layout=contexts[0]["source"].model.free)
    if "parts" not in content:
        fields = fields | further | contexts[0]
        if not content["experiments"]:
            return (LargeResult if fields["cov_root"] is None else FitResult)(**fields)
        noises = tuple(
            Noise(**each | {"loss": descriptions.loss_of(each["loss"], given["loss"])})
            for each in content["experiments"]
        )
        return JointResult(**fields, noises=noises, **content["noise"])
    parts = (
        Part(part["fits"], each.copy) for part, each in zip(content["parts"], contexts, strict=True)
    )
    names = {field.name for field in dataclasses.fields(PartedResult)}
    fields = fields | {name: value for name, value in further.items() if name in names}
    fields |= {"sums": None, "loss": contexts[0]["source"].options.loss, "parts": tuple(parts)}
    if not content["is_grouped"]:
        return PartedResult(**fields)
    groups, index = (descriptions.index_of(content[name]) for name in ("labels", "index"))
    return GroupsResult(**fields, groups=groups, index=index, rows=tuple(content["rows"]))
