"""Finds a file or a Hub data set, and reads its records in any format, compression and encoding."""

import csv
import gzip
import io
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from tea_qa.corpus.fields import Schema, normalize_name
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.errors import UserError, escape_control_characters

# The prefix is required, so that a mistyped path never turns into a request to the Hub.
HUB_PREFIX = "hf:"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
LANGUAGE_PREFIX = re.compile(r"([\w-]+)\s*=\s*(.*)", re.DOTALL)

MAX_FILE_BYTES = 2 * 2**30
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What editors and spreadsheets save.
ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
]
ENCODING_SAMPLE_BYTES = 2**20
# Below this, the bytes resemble no language in any encoding.
MIN_ENCODING_CONFIDENCE = 0.02
# Decimals stay as they were typed, so that an answer of 1.50 is not read as 1.5.
JSON_DECODER = json.JSONDecoder(parse_float=str, strict=False)
NON_SPACE = re.compile(r"[^\s\ufeff]")
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t|"
# How pandas saves every cell of an integer column once one value is missing.
PANDAS_FLOAT_ID = re.compile(r"\s*(\d+\.0)?")

# Each row of a table or top-level JSON value, with its location in the file, such as "line 7".
Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Source:
    """`path` is None for a Hub data set, and `language` where the user gave none."""

    name: str
    path: Path | None
    language: str | None


def resolve_source(spec: str, data_dir: Path | None = None) -> Source:
    # A file's own name may hold an equals sign, as in split=train/part-0.parquet.
    if path := _find_path(spec, data_dir):
        return Source(spec, path, None)
    prefixed = LANGUAGE_PREFIX.fullmatch(spec)
    name, language = (prefixed[2], normalize_language_code(prefixed[1])) if prefixed else (spec, None)
    if name.startswith(HUB_PREFIX):
        return Source(name, None, language)
    if path := _find_path(name, data_dir):
        return Source(name, path, language)
    searched = "" if Path(name).is_absolute() else " in the working directory"
    if searched and data_dir:
        searched += f" or in {data_dir}"
    hint = "" if Path(name).suffix else f" A Hub data set is named as {HUB_PREFIX}OWNER/NAME[:CONFIG]:SPLIT."
    raise UserError(f"there is no file {name!r}{searched}.{hint}")


def _find_path(name: str, data_dir: Path | None) -> Path | None:
    # The shell leaves the tilde of `de=~/file` alone.
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    candidates = [path, data_dir / path] if data_dir else [path]
    return next((candidate for candidate in candidates if name and candidate.exists()), None)


def read_rows(source: Source, schema: Schema) -> Rows:
    if source.path is None:
        yield from _number_rows(_read_hub_dataset(source.name))
        return
    with open_binary(source.path, source.name) as stream:
        magic = _peek(stream, 4)
        if magic == PARQUET_MAGIC:
            yield from _number_rows(_read_parquet(stream, source.name))
        elif magic in WORKBOOK_MAGICS:
            yield from _read_workbook(stream, source.name, schema)
        else:
            with decode_stream(stream, source.name) as text:
                suffix = get_format_suffix(source.path)
                starts_as_json = suffix not in (".csv", ".tsv") and re.match(r"\s*[{\[]", _peek(text, 4096))
                if suffix in (".json", ".jsonl") or starts_as_json:
                    for line_number, value in read_json_values(text, source.name):
                        yield f"line {line_number}", value
                else:
                    yield from _read_delimited(text, source.name, schema)


def get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_binary(path: Path, name: str) -> Iterator[Any]:
    """The decompressed bytes. A gzip or decoding error anywhere in the block is reported with `name`."""
    if not path.is_file():
        raise UserError(f"{name} is {'a directory' if path.is_dir() else 'a pipe or a device'}. Name a file.")
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if _peek(file, 2) == GZIP_MAGIC else file
            # Seeking in gzip data keeps nothing in memory, and stops at its end.
            _validate_size(path.stat().st_size if stream is file else stream.seek(MAX_FILE_BYTES + 1), name)
            stream.seek(0)
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{name}: the gzip data is damaged or truncated ({error}).") from error
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 30, 0) : error.end + 30].decode(error.encoding, "replace")
        raise UserError(
            f"{name} is not valid {error.encoding.upper()}: byte {error.object[error.start]:#x} in "
            f"{nearby!r} is damaged or in another encoding. Save it as UTF-8, with that character corrected."
        ) from error


