"""From a file's bytes to a table. The format is told by the contents, not by the name."""

import datetime
import decimal
import io
from collections.abc import Collection
from typing import Any

import pandas as pd

from jaxlsq.cli.cells import Exact
from jaxlsq.cli.delimited import find_delimiter, split, without_row_names
from jaxlsq.cli.layout import Row, find_table
from jaxlsq.cli.table import ReadOptions, Table

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""A table has too few words to tell code pages apart: offered more, chardet reads µ as Thai."""
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read(data: bytes, how: ReadOptions, wanted: Collection[str] = ()) -> Table:
    """The table in a text, Excel or Parquet file. `wanted` are names that may be its columns'."""
    if not data.strip():
        raise ValueError("The file is empty.")
    if data.startswith(b"PAR1"):
        return _parquet(data, how)
    if data.startswith(_WORKBOOKS):
        return _workbook(data, how, wanted)
    # DOS ends a file with Ctrl-Z, and loggers fill its last block. In UTF-16 a zero is no padding.
    bare = data.rstrip(b"\0\x1a")
    text, encoding = _decode(data if b"\0" in bare else bare, how.encoding)
    # Not splitlines, which would also break at form feeds and the like inside a cell.
    lines = io.StringIO(text.strip("\ufeff\x1a"), newline=None).readlines()
    lines = lines[: how.last_line]
    delimiter = how.delimiter or find_delimiter(lines, how)
    rows = list(split(without_row_names(lines, delimiter), delimiter))
    table = find_table(rows, how, wanted, delimiter)
    if not (how.last_line or delimiter == " " or lines[-1].endswith("\n")):
        _refuse_cut_row(lines, table.columns[0].index, delimiter)
    if not how.encoding and "1252" in encoding:
        table.note(f"The text is read as {encoding}; if names look wrong, pass --encoding.")
    return table


def _refuse_cut_row(lines: list[str], used: pd.Index, delimiter: str) -> None:
    """A file that breaks off within a row may have lost digits of its last number too."""
    last, count = len(lines), lines[-1].count(delimiter)
    others = (lines[line - 1].count(delimiter) for line in used[:-1])
    if len(used) > 1 and used[-1] == last and all(count < each for each in others):
        raise ValueError(
            f"Line {last} has fewer cells than the others and no end, so the file may be cut off. "
            f"Pass --last-line {last - 1} to leave it out, or --last-line {last} to keep it."
        )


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
        rows = [Row.of(i + 1, map(_text, cells)) for i, cells in grid.items()]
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
