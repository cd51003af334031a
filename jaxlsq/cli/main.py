"""The commands and their options."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import jaxlsq as lsq
from jaxlsq.cli import cache, formulas, output, reading, responses
from jaxlsq.cli.delimited import SPACED_COMMA
from jaxlsq.cli.table import ReadOptions, Table
from jaxlsq.problem.measures import named_in
from jaxlsq.status import ArgumentError

MOST_GROUPS = 40
"""Up to this many groups are printed one by one."""
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_PASSED_ON = ("absolute_sigma", "cov", "loss", "loss_scale", "noise", "starts", "max_steps")
_ERRORS = ("sigma", "weights", "sigma_x")
_FLAGS = {"p0": "start", "fixed": "fix", "tied": "tie", "priors": "prior"}
_FLAGS |= {"bounds": "bounds", "shared": "shared", "random": "random"}
"""The options that stand for the library's arguments."""
_PATH = click.Path(dir_okay=False, path_type=Path)
option = click.option


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for add in reversed(options):
            command = add(command)
        return command

    return apply


_file = click.argument("file", type=click.File("rb"))
_reading = _options(
    option("--delimiter", metavar="CHAR", help="Between cells: a character, tab or space."),
    option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    option("--encoding", metavar="NAME", help="Of a text file, such as cp1250."),
    option(
        "--header", type=click.IntRange(0), metavar="LINE", help="The line of names; 0 for none."
    ),
    option("--first-line", type=click.IntRange(1), metavar="LINE", help="Where the data begin."),
    option("--last-line", type=click.IntRange(1), metavar="LINE", help="Read no further."),
    option("--comment", metavar="MARK", help="What starts a comment line.  [default: #]"),
    option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y."),
    option("--times", type=click.Choice(["clock", "hours", "minutes"]), help="What 10:30 is."),
    option("--sheet", metavar="NAME", help="Of a workbook."),
    option("--pool", is_flag=True, help="Take several tables in the file as one."),
)
_of_both = _options(
    option("--sigma", metavar="COLUMN", help="The standard deviation of each point."),
    option("--weights", metavar="COLUMN", help="1/sigma², instead of --sigma."),
    option("--absolute-sigma", is_flag=True, help="Do not scale the errors by sse/dof."),
    option("--cov", default="classical", metavar="KIND", help="classical, HC0 to HC3, cluster."),
    option(
        "--correlation", metavar="KIND", help="Of the noise: ar1 along the rows, or exponential."
    ),
    option("--groups", metavar="COLUMN", help="The series of --correlation, or --cov cluster's."),
    option("--level", default=0.95, type=click.FloatRange(0, 1, True, True), help="Of intervals."),
    option("--diagnostics", is_flag=True, help="Test the fit's assumptions."),
    option("--json", "as_json", is_flag=True, help="Print JSON instead of the summary."),
    option("--out", type=_PATH, help="Write the estimates: .csv, .tsv, .json or .parquet."),
    option("--save", type=_PATH, help="Write the whole result, for jaxlsq.load: .lsq or .zip."),
    option("--plot", type=_PATH, help="Draw the fit: .png, .pdf or .svg."),
    _reading,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(lsq.__version__)
def command() -> None:
    """Least squares on a CSV, TSV, whitespace, Excel or Parquet file."""


@command.command()
@_file
@click.argument("formula", required=False)
@option(
    "--model",
    metavar="NAMES",
    help=f"{formulas.MODELS}, or a sum.",
)
@option("--x", multiple=True, metavar="COLUMN", help="The x of --model, or of a formula in x.")
@option("--y", metavar="COLUMN", help="The response, unless the formula has it before ~.")
@option("--by", multiple=True, metavar="COLUMN", help="Fit each group on its own. May be repeated.")
@option("--range", multiple=True, metavar="LOW:HIGH", help="The x to fit. May be repeated.")
@option("--response", type=click.File("rb"), help="The instrument's, to convolve the model with.")
@option("--response-column", metavar="COLUMN", help="Of that file, or else of the data's own.")
@option("--causal/--no-causal", default=True, help="Whether a formula is a decay, or is broadened.")
@option("--shift", is_flag=True, help="Fit a delay between the response and a decay.")
@option("--start", multiple=True, metavar="a=1,k=2", help="Starting values.")
@option("--bounds", multiple=True, metavar="k=0:10,c=0:", help="Limits; an empty side has none.")
@option("--fix", "--fixed", multiple=True, metavar="c=0", help="Values that are not fitted.")
@option("--tie", multiple=True, metavar="b=2*a", help="A parameter that follows from others.")
@option("--prior", multiple=True, metavar="k=1.2:0.1", help="A mean and its standard deviation.")
@option("--shared", multiple=True, metavar="k,c", help="Parameters common to the groups of --by.")
@option(
    "--random",
    multiple=True,
    metavar="a,ka+cl",
    help="Parameters that the groups draw from a population; + joins those that correlate.",
)
@option("--sigma-x", metavar="COLUMN", help="The standard deviation of each x; needs --sigma.")
@option(
    "--loss", default="squared", metavar="NAME", help="huber, soft_l1, cauchy, tukey or poisson."
)
@option("--loss-scale", type=float, help="Where a robust loss leaves the parabola.")
@option("--noise", metavar="NAME", help="Fit the noise: proportional, combined, power or scatter.")
@option("--censored", metavar="LOW:HIGH", help="Limits of detection; an empty side has none.")
@option("--starts", type=click.IntRange(1), metavar="N", help="Try N starts and keep the best.")
@option("--max-steps", type=click.IntRange(1), metavar="N", help="The step limit.")
@option("--progress/--no-progress", default=None, help="A bar for --by.  [default: on a terminal]")
@_of_both
def fit(file: Any, formula: str | None, model: str | None, **given: Any) -> None:
    """Fit a curve: a FORMULA such as "signal ~ a*exp(-k*time) + c", or a ready --model."""
    if (formula is None) == (model is None):
        raise click.UsageError(
            'Give a formula such as "y ~ a*exp(-k*x)" or a --model, but not both.'
        )
    left, right = formulas.sides(formula or "")
    if left and given["y"]:
        raise click.UsageError("The response is given twice: before the ~, and as --y.")
    if given["by"] and given["diagnostics"]:
        raise click.UsageError("--diagnostics is for one fit, so it cannot go with --by.")
    for name in ("shared", "random"):
        if given[name] and not given["by"]:
            raise click.UsageError(f"--{name} needs --by, to say which rows are one curve.")
    if given["sigma_x"] and not (given["sigma"] or given["weights"]):
        raise click.UsageError("--sigma-x needs --sigma too, since their ratio decides the fit.")
    if (given["shift"] or not given["causal"]) and not _has_response(given):
        raise click.UsageError(f"--{'shift' if given['shift'] else 'no-causal'} needs --response.")
    tied, priors = formulas.ties(given["tie"]), formulas.priors(given["prior"])
    start, fixed = (formulas.values(f"--{name}", given[name]) for name in ("start", "fix"))
    bounds, y_text = formulas.bounds(given["bounds"]), left or given["y"]
    function = formulas.ready_model(model) if model else None
    names = formulas.names_in(right) if function is None else []
    x_names, by_names = ([name.strip("`") for name in given[key]] for key in ("x", "by"))
    table = _open(file, given, [*names, *x_names, *by_names, (y_text or "").strip("`")])

    y, xs, taken = formulas.axes(table, y_text, x_names)
    if function is None:
        x_place = _bare_x(table, names, xs, bool(x_names))
        used = formulas.variables(
            table, right, x_place, {*start, *fixed, *bounds, *tied, *priors}, taken
        )
        function = lsq.models.expression(right, used)
    elif not xs:
        raise ValueError(f"Say which column is x with --x; there are {table.listed()}.")
    else:
        # The coordinates of an image go in the alphabetical order of their keys.
        used = {f"{k + 1}: " * (len(xs) > 1) + table.names[i]: i for k, i in enumerate(xs)}
    # A ready model guesses its own starts, but not those of names that only a tie uses.
    uses = {name: formulas.names_in(text) for name, text in tied.items()}
    known = (*function.param_names, *["shift"] * given["shift"], *named_in(function, uses, ()))
    helpers = [name for names in uses.values() for name in names if name not in known]
    for name in helpers:
        if name not in start | fixed | tied and table.find(name, any_case=False) is not None:
            raise ValueError(
                f"--tie uses {name}, which is a column. A tie is between parameters; put columns "
                f"in the formula, or make {name} a parameter with --start."
            )
    if given["sigma_x"] and len(used) > 1:
        raise click.UsageError(f"--sigma-x is for one x, and this fit has {', '.join(used)}.")
    may_search = not (start or helpers)
    for name in (*(() if model else function.param_names), *helpers):
        if name not in start | fixed | tied:
            usual = formulas.default_start(*(limits := formulas.bounds_of(name, bounds)))
            start[name] = float(np.clip(priors[name][0], *limits)) if name in priors else usual
            may_search &= usual == 1
    # With no p0 the library begins at the same values, and searches if that fit is doubtful.
    start = {} if may_search else start
    options = {key: given[key] for key in _PASSED_ON}
    options.update(p0=start or None, bounds=bounds, fixed=fixed, tied=tied, priors=priors)
    options["correlation"], options["censored"] = (
        given["correlation"],
        formulas.limits(given["censored"]),
    )
    options["x_range"] = formulas.ranges(given["range"], used)
    if given["shared"]:
        options["shared"] = [
            name.strip(" `") for text in given["shared"] for name in text.split(",")
        ]
    if given["random"]:
        options["random"] = formulas.random(given["random"])
    _fit_columns(function, table, used, y, by_names, options, given)


def _has_response(given: dict[str, Any]) -> bool:
    return bool(given["response"] or given["response_column"])


def _response(table: Table, x: str, y: pd.Series, given: dict[str, Any]) -> tuple[Any, Any]:
    """Its x and its values, from its own file or from the data's `table`."""
    column = given["response_column"] and given["response_column"].strip("`")
    if not given["response"]:
        return responses.columns_in(table, x, y, column)
    try:
        other = _open(given["response"], given | responses.OWN_LAYOUT, ())
        at, values = responses.columns_in(other, x, y, column)
    except ValueError as error:
        raise ValueError(f"In the file of --response: {error}") from None
    for note in (*other.notes, f"Took {values.name} against {at.name}."):
        table.note(f"In the file of --response: {note}")
    return at, values


def _bare_x(table: Table, names: list[str], xs: list[int], is_given: bool) -> int | None:
    """The column that x stands for in a formula of these `names`, unless it is itself a column."""
    if len(xs) > 1 or (is_given and "x" not in names):
        raise click.UsageError("With a formula, --x is the one column that its x stands for.")
    return xs[0] if xs and (is_given or table.find("x") is None) else None


def _fit_columns(
    model: Any,
    table: Table,
    used: dict[str, int],
    y: pd.Series,
    by_names: list[str],
    options: dict[str, Any],
    given: dict[str, Any],
) -> None:
    """Fit and report. `used` are the columns of x, by the model's names for them."""
    x_label = ", ".join(table.names[i] for i in used.values())
    table.note(f"Fitted {y.name} against {x_label}.")
    by = {table.names[i]: table.labels(i) for i in map(table.need, by_names)}
    columns = [(name, table.numbers(i)) for name, i in used.items()]
    errors = _errors(table, given, y.where(formulas.within(options["x_range"], dict(columns))))
    frame = _frame([*by.items(), *columns, (str(y.name), y), *errors.items()])
    complete, omitted = _complete(frame, table)
    x: Any = list(used) if len(used) > 1 else next(iter(used))
    if _has_response(given):
        if len(used) > 1:
            raise ValueError(f"--response is for one x, and this fit has {x_label}.")
        # A row that lacks only its y is still a step of the convolution.
        frame[y.name], complete = y.where(complete), frame[x].notna()
        curves = frame.groupby(list(by))[x] if by else [(None, frame.loc[complete, x])]
        at, values = _response(table, x_label, y, given)
        response = responses.response_of(at, values, [curve for _, curve in curves])
        model = model.convolved(response, given["shift"], causal=given["causal"])
    cache.switch_on()
    if by:
        # A group whose every row has a gap still gets its row of the result.
        frame[y.name] = frame[y.name].where(complete)
        options |= {key: key for key in errors} | {"progress": given["progress"]}
        frame = frame.dropna(subset=list(by))
        groups = lsq.fit_groups(model, frame, x=x, y=y.name, by=list(by), **options)
        _report_groups(groups, model, list(by), table, omitted, given)
        return
    frame, options["missing"] = _without_gaps(frame, complete, [y.name], given), "omit"
    options |= {key: frame[key] for key in errors}
    result = lsq.fit(model, frame[x], frame[y.name], check=False, **options)
    if not result.converged:
        if given["plot"]:
            output.write_figure(given["plot"], result.plot, x_label)
        raise ValueError(
            f"The fit did not converge ({result.status.name} after {result.steps} steps). "
            + result.status.advice(p0="--start", starts="--starts ", max_steps="--max-steps")
        )
    _report(result, table, omitted, given, x_label)


@command.command()
@_file
@click.argument("formula")
@_of_both
def ols(file: Any, formula: str, **given: Any) -> None:
    """Linear regression: a FORMULA such as "price ~ area + C(district)"."""
    formulas.sides(formula)
    table = _open(file, given, named := formulas.mentioned(formula))
    columns = formulas.regression_columns(table, formula)
    weighing = {
        table.need(given[key].strip("`")) for key in ("sigma", "weights", "groups") if given[key]
    }
    # A dot in the formula stands for the other columns, but not for that of the errors.
    frame = pd.DataFrame(
        {k: v for k, v in columns.items() if k in named or table.find(k) not in weighing}
    )
    errors = _errors(table, given, frame.iloc[:, 0])
    both = pd.concat([frame, *(v.rename(k) for k, v in errors.items())], axis=1)
    complete, omitted = _complete(both, table)
    options = {key: given[key] for key in ("absolute_sigma", "cov", "correlation")}
    frame = _without_gaps(frame, complete, [*frame], given)
    options |= {key: values.ffill().bfill().loc[frame.index] for key, values in errors.items()}
    options["missing"] = "omit" if given["correlation"] else "raise"
    cache.switch_on()
    _report(lsq.ols(formula, frame, **options), table, omitted, given)


def _without_gaps(
    frame: pd.DataFrame, complete: pd.Series, emptied: list[Any], given: dict[str, Any]
) -> pd.DataFrame:
    """A row with an empty cell is still a step of a series, so there it only loses some columns."""
    if not given["correlation"]:
        return frame[complete]
    return frame.apply(lambda v: v.where(complete) if v.name in emptied else v.ffill().bfill())


@command.command()
@_file
@_reading
def columns(file: Any, **given: Any) -> None:
    """Show how a file is read: its columns, what they hold, and their first and last values."""
    table = _open(file, given, ())
    rows = []
    for i, name in enumerate(table.names):
        try:
            values = table.either(i).dropna()
            kind = table.kind(i) if values.dtype.kind in "iuf" else "text"
            shown = [*values[:3], "...", *values[-1:]] if len(values) > 4 else values
            rows.append(
                f"col{i + 1}  {name}: {kind}, {len(values):,} filled: {', '.join(map(str, shown))}"
            )
        except ValueError as error:
            rows.append(f"col{i + 1}  {name}: {error}")
    output.echo("\n".join([f"{len(table.columns[0]):,} rows", *rows, *table.notes]))


def _open(file: Any, given: dict[str, Any], wanted: Collection[str]) -> Table:
    try:
        source = os.fstat(file.fileno())
    except OSError:
        source = None
    output.check_target("--out", given.get("out"), source, output.TABLES)
    output.check_target("--plot", given.get("plot"), source, output.FIGURES)
    output.check_target("--save", given.get("save"), source, output.RESULTS)
    errors = [(given.get(key) or "").strip("`") for key in (*_ERRORS, "groups")] if wanted else []
    how = {field.name: given[field.name] for field in dataclasses.fields(ReadOptions)}
    how["delimiter"] = _DELIMITERS.get(how["delimiter"], how["delimiter"])
    if how["delimiter"] not in (None, SPACED_COMMA) and len(how["delimiter"]) > 1:
        raise click.UsageError("--delimiter must be one character, or tab, space or ', '.")
    return reading.read(
        file.read(), ReadOptions(**how), [name for name in (*wanted, *errors) if name]
    )


def _errors(table: Table, given: dict[str, Any], y: pd.Series) -> dict[str, pd.Series]:
    """The columns of --sigma or --weights, of --sigma-x and of --groups, under those words."""
    found = {}
    for key in filter(given.get, _ERRORS):
        values = found[key] = table.numbers(table.need(given[key].strip("`")))
        if (bad := (values < 0 if key == "weights" else values <= 0) & y.notna()).any():
            raise ValueError(
                f"Line {bad.idxmax()} of column {given[key]!r} has {values[bad.idxmax()]:g}, which "
                f"cannot be a value of --{key.replace('_', '-')}. "
                "Mend it, or empty the cell to omit the row."
            )
    if given["groups"]:
        found["groups"] = table.labels(table.need(given["groups"].strip("`")))
    return found


def _frame(columns: list[tuple[str, pd.Series]]) -> pd.DataFrame:
    names = [name for name, _ in columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"{twice[0]!r} is used in two roles; x, y, --by and the errors need their own columns."
        )
    return pd.DataFrame(dict(columns))


def _complete(frame: pd.DataFrame, table: Table) -> tuple[pd.Series, int]:
    """Which rows have a value in every column, and how many have not."""
    gaps = frame.isna()
    complete = ~gaps.any(axis=1)
    if not complete.any():
        raise ValueError(f"No row has a value in each of {', '.join(map(str, frame.columns))}.")
    if omitted := int((~complete).sum()):
        counts = ", ".join(f"{count:,} in {name}" for name, count in gaps.sum().items() if count)
        table.note(f"Omitted {omitted:,} of {len(frame):,} rows for empty cells: {counts}.")
    return complete, omitted


def _report(
    result: Any, table: Table, omitted: int, given: dict[str, Any], x_label: str | None = None
) -> None:
    level = given["level"]
    report, text = output.describe(result, level), str(result.summary(level))
    if given["diagnostics"]:
        found = result.diagnostics()
        report["diagnostics"], text = output.describe_diagnostics(found), f"{text}\n\n{found}"
    report |= {"omitted": omitted, "notes": table.notes}
    frame = result.to_frame(level, **{"peaks": True} if "peaks" in report else {})
    _deliver(result, frame.reset_index(), report, text, given, x_label)


def _report_groups(
    result: Any, model: Any, by: list[str], table: Table, omitted: int, given: dict[str, Any]
) -> None:
    frame, text = result.to_frame(given["level"], peaks=True), str(result.summary(given["level"]))
    if len(frame) <= MOST_GROUPS:
        # The keys come first, and take an underscore if their names are those of other columns.
        shown = [
            *frame.columns[: len(by)],
            *(n + e for n in model.param_names for e in ("", "_stderr")),
        ]
        rows = frame[[name for name in dict.fromkeys([*shown, "status"]) if name in frame]]
        text += "\n\n" + rows.to_string(index=False, float_format="{:.5g}".format)
    elif not given["out"]:
        text += "\n\nPass --out FILE or --json for a row per group."
    records = frame.to_dict("records") if given["as_json"] or given["out"] else []
    report = {"groups": records, "omitted": omitted, "notes": table.notes}
    if population := result.population:
        text = f"{population.summary(given['level'])}\n\n{text}"
        rows = population.to_frame(given["level"]).reset_index().to_dict("records")
        report["population"] = {"parameters": rows, "loglik": population.loglik}
    _deliver(result, frame, report, text, given)
    if failed := int((~result.converged).sum()):
        message = f"{failed:,} of the {len(frame):,} groups could not be fitted; see their status."
        if failed == len(frame):
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)


