"""Correct digits on NIST's nonlinear problems, and the best known sse on the hard set."""

import warnings

import numpy as np
import scipy.optimize

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.timing import show


def ours(model, x, y, start, sigma=None):
    fit = lsq.fit(model, x, y, start, sigma=sigma, check=False)
    return fit.values, fit.errors


def curve_fit(model, x, y, start, sigma=None):
    try:
        values, cov = scipy.optimize.curve_fit(model, x, y, start, sigma=sigma)
    except RuntimeError:
        return np.full((2, len(start)), np.nan)
    return values, np.sqrt(np.diag(cov))


def score(name, tool):
    params, errors, solved = [], [], 0
    for key in datasets.NIST:
        p = datasets.nist(key)
        for start in p.starts:
            values, stderr = tool(p.model, p.x, p.y, start)
            params.append(datasets.digits(values, p.params))
            errors += [datasets.digits(stderr, p.stderr)] * (key != "Lanczos1")
    for p in datasets.hard_problems().values():
        values = tool(p.model, p.x, p.y, list(p.p0.values()), p.sigma)[0]
        residuals = (p.model(p.x, *values) - p.y) / (1 if p.sigma is None else p.sigma)
        solved += bool(residuals @ residuals <= p.best * (1 + 1e-4))
    return {
        "tool": name,
        "parameters to 8 digits": f"{np.sum(np.array(params) >= 8)} of {len(params)}",
        "fewest digits": max(min(params), 0.0),
        "errors to 6 digits": f"{np.sum(np.array(errors) >= 6)} of {len(errors)}",
        "hard problems": f"{solved} of 26",
    }


def run():
    if not datasets.DATA.is_dir():
        return []
    with warnings.catch_warnings(action="ignore"):
        return [score("jaxlsq.fit", ours), score("scipy.optimize.curve_fit", curve_fit)]


if __name__ == "__main__":
    print(show(run()))
