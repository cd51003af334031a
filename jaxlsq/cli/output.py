"""Results as text, JSON, tables and figures. A file is written whole or not at all."""

import json
import os
import re
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from jaxlsq.cli.cells import NUMBER
from jaxlsq.files import written_atomically

TABLES = (".csv", ".tsv", ".json", ".parquet")
RESULTS = (".lsq", ".zip")
FIGURES = (".png", ".pdf", ".svg")
_FIGURES = (
    "n_obs dof sse rmse r2 adj_r2 aic bic fvalue f_pvalue chi2 reduced_chi2 chi2_pvalue steps"
)
_TESTS = ("breusch_pagan", "white", "jarque_bera", "shapiro_wilk", "reset")


def echo(text: Any, *, err: bool = False) -> None:
    """Print, without the control characters through which a file could drive the terminal."""
    click.echo(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", str(text)), err=err)


def check_target(
    option: str, path: Path | None, source: os.stat_result | None, kinds: tuple[str, ...]
) -> None:
    """Refuse, before any work, a file that could not be written or that is the input."""
    if path is None:
        return
    if source and path.exists() and os.path.samestat(path.stat(), source):
        raise ValueError(f"{option} {path} is the data file, which would be lost. Name another.")
    if path.suffix.lower() not in kinds:
        raise ValueError(f"{option} must end in {', '.join(kinds)}, not {path.name!r}.")
    if not (folder := path.resolve().parent).is_dir():
        raise ValueError(f"{option} names the folder {folder}, which does not exist.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"{option} {path} cannot be written: permission is denied.")


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs and not NUMBER["."].fullmatch(cell) else cell


def write_table(path: Path, frame: pd.DataFrame, report: dict[str, Any]) -> None:
    kind = path.suffix.lower()
    with written_atomically(path) as draft:
        if kind == ".json":
            draft.write_text(to_json(report) + "\n", "utf-8")
        elif kind == ".parquet":
            frame.to_parquet(draft, index=False)
        else:
            safe = frame.apply(
                lambda c: c if c.dtype.kind in "biuf" else c.astype(object).map(_inert)
            )
            safe.rename(columns=_inert).to_csv(
                draft, sep="\t" if kind == ".tsv" else ",", index=False
            )


def write_figure(path: Path, draw: Any, x_label: str | None) -> None:
    """Save the figure of the axes that `draw()` returns; x goes by its column's name."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot, text

    figure = np.ravel(draw())[0].figure
    try:
        for axes in figure.axes:
            if x_label and axes.get_xlabel() not in ("", "point"):
                axes.set_xlabel(x_label)
        # Between two dollar signs, a name from the file would be typeset as mathematics.
        for item in figure.findobj(text.Text):
            if "$" in item.get_text() and "\\mathdefault" not in item.get_text():
                item.set_parse_math(False)
        with written_atomically(path) as draft:
            figure.savefig(draft, dpi=150)
    finally:
        pyplot.close(figure)


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def to_json(report: dict[str, Any]) -> str:
    return json.dumps(_plain(report), indent=2, allow_nan=False, default=str)


def describe(result: Any, level: float) -> dict[str, Any]:
    """One fit, in the library's own words."""
    report = {"status": result.status.name, "level": level, "conf_int": result.conf_int(level)}
    by_name = ["converged", "params", "stderr", "pvalues", "identified", "at_bound", "names", "cov"]
    figures = [
        name for name in _FIGURES.split() if hasattr(type(result), name) or name in vars(result)
    ]
    if hasattr(result, "peaks") and (peaks := result.peaks()).value:
        report["peaks"] = peaks._asdict()
    return {name: getattr(result, name) for name in by_name + figures} | report


def describe_diagnostics(found: Any) -> dict[str, Any]:
    findings = [
        {"problem": f.problem, "message": f.message, "advice": f.advice} for f in found.findings
    ]
    tests = {name: getattr(found, name)._asdict() for name in _TESTS}
    return {"durbin_watson": found.durbin_watson, **tests, "vif": found.vif, "findings": findings}
