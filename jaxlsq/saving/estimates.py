"""The estimates and statistics of any result, as the tree of plain values that its file holds."""

from typing import Any

import jax
import numpy as np

from jaxlsq.saving import container
from jaxlsq.saving.container import NotPlainError
from jaxlsq.saving.labels import describe_index
from jaxlsq.status import Role
from jaxlsq.version import __version__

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
    "pooled_dof": "global_dof",
    "errors": "found_errors",
    "bounds": "bounds",
    "failed_start": "failed_start",
    **{k: k for k in ("cost", "settings", "cluster_dof", "path", "backend", "backend_reason")},
}
"""The attributes of a result, by their names in a file."""


def is_plain(value: Any) -> bool:
    try:
        container.encoded(value, lambda _: "")
    except NotPlainError:
        return False
    return True


def _null_space(result: Any) -> Any:
    """Without its empty columns. It is of no use without the covariance."""
    if result.cov_root is None or not (result.roles == Role.UNDETERMINED).any():
        return None
    found = result._null_space()
    return found[..., found.reshape(-1, found.shape[-1]).any(axis=0)]


def of_estimates(result: Any) -> dict[str, Any]:
    """What every kind of result has."""
    structure, starts = (
        result.layout.unflatten(np.zeros(result.layout.size)),
        getattr(result, "starts", None),
    )
    return {
        "versions": {"jaxlsq": __version__, "jax": jax.__version__, "numpy": np.__version__},
        "names": [*result.names],
        "structure": structure if is_plain(structure) else dict.fromkeys(result.names, 0.0),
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
        "starts": starts and {k: v for k, v in vars(starts).items() if k != "layout"},
        "free": None,
        "labels": describe_index(result._fit_labels),
        "columns": [None, None],
        "is_grouped": hasattr(type(result), "groups"),
        "shared": None,
        "null_space": _null_space(result),
    }
