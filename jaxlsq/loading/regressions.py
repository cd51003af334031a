"""A stored regression, as the kind of result that it was."""

from typing import Any

from jaxlsq.linear.inputs import ArrayEncoder
from jaxlsq.linear.ordinary import refit_ols
from jaxlsq.linear.robust import Estimator
from jaxlsq.linear.shrinkage import refit_shrunk
from jaxlsq.results.regression.data import Rows, Schema
from jaxlsq.results.regression.linearized import LinearizedResult
from jaxlsq.results.regression.remedies import PCRResult, RidgeResult, RobustResult
from jaxlsq.results.regression.result import LinearResult
from jaxlsq.saving.labels import index_of
from jaxlsq.saving.regressions import FIELDS
from jaxlsq.tracing.layout import Layout

_SOLVED = {
    "ols": (LinearResult, refit_ols),
    "ridge": (RidgeResult, refit_shrunk),
    "pcr": (PCRResult, refit_shrunk),
}


def encoder_from(stored: dict[str, Any], formula: Any, context: Any) -> Any:
    if "terms" in stored:
        from jaxlsq.linear.stored_formula import encoder_of

        return encoder_of(stored, formula, context)
    if formula is not None:
        raise ValueError("A regression of arrays comes back by itself; pass no model.")
    return ArrayEncoder(**stored)


def _rows_of(stored: dict[str, Any], formula: Any, context: Any) -> Rows:
    encode = encoder_from(stored["encoder"], formula, context)
    schema = Schema(**stored["schema"], encode=encode, labels=index_of(stored.get("labels")))
    return Rows(schema=schema, **stored["data"] or dict.fromkeys(("X", "y", "root_weight")))


def restore(stored: dict[str, Any], formula: Any = None, context: Any = None) -> Any:
    rows, kind = _rows_of(stored["rows"], formula, context), stored["kind"]
    fields = {FIELDS[key]: value for key, value in stored["fields"].items()}
    fields["rows"] = rows
    if kind == "linearized":
        line = restore(stored["line"])
        return LinearizedResult(**fields, layout=Layout.of_names("ab"), regression=line)
    cls, refit = (
        (RobustResult, Estimator(**stored["estimator"])) if kind == "robust" else _SOLVED[kind]
    )
    return cls(**fields, layout=Layout.of_names(rows.schema.names), refit=refit)
