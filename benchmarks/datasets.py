"""Readers for the public reference data, which the tests and the benchmarks share.

The data is not part of the project. `JAXLSQ_DATA` names its folder; see docs/architecture.md.
"""

import json
import os
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import scipy.special

DATA = Path(os.environ.get("JAXLSQ_DATA", Path(__file__).parents[2] / "shared" / "data"))

_GAUSS = "b1*exp(-b2*x) + b3*exp(-(x-b4)**2/b5**2) + b6*exp(-(x-b7)**2/b8**2)"
_CUBICS = "(b1 + b2*x + b3*x**2 + b4*x**3) / (1 + b5*x + b6*x**2 + b7*x**3)"
NIST = {
    "Bennett5": "b1*(b2+x)**(-1/b3)",
    "BoxBOD": "b1*(1-exp(-b2*x))",
    **{f"Chwirut{i}": "exp(-b1*x)/(b2+b3*x)" for i in (1, 2)},
    "DanWood": "b1*x**b2",
    "ENSO": "b1 + b2*cos(2*pi*x/12) + b3*sin(2*pi*x/12) + b5*cos(2*pi*x/b4) + b6*sin(2*pi*x/b4)"
    " + b8*cos(2*pi*x/b7) + b9*sin(2*pi*x/b7)",
    "Eckerle4": "(b1/b2)*exp(-0.5*((x-b3)/b2)**2)",
    **{f"Gauss{i}": _GAUSS for i in (1, 2, 3)},
    "Hahn1": _CUBICS,
    "Kirby2": "(b1 + b2*x + b3*x**2) / (1 + b4*x + b5*x**2)",
    **{f"Lanczos{i}": "b1*exp(-b2*x) + b3*exp(-b4*x) + b5*exp(-b6*x)" for i in (1, 2, 3)},
    "MGH09": "b1*(x**2+x*b2)/(x**2+x*b3+b4)",
    "MGH10": "b1*exp(b2/(x+b3))",
    "MGH17": "b1 + b2*exp(-x*b4) + b3*exp(-x*b5)",
    "Misra1a": "b1*(1-exp(-b2*x))",
    "Misra1b": "b1*(1-(1+b2*x/2)**(-2))",
    "Misra1c": "b1*(1-(1+2*b2*x)**(-0.5))",
    "Misra1d": "b1*b2*x/(1+b2*x)",
    "Nelson": "b1 - b2*x[0]*exp(-b3*x[1])",
    "Rat42": "b1/(1+exp(b2-b3*x))",
    "Rat43": "b1/(1+exp(b2-b3*x))**(1/b4)",
    "Roszman1": "b1 - b2*x - arctan(b3/(x-b4))/pi",
    "Thurber": _CUBICS,
}


def numpy_model(formula, names):
    """A plain NumPy function `model(x, *names)`, as a SciPy user would write it."""
    scope = {**vars(np), "erfcx": scipy.special.erfcx}
    return eval(f"lambda x, {', '.join(names)}: {formula}", scope)


def nist(name):
    """One NIST StRD nonlinear problem, with both starts and its certified values."""
    text = (DATA / "nist" / "nonlinear" / f"{name}.dat").read_text()
    rows = re.findall(r"^\s*(b\d)\s*=\s*(\S+)\s+(\S+)\s+(\S+)\s+(\S+)", text, re.MULTILINE)
    first, second, params, stderr = np.array([row[1:] for row in rows], float).T
    y, *x = np.loadtxt(text.splitlines()[60:]).T
    names = [row[0] for row in rows]
    return SimpleNamespace(
        model=numpy_model(NIST[name], names),
        formula=NIST[name],
        names=names,
        x=np.squeeze(x),
        y=np.log(y) if name == "Nelson" else y,
        starts=(first, second),
        params=params,
        stderr=stderr,
    )


def digits(found, certified):
    """The fewest correct significant digits, as NIST counts them; 11 are certified."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    return float(-np.log10(max(error, 1e-11))) if np.isfinite(error) else 0.0


def hard_problems():
    """Real problems on which minimisers disagree, by name, with the best sse known."""
    problems = {}
    for entry in json.loads((DATA / "hard" / "problems.json").read_text()):
        table = pd.read_csv(DATA / "hard" / entry["data"])
        problems[entry["name"]] = SimpleNamespace(
            model=numpy_model(entry["model"], entry["start"]),
            formula=entry["model"],
            x=table["x"].to_numpy(float),
            y=table["y"].to_numpy(float),
            sigma=table["sigma"].to_numpy(float) if entry["weighted"] else None,
            p0=entry["start"],
            best=entry["best_found_rss"],
        )
    return problems


def qpcr():
    """960 amplification curves (Vermeulen et al.), with a four-parameter logistic."""
    table = pd.read_csv(DATA / "field" / "many" / "qpcr_vermeulen.csv")
    y = table.filter(regex=r"^c\d+$").to_numpy()
    x = np.arange(1.0, y.shape[1] + 1)
    low, top = np.nanmin(y, axis=1), np.nanmax(y, axis=1)
    mid = x[np.argmax(y > (low + top)[:, None] / 2, axis=1)]
    p0 = {"low": low, "top": top, "mid": mid, "h": np.full(len(y), 0.5)}
    formula = "low + (top-low)/(1+exp(-h*(x-mid)))"
    return SimpleNamespace(formula=formula, x=x, y=y, p0=p0, bounds={})


def sarcoma():
    """2,424 viability curves (Lee et al.) on raw doses: zero doses, gaps, many flat curves."""
    folder = DATA / "field" / "many" / "sarcoma"
    doses = tomllib.loads((folder / "parameters.toml").read_text())["Experiment"]["doses"]
    y = pd.read_csv(folder / "curves.txt", sep="\t").filter(regex=r"^Raw \d+$").to_numpy()
    return SimpleNamespace(
        formula="low + (top-low)/(1+(x/k)**n)",
        x=np.array(doses),
        y=y,
        p0={"low": 0.5, "top": 1.0, "k": 100.0, "n": 1.0},
        bounds={"low": (0, 2), "top": (0, 2), "k": (1e-3, 1e6), "n": (0.1, 10)},
    )
