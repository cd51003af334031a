"""What the text of a column's cells means: numbers, dates, durations or nothing."""

import re
import warnings
from collections.abc import Iterable

import pandas as pd

MISSING = frozenset([
    "", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "null", "none", "-", "--", "–", "—",
    ".",
])  # fmt: skip
"""In lower case. These are gaps among numbers; among categories only an empty cell is."""

_SPACES = " '’\u00a0\u202f\u2009"


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+|\d+"
    return re.compile(
        rf"[-+−–]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eEdD][-+−]?\d+)?", re.ASCII
    )


NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By decimal mark."""
_SYMBOL = re.compile(r"\s*[$€£¥%]\s*")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"(?:\d{{4}}-\d\d$|\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){{1,2}}"
    rf"|\d\d?[-. ]+{_MONTH}[-., ]+\d{{2,4}}|{_MONTH}\.? (?:\d\d?,? )?\d{{4}})(?:[T, ]+\d\d?:.*)?",
    re.IGNORECASE,
)
TIME = re.compile(
    r"(?P<first>\d+):(?P<second>\d\d)(?::(?P<third>\d\d))?(?:[.,](?P<fraction>\d+))?"
    r"(?:\s?(?P<half>[ap])\.?m\.?)?",
    re.IGNORECASE,
)
_SHORT_YEARS = [f"%{a}{mark}%{b}{mark}%y" for a, b in ("dm", "md") for mark in "/.-"] + ["%d-%b-%y"]


class Exact(str):
    """A number that the file held as one, so that no decimal mark is in question."""


class CellError(ValueError):
    """The cell on this line cannot be read; the message goes on from its text."""

    def __init__(self, line: int, why: str) -> None:
        super().__init__(why)
        self.line = line


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    cell = _SYMBOL.sub("", cell)
    return any(pattern.fullmatch(cell) for pattern in NUMBER.values())


def is_time(cell: str) -> bool:
    """Not a bare `1:20`, which may be a label, such as a dilution."""
    found = TIME.fullmatch(cell)
    return found is not None and any(found.group("third", "fraction", "half"))


def is_value(cell: str) -> bool:
    return is_number(cell) or bool(DATE.fullmatch(cell)) or is_time(cell)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell proves, by being a number with that one only."""
    fits = (
        [mark for mark in NUMBER if NUMBER[mark].fullmatch(cell)]
        for cell in cells
        if not isinstance(cell, Exact)
    )
    return {marks[0] for marks in fits if len(marks) == 1}


def split_symbol(cells: pd.Series) -> tuple[pd.Series, str]:
    """Take off a currency or percent sign that every cell has."""
    found = _SYMBOL.search(cells.iloc[0])
    if found is None or not cells.str.contains(symbol := found[0].strip(), regex=False).all():
        return cells, ""
    return cells.str.replace(rf"\s*{re.escape(symbol)}\s*", "", regex=True), symbol


def to_numbers(cells: pd.Series, given: str | None, likely: str | None) -> pd.Series:
    """Floats, with the `given` decimal mark, else the one that the column proves.

    A column that could be read either way takes the `likely` mark, if there is one.
    """
    texts = cells.tolist()
    able = [m for m in ([given] if given else NUMBER) if all(map(NUMBER[m].fullmatch, texts))]
    if not able:
        fits = {m: [bool(NUMBER[m].fullmatch(t)) for t in texts] for m in given or NUMBER}
        mark = max(fits, key=lambda mark: sum(fits[mark]))
        line = cells.index[fits[mark].index(False)]
        if is_number(cells[line]) and not _SYMBOL.search(cells[line]):
            raise CellError(
                line, f"but the column's decimal mark is {mark!r}. Mend it, or set --decimal"
            )
        raise CellError(line, "which is not a number. Mend it, or empty the cell to omit the row")
    mark = able[0]
    if len(able) > 1:
        marked = cells[cells.str.contains("[.,]")]
        if len(marked) and not likely:
            raise CellError(
                marked.index[0],
                "whose mark may be for decimals or thousands. Pass --decimal . or --decimal ,",
            )
        mark = likely or mark
    plain = str.maketrans(mark + "−–dD", ".--ee", _SPACES + ("," if mark == "." else "."))
    return pd.Series([float(cell.translate(plain)) for cell in texts], cells.index, float)


def could_be_dates(numbers: pd.Series) -> bool:
    """Whether every one is a day written as 20240327."""
    if numbers.empty or not (numbers.between(19000101, 21001231) & (numbers % 1 == 0)).all():
        return False
    days = numbers.astype(int).astype(str)
    return bool(pd.to_datetime(days, format="%Y%m%d", errors="coerce").notna().all())


def to_dates(cells: pd.Series, given: str | None) -> pd.Series:
    """Time stamps, in the `given` format or in the only one that suits every cell."""
    first = cells.iloc[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        orders = (False,) if first[:4].isdigit() else (False, True)
        guessed = [
            pd.tseries.api.guess_datetime_format(cell, dayfirst=order)
            for cell in (first, cells.iloc[-1], cells.iloc[len(cells) // 2])
            for order in orders
        ]
    clocks = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    short = [day + clock for day in _SHORT_YEARS for clock in clocks]
    formats = [given] if given else ["ISO8601", *filter(None, guessed), *short]

    def read(cells: pd.Series, form: str) -> pd.Series:
        return pd.to_datetime(cells, format=form, errors="coerce", utc=True)

    # Most formats fail on any cell, so a few cells spare reading the whole column in each.
    likely = [form for form in dict.fromkeys(formats) if read(cells.iloc[:5], form).notna().any()]
    readings = {form: read(cells, form) for form in likely or formats[:1]}
    form = max(readings, key=lambda form: readings[form].count())
    best = readings[form]
    if best.isna().any():
        why = "which is not a date like the others. Mend it, or pass --date-format, as in %d/%m/%Y"
        raise CellError(best.isna().idxmax(), why)
    for rival, other in readings.items():
        if other.notna().all() and (other != best).any():
            raise CellError(
                (other != best).idxmax(),
                f"whose day may be its month. Pass --date-format '{form}' or '{rival}'",
            )
    if not given and (match := re.match(r"\d\d([-/.])\d\d\1\d\d(?!\d)", first)):
        rival = f"%y{match[1]}%m{match[1]}%d"
        other = read(cells.str[:8], rival)
        # Days that are taken for years lie far apart.
        if other.notna().all() and other.max() - other.min() < best.max() - best.min():
            why = f"whose day may be its year. Pass --date-format '{form}' or '{rival}{form[8:]}'"
            raise CellError(cells.index[0], why)
    return best.dt.tz_localize(None)
