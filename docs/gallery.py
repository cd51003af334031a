"""Runs the examples, and writes gallery.md and its pictures beside this file."""

import ast
import contextlib
import runpy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parent
SHOWN = {
    "A spectrum": "spectrum",
    "A dose-response screen": "dose_response",
    "A joint fit": "joint_fit",
    "A posterior": "posterior",
    "A lifetime image": "lifetime_image",
    "A diffusion map": "diffusion_map",
    "A Raman map": "raman_map",
    "A relaxation map": "parameter_map",
    "Localised spots": "localised_spots",
    "Subjects and an ODE": "ode_subjects",
    "A dosing study": "dosing_study",
    "A pose graph": "pose_graph",
    "A bundle": "bundle",
    "A smooth map": "smooth_map",
    "A straight line": "straight_line",
    "Gradient descent": "gradient_descent",
    "A network": "network",
}
LARGEST = 900, 600
"""Pixels."""


def summary(script):
    text = ast.get_docstring(ast.parse(script.read_text("utf-8")))
    return " ".join(text.split("\n\n")[0].split())


plt.switch_backend("agg")
scripts = {path.stem: path for path in sorted(DOCS.parent.glob("examples/*.py"))}
page = ["# Gallery", "Each picture is drawn by a short script in `examples/`, on simulated data."]
(DOCS / "gallery").mkdir(exist_ok=True)
for title, name in SHOWN.items():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runpy.run_path(str(scripts[name]), run_name="__main__")
        picture = Image.open(f"{name}.png").convert("RGB")
    picture.thumbnail(LARGEST)
    picture.quantize().save(DOCS / "gallery" / f"{name}.png", optimize=True)
    words = f"{summary(scripts.pop(name))} [The script](../examples/{name}.py)."
    page += [f"## {title}", words, f"![{title}](gallery/{name}.png)"]
rest = (f"- [{name}](../examples/{name}.py): {summary(path)}" for name, path in scripts.items())
(DOCS / "gallery.md").write_text("\n\n".join([*page, "## More", "\n".join(rest)]) + "\n", "utf-8")
