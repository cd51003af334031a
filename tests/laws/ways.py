"""Ways of stating a problem. Each gives a result to hold to `fit`, or two that must agree."""

import dataclasses
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import block_diag

import jaxlsq as lsq
from jaxlsq.solvers.stages import FEWEST_SPARSE
from tests.laws.problems import COUNTS, CURVES, OWN, PER_POINT, SANDWICH, N

WAYS = {}
ESTIMATES = ("values", "errors")
EVERYTHING = (*ESTIMATES, "sse", "cost", "n_obs", "dof", "r2", "chi2", "loglik", "intervals")
EVERYTHING += ("chi2_pvalue",)
NEVER_SPARSE = {"a list of priors", "y_cov", *OWN} | SANDWICH
"""Their Jacobian is dense, or their errors need it to be held so."""
NO_POPULATION = {"huber", "loss_scale", "cluster", "optax", "history", "sigma_x", "bounds on a tie"}
NO_POPULATION |= {"priors", "a list of priors", "a prior on a tie"}
"""`random` refuses the first. It weighs priors against the likeliest noise, which is less."""


def way(compared=EVERYTHING, without=()):
    """It has no way to state the options that it is `without`."""
    return lambda f: WAYS.setdefault(f.__name__, (f, compared, {*without}))


def many(p, ys=None, **more):
    return lsq.fit_many(p.model, p.x, p.ys if ys is None else ys, p.p0, **p.options | more)


def grouped(p, lengths, **more):
    each = [p.at(np.arange(n)) for n in lengths]
    columns = [k for k in PER_POINT if k in p.options]
    table = pd.concat(
        pd.DataFrame({"x": q.x, "y": q.ys[i], "curve": i} | {k: q.options[k] for k in columns})
        for i, q in enumerate(each)
    )
    options = p.options | {k: k for k in columns} | more
    if "y_cov" in options:
        options["y_cov"] = {i: q.options["y_cov"] for i, q in enumerate(each)}
    return lsq.fit_groups(p.model, table, p.p0, x="x", y="y", by="curve", **options)


def jointly(p, others, start=()):
    own = {f.name for f in dataclasses.fields(lsq.Experiment)}
    options = {k: v for k, v in p.options.items() if k not in own}
    if "groups" in options:
        options["groups"] = {"ours": options["groups"]}
    ours = lsq.Experiment(p.model, p.x, p.ys[0], **{k: p.options[k] for k in own & {*p.options}})
    return lsq.fit_joint({"ours": ours} | others, p.p0 and p.p0 | dict(start), **options)


def saved(result, p):
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "fit.lsq"))
        # Once without the model, which must lose nothing.
        lsq.load(path).save(path)
        return lsq.load(path, p.model, loss=p.options.get("loss"))


@way()
def in_a_batch(p):
    return many(p, p.ys[::-1])[-1]


@way()
def in_a_large_batch(p):
    with mock.patch("jaxlsq.batch.postponed.WORTH_POSTPONING", 0):
        return many(p, p.ys[::-1])[-1]


@way()
def as_a_short_group(p):
    return grouped(p, (N - 5, N, N - 8))[0], p.at(np.arange(N - 5)).fit()


@way((*ESTIMATES, "sse", "dof", "r2", "chi2", "loglik"), without=["history"])
def in_xarray(p):
    def labelled(values, *dims):
        return xr.DataArray(values, dims=dims, coords={"x": p.x})

    options = {k: labelled(v, "x") if k in PER_POINT else v for k, v in p.options.items()}
    data = labelled(p.ys, "curve", "x")
    found = lsq.xarray.fit(p.model, data, "x", p.p0, extra=["chi2", "loglik"], **options).isel(
        curve=0
    )
    return SimpleNamespace(
        **{k: v.to_series().to_dict() if v.ndim else v.item() for k, v in found.items()}
    )


