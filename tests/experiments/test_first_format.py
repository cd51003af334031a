"""Files of format 1 give what the release that wrote them gave. Their data are simulated.

To write them again, run this file with that release on the path.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlsq as lsq

FOLDER = Path(__file__).with_name("format-1")
KINDS = "priors y_cov sigma_x rician huber shared shared_groups history joint".split()  # noqa: SIM905


def answers(result, *, is_whole=True):
    found = {name: getattr(result, name) for name in ("values", "errors", "sse", "dof", "loglik")}
    found |= {"aic": result.aic, "chi2": result.chi2, "r2": result.r2, "wald": result.conf_int()}
    if is_whole:
        view = result["decay"] if type(result).__name__ == "JointResult" else result
        found |= {
            "residuals": result.residuals,
            "band": view.band(np.arange(3.0)),
            "cost": result.cost,
        }
        if "huber" not in result.summary():
            found["profile"] = result.conf_int(method="profile", of="k")
    return {
        k: np.hstack([np.ravel(a) for a in jax.tree.leaves(v)]).tolist() for k, v in found.items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_survives_being_saved_again(kind, tmp_path):
    expected = json.loads((FOLDER / "answers.json").read_text())[kind]
    first = lsq.load(FOLDER / f"{kind}.lsq")
    first.save(tmp_path / "again.lsq")
    first.save(tmp_path / "bare.lsq", data=False)
    bare = answers(lsq.load(tmp_path / "bare.lsq"), is_whole=False)
    for found in answers(first), answers(lsq.load(tmp_path / "again.lsq")), bare:
        if kind == "priors" and "profile" in found:
            # That release let the noise vary along such a profile. It is now held, as for Wald's.
            assert np.diff(found.pop("profile")) == pytest.approx(
                np.diff(first.conf_int()["k"]), 0.05
            )
        for name, values in found.items():
            tolerance = 1e-3 if name == "profile" else 1e-6
            np.testing.assert_allclose(values, expected[name], tolerance, 1e-9, err_msg=name)


def fits():
    rng, t, text = np.random.default_rng(0), np.linspace(0, 4, 16), "a*exp(-k*x) + c"
    ys, p0 = rng.normal(50 * np.exp(-t) + 10, 1, (3, 16)), {"a": 40, "k": 0.8, "c": 5}
    y, gap = ys[0], np.where(t == t[3], np.nan, ys[0])
    yield lsq.fit(text, t, y, p0, priors={"c": (10.5, 0.5)})
    yield lsq.fit(text, t, gap, p0, y_cov=0.5 ** abs(t - t[:, None]), missing="omit")
    yield lsq.fit(text, t, y, p0, sigma=1, sigma_x=0.02)
    yield lsq.fit(text, t, y, p0, loss=lsq.likelihoods.rician(1), tied={"c": "a/5"})
    yield lsq.fit_many(text, t, ys, p0, loss="huber", starts=3)
    yield lsq.fit_many(
        text, t, np.round(ys), p0, loss="poisson", shared="k", priors={"k": (1, 0.1)}
    )
    table = {"t": np.r_[t, t[:12]], "y": np.r_[ys[0], ys[1, :12]], "g": np.arange(28) // 16}
    yield lsq.fit_groups(text, table, p0, x="t", y="y", by="g", shared="k")
    yield lsq.fit(text, t, y, p0, sigma=np.linspace(1, 2, 16), absolute_sigma=True, history=True)
    counts = rng.poisson(100 * (1 - np.exp(-t)) + 2)
    experiments = {
        "decay": lsq.Experiment(text, t, y),
        "rise": lsq.Experiment("n*(1 - exp(-k*x)) + 2", t, counts, loss="poisson"),
    }
    yield lsq.fit_joint(experiments, p0 | {"n": 80})


if __name__ == "__main__":
    results = dict(zip(KINDS, fits(), strict=True))
    for kind, result in results.items():
        result.save(FOLDER / f"{kind}.lsq")
    (FOLDER / "answers.json").write_text(json.dumps({k: answers(r) for k, r in results.items()}))
