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
_APART = ("layout", "rows", "refit", "regression", "fingerprint")


def _describe_rows(rows: Any, data: bool) -> dict[str, Any]:
    schema = rows.schema
    plain = {
        name: getattr(schema, name) for name in ("columns", "intercept", "response", "weighted")
    }
    found = {"schema": plain, "encoder": schema.encode.describe(), "data": None}
    if not data or rows.y is None:
        return found
    arrays = {name: getattr(rows, name) for name in ("X", "y", "root_weight", "groups", "omit")}
    plain |= {"missing": schema.missing, "variable": schema.variable}
    return found | {"data": arrays, "labels": describe_index(schema.labels)}


def describe(result: Any, data: bool) -> dict[str, Any]:
    names = (each.name for each in dataclasses.fields(result) if each.name not in _APART)
    fields = {name: getattr(result, name) for name in names}
    if not data:
        fields["known"] = result.known or result._of_rows()
    line, refit = getattr(result, "regression", None), getattr(result, "refit", None)
    return {
        "kind": KINDS[type(result).__name__],
        "fields": fields,
        "rows": _describe_rows(result.rows, data),
        "estimator": vars(refit) if dataclasses.is_dataclass(refit) else None,
        "line": line and describe(line, data),
    }