@way(without=["history"])
def on_disk(p):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("jaxlsq.streaming.BLOCK_POINTS", 2 * N),
    ):
        np.save(path := Path(folder, "y.npy"), p.ys[::-1])
        result = many(p, np.load(path, mmap_mode="r"))
        assert len(result.parts) == 2
        return pickle.loads(pickle.dumps(result[1:][-1]))


@way()
def as_one_experiment(p):
    return jointly(p, {})


@way((*ESTIMATES, "intervals"), without=["cluster"])
def beside_an_unrelated_experiment(p):
    y = np.random.default_rng(0).normal(3e4 * p.x, 1e3)
    return jointly(p, {"other": lsq.Experiment(lambda x, v: v * x, p.x, y)}, {"v": 1e4})


@way(
    (*ESTIMATES, "intervals", "chi2", "chi2_pvalue"),
    without={"priors", "a list of priors", "a prior on a tie"} | SANDWICH,
)
def with_a_prior_as_a_measurement(p):
    point = lsq.Experiment(lambda x, a: a + x, [0.0], [97.0], sigma=2, absolute_sigma=True)
    return jointly(p, {"earlier": point}), p.fit(priors={"a": (97, 2)})


@way((*ESTIMATES, "intervals"))
def as_curves_that_share_everything(p):
    if "y_cov" in p.options:
        return many(p, p.ys[:1], shared=[*p.start, *p.own])[0]
    halves = {k: v.reshape(2, -1) if k in PER_POINT else v for k, v in p.options.items()}
    x, y = lsq.per_fit(p.x.reshape(2, -1)), p.ys[0].reshape(2, -1)
    return lsq.fit_many(p.model, x, y, p.p0, shared=[*p.start, *p.own], **halves)[1]


def indexed(p, lengths):
    """One fit of all the curves, whose own parameters are arrays."""
    each, curve = [p.at(np.arange(n)) for n in lengths], np.arange(len(lengths)).repeat(lengths)
    options = dict(p.options)
    for key in {*PER_POINT, "y_cov"} & {*options}:
        parts = [q.options[key] for q in each]
        options[key] = block_diag(*parts) if key == "y_cov" else np.concatenate(parts)
    if "correlation" in options:
        options["groups"] = options["groups"] + N * curve

    def model(x, a, k, c):
        return p.model(x, a[curve], k, c[curve] if np.ndim(c) else c)

    p0 = {k: v if k == "k" else np.full(len(lengths), v) for k, v in p.start.items()}
    y = p.ys[np.arange(N) < np.array(lengths)[:, None]]
    return lsq.fit(model, np.concatenate([q.x for q in each]), y, p0, **options)


@way((*ESTIMATES, "intervals", "sse", "cost", "n_obs", "chi2"), without=["a list of priors"])
def as_a_global_fit(p):
    return many(p, shared=["k", *p.own]), indexed(p, (N,) * CURVES)


@way((*ESTIMATES, "intervals", "sse", "cost", "n_obs", "chi2"), without=["a list of priors"])
def as_a_global_fit_of_groups(p):
    lengths = N - 5, N, N - 8
    return saved(grouped(p, lengths, shared=["k", *p.own]), p), indexed(p, lengths)


@way(("values",), without=NO_POPULATION)
def as_a_population_with_no_spread(p):
    fixed = p.options.get("fixed", {}) | {"sd(k)": 0}
    others = [name for name in p.start if name != "k"]
    found = many(p, shared=others, random="k", fixed=fixed)
    return saved(found, p), many(p, shared=[*p.start, *p.own])


def crowd(p):
    """So many curves that one fit of them all is sparse."""
    rng, count = np.random.default_rng(0), FEWEST_SPARSE
    return dataclasses.replace(p, ys=p.ys[rng.integers(0, CURVES, count)]), (N,) * count


@way(
    (*ESTIMATES, "intervals", "sse", "cost", "n_obs", "chi2"),
    without=NEVER_SPARSE | {"bounds on a tie"},
)
def as_a_sparse_fit(p):
    """With so many curves on a bound, only the global fit would have a bias in its errors."""
    p, lengths = crowd(p)
    found = indexed(p, lengths)
    assert found.cov_root is None
    return found, many(p, shared=["k", *p.own])