def decode_stream(stream: BinaryIO, name: str) -> TextIO:
    """Line endings are not translated, because offsets count them."""
    sample = _peek(stream, ENCODING_SAMPLE_BYTES + 1)
    if sample.isascii() and b"\0" not in sample:
        # chardet rejects ASCII that has a control character, such as Word's line break. NUL may be UTF-16.
        return io.TextIOWrapper(stream, "utf-8", newline="")
    detected = chardet.detect(sample, max_bytes=ENCODING_SAMPLE_BYTES, include_encodings=ENCODINGS)
    encoding = detected["encoding"]
    if encoding is None:
        raise UserError(f"{name} is not JSON, JSON Lines, CSV, TSV, Parquet or a workbook, plain or in gzip.")
    is_code_page = not encoding.lower().startswith(("ascii", "utf"))
    if is_code_page and _is_mostly_utf8(sample):
        sample.decode("utf-8")  # Raises at the damaged byte, for which chardet ruled out UTF-8.
    if detected["confidence"] < MIN_ENCODING_CONFIDENCE:
        raise UserError(f"{name} is not valid UTF-8, and its encoding cannot be detected. Save it as UTF-8.")
    if is_code_page:
        warning = f"{name} is not UTF-8 and is read as {encoding}. If that guess is wrong, save it as UTF-8."
        logging.getLogger(__name__).warning(escape_control_characters(warning))
    # Only the start was sampled, and UTF-8 can start with any amount of ASCII.
    return io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding, newline="")


def _is_mostly_utf8(sample: bytes) -> bool:
    """Text in a code page forms valid UTF-8 sequences only by chance, and far more invalid ones."""
    non_ascii = re.sub(r"[\x00-\x7f]+", "", sample.decode("utf-8", "replace"))
    return 2 * non_ascii.count("\N{REPLACEMENT CHARACTER}") <= len(non_ascii)


def _peek(stream: BinaryIO | TextIO, size: int) -> Any:
    start = stream.read(size)
    stream.seek(0)
    return start


def _validate_size(byte_count: int, name: str) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise UserError(f"{name} exceeds the limit of {MAX_FILE_BYTES:,} decompressed bytes. Split it.")


def _number_rows(rows: Iterable[dict[str, Any]]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _read_hub_dataset(name: str) -> Iterator[dict[str, Any]]:
    repository, *parts = name.removeprefix(HUB_PREFIX).split(":")
    if not repository or len(parts) not in (1, 2):
        raise UserError(f"{name}: name the split too, as in {HUB_PREFIX}OWNER/NAME[:CONFIG]:SPLIT.")
    import datasets  # Deferred, as it may import torch.

    try:
        dataset = datasets.load_dataset(repository, *parts[:-1], split=parts[-1])
    except Exception as error:  # The library has no common class for a wrong name and a failed download.
        raise UserError(f"{name} could not be loaded from the Hub: {error}") from error
    _validate_size(dataset.data.nbytes, name)
    yield from dataset


def _read_parquet(stream: BinaryIO, name: str) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet  # Deferred, as it takes longer than reading most files.

    try:
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        _validate_size(sum(group.total_byte_size for group in groups), name)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise UserError(f"{name}: the Parquet data is damaged or truncated ({error}).") from None


def read_json_values(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line number. JSON Lines is streamed, whatever the file's suffix."""
    for line_number, buffer in enumerate(text, 1):
        start = end = 0
        while match := NON_SPACE.search(buffer, end):
            line_number += buffer.count("\n", start, match.start())
            start = match.start()
            try:
                value, end = JSON_DECODER.raw_decode(buffer, start)
            except json.JSONDecodeError as error:
                if next_line := text.readline():  # The value may span lines: retry on the rest of the file.
                    buffer += next_line + text.read()
                    continue
                line_number += buffer.count("\n", start, error.pos)
                raise UserError(
                    f"{name}, line {line_number}, column {error.colno}: this is not valid JSON "
                    f"({error.msg}). Is the file truncated, or edited by hand?"
                ) from None
            except (RecursionError, ValueError) as error:
                cause = "a number is too long" if isinstance(error, ValueError) else "it is nested too deeply"
                raise UserError(f"{name}, line {line_number}: the JSON cannot be parsed: {cause}.") from None
            yield line_number, value


def _read_delimited(text: TextIO, name: str, schema: Schema) -> Rows:
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    header_index, header, delimiter = _find_header(text, name, schema)
    # Spreadsheets quote the cells of a TSV file, while scripts just join them with tabs.
    is_unquoted = delimiter == "\t" and _is_unquoted_tsv(text, header_index)
    # A leading space belongs to the passage, unless the header shows that one follows every delimiter.
    is_padded = 0 < header.count(delimiter) == header.count(delimiter + " ")
    dialect = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        "skipinitialspace": is_padded,
    }
    # In any other column, 3 and 3.0 are different ids. This pass ends at the first id of another form.
    rows = _read_table(_split_lines(text, name, header_index, dialect), name, schema)
    has_float_ids = all(PANDAS_FLOAT_ID.fullmatch(schema.get_fields(row).get("id", "-")) for _, row in rows)
    for location, row in _read_table(_split_lines(text, name, header_index, dialect), name, schema):
        if has_float_ids:
            id_name = schema.match_names(tuple(row))["id"]
            row[id_name] = row[id_name].removesuffix(".0")
        yield location, row


def _find_header(text: TextIO, name: str, schema: Schema) -> tuple[int, str, str]:
    """The delimiter is the one that gives a header: passages have too many commas to guess by counting."""
    candidates = []
    for index, line in enumerate(islice(text, HEADER_SEARCH_ROWS)):
        for delimiter in DELIMITERS:
            cells = line.split(delimiter)
            if schema.is_header(cells):
                return index, line, delimiter
            candidates.append([cell.strip().strip('"') for cell in cells])
    raise _create_header_error(candidates, name, schema)


def _create_header_error(rows: Iterable[Sequence[Any]], name: str, schema: Schema) -> UserError:
    """It lists the likeliest header: the first row with the most known names, else with several cells."""
    aliases = {alias for names in schema.aliases.values() for alias in names}
    candidates = ([cell for cell in cells if str(cell).strip()] for cells in rows)
    header = max(
        candidates,
        key=lambda cells: (len(aliases.intersection(map(normalize_name, cells))), min(len(cells), 2)),
        default=[],
    )
    cause = schema.create_header_error(header)
    if aliases.isdisjoint(map(normalize_name, header)):
        return UserError(f"{name} has no header in its first {HEADER_SEARCH_ROWS} rows: {cause}")
    return UserError(f"{name}: {cause}")


def _read_lines(text: TextIO, first_index: int) -> Iterator[str]:
    text.seek(0)
    return islice(text, first_index, None)


def _is_unquoted_tsv(text: TextIO, header_index: int) -> bool:
    """Whether the rows differ in width when quotation marks are interpreted, and only then."""
    try:
        widths = {len(row) for row in csv.reader(_read_lines(text, header_index), "excel-tab", strict=True)}
    except csv.Error:
        widths = set()
    tab_counts = (line.count("\t") for line in _read_lines(text, header_index) if line.strip())
    return len(widths - {0}) != 1 and len(set(tab_counts)) == 1


def _split_lines(text: TextIO, name: str, header_index: int, dialect: Any) -> Iterator[tuple[int, list[str]]]:
    number = header_index
    try:
        reader = csv.reader(_read_lines(text, header_index), strict=True, **dialect)
        for number, cells in enumerate(reader, header_index + 1):
            yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{name}, row {number + 1}: a quotation mark is misplaced ({error}). "
            'Put the whole cell in quotation marks, and double those inside it ("").'
        ) from None


