"""From a file's bytes to a table. The format is told by the contents, not by the name."""

import csv
import datetime
import decimal
import io
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pandas as pd

from jaxlsq.cli.cells import Exact, is_value
from jaxlsq.cli.layout import SAMPLE, Row, find_table
from jaxlsq.cli.table import ReadOptions, Table

DELIMITERS = "\t;|, "
"""By how rarely each turns up inside a cell. A space stands for any run of white space."""
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""A table has too few words to tell code pages apart: offered more, chardet reads µ as Thai."""
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

MOST_LINES = 0.6
"""A delimiter must find values in this share of the lines that the best one does."""
CLEARLY_MORE = 0.2
"""Spaces win over commas if they leave this much larger a share of the cells as values."""


def read(data: bytes, how: ReadOptions, wanted: Collection[str] = ()) -> Table:
    """The table in a text, Excel or Parquet file. `wanted` are names that may be its columns'."""
    if not data.strip():
        raise ValueError("The file is empty.")
    if data.startswith(b"PAR1"):
        return _parquet(data, how)
    if data.startswith(_WORKBOOKS):
        return _workbook(data, how, wanted)
    text, encoding = _decode(data, how.encoding)
    # Not splitlines, which would also break at form feeds and the like inside a cell.
    lines = io.StringIO(text.strip("\ufeff\x1a"), newline=None).readlines()
    lines = lines[: how.last_line]
    delimiter = how.delimiter or _delimiter(lines[how.header or 0 :])
    table = find_table(list(_split(lines, delimiter)), how, wanted, delimiter)
    if not how.encoding and "1252" in encoding:
        table.note(f"The text is read as {encoding}; if names look wrong, pass --encoding.")
    return table


def _decode(data: bytes, encoding: str | None) -> tuple[str, str]:
    import chardet

    if encoding is None:
        found = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=len(data) + 1)
        encoding = found["encoding"]
    if encoding is None:
        raise ValueError("The file is not text, Excel or Parquet. If it is compressed, unpack it.")
    try:
        return data.decode(encoding), encoding
    except (LookupError, UnicodeError) as error:
        raise ValueError(
            f"The file cannot be read as {encoding} ({error}). Set --encoding."
        ) from None


def _row(line: int, cells: Iterable[str]) -> Row:
    stripped = [c if isinstance(c, Exact) else c.rstrip("\0").strip() for c in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return Row(line, stripped)


def _split(lines: list[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = [re.sub(r"[ \t]+", " ", line).strip() for line in lines]
    form: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    reader, done = csv.reader(lines, **form), 0
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                # A quote that is never closed would swallow rows without a word.
                list(csv.reader(lines[done : reader.line_num], strict=True, **form))
                _refuse_swallowed(lines[done : reader.line_num], done + 1, len(cells), delimiter)
            yield _row(done + 1, cells)
            done = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {done + 1} cannot be read ({error}). Is a quote not closed?"
        ) from None


def _refuse_swallowed(lines: list[str], first: int, width: int, delimiter: str) -> None:
    """Two ditto marks in a column read as the quotes around one cell."""
    rows = [line.split(delimiter) for line in lines]
    if all(len(cells) >= width > 1 and any(is_value(c.strip()) for c in cells) for cells in rows):
        raise ValueError(
            f"The quote on line {first} runs on to line {first + len(lines) - 1}, and takes in "
            "whole rows. If it is a ditto mark, write the value out."
        )


def _delimiter(lines: list[str]) -> str:
    """The first of `DELIMITERS` that parts values from the rest in about as many lines as any."""
    sample = lines[:: len(lines) // SAMPLE + 1]
    sample = [line for line in sample if not line.startswith("#") and line.strip()] or sample
    shares = {}
    for delimiter in DELIMITERS:
        rows = [row.cells for line in sample for row in _split([line], delimiter)]
        found = (sum(map(is_value, cells)) / len(cells) for cells in rows if len(cells) > 1)
        shares[delimiter] = [share for share in found if share]
    most = max(map(len, shares.values()))
    able = [delimiter for delimiter in DELIMITERS if len(shares[delimiter]) >= MOST_LINES * most]
    # In "1,5 2,5" commas part out values too, but spaces leave nothing else.
    if able[0] == "," and sum(shares[" "]) > sum(shares[","]) + CLEARLY_MORE * most:
        return " "
    return able[0]


def _text(cell: Any) -> str:
    if isinstance(cell, float | decimal.Decimal):
        return Exact(str(cell).removesuffix(".0"))
    if isinstance(cell, datetime.timedelta):
        return Exact(cell.total_seconds())
    return str(cell)


def _workbook(data: bytes, how: ReadOptions, wanted: Collection[str]) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    except CalamineError as error:
        raise ValueError(f"The file is no workbook, or is damaged or locked ({error}).") from None
    sheets = ", ".join(map(repr, book.sheet_names))
    if how.sheet is not None and how.sheet not in book.sheet_names:
        raise ValueError(f"There is no sheet {how.sheet!r}; the sheets are {sheets}.")
    tables, errors = {}, []
    for name in book.sheet_names if how.sheet is None else [how.sheet]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=b"opendocument" not in data[:100])
        # Only the rows that hold something are kept, since one stray cell makes a sheet vast.
        indent = [""] * (sheet.start or (0, 0))[1]
        found = enumerate(sheet.iter_rows() if sheet.start else ())
        grid = {i: indent + cells for i, cells in found if cells.count("") < len(cells)}
        # A label in cells that are merged down a column belongs to each of their rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for i in (
                grid.keys() & range(top + 1, min(bottom, top + len(grid)) + 1)
                if top in grid
                else ()
            ):
                grid[i][left : left + 1] = grid[top][left : left + 1]
        rows = [_row(i + 1, map(_text, cells)) for i, cells in grid.items()]
        try:
            tables[name] = find_table(rows, how, wanted, None)
        except ValueError as error:
            errors.append((len(rows), f"Sheet {name!r}: {error}"))
    if not tables:
        raise ValueError(max(errors)[1])
    best = max(tables, key=lambda name: len(set(wanted) & set(tables[name].names)))
    if how.sheet is None and len(book.sheet_names) > 1:
        tables[best].note(f"This is sheet {best!r} of {sheets}; --sheet chooses another.")
    return tables[best]


def _parquet(data: bytes, how: ReadOptions) -> Table:
    from pyarrow.parquet import read_schema

    frame = pd.read_parquet(io.BytesIO(data), dtype_backend="numpy_nullable")
    # Only categories that are text come back as such by themselves.
    columns = (read_schema(io.BytesIO(data)).pandas_metadata or {}).get("columns", ())
    coded = {column["name"] for column in columns if column["pandas_type"] == "categorical"}
    frame = frame.astype({name: "category" for name in frame if name in coded})
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="line")

    def plain(column: pd.Series) -> pd.Series:
        if column.dtype.kind == "m":
            return column.dt.total_seconds()
        is_coded = column.dtype == "category" and column.cat.categories.dtype.kind in "iuf"
        if column.dtype.kind in "iuf" or is_coded:
            return column
        return pd.Series(list(map(_text, column)), column.index, object).where(column.notna(), "")

    return Table(list(map(str, frame.columns)), [plain(column) for _, column in frame.items()], how)
