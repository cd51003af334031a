"""A result as the tree of plain values that its file holds."""

from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from jaxlsq.saving import container, descriptions, problems
from jaxlsq.saving.container import NotPlainError
from jaxlsq.status import Role

ESTIMATES = {
    "values": "solution",
    "status": "status_code",
    **{k: k for k in ("cov_root", "roles", "steps", "sse", "n_obs", "dof", "absolute_sigma")},
}
STATISTICS = {
    "sst": "sst",
    "loglik": "loglik",
    "log_weight": "_log_weight",
    "parameter_count": "_parameter_count",
    "chi2": "_misfit",
    "test_dof": "_test_dof",
    "parameter_dof": "_parameter_dof",
    "is_least_squares": "_least_squares",
}
FURTHER = {
    "pooled_dof": "whole_dof",
    **{k: k for k in ("cost", "settings", "cluster_dof", "path", "backend", "backend_reason")},
}
"""The attributes of a result, by their names in a file."""
OF_CURVES = ("loss_scale", "noise", "f_pvalue")


def _is_plain(value: Any) -> bool:
    try:
        container.encoded(value, lambda _: "")
    except NotPlainError:
        return False
    return True


def of_estimates(result: Any) -> dict[str, Any]:
    """What every kind of result has."""
    structure, starts = (
        result.layout.unflatten(np.zeros(result.layout.size)),
        getattr(result, "starts", None),
    )
    return {
        "versions": {"jaxlsq": version("jaxlsq"), "jax": jax.__version__, "numpy": np.__version__},
        "names": [*result.names],
        "structure": structure if _is_plain(structure) else dict.fromkeys(result.names, 0.0),
        "estimates": {key: getattr(result, name) for key, name in ESTIMATES.items()},
        "statistics": {
            key: getattr(result, name)
            for key, name in STATISTICS.items()
            if result.cov_root is not None or key != "parameter_dof"
        },
        "further": {key: getattr(result, name, None) for key, name in FURTHER.items()},
        "heading": result._heading(),
        "notes": result._notes(),
        "figures": {} if result.batch_shape else result._statistics(),
        "options": {},
        "starts": starts
        and {k: v for k, v in vars(starts).items() if k != "layout"}
        | {"free": [*starts.layout.names]},
        "labels": descriptions.describe_index(result._fit_labels),
        "columns": [None, None],
        "is_grouped": hasattr(result, "rows"),
        "shared": None,
        "null_space": result._null_space() if (result.roles == Role.UNDETERMINED).any() else None,
    }


def _of_curves(result: Any) -> dict[str, Any]:
    content = of_estimates(result)
    names = (name for name in OF_CURVES if not result.stored or name in result.known)
    content["statistics"] |= {name: getattr(result, name) for name in names}
    return content | {
        "columns": [
            None if name is None else str(name) for name in (result.labels.x, result.labels.y)
        ],
        "shared": None if result.whole_dof is None else result.shared._asdict(),
    }


def of_fit(result: Any, data: bool) -> dict[str, Any]:
    source = result.source
    content = _of_curves(result) | {"options": descriptions.describe_options(source.options)}
    if not (
        data
        and source.args is None
        and _is_plain(result.layout.unflatten(np.zeros(result.layout.size)))
    ):
        return content
    if not result.parts:
        return content | {"problem": problems.describe(result)}
    # Data on disk are read and written one part at a time.
    content["parts"] = (
        {"fits": np.r_[part.fits], "problem": problems.describe(result._part(part))}
        for part in result.parts
    )
    if not content["is_grouped"]:
        return content
    return content | {"rows": [*result.rows], "index": descriptions.describe_index(result.index)}


def again(result: Any, data: bool) -> dict[str, Any]:
    """Of a result that was loaded without its model. The data that its file had are kept."""
    kept = ("options", *(("problem", "parts", "rows", "index") if data else ()))
    return _of_curves(result) | {k: v for k, v in result.stored.content.items() if k in kept}
