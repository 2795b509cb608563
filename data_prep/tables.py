"""Reads the small tables that people edit, glossaries and corrections, as rows of text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tea_qa.corpus.columns import format_value
from tea_qa.corpus.formats import HEADER_SEARCH_ROWS, WORKBOOK_MAGICS, decode_stream, open_binary, read_sheets
from tea_qa.errors import UserError

HeaderTest = Callable[[Sequence[str]], bool]


class Table(NamedTuple):
    """Each non-blank row has its number in the file and one cell per column. A text file has no `sheet`."""

    header: Sequence[str]
    rows: list[tuple[int, list[str]]]
    sheet: str | None


def normalize_column_name(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def read_table(path: Path, is_header: HeaderTest, default_header: Sequence[str] = ()) -> Table:
    """The rows below the header. Without one, all rows under `default_header`, or none if that is empty."""
    sheets = _read_cells(path, is_header)
    header_indices = {
        sheet: indices[0]
        for sheet, rows in sheets.items()
        if (indices := [index for index, cells in enumerate(rows[:HEADER_SEARCH_ROWS]) if is_header(cells)])
    }
    if not header_indices and not (default_header and sheets):
        return Table((), [], None)
    sheet, *others = header_indices or sheets
    if others:
        raise UserError(f"{path}: any of the sheets {[sheet, *others]} could be the table. Keep only one.")
    header_index = header_indices.get(sheet, -1)
    header = sheets[sheet][header_index] if header_indices else default_header
    rows = []
    for number, cells in enumerate(sheets[sheet][header_index + 1 :], header_index + 2):
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{path}, row {number}: has more cells than the {len(header)} columns {list(header)}. "
                "Name each column in a header, and quote any cell that contains the delimiter."
            )
        if any(map(str.strip, cells)) and cells != header:  # Concatenated files repeat the header.
            rows.append((number, [*cells, *[""] * len(header)][: len(header)]))
    return Table(header, rows, sheet)


def _read_cells(path: Path, is_header: HeaderTest) -> dict[str | None, list[list[str]]]:
    with open_binary(path, str(path)) as stream:
        is_workbook = stream.read(4) in WORKBOOK_MAGICS
        stream.seek(0)
        if not is_workbook:
            return {None: _split_text(decode_stream(stream, str(path)).read(), path, is_header)}
        sheets = read_sheets(stream, str(path))
    return {title: [list(map(format_value, row)) for row in rows] for title, rows in sheets.items() if rows}


def _split_text(text: str, path: Path, is_header: HeaderTest) -> list[list[str]]:
    lines = text.splitlines()[:HEADER_SEARCH_ROWS]

    def rank_delimiter(delimiter: str) -> tuple[bool, int]:
        rows = [line.split(delimiter) for line in lines if delimiter in line]
        return any(map(is_header, rows)), len(rows)

    delimiter = max("\t;,|", key=rank_delimiter)
    # In a plain list of terms, a comma is part of its term.
    if path.suffix.lower() in (".txt", ".tsv") and not rank_delimiter(delimiter)[0]:
        delimiter = "\t"
    rows: list[list[str]] = []
    try:
        rows.extend(
            csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=True)
        )
    except csv.Error as error:
        raise UserError(f"{path}, row {len(rows) + 1}: a quotation mark is misplaced ({error}).") from None
    return rows
