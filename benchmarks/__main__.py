"""`python -m benchmarks` measures everything, on an idle machine, and rewrites the pages.

Those are docs/benchmarks*.md; if JAX has a GPU, only docs/benchmarks-gpu.md. Give the names of
pages or the titles of sections to measure only those again, and `--test` to run the tests first.
"""

import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from benchmarks.sections import GPU_PAGES, LOSSES, OTHER_PAGES, PAGES
from benchmarks.timing import hardware, show

DOCS = Path(__file__).parents[1] / "docs"


def draw(rows):
    figure, ax = plt.subplots(figsize=(6.5, 3), layout="constrained")
    for offset, peer in ((-0.2, "curve_fit"), (0.2, "optimistix")):
        bars = ax.bar(
            np.arange(len(rows)) + offset,
            [row[f"× {peer}"] for row in rows],
            0.4,
            label=f"over {peer}",
        )
        ax.bar_label(bars, fmt="%.0f×", fontsize="small")
    ax.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    ax.set(ylabel="times faster", ymargin=0.1)
    ax.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


def write(name, heading, sections, measured):
    """The page, with these sections in place of those that it has."""
    target, is_first = DOCS / f"{name}.md", name == "benchmarks"
    parts = target.read_text("utf-8").split("\n\n## ")[1:] if target.exists() else []
    texts = dict(part.strip().split("\n\n", 1) for part in parts) | measured
    page = [
        f"# {heading}",
        'This page is written by `pip install -e ".[bench]" && python -m benchmarks`. Contestants '
        "take turns and each keeps its best time. Ratios carry over to other machines better than "
        "rates do; on a shared machine they vary by about a third between runs.",
        hardware(),
        *[OTHER_PAGES, LOSSES] * is_first,
        *(f"## {title}\n\n{texts[title]}" for title in sections if title in texts),
    ]
    target.write_text("\n\n".join(part.strip() for part in page) + "\n", "utf-8")


def main(chosen):
    pages = PAGES if jax.default_backend() == "cpu" else GPU_PAGES
    titles = [*pages, *(title for _, sections in pages.values() for title in sections)]
    if unknown := set(chosen) - set(titles):
        sys.exit(f"There is no {min(unknown)!r}; choose from {', '.join(titles)}.")
    for name, (heading, sections) in pages.items():
        for title, (measure, method) in sections.items():
            if chosen and not {name, title} & {*chosen}:
                continue
            rows = pkgutil.resolve_name(f"benchmarks.{measure}")()
            table = show(rows) if rows else "Not measured: this needs the reference data, or Linux."
            print(f"{title}\n{table}\n", file=sys.stderr, flush=True)
            write(name, heading, sections, {title: f"{method}\n\n{table}"})
            if measure == "batches:run":
                draw(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    if arguments.test and subprocess.call([sys.executable, "-m", "pytest", "-n", "auto"]):
        sys.exit("The tests failed, so nothing was measured.")
    main(arguments.sections)
