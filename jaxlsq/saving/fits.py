"""What the file of a nonlinear fit holds beside its estimates."""

from typing import Any

import numpy as np

from jaxlsq.saving import curves, descriptions, problems
from jaxlsq.saving.estimates import is_plain, of_estimates
from jaxlsq.saving.labels import describe_index

OF_CURVES: tuple[str, ...] = ("loss_scale", "noise", "f_pvalue", "chi2_pvalue")
OF_CURVES += ("_prior_count", "_prior_cost", "_pull", "_restricted", "_weight_range")
OF_COVARIANCE = "_pull", "_restricted"


def _of_shared(shared: Any) -> dict[str, Any]:
    names = "params", "stderr", "sse", "n_obs", "dof", "chi2", "chi2_pvalue"
    return {name: getattr(shared, name) for name in names}


def _of_population(population: Any) -> dict[str, Any]:
    estimate = population.estimate._replace(loglik=float(population.loglik))
    return estimate._asdict() | {"effects": estimate.effects._asdict()}


def _of_curves(result: Any) -> dict[str, Any]:
    content = of_estimates(result)
    names = (name for name in OF_CURVES if not result.stored or name.lstrip("_") in result.known)
    names = (name for name in names if name not in OF_COVARIANCE or result.cov_root is not None)
    content["statistics"] |= {name.lstrip("_"): getattr(result, name) for name in names}
    return content | {
        "welch_terms": None if result.cov_root is None else result._welch_terms,
        "columns": [
            None if name is None else str(name) for name in (result.labels.x, result.labels.y)
        ],
        "shared": None if result.global_dof is None else _of_shared(result.shared),
        "population": result.population and _of_population(result.population),
    }


def of_fit(result: Any, data: bool) -> dict[str, Any]:
    source = result.source
    content = _of_curves(result) | {"options": descriptions.describe_options(source.options)}
    free = (layout := source.model.free).unflatten(np.zeros(layout.size))
    content["free"] = free if is_plain(free) else dict.fromkeys(layout.names, 0.0)
    every = result.layout.unflatten(np.zeros(result.layout.size))
    if source.args is not None or not is_plain(every):
        return content
    if is_plain(curve := curves.describe(result._sample)):
        content["curve"] = curve
    if not data:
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
    return content | {"rows": [*result.rows], "index": describe_index(result.index)}


def again(result: Any, data: bool) -> dict[str, Any]:
    """Of a result that was loaded without its model. The data that its file had are kept."""
    kept = ("options", "free", "curve", *(("problem", "parts", "rows", "index") if data else ()))
    return _of_curves(result) | {k: v for k, v in result.stored.content.items() if k in kept}
