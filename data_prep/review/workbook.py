"""Writes the review workbook."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import xlsxwriter

from data_prep.projection import Pair
from data_prep.review.rows import DROP, EDITABLE_COLUMNS, KEEP, Row, build_row, format_cell
from data_prep.tables import normalize_column_name
from data_prep.translation.glossary import Glossary
from tea_qa.corpus.reading import Corpus
from tea_qa.storage import write_atomically

# Excel's limit, less the header.
MAX_ROW_COUNT = 2**20 - 1
# In characters. The user's own columns follow these, and a width of 0 hides a column.
COLUMN_WIDTHS = {
    "id": 12,
    "action": 9,
    "confidence": 13,
    "drop_reason": 18,
    "source_question": 28,
    "translated_question": 28,
    "source_answer": 20,
    "translated_answer": 20,
    "source_passage": 70,
    "translated_passage": 70,
    "answer_start": 15,
    "missing_terms": 18,
    "language": 11,
    "checksum": 0,
}
EXTRA_COLUMN_WIDTH = 18
LINE_HEIGHT, MAX_ROW_HEIGHT = 15, 409
# For each passage column, the columns of the answer that is highlighted in it.
ANSWER_COLUMNS = {
    "source_passage": ("source_answer", "source_answer_start"),
    "translated_passage": ("translated_answer", "answer_start"),
}
ACTION_HELP = (
    f"Edit the yellow cells to correct or rescue a row. {KEEP}: accept it as it is. {DROP}: exclude it."
)


def build_rows(
    pairs: Sequence[Pair], actions: Mapping[str, str], corpus: Corpus, glossaries: Mapping[str, Glossary]
) -> list[Row]:
    """Dropped rows, then the others by rising confidence, then those whose id has an action.

    `corpus` supplies the user's own columns, and `glossaries` is keyed by source language.
    """

    def get_sort_key(pair: Pair) -> tuple[bool, bool, float]:
        confidence = pair.confidence if pair.confidence is not None else float(not pair.drop_reason)
        return pair.source.id in actions, not pair.drop_reason, confidence

    rows = []
    for pair in sorted(pairs, key=get_sort_key):
        row, glossary = build_row(pair), glossaries[pair.source.language]
        missing_terms = glossary.find_missing(row["source_question"], row["translated_question"])
        missing_terms += glossary.find_missing(row["source_passage"], row["translated_passage"])
        row |= {
            "action": actions.get(pair.source.id, ""),
            "confidence": "" if pair.confidence is None else f"{pair.confidence:.3f}",
            "missing_terms": "; ".join(dict.fromkeys(missing_terms)),
        }
        for name, text in corpus.extra_fields.get((pair.source.language, pair.source.id), {}).items():
            row[f"{name} (yours)" if normalize_column_name(name) in row else name] = format_cell(text)
        rows.append(row)
    return rows


def write_workbook(path: Path, rows: Sequence[Row]) -> None:
    if (excess := len(rows) - MAX_ROW_COUNT) > 0:
        print(f"The workbook omits the {excess:,} most confident rows: a sheet holds {MAX_ROW_COUNT:,}")
        reviewed = [row for row in rows if row["action"]]
        rows = [row for row in rows if not row["action"]][:-excess] + reviewed
    names = dict.fromkeys(name for row in rows for name in row if name != "source_answer_start")
    widths = COLUMN_WIDTHS | {name: EXTRA_COLUMN_WIDTH for name in names if name not in COLUMN_WIDTHS}
    with (
        write_atomically(path) as temporary_path,
        xlsxwriter.Workbook(temporary_path, {"constant_memory": True}) as workbook,
    ):
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # The same rows give the same bytes.
        sheet = workbook.add_worksheet("review")
        # The text format keeps what is typed from becoming a number, a date or a formula.
        text_style = {"num_format": "@", "text_wrap": True, "valign": "top"}
        formats = dict.fromkeys(widths, workbook.add_format(text_style))
        formats |= dict.fromkeys(
            ("action", *EDITABLE_COLUMNS), workbook.add_format(text_style | {"bg_color": "#FFFBE6"})
        )
        formats["confidence"] = workbook.add_format({"num_format": "0.00", "valign": "top", "align": "left"})
        bold, highlight = (
            workbook.add_format({"bold": True}),
            workbook.add_format({"bold": True, "font_color": "#C00000"}),
        )
        for index, (name, width) in enumerate(widths.items()):
            sheet.set_column(index, index, width or None, formats[name], {"hidden": not width})
            sheet.write_string(0, index, name, bold)
        for row_index, row in enumerate(rows, 1):
            sheet.set_row(row_index, _estimate_row_height(row, widths))
            for index, name in enumerate(widths):
                if not (text := row.get(name)):
                    continue
                if name == "confidence":
                    sheet.write_number(row_index, index, float(text), formats[name])
                elif len(fragments := _highlight_answer(row, name, highlight)) > 2:
                    sheet.write_rich_string(row_index, index, *fragments, formats[name])
                else:
                    sheet.write_string(row_index, index, text, formats[name])
        sheet.freeze_panes(1, 2)
        sheet.autofilter(0, 0, len(rows), len(widths) - 1)
        validation = {"validate": "list", "source": [KEEP, DROP], "input_message": ACTION_HELP}
        sheet.data_validation(1, 1, len(rows), 1, validation)


def _estimate_row_height(row: Row, widths: Mapping[str, int]) -> int:
    """In points. LibreOffice does not fit a row to its wrapped text when it opens the file."""
    line_counts = [
        sum(len(line) // width + 1 for line in row.get(name, "").split("\n"))
        for name, width in widths.items()
        if width
    ]
    return min(MAX_ROW_HEIGHT, LINE_HEIGHT * (max(line_counts) + 1))


def _highlight_answer(row: Row, column: str, highlight: Any) -> list[Any]:
    """The cell as the fragments of a rich string, with the format `highlight` before its answer."""
    answer, start = (row.get(name) for name in ANSWER_COLUMNS.get(column, ("", "")))
    # XlsxWriter escapes a literal "_x0041_" twice in a rich string.
    if not (answer and start and row[column].startswith(answer, int(start))) or "_x" in row[column]:
        return []
    before, after = row[column][: int(start)], row[column][int(start) + len(answer) :]
    return [fragment for fragment in (before, highlight, answer, after) if fragment]
