"""The first and second call of each entry point with each option, on a real table."""

import multiprocessing
import sys

import numpy as np
import optax
import pandas as pd

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.timing import once, show

TABLE = datasets.DATA / "field" / "doseresponse_crumb_data.csv"
START, BOUNDS = {"pic50": 5.0, "hill": 1.0}, {"pic50": (-3, 12), "hill": (0.1, 10)}
OPTIONS = {
    "none": {},
    "sigma": {"sigma": 5.0, "absolute_sigma": True},
    "sigma_x": {"sigma": 5.0, "sigma_x": 1e-4},
    "y_cov": {"y_cov": lambda n: 20 * np.eye(n) + 5},
    "priors": {"priors": {"hill": (1, 0.3)}},
    "a bounded tie": {"tied": {"pic10": "pic50 + 0.954 / hill"}, "bounds": {"pic10": (None, 8)}},
    "huber": {"loss": "huber"},
    "poisson": {"loss": "poisson"},
    "HC3": {"cov": "HC3"},
    "cluster": {"cov": "cluster", "groups": "Dose"},
    "starts": {"starts": 8},
    "gauss-newton": {"method": "gauss-newton"},
    "float32": {"dtype": "float32"},
    "history": {"history": True, "max_steps": 200},
    "optax": {"method": optax.lbfgs(), "max_steps": 200},
}
OF_EXPERIMENT = ("sigma", "absolute_sigma", "sigma_x", "y_cov", "loss")


def block(dose, pic50, hill):
    return 100 / (1 + (10 ** (6 - pic50) / dose) ** hill)


def other_block(dose, other, hill):
    return block(dose, other, hill)


def for_rows(options, rows):
    """With the columns and matrices of one curve."""
    own = {"y_cov": lambda f: f(len(rows)), "groups": lambda name: rows[name].to_numpy()}
    return {key: own[key](value) if key in own else value for key, value in options.items()}


def one(table, options):
    rows = table.query("Channel == 'hERG' and Compound == 'Bepridil'")
    return lsq.fit(block, rows.Dose, rows.Response, START, check=False, **for_rows(options, rows))


def groups(table, options, **more):
    by = ["Compound", "Channel"]
    if "y_cov" in options:
        options["y_cov"] = {key: options["y_cov"](n) for key, n in table.groupby(by).size().items()}
    return lsq.fit_groups(block, table, START, x="Dose", y="Response", by=by, **options, **more)


def joint(table, options):
    experiments, labels = {}, {}
    for name, model in {"Bepridil": block, "Quinidine": other_block}.items():
        rows = table[(table.Channel == "hERG") & (table.Compound == name)]
        own, labels[name] = for_rows(options, rows), rows.Dose.to_numpy()
        own = {key: own[key] for key in OF_EXPERIMENT if key in own}
        experiments[name] = lsq.Experiment(model, rows.Dose, rows.Response, **own)
    rest = {k: labels if k == "groups" else v for k, v in options.items() if k not in OF_EXPERIMENT}
    return lsq.fit_joint(experiments, START | {"other": 5.0}, check=False, **rest)


ENTRIES = {
    "fit": one,
    "fit_groups": groups,
    "shared": lambda table, options: groups(
        table.query("Channel == 'hERG'"), options, shared="hill"
    ),
    "fit_joint": joint,
}


def two_calls(entry, option):
    table, options = pd.read_csv(TABLE), OPTIONS[option]
    options = options | {"bounds": BOUNDS | options.get("bounds", {})}
    table["Response"] = table.Response.clip(lower=0) if option == "poisson" else table.Response
    return [once(lambda: ENTRIES[entry](table, dict(options)).errors)[0] for _ in range(2)]


def run(*chosen):
    if not TABLE.exists():
        return []
    context, rows = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__spec__.name, "jaxlsq.groups", "jaxlsq.joint"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for option in chosen or OPTIONS:
            times = {entry: pool.apply(two_calls, (entry, option)) for entry in ENTRIES}
            rows.append(
                {"option": option} | {k: f"{a:.2f}, {b:.3f}" for k, (a, b) in times.items()}
            )
            print(rows[-1], file=sys.stderr, flush=True)
    return rows


if __name__ == "__main__":
    print(show(run(*sys.argv[1:])))
