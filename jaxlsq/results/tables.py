"""Results as tables: the printed summary, its HTML twin, and the tidy DataFrame."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.diagnostics_tests import first_few
from jaxlsq.inference.wald import ratio, row_norms
from jaxlsq.status import Role, Status

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 60
"""A summary lists this many parameters at most; `to_frame` has them all."""
FEW_FITS = 20
"""The summary of a batch this small has a row for each fit, not percentiles."""
MOST_NAMES = 12
"""A sentence names this many parameters at most."""
STRONG = 0.9
"""A summary names correlations of this size or more."""

_REMARKS = {
    Role.FREE: "",
    Role.FIXED: "fixed",
    Role.AT_BOUND: "at bound",
    Role.UNDETERMINED: "undetermined",
}


@dataclass(frozen=True, repr=False)
class Report:
    """A heading, a table whose first row is its header, labelled figures, and notes."""

    heading: str
    table: Sequence[Sequence[str]]
    figures: dict[str, str]
    notes: Sequence[str]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        rows = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in self.table
        ]
        width = max(map(len, self.figures), default=0)
        figures = [f"{label:<{width}}  {value}" for label, value in self.figures.items()]
        blocks = ([self.heading], rows, figures, self.notes)
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str = "td") -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(row(cells, "td" if i else "th") for i, cells in enumerate(self.table))
        figures = "".join(map(row, self.figures.items()))
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return (
            f"<div><p><b>{html.escape(self.heading)}</b></p>"
            f"<table>{body}</table><table>{figures}</table>{notes}</div>"
        )


class Summary(str):
    """Text that shows as itself at a prompt and as HTML in a notebook."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def number(value: Any, digits: int = 6) -> str:
    """A figure for a table; counts are never rounded."""
    if isinstance(value, str):
        return value
    return f"{int(value):,}" if np.asarray(value).dtype.kind in "iu" else f"{value:.{digits}g}"


def listed(name: Callable[[Any], str], chosen: Array) -> str:
    """The chosen names, for a sentence."""
    return first_few(np.flatnonzero(chosen), MOST_NAMES, name)


def summarize(result: Any, level: float) -> Summary:
    report = _batch_report(result) if result.batch_shape else _single_report(result, level)
    summary = Summary(report.text())
    summary._html = report.html()
    return summary


def _single_report(result: Any, level: float) -> Report:
    status = Status(int(result.status_code))
    names, notes = result.layout.first_names(MOST_ROWS), result._notes()
    if result.layout.size > MOST_ROWS:
        notes = [f"The first {MOST_ROWS} of {result.layout.size:,} parameters are shown.", *notes]
    figures = {label: number(value) for label, value in result._statistics().items()}
    if result._misfit is not None:
        chi2, reduced, p = number(result.chi2), number(result.reduced_chi2, 4), result.chi2_pvalue
        figures["χ²"] = f"{chi2}, reduced {reduced}, p = {number(p, 3)}"
    if status != Status.CONVERGED:
        table = [("", "stopped at"), *zip(names, map(number, result.solution), strict=False)]
        return Report(f"{result._heading()}: FAILED, {status.name}", table, {}, [status.message])
    if not result._shows_errors:
        table = [("", "estimate"), *zip(names, map(number, result.solution), strict=False)]
        return Report(result._heading(), table, figures, notes)

    values, errors, t, p, roles = map(
        np.asarray, (result.values, result.errors, result._t, result._p, result.roles)
    )
    low, high = map(np.asarray, result._interval(level))
    percent = f"{100 * level:g}%"
    rows = [["", "estimate", "stderr", "t", "p", f"{percent} low", f"{percent} high", ""]]
    for i, name in enumerate(names):
        digits = _digits_to_show(values[i], errors[i])
        test = [number(t[i], 4), number(p[i], 3), number(low[i], digits), number(high[i], digits)]
        test[:2] = ["", ""] if np.isnan(t[i]) and errors[i] > 0 else test[:2]
        shown = test if roles[i] == Role.FREE else [""] * len(test)
        estimate = number(values[i], digits), number(errors[i], 4)
        rows.append([name, *estimate, *shown, _REMARKS[Role(roles[i])]])
    for name, each in [*result._peak_rows(level).items()][:MOST_ROWS]:
        value, error, *ends = map(float, each.values())
        digits = _digits_to_show(value, error)
        cells = [
            number(value, digits),
            number(error, 4),
            "",
            "",
            *(number(e, digits) for e in ends),
        ]
        rows.append([name, *cells, "derived"])
    notes = [*notes, *_on_bounds(result), *_strong_correlations(result)]
    return Report(result._heading(), rows, figures, notes)


def _on_bounds(result: Any) -> list[str]:
    pinned = _by_fit(result, (result.roles == Role.AT_BOUND) & result.converged[..., None]).any(0)
    note = (
        f"On a bound: {listed(result.layout.name, pinned)}. There a parameter has no standard "
        "error, though it is in the others'; conf_int(method='profile') gives its interval."
    )
    return [note] if pinned.any() else []


def _strong_correlations(result: Any) -> list[str]:
    """Among the parameters that the summary shows."""
    if not result._has_errors:
        return []
    cov_root, roles = np.asarray(result.cov_root)[:MOST_ROWS], np.asarray(result.roles)[:MOST_ROWS]
    unit = ratio(cov_root, row_norms(cov_root)[:, None] * (roles == Role.FREE)[:, None])
    corr = np.triu(np.nan_to_num(unit @ unit.T), 1)
    pairs = sorted(np.argwhere(abs(corr) >= STRONG), key=lambda pair: -abs(corr[*pair]))

    def words(k: int) -> str:
        i, j = pairs[k]
        return f"{result.names[i]} with {result.names[j]} ({corr[i, j]:+.3f})"

    return [f"Strongly correlated: {first_few(range(len(pairs)), 6, words)}."] if pairs else []


