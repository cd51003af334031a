"""`save` and `load`. All data are simulated."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from jaxlsq import likelihoods, models
from jaxlsq.saving import container
from tests.nonlinear.common import P0, X, curves, numpy_decay

READY, TEXT = models.exponential + models.constant, "a*exp(-k*x) + c"
TABLE = pd.DataFrame(
    {
        "day": pd.date_range("2024", periods=3, tz="CET").repeat(32),
        "well": "A",
        "x": np.tile(X, 3),
        "y": curves(3).ravel(),
    }
)[:-4]


def absolute(mean, y):
    return np.log(np.cosh(mean - y))


def tie(p):
    return p["a"] / 20


def joint(model):
    each = {
        "u": lsq.Experiment(model, X, curves()),
        "v": lsq.Experiment(TEXT, X[:20], np.round(curves(seed=1)[:20]), loss="poisson"),
    }
    return lsq.fit_joint(each, P0)


CASES = {
    "ready": (lambda: lsq.fit(READY, X, curves(), sigma=2, absolute_sigma=True, starts=3), {}),
    "product": (
        lambda: lsq.fit(models.exponential * "1 + b*x" + models.constant, X, curves(), {"b": 0.1}),
        {},
    ),
    "expression": (
        lambda: lsq.fit(
            TEXT, {"x": X}, curves(), P0 | {"r": 9}, tied={"c": "a/r"}, priors={"k": (1, 1)}
        ),
        {},
    ),
    "function": (
        lambda: lsq.fit(numpy_decay, X, curves(), P0, tied={"c": tie}, loss=absolute),
        {"model": numpy_decay, "tied": {"c": tie}, "loss": absolute},
    ),
    "map": (
        lambda: lsq.fit_many(
            TEXT,
            X,
            abs(curves(2, 3)).astype("f4"),
            P0,
            mask=np.eye(2, 3) == 0,
            fixed={"c": np.full((2, 3), 5.0)},
            loss=likelihoods.rician(2),
        ),
        {},
    ),
    "float32": (
        lambda: lsq.fit_many(TEXT, X, pd.DataFrame(curves(2), ["u", "v"]), P0, dtype="float32"),
        {},
    ),
    "errors in x": (lambda: lsq.fit(TEXT, X, curves(), P0, sigma=2, sigma_x=0.01), {}),
    "groups": (lambda: lsq.fit_groups(TEXT, TABLE, P0, x="x", y="y", by=["day", "well"]), {}),
    "global": (lambda: lsq.fit_groups(TEXT, TABLE, P0, x="x", y="y", by="day", shared="k"), {}),
    "joint": (lambda: joint(numpy_decay), {"model": {"u": numpy_decay}}),
}


def assert_same_estimates(found, fit):
    for name in "values", "cov", "status", "sse", "dof", "r2", "aic", "chi2", "pvalues", "cost":
        np.testing.assert_equal(getattr(found, name), getattr(fit, name))


@pytest.mark.parametrize("name", CASES)
def test_a_result_comes_back_whole(name, tmp_path):
    fit, path = CASES[name][0](), tmp_path / "fit.lsq"
    fit.save(path)
    found = lsq.load(path, **CASES[name][1])
    assert_same_estimates(found, fit)
    assert type(found) is type(fit) and found.summary() == fit.summary()
    pd.testing.assert_frame_equal(found.to_frame(), fit.to_frame(), check_dtype=False)
    x = {"x": X / 2} if name == "expression" else {"u": X / 2} if name == "joint" else X / 2
    np.testing.assert_equal(found.band(x), fit.band(x))
    np.testing.assert_equal(
        np.asarray(found.residuals).tolist(), np.asarray(fit.residuals).tolist()
    )
    fit.save(path, data=False)
    assert_same_estimates(lsq.load(path), fit)
    lsq.load(path).save(path)
    bare, x = lsq.load(path, **CASES[name][1]), {"u": X / 2, "v": X} if name == "joint" else x
    np.testing.assert_equal(bare.predict(x), fit.predict(x))
    kind = "confidence" if name in ("function", "errors in x") else "prediction"
    np.testing.assert_equal(bare.band(x, kind=kind), fit.band(x, kind=kind))
    if name == "map":
        np.testing.assert_allclose(bare[0, 1].predict(x), fit.predict(x)[0, 1], 1e-6)
    with pytest.raises(ValueError, match="holds no data"):
        bare.predict()


def test_a_function_is_checked_and_without_it_the_estimates_remain(tmp_path):
    fit, path = lsq.fit(numpy_decay, X, curves(), P0), tmp_path / "fit.lsq"
    fit.save(path)
    bare = lsq.load(path)
    assert bare.summary() == fit.summary()
    with pytest.raises(ValueError, match=r"numpy_decay. Pass it to load"):
        bare.predict(X)
    for other in lambda x, a, k, c: a * np.exp(-x / k) + c, lambda x, a, k: a + k * x:
        with pytest.raises(ValueError, match="not the one that was fitted"):
            lsq.load(path, other)
    for fit in lsq.ols(X, curves()), lsq.least_squares(lambda p: p[0] - curves(), [1.0]):
        fit.save(path)
        np.testing.assert_equal(lsq.load(path).conf_int(), fit.conf_int())


@pytest.mark.long
@pytest.mark.parametrize("wrap", [lambda f: f, lsq.blackbox])
def test_a_curve_without_its_data_checks_its_function_and_hides_its_points(wrap, tmp_path):
    x, sigma, path = X**1.1, np.linspace(1, 2, len(X)), tmp_path / "fit.lsq"
    fit = lsq.fit(numpy_decay, x, curves(), P0, sigma=sigma)
    fit.save(path, data=False)
    assert not any(a[5].tobytes() in path.read_bytes() for a in (x, curves(), 1 / sigma))
    bare = pickle.loads(pickle.dumps(lsq.load(path, wrap(numpy_decay))))
    np.testing.assert_allclose(bare.predict(X), numpy_decay(X, *fit.values), 1e-12)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        lsq.load(path, wrap(lambda x, a, k, c: a * np.exp(-x / k) + c))
    with pytest.raises(ValueError, match="needs sigma="):
        bare.band(X, kind="prediction")


def test_a_batch_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlsq.streaming.BLOCK_POINTS", 320)
    np.save(tmp_path / "y.npy", curves(25))
    fits = lsq.fit_many(TEXT, X, np.load(tmp_path / "y.npy", mmap_mode="r"), P0)
    fits.save(tmp_path / "fits.lsq")
    np.testing.assert_equal(lsq.load(tmp_path / "fits.lsq").residuals, fits.residuals)


def test_a_damaged_foreign_or_newer_file_is_refused(tmp_path):
    lsq.fit(TEXT, X, curves(), P0).save(path := tmp_path / "fit.lsq")
    whole = path.read_bytes()
    at = whole.index(curves().tobytes()) + 3
    for spoilt in whole[:-30], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], b"x,y\n", b"":
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match="not a result that jaxlsq saved, or is truncated"):
            lsq.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("jaxlsq.json", json.dumps({"format": 3}))
    with pytest.raises(ValueError, match=r"format 3.*newer"):
        lsq.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "fit.lsq").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lsq.fit(TEXT, X, curves(), P0).save(path)
    assert path.read_text() == "old" and [*tmp_path.iterdir()] == [path]


def test_format_1_opens_for_good():
    """The file has two groups, y = 3 exp(-x) + 1 and twice that, with ±0.01 added in turn."""
    groups = lsq.load(Path(__file__).with_name("format-1") / "groups.lsq")
    assert [*groups] == ["high", "low"] and groups.converged.all()
    np.testing.assert_allclose(groups.values, [[6, 1, 2], [3, 1, 1]], atol=0.01)
    np.testing.assert_allclose(groups["low"].predict([0.0, 50]), [4, 1], atol=0.01)
    low, high = groups.conf_int(method="profile")["rate"]
    np.testing.assert_allclose([low, high], groups.conf_int()["rate"], atol=1e-3)


def test_a_model_of_an_index_is_checked_without_the_data(tmp_path):
    path, group = tmp_path / "fit.lsq", np.arange(30) % 3
    fit = lsq.fit(lambda x, m: m[x], group, group + np.cos(np.arange(30)), {"m": np.ones(3)})
    fit.save(path, data=False)
    np.testing.assert_allclose(lsq.load(path, lambda x, m: m[x]).predict(group), fit.fitted)
    with pytest.raises(ValueError, match="other values"):
        lsq.load(path, lambda x, m: 100 * m[x])
    content = container.read(path)
    check = content["curve"]["check"]
    check["spans"][2] = 1e13
    container.write(path, content)
    with pytest.raises(ValueError, match="other values"):
        lsq.load(path, lambda x, m: m[x])
    check["values"] = None
    container.write(path, content)
    with pytest.raises(ValueError, match="Save the fit with its data"):
        lsq.load(path, lambda x, m: m[x])
