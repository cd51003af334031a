"""A file's columns. Each stays text until it is used, so a flaw in another does not matter."""

import difflib
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from jaxlsq.cli import cells, times
from jaxlsq.cli.cells import CellError

SAMPLE = 1000
"""About this many cells, spread over a column, decide what it holds."""
_UNIT = re.compile(r"(?<=\S)\s*(\([^()]*\)|\[[^][]*\]|/[^/]*)$")
_PADDED = re.compile(r"0\d+")

MOSTLY_NUMBERS = 0.75
"""Above this share of numbers, the other cells of a column are taken for slips."""


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said about the file. None is to be found out."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    first_line: int | None = None
    last_line: int | None = None
    comment: str | None = None
    date_format: str | None = None
    times: str | None = None
    sheet: str | None = None
    pool: bool = False


def short_name(name: str) -> str:
    """A column's name without its unit, and with underscores for spaces."""
    return "_".join(_UNIT.sub("", name).split())


def _sample(column: pd.Series) -> pd.Series:
    return column.iloc[:: len(column) // SAMPLE + 1]


@dataclass
class Table:
    names: list[str]
    columns: list[pd.Series]
    """Text, or numbers if the file has types; indexed by line."""
    how: ReadOptions
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the file was read."""
    wanted: Collection[str] = ()
    """Names that may be those of the columns in use; none if all are."""

    def __post_init__(self) -> None:
        self.names = [name or f"col{i}" for i, name in enumerate(self.names, 1)]

    def find(self, name: str, *, any_case: bool = True) -> int | None:
        """The column of this name, or of this name without its unit, or at the place `colN`."""
        asked, short = "_".join(name.split()), list(map(short_name, self.names))
        spellings = [(name, self.names), (asked, short)]
        if any_case:
            spellings += [(a.casefold(), list(map(str.casefold, spelt))) for a, spelt in spellings]
        for asked, names in spellings:
            found = [i for i, spelt in enumerate(names) if spelt == asked]
            if len(found) > 1:
                options = " or ".join(f"col{i + 1} ({self.names[i]!r})" for i in found)
                raise ValueError(f"Several columns are called {name!r}. Say {options}.")
            if found:
                return found[0]
        place = re.fullmatch(r"col([1-9][0-9]{0,8})", name)
        return int(place[1]) - 1 if place and int(place[1]) <= len(self.names) else None

    def need(self, name: str) -> int:
        if (found := self.find(name)) is not None:
            return found
        close = difflib.get_close_matches(name, self.names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "If they are wrong, pass --header LINE."
        raise ValueError(f"There is no column {name!r}; the columns are {self.listed()}. {hint}")

    def listed(self) -> str:
        more = ", ..." if len(self.names) > 30 else ""
        return ", ".join(f"{name!r:.40}" for name in self.names[:30]) + more

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _filled(self, i: int) -> pd.Series:
        return self.columns[i][~self.columns[i].str.lower().isin(cells.MISSING)]

    def kind(self, i: int) -> str:
        """`"numbers"`, `"dates"`, `"times"` or `"text"`: what at least half of the cells hold."""
        if self.columns[i].dtype != object:
            return "numbers"
        sample = _sample(self._filled(i))
        has_times = self.how.times or any(map(cells.is_time, sample))
        tests = {
            "numbers": lambda cell: cells.is_number(cell.strip("<>≤≥~()- ")),
            "dates": cells.DATE.fullmatch,
            "times": cells.TIME.fullmatch if has_times else cells.is_time,
        }
        counts = {kind: sum(map(bool, map(test, sample))) for kind, test in tests.items()}  # type: ignore[call-overload]
        kind = max(counts, key=counts.__getitem__)
        if 2 * counts[kind] >= len(sample):
            return kind
        # Among many distinct numbers, words are remarks, however often they are repeated.
        distinct = sample.unique()
        return (
            "numbers"
            if sum(map(cells.is_number, distinct)) > MOSTLY_NUMBERS * len(distinct)
            else "text"
        )

    def _likely_mark(self, column: pd.Series) -> str | None:
        """The decimal mark of a column such as 1.234, which does not prove its own."""
        used = {self.find(name) for name in self.wanted} - {None} or self._proven_marks
        proven = set().union(*(marks for i, marks in self._proven_marks.items() if i in used))
        if len(proven) == 1:
            return proven.pop()
        # A column that is not in use may not be numbers. It can raise a doubt, but settles none.
        doubt = any("," in marks for marks in self._proven_marks.values()) or self.delimiter == ";"
        return None if doubt or any("," in cell for cell in column) else "."

    @cached_property
    def _proven_marks(self) -> dict[int, set[str]]:
        return {
            i: cells.decimal_marks(_sample(column))
            for i, column in enumerate(self.columns)
            if column.dtype == object and self.kind(i) == "numbers"
        }

    def numbers(self, i: int) -> pd.Series:
        """Floats, NaN in the gaps. Dates become days since the first, and times seconds."""
        column, name = self.columns[i], self.names[i]
        try:
            if self.how.date_format and column.dtype.kind in "iu":
                self.columns[i] = column = column.astype(object).map(str).where(column.notna(), "")
            values = self._convert(i) if column.dtype == object else column.astype(float)
            if self.how.date_format is None and cells.could_be_dates(known := values.dropna()):
                why = "which may be a date. Pass --date-format %Y%m%d, or --date-format '' if not"
                raise CellError(known.index[0], why)
            if np.isinf(values).any():
                raise CellError(np.isinf(values).idxmax(), "which is not finite")
        except CellError as error:
            cell = f"{str(column[error.line])!r:.60}"
            message = f"Line {error.line} of column {name!r} has {cell}, {error}."
            if error.line == column.index[0] and name == f"col{i + 1}":
                message += f" If that line is the header, pass --header {error.line}."
            raise ValueError(message) from None
        return values.reindex(column.index)

    def _convert(self, i: int) -> pd.Series:
        filled, kind, name = self._filled(i), self.kind(i), self.names[i]
        if filled.empty:
            raise ValueError(f"Column {name!r} is empty.")
        form = self.how.date_format
        if kind == "dates" or (
            form and pd.to_datetime(filled.iloc[:1], format=form, errors="coerce").count()
        ):
            dates = cells.to_dates(filled, form)
            if form and re.search("%[HI]", form) and not re.search("%[djmbBxc]", form):
                midnight = dates.min().normalize()
                seconds = times.unwound(
                    (dates - midnight).dt.total_seconds(), times.DAY, self.how.times
                )[0]
                dates = midnight + pd.to_timedelta(seconds, "s")
            self.note(f"{name} is in days since {str(dates.min()).removesuffix(' 00:00:00')}.")
            return (dates - dates.min()) / pd.Timedelta(days=1)
        if kind == "times" or all(map(cells.TIME.fullmatch, _sample(filled))):
            seconds, went_round = times.to_seconds(filled, self.how.times)
            onward = ", and counts on where the clock starts again" * went_round
            self.note(f"{name} is in seconds{onward}.")
            return seconds
        is_exact = np.array([isinstance(cell, cells.Exact) for cell in filled])
        exact = filled[is_exact].map(float).astype(float)
        if is_exact.all():
            return exact
        typed, symbol = cells.split_symbol(filled[~is_exact])
        if symbol == "%" and is_exact.any():
            raise CellError(typed.index[0], "as text among numbers. Give the column one format")
        if symbol:
            self.note(f"{name} is in {symbol}.")
        return pd.concat(
            [exact, cells.to_numbers(typed, self.how.decimal, self._likely_mark(typed))]
        )

    def labels(self, i: int) -> pd.Series:
        """The cells as they are spelt; only an empty one is missing.

        Those that differ only in Unicode form or in spacing take the first one's spelling.
        """
        column, first = self.columns[i], {}  # type: ignore[var-annotated]
        if column.dtype != object:
            return column
        spelt = {
            cell: first.setdefault(" ".join(unicodedata.normalize("NFKC", cell).split()), str(cell))
            for cell in column.unique()
        }
        by_case: dict[str, str] = {}
        for key, label in first.items():
            if (other := by_case.setdefault(key.casefold(), label)) != label:
                self.note(
                    f"In {self.names[i]}, {other!r} and {label!r} are kept apart by their case."
                )
                break
        return pd.Series([spelt[cell] or None for cell in column], column.index, object)

    def categories(self, i: int) -> pd.Series:
        """Labels, as numbers if that changes no spelling, so that 2 sorts before 10."""
        labels = self.labels(i)
        if labels.dtype == object and all(
            re.fullmatch(r"0|-?[1-9][0-9]{0,14}", c) for c in labels.dropna().unique()
        ):
            return labels.astype("Int64")
        return labels

    def either(self, i: int) -> pd.Series:
        """Numbers or categories, by what the column holds. Codes such as 007 are categories."""
        if self.kind(i) == "text" or self.columns[i].dtype == "category":
            return self.labels(i)
        if self.columns[i].dtype == object:
            codes = list(filter(cells.is_number, self.columns[i].unique()))
            if all(map(str.isdigit, codes)) and any(map(_PADDED.fullmatch, codes)):
                self.note(f"{self.names[i]} has leading zeros, so it is taken for categories.")
                return self.labels(i)
        return self.numbers(i)
