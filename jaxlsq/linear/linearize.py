"""Curves that logarithms make straight."""

import dataclasses
from typing import Any

import numpy as np

from jaxlsq.arrays import is_traced, namespace
from jaxlsq.devices import auto_sharded
from jaxlsq.linear.estimate import deliver, split_options
from jaxlsq.linear.inputs import ArrayEncoder, prepare
from jaxlsq.linear.ordinary import fit_ols
from jaxlsq.problem.data import check_choice
from jaxlsq.results.regression.data import Rows
from jaxlsq.results.regression.linearized import FORMS, Linearization, LinearizedResult, logarithm
from jaxlsq.tracing.layout import Layout


@auto_sharded
def linearized(kind: str, x: Any, y: Any, **options: Any) -> LinearizedResult:
    """Fit `a*exp(b*x)`, `a*x**b` or `a + b*log(x)` as a straight line; no start is needed.

    `kind` is `"exponential"`, `"power"` or `"logarithmic"`. The first two fit log(y), which suits
    noise in proportion to y. `sigma` and `weights` describe y itself, and are carried to log(y) as
    sigma/y. The other options are those of `ols`.
    """
    check_choice("kind", kind, FORMS)
    form, (data, errors, check) = FORMS[kind], split_options(options)
    rows = prepare(x, y, **data).complete()
    if rows.X.shape[-1] != 1 or not rows.schema.intercept:
        raise ValueError("A linearized fit takes one predictor, and always has both a and b.")
    xp, used, line = namespace(rows.y), rows.root_weight != 0, _straightened(rows, form)
    fit = deliver(fit_ols(line, errors.check(line)), check)

    solution, cov_root, correction = fit.solution, fit.cov_root, xp.ones_like(fit.sse)
    if form.log_y:
        with np.errstate(all="ignore"):
            a = xp.exp(solution[0])
            correction = line.mean(xp.exp(xp.where(used, fit.residuals, 0.0)))
        if not is_traced(a) and fit.converged and not np.finfo(float).tiny ** 0.5 < a < 1e154:
            raise ValueError(
                f"a = exp({solution[0]:.4g}) is out of the range of floats. Measure x from "
                "somewhere near the data, as x - x[0], or in other units."
            )
        solution = xp.stack([a, solution[1]])
        cov_root = xp.stack([a * cov_root[0], cov_root[1]])
    shared = ("roles", "status_code", "steps", "sse", "n_obs", "dof", "absolute_sigma")
    return LinearizedResult(
        layout=Layout.of_names("ab"),
        solution=solution,
        cov_root=cov_root,
        kind=kind,
        regression=fit,
        rows=rows,
        correction=correction[()],
        **{field: getattr(fit, field) for field in shared},
    )


def _straightened(rows: Rows, form: Linearization) -> Rows:
    """The rows in the variables in which the curve is a line."""
    used, (name,), response = rows.root_weight != 0, rows.schema.columns, rows.schema.response
    X, y, root_weight = rows.X, rows.y, rows.root_weight
    if form.log_x:
        X, name = logarithm(X[:, 0], name, used)[:, None], f"log({name})"
    if form.log_y:
        root_weight = rows.weigh(y) if rows.schema.weighted else root_weight
        y, response = logarithm(y, response, used), f"log({response})"
    encode = ArrayEncoder((name,), named=False)
    schema = dataclasses.replace(
        rows.schema, columns=(name,), response=response, encode=encode, variable=None
    )
    return rows.replace(schema=schema, X=X, y=y, root_weight=root_weight)
