"""The laws for options that need arrays: slices, patterns, vectors and a loss for each output."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxlsq as lsq
from tests.laws.problems import COUNTS, OPTIONS, OWN, PER_POINT, ROBUST, N, Problem
from tests.laws.test_laws import ON_XLA, SEED, assert_agree
from tests.laws.ways import ESTIMATES, EVERYTHING, WAYS, jointly, many, saved

NOT_ROBUST = COUNTS | {"absolute_sigma", "sigma_x", *OWN}
NOT_SPLIT = NOT_ROBUST | {"x_range"}
"""The two outputs have no x for each of their points."""
SLOW_TO_COMPILE = {"transposed", "beside_another", "under_jit", "jit"}
USUAL = [name for name in OPTIONS if name not in ON_XLA]


def drawn(way, name):
    return Problem.drawn([name], np.random.default_rng([SEED, *map(ord, way + name)]))


def cases(ways, without=frozenset()):
    """The options in turn, each in one of the ways. A slow way is taken once."""
    rng, names = np.random.default_rng(SEED), [name for name in USUAL if name not in without]
    order = rng.permutation(list(ways)).tolist()
    for i in range(max(len(names), len(ways))):
        way = order[i % len(order)]
        left = names[i % len(names) :] + names
        name = next(k for k in left if k not in ways[way][2])
        if i < len(order) or way not in SLOW_TO_COMPILE:
            yield pytest.param(way, name, marks=pytest.mark.long)


def keyed(p, spelling):
    """With other keys in `fixed`, `bounds` and `priors`."""

    def spelt(given):
        if isinstance(given, list):
            return [*map(spelt, given)]
        return {spelling(key): value for key, value in given.items()}

    said = {k: spelt(v) for k, v in p.options.items() if k in ("fixed", "bounds", "priors")}
    return replace(p, options=p.options | said)


def by_patterns(p):
    p = replace(p, p0=p.p0 and p.p0 | p.options.get("fixed", {}))
    return keyed(p, lambda k: k if type(k) is tuple or k in p.options.get("tied", ()) else f"*{k}")


def by_slices(p):
    p = replace(p, p0={k: np.full(1, v) for k, v in (p.p0 | p.options.get("fixed", {})).items()})
    return keyed(p, lambda k: tuple(f"{n}[:]" for n in k) if type(k) is tuple else f"{k}[-1:]")


def residuals(p):
    p0 = {k: v for k, v in p.options.get("fixed", {}).items() if k.isalpha()} | p.p0
    return lsq.least_squares(lambda q: p.model(p.x, **q) - p.ys[0], p0, **p.options)


HOLDING = {name for name in USUAL if {"fixed", "bounds", "priors"} & OPTIONS[name].keys()}
ENTRY_POINTS = "in_a_batch as_a_short_group on_disk as_one_experiment saved_and_loaded_twice"
ENTRY_POINTS = {way: WAYS[way] for way in ENTRY_POINTS.split()}
ENTRY_POINTS["as_residuals"] = (residuals, *WAYS["as_residuals"][1:])


@pytest.mark.parametrize("spelling", [by_patterns, by_slices])
@pytest.mark.parametrize(("way", "name"), [*cases(ENTRY_POINTS, {*USUAL} - HOLDING)])
def test_a_key_may_be_spelt_in_any_way(spelling, way, name):
    def stated(p):
        found = ENTRY_POINTS[way][0](spelling(p))
        return (found[0], ENTRY_POINTS[way][0](p)[1]) if type(found) is tuple else found

    assert_agree(drawn(way, name), stated, ENTRY_POINTS[way][1])


# Vectors.


def robust(p):
    return replace(p, options={"loss": "huber"} | p.options)


def in_pairs(p):
    """Each two points are one vector."""
    options = {k: v.reshape(-1, 2) if k in PER_POINT else v for k, v in p.options.items()}
    x, ys = p.x.reshape(-1, 2), p.ys.reshape(len(p.ys), -1, 2)
    return robust(replace(p, x=x, ys=ys, options=options | {"loss_axis": -1}))


def transposed(p):
    options = {k: v.T if k in PER_POINT else v for k, v in p.options.items()} | {"loss_axis": 0}
    return replace(p, x=p.x.T, ys=p.ys.mT, options=options).fit()


def each_with_a_gap(p):
    """A vector of which one coordinate is left is a point."""
    options = {k: v.ravel() if k in PER_POINT else v for k, v in p.options.items()}
    single = replace(
        p, x=p.x.ravel(), ys=p.ys.reshape(-1, N), options=options | {"loss_axis": None}
    )
    options = {k: v.reshape(-1, 1) if k in PER_POINT else v for k, v in p.options.items()}
    y = np.c_[np.full(N, np.nan), single.ys[0]]
    pairs = replace(p, x=np.c_[single.x, single.x], ys=y[None], options=options)
    return pairs.fit(missing="omit"), single.fit()


def halves_that_share_everything(p):
    options = {k: v.reshape(2, -1, 2) if k in PER_POINT else v for k, v in p.options.items()}
    x, y = lsq.per_fit(p.x.reshape(2, -1, 2)), p.ys[0].reshape(2, -1, 2)
    return lsq.fit_many(p.model, x, y, p.p0, shared=[*p.p0], **options)[1]


def beside_a_shorter_experiment(p):
    """It comes first, and its three points put the vectors out of step."""
    line = lsq.Experiment(lambda x, v: v * x, [1.0, 2, 3], [1.1, 1.9, 3.2])
    return jointly(p, {"a line": line}, {"v": 1.0})


VECTOR_WAYS = {way: each for way, each in ENTRY_POINTS.items() if way != "as_a_short_group"} | {
    **{way: WAYS[way] for way in ("in_a_large_batch", "under_jit", "in_other_units")},
    "transposed": (transposed, EVERYTHING, {"y_cov"}),
    "each_with_a_gap": (each_with_a_gap, EVERYTHING, {"y_cov"}),
    "halves": (halves_that_share_everything, (*ESTIMATES, "intervals"), {"y_cov"}),
    "beside_another": (beside_a_shorter_experiment, (*ESTIMATES, "intervals"), {"cluster"}),
}


@pytest.mark.parametrize(("way", "name"), [*cases(VECTOR_WAYS, NOT_ROBUST)])
def test_vectors_have_one_answer(way, name):
    assert_agree(in_pairs(drawn(way, name)), *VECTOR_WAYS[way][:2])


@pytest.mark.long
def test_xarray_names_the_axis():
    p = in_pairs(drawn("xarray", "huber"))
    data, x = xr.DataArray(p.ys, dims=("curve", "t", "side")), xr.DataArray(p.x, dims=("t", "side"))
    found = lsq.xarray.fit(p.model, data, ["t", "side"], p.p0, x=x, loss="huber", loss_axis="side")
    np.testing.assert_allclose(found.stderr, many(p).errors, rtol=1e-6)


# A loss for each output.


def split(array):
    return {"early": array[..., :10], "late": array[..., 10:]}


def in_two(p, **more):
    """The model and the options for two outputs, of which the later has the loss."""
    options = {k: split(v) if k in PER_POINT else v for k, v in p.options.items()}
    options |= {"loss": {"late": p.options["loss"]}}
    options |= {} if options.keys() & {"sigma", "weights", "y_cov"} else {"sigma": 1.0}
    return lambda x, a, k, c: split(p.model(x, a, k, c)), options | more


def fit_in_two(p, y=None, **more):
    model, options = in_two(p, **more)
    return lsq.fit(model, p.x, split(p.ys[0] if y is None else y), p.p0, **options)


def batch_in_two(p, ys, **more):
    model, options = in_two(p, **more)
    return lsq.fit_many(model, p.x, split(ys), p.p0, **options)


def residuals_in_two(p):
    model, options = in_two(p)

    def residual(q):
        return jax.tree.map(jnp.subtract, model(p.x, **q), split(p.ys[0]))

    return lsq.least_squares(residual, p.p0, **options)


def experiment_in_two(p):
    model, options = in_two(p)
    return jointly(replace(p, model=model, ys=[split(p.ys[0])], options=options), {})


def jitted_in_two(p):
    with jax.enable_x64():
        return jax.jit(lambda y: fit_in_two(p, y))(p.ys[0])


OUTPUT_WAYS = {
    "batch": (lambda p: batch_in_two(p, p.ys)[0], EVERYTHING, ()),
    "global": (lambda p: batch_in_two(p, p.ys[:1], shared=[*p.p0])[0], ESTIMATES, ()),
    "residuals": (residuals_in_two, (*ESTIMATES, "sse", "intervals"), {"gaps", "y_cov"}),
    "experiment": (experiment_in_two, EVERYTHING, ()),
    "jit": (jitted_in_two, EVERYTHING, ()),
    "saved": (lambda p: saved(fit_in_two(p), replace(p, model=in_two(p)[0])), EVERYTHING, ()),
}


@pytest.mark.parametrize(("way", "name"), [*cases(OUTPUT_WAYS, NOT_SPLIT)])
def test_a_loss_for_each_output_has_one_answer(way, name):
    stated, compared, _ = OUTPUT_WAYS[way]
    assert_agree(robust(drawn(way, name)), lambda p: (stated(p), fit_in_two(p)), compared)


@pytest.mark.parametrize("name", ["proportional", "censored", "ar1"])
def test_a_robust_output_does_not_drop_what_is_said_of_all(name):
    with pytest.raises(ValueError, match=r"(?s)Gaussian.*'late'"):
        fit_in_two(robust(drawn("refused", name)))


@pytest.mark.parametrize(("way", "name"), [*cases({"wide": (0, 0, ())}, NOT_SPLIT | ROBUST)])
def test_a_loss_that_discounts_nothing_is_least_squares(way, name):
    def stated(p):
        return fit_in_two(robust(p), loss_scale={"late": 1e4})

    assert_agree(drawn(way, name), stated, (*ESTIMATES, "sse", "cost", "dof", "intervals"))