def _digits_to_show(value: float, error: float) -> int:
    """Six digits, or as many as reach the second digit of the error."""
    if not (0 < error < abs(value) < np.inf):
        return 6
    return int(np.clip(np.log10(abs(value)) - np.log10(error) + 3, 6, 15))


def _by_fit(result: Any, array: Array) -> Array:
    """`(fits, p)` from `(*batch, p)`."""
    return np.reshape(array, (-1, result.layout.size))


def _row_for_each_fit(result: Any) -> list[list[str]]:
    values, errors = _by_fit(result, result.values), _by_fit(result, result.errors)
    rows, counts = [["", *result.names, "points", "status"]], np.ravel(result.n_obs)
    for i, status in enumerate(map(Status, np.ravel(result.status_code))):
        cells = [
            f"{number(v, _digits_to_show(v, e))} ± {e:.3g}" if status == Status.CONVERGED else ""
            for v, e in zip(values[i], errors[i], strict=True)
        ]
        rows.append([result._title(i), *cells, number(counts[i]), status.name])
    return rows


def _row_for_each_parameter(result: Any) -> list[list[str]]:
    good = np.ravel(result.converged)
    values, errors, roles = (
        _by_fit(result, array)[good] for array in (result.values, result.errors, result.roles)
    )
    rows = [["", "median", "5%", "95%", "median stderr", "at bound", "undetermined"]]
    for i, name in enumerate(result.layout.first_names(MOST_ROWS)):
        known = values[roles[:, i] != Role.UNDETERMINED, i]
        finite = errors[np.isfinite(errors[:, i]), i]
        spread = np.percentile(known, [50, 5, 95]) if known.size else np.full(3, np.nan)
        counts = [np.sum(roles[:, i] == role) for role in (Role.AT_BOUND, Role.UNDETERMINED)]
        typical = np.median(finite) if finite.size else np.nan
        rows.append([name, *map(number, spread), number(typical, 4), *map(number, counts)])
    return rows


def _batch_report(result: Any) -> Report:
    codes = np.ravel(result.status_code)
    is_small = codes.size <= FEW_FITS and result.layout.size <= MOST_NAMES
    rows = _row_for_each_fit(result) if is_small else _row_for_each_parameter(result)
    tally = {Status(code): n for code, n in enumerate(np.bincount(codes)) if n}
    figures = {status.name: f"{n:,} ({n / codes.size:.2%})" for status, n in tally.items()}
    if (tested := result._tested()) is not None and (good := np.ravel(tested.converged)).any():
        p, reduced = (np.ravel(each)[good] for each in (tested.chi2_pvalue, tested.reduced_chi2))
        figures["median reduced χ²"] = number(np.median(reduced), 4)
        figures["χ² with p < 0.01"] = f"{np.mean(p < 0.01):.2%}"
    advice = [f"{status.name}: {status.message}" for status in tally if status != Status.CONVERGED]
    heading = f"{result._heading()}: {codes.size:,} fits"
    heading += f" of shape {result.batch_shape}" if len(result.batch_shape) > 1 else ""
    return Report(heading, rows, figures, [*result._notes(), *_on_bounds(result), *advice])


def to_frame(result: Any, level: float, *, peaks: bool = False) -> "pd.DataFrame":
    import pandas as pd

    low, high = result._interval(level)
    known = (result.roles != Role.UNDETERMINED) & result.converged[..., None]
    each = {"stderr": result.errors, "low": low, "high": high}
    flags = {"identified": known, "at_bound": result.roles == Role.AT_BOUND}
    derived = result._peak_rows(level) if peaks else {}
    if not result.batch_shape:
        columns = {"estimate": result.values, **each, "t": result._t, "p": result._p, **flags}
        index = pd.Index(result.names, name="parameter")
        frame = pd.DataFrame({k: np.asarray(v) for k, v in columns.items()}, index=index)
        if not derived:
            return frame
        more = pd.DataFrame.from_dict(derived, orient="index").astype(float)
        more = more.assign(identified=np.isfinite(more["stderr"]), at_bound=False)
        return pd.concat([frame, more.rename_axis("parameter")])

    by_suffix = {"": result.values} | {f"_{k}": v for k, v in (each | flags).items()}
    fixed = _by_fit(result, result.roles == Role.FIXED).any(axis=0)
    fixed &= ~_by_fit(result, result.errors > 0).any(axis=0)
    pairs = [
        (name + suffix, np.ravel(array[..., i]))
        for i, name in enumerate(result.names)
        for suffix, array in by_suffix.items()
        if not (suffix and fixed[i])
    ]
    pairs += [
        (name if key == "estimate" else f"{name}_{key}", np.ravel(array))
        for name, row in derived.items()
        for key, array in row.items()
    ]
    status = pd.Categorical.from_codes(np.ravel(result.status_code), [s.name for s in Status])
    pairs.append(("status", status))
    pairs += [
        (name, np.ravel(np.broadcast_to(getattr(result, name), result.batch_shape)))
        for name in ("converged", "n_obs", "dof", "sse", "rmse", "r2", "steps")
        + ("chi2", "reduced_chi2", "chi2_pvalue") * (result._misfit is not None)
    ]
    columns = {}
    for name, column in pairs:
        # A parameter may be called r2 or k_low; no column may overwrite another.
        while name in columns:
            name += "_"
        columns[name] = column
    shape = result.batch_shape
    rows = pd.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
    return pd.DataFrame(columns, index=rows)