def _deliver(
    result: Any,
    frame: pd.DataFrame,
    report: dict[str, Any],
    text: str,
    given: dict[str, Any],
    x_label: str | None = None,
) -> None:
    # The file comes first, so that a reader who closes the pipe early does not lose it.
    if given["out"]:
        output.write_table(given["out"], frame, report)
    if given["save"]:
        result.save(given["save"])
    try:
        if given["plot"]:
            output.write_figure(given["plot"], result.plot, x_label)
    finally:
        output.echo(
            output.to_json(report) if given["as_json"] else "\n".join([text, *report["notes"]])
        )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Every failure is one line on standard error."""

    def say(kind: str, message: Any) -> None:
        output.echo(f"jaxlsq: {kind}: {' '.join(str(message).split())}", err=True)

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)  # type: ignore[assignment]
        try:
            return command.main(arguments, "jaxlsq", standalone_mode=False) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            say("error", error.format_message())
            return error.exit_code
        except click.Abort:
            say("error", "Interrupted.")
            return 130
        except Exception as error:
            if os.environ.get("JAXLSQ_DEBUG"):
                raise
            expected = isinstance(error, ValueError | TypeError | OSError | lsq.ConvergenceError)
            message = str(error)
            if isinstance(error, ArgumentError) and error.argument in _FLAGS:
                message = f"--{_FLAGS[error.argument]} {error.fault}"
            say("error", message if expected else f"{type(error).__name__}: {error}")
            return 1
