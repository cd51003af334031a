"""The examples and the code in the manual run, and give what they say they give."""

import re
import runpy
from ast import literal_eval
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


STATED = re.compile(r"^( *)(.+)  # (gives|shape) (.+)$", re.MULTILINE)


def stated(kind, value, text):
    """A page states an output in a comment. A number is right to the digits that it shows."""
    expected = literal_eval(text)
    if kind == "shape":
        assert {np.shape(each) for each in (value if type(value) is tuple else [value])} == {
            expected
        }
    elif digits := re.findall(r"\d\.(\d+)", text):
        assert (abs(np.subtract(value, expected)) <= [0.51 / 10 ** len(d) for d in digits]).all()
    else:
        assert value == expected


def near(fit, **truth):
    return all(
        abs(fit.params[name] - value) < 4 * fit.stderr[name] for name, value in truth.items()
    )


CLAIMS = {
    "many_curves": lambda v: v["fits"].converged.all() and 0.94 < v["covered"] < 0.96,
    "spectrum": lambda v: abs(v["fit"].rmse - 0.2) < 0.02,
    "dose_response": lambda v: len(v["active"]) == 40,
    "parameter_map": lambda v: abs(np.nanmedian(v["maps"].params["t1"]) - 900) < 10,
    "global_fit": lambda v: near(v["fit"].shared, tau1=1.1, tau2=3.2),
    "gradient_descent": lambda v: np.allclose(v["fits"]["optax.sgd"].values, v["fit"].values),
    "ode_rates": lambda v: near(v["fit"], k1=30, k2=0.3),
    # For an exponential the best design measures at zero and near 1.28/k.
    "measurement_times": lambda v: abs(np.median(v["times"]) - 1.28 / 0.5) < 0.3,
    "lifetime_image": lambda v: abs(np.median(v["maps"].params["tau"] - v["tau"])) < 0.02,
    "diffusion_map": lambda v: v["errors"]["learnt priors"] < v["errors"]["plain"] * 0.7,
    "dosing_study": lambda v: near(v["study"].shared, log_cl=1, log_v=3.4, noise_cv=0.08),
    "raman_map": lambda v: (
        np.corrcoef(v["maps"].params["a_height"].ravel(), v["amount"].ravel())[0, 1] > 0.99
    ),
    "localised_spots": lambda v: abs(v["scatter"] / v["reported"] - 1) < 0.05,
    "ode_subjects": lambda v: near(v["subjects"].shared, km=4) and v["subjects"].converged.all(),
    "posterior": lambda v: np.allclose(v["chain"].std(axis=0), v["fit"].errors, rtol=0.2),
    "joint_fit": lambda v: near(v["fit"], k=0.7),
    "straight_line": lambda v: all(np.isclose(*pair, rtol=1e-12) for pair in v["pairs"].values()),
    "regression_diagnostics": lambda v: v["low"] < 1.5 < v["high"],
    "sklearn_train_test": lambda v: min(v["errors"], key=v["errors"].get) == "robust (MM)",
    "pose_graph": lambda v: (abs(v["pose"] - v["truth"]) <= 4 * v["fit"].stderr["pose"]).all(),
    "bundle": lambda v: near(v["fit"], focal=800),
    "smooth_map": lambda v: np.median(abs(v["smooth"].params["k"] - v["rate"][..., 0])) < 0.02,
    "network": lambda v: min(v["ax"].lines[0].get_ydata()) < 0.025,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, capsys):
    variables = runpy.run_path(str(script), run_name="__main__")
    assert CLAIMS[script.stem](variables)
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page(page):
    text, variables = page.read_text("utf-8"), {"__name__": "__main__", "stated": stated}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        checked = STATED.sub(r'\1stated("\3", (\2), """\4 """)', block)
        assert not re.search(r"  # (gives|shape|[\d(\[-])", checked), "This output is not checked."
        exec(compile(checked, page.name, "exec"), variables)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.stem
)
def test_links(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
