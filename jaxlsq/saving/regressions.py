"""What the file of a regression holds beside its estimates."""

import dataclasses
from typing import Any

from jaxlsq.saving.labels import describe_index

KINDS = {
    "LinearResult": "ols",
    "RidgeResult": "ridge",
    "PCRResult": "pcr",
    "RobustResult": "robust",
    "LinearizedResult": "linearized",
}
"""Their names in a file, which must not change when the classes' do."""
FIELDS = {
    "solution": "solution",
    "cov_root": "cov_root",
    "roles": "roles",
    "status": "status_code",
    "steps": "steps",
    "sse": "sse",
    "n_obs": "n_obs",
    "dof": "dof",
    "errors": "found_errors",
    "bounds": "bounds",
    "absolute_sigma": "absolute_sigma",
    "statistics": "known",
    "total": "total",
    "centred": "centred",
    "origin": "origin",
    "level": "level",
    "null_space": "null",
    "cov_type": "cov_type",
    "lags": "lags",
    "hat_root": "hat_root",
    "standardize": "standardize",
    "alpha": "alpha",
    "components": "components",
    "explained_variance": "explained_variance",
    "loadings": "loadings",
    "method": "method",
    "scale": "scale",
    "robust_weights": "robust_weights",
    "distances": "distances",
    "form": "kind",
    "correction": "correction",
}
"""Each name in a file, and the field that it fills in the kinds of result that have it."""
ESTIMATOR = ("method", "tuning", "coverage", "subsets", "seed", "max_steps")


def describe_encoder(encode: Any) -> dict[str, Any]:
    if hasattr(encode, "describe"):
        return encode.describe()
    from jaxlsq.linear import stored_formula  # formulaic is slow to import.

    return stored_formula.describe(encode)


def _describe_rows(rows: Any, data: bool) -> dict[str, Any]:
    schema = rows.schema
    plain = {
        name: getattr(schema, name) for name in ("columns", "intercept", "response", "weighted")
    }
    found = {"schema": plain, "encoder": describe_encoder(schema.encode), "data": None}
    if not data or rows.y is None:
        return found
    arrays = {name: getattr(rows, name) for name in ("X", "y", "root_weight", "groups", "omit")}
    plain |= {"missing": schema.missing, "variable": schema.variable}
    return found | {"data": arrays, "labels": describe_index(schema.labels)}


def describe(result: Any, data: bool) -> dict[str, Any]:
    own = {each.name for each in dataclasses.fields(result)}
    fields = {key: getattr(result, name) for key, name in FIELDS.items() if name in own}
    if not data:
        fields["statistics"] = result.known or result._of_rows()
    line, refit = getattr(result, "regression", None), getattr(result, "refit", None)
    kind = KINDS[type(result).__name__]
    return {
        "kind": kind,
        "fields": fields,
        "rows": _describe_rows(result.rows, data),
        "estimator": {key: getattr(refit, key) for key in ESTIMATOR} if kind == "robust" else None,
        "line": line and describe(line, data),
    }