def read_sheets(stream: BinaryIO, name: str) -> dict[str, list[list[Any]]]:
    """The rows of each sheet of a workbook, by title."""
    try:
        parts = zipfile.ZipFile(stream).infolist() if zipfile.is_zipfile(stream) else []
        _validate_size(sum(part.file_size for part in parts), name)
        # Calamine cannot read the merged cells of an ods file.
        is_ods = any(part.filename == "content.xml" for part in parts)
        stream.seek(0)
        workbook = CalamineWorkbook.from_filelike(stream)
        sheets = (workbook.get_sheet_by_name(t, load_merged_cells=not is_ods) for t in workbook.sheet_names)
        return {sheet.name: _read_cells(sheet, fills_merged_cells=not is_ods) for sheet in sheets}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} cannot be read as a workbook ({error}). Extract any archive.") from None


def _read_workbook(stream: BinaryIO, name: str, schema: Schema) -> Rows:
    sheets = read_sheets(stream, name)
    titles = [
        title for title, rows in sheets.items() if any(map(schema.is_header, rows[:HEADER_SEARCH_ROWS]))
    ]
    if not titles:
        first_rows = (cells for rows in sheets.values() for cells in rows[:HEADER_SEARCH_ROWS])
        raise _create_header_error(first_rows, name, schema)
    if len(titles) > 1:
        raise UserError(f"{name}: the sheets {titles} all contain questions. Save each as a separate file.")
    return _read_table(enumerate(sheets[titles[0]], 1), name, schema)


def _read_cells(sheet: CalamineSheet, fills_merged_cells: bool) -> list[list[Any]]:
    """A passage merged down beside its questions belongs to each of them, but is stored in the first row."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if fills_merged_cells else ():
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row):
                row[column] = rows[top][column]
    return rows


def _read_table(rows: Iterator[tuple[int, Sequence[Any]]], name: str, schema: Schema) -> Rows:
    number, header = next(((number, cells) for number, cells in rows if schema.is_header(cells)), (1, ()))
    try:
        columns = {field: header.index(title) for field, title in schema.match_names(tuple(header)).items()}
    except UserError as error:
        raise UserError(f"{name}, row {number}: {error}") from None
    if not schema.is_header(header):
        raise _create_header_error([header], name, schema)
    # The last cells of a row may be omitted, but not the question or the passage.
    min_cell_count = max(columns[field] for field in schema.required) + 1
    for number, cells in rows:
        if cells == header or _is_blank(cells):  # Concatenated files repeat the header.
            continue
        if len(cells) < min_cell_count or not _is_blank(cells[len(header) :]):
            raise UserError(
                f"{name}, row {number}: has {len(cells)} cells, but the header has {len(header)}. "
                "A cell that contains the delimiter or a line break needs quotation marks around it."
            )
        cells = [*cells, *[""] * (len(header) - len(cells))]
        # A row of totals, or one with only an id, is no question.
        if not _is_blank(
            cells[columns[field]] for field in (*schema.required, "answers") if field in columns
        ):
            yield (
                f"row {number}",
                {title: cell for title, cell in zip(header, cells, strict=False) if title != ""},
            )


def _is_blank(cells: Iterable[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)