@way((*ESTIMATES, "sse", "cost"), without=NEVER_SPARSE)
def as_a_sparse_fit_under_jit(p):
    p, lengths = crowd(p)
    with jax.enable_x64():
        found = jax.jit(lambda ys: indexed(dataclasses.replace(p, ys=ys), lengths))(p.ys)
        return found, indexed(p, lengths)


@way((*ESTIMATES, "sse", "cost"))
def as_a_global_fit_under_jit(p):
    with jax.enable_x64():
        found = jax.jit(lambda ys: many(p, ys, shared=["k", *p.own]))(p.ys)
        return found, many(p, shared=["k", *p.own])


@way(without={"fixed", "tied", "bounds on a tie", "a prior on a tie"})
def with_a_tie_written_into_the_model(p):
    p = dataclasses.replace(p, p0=p.p0 and {"a": 90.0, "k": 1.0})
    rewritten = dataclasses.replace(p, model=lambda x, a, k: p.model(x, a, k, a / 5))
    return p.fit(tied={"c": "a / 5"}), rewritten.fit()


@way(without=["ar1"])
def without_its_missing_points(p):
    ys = np.where(np.arange(N) % 5 == 1, np.nan, p.ys)
    kept = np.flatnonzero(np.isfinite(ys[0]) & (p.options.get("weights", 1) != 0))
    return dataclasses.replace(p, ys=ys).fit(missing="omit"), p.at(kept).fit()


@way(without=["x_range"])
def within_a_range_of_x(p):
    return p.fit(x_range=(p.x[2], p.x[-4])), p.at(np.arange(2, N - 3)).fit()


@way()
def under_jit(p):
    with jax.enable_x64():
        return jax.jit(lambda y: lsq.fit(p.model, p.x, y, p.p0, **p.options))(p.ys[0])


@way()
def on_xla(p):
    return p.fit(backend="xla")


@way(without=["ar1"])
def in_another_order(p):
    return p.at(np.random.default_rng(0).permutation(N)).fit()


@way((*ESTIMATES, "intervals", "r2"), without=COUNTS | {"a loss with a parameter"})
def in_other_units(p):
    powers = {"sigma": 1e-6, "weights": 1e12, "y_cov": 1e-12, "sigma_x": 1e5}
    is_weighted = bool(powers.keys() & p.options.keys())
    powers["loss_scale"] = 1 if is_weighted else 1e-6
    options = {k: v * powers[k] if k in powers else v for k, v in p.options.items()}
    if "x_range" in options:
        options["x_range"] = 1e5 * np.array(options["x_range"])
    if "censored" in options:
        options["censored"] = tuple(1e-6 * limit for limit in options["censored"])
    found = lsq.fit(
        lambda x, a, k, c: 1e-6 * p.model(x / 1e5, a, k, c),
        p.x * 1e5,
        p.ys[0] * 1e-6,
        p.p0,
        **options,
    )
    return found, of_the_curve(p.fit())


def of_the_curve(result):
    """Without the parameters of its noise, which have the unit of y."""
    stderr, intervals = ({k: each[k] for k in "akc"} for each in (result.stderr, result.conf_int()))
    return SimpleNamespace(
        params={k: result.params[k] for k in "akc"}, stderr=stderr, conf_int=lambda: intervals,
        r2=result.r2, converged=result.converged,
    )  # fmt: skip


@way(
    (*ESTIMATES, "sse", "intervals"),
    without=COUNTS | {"gaps", "x_range", "sigma_x", "y_cov", *OWN},
)
def as_residuals(p):
    p0 = p.start | p.options.get("fixed", {})
    return lsq.least_squares(lambda q: p.model(p.x, **q) - p.ys[0], p0, **p.options)


@way()
def saved_and_loaded_twice(p):
    return saved(saved(p.fit(), p), p)
