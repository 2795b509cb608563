"""Reads an edited review workbook, or any table with some of its columns, and applies it to pairs."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import regex

from data_prep.projection import Pair
from data_prep.review.rows import (
    DROP,
    EDITABLE_COLUMNS,
    KEEP,
    Row,
    build_row,
    digest_source,
    digest_translation,
    normalize_cell,
    select_excerpts,
)
from data_prep.review.workbook import COLUMN_WIDTHS
from data_prep.tables import normalize_column_name, read_table
from tea_qa.corpus.cells import parse_offset
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.spans import locate_answer
from tea_qa.errors import UserError, escape_control_characters

DROP_REASON = "struck out in review"
MAX_LISTED_ERRORS = 20
_WORD_CHARACTERS = regex.compile(r"[\p{LC}\p{N}]{2}")


@dataclass(frozen=True)
class Correction:
    """`cells` has `id`, `action`, and any other columns of the workbook. `location` is its file and row."""

    location: str
    cells: Row

    @property
    def id(self) -> str:
        return self.cells["id"]


def read_corrections(path: Path) -> list[Correction]:
    """The rows that have an action, or that differ from their checksum or have none."""
    table = read_table(path, _is_header)
    if not table.header:
        raise UserError(f"{path} has no header with `id` and any of action, {', '.join(EDITABLE_COLUMNS)}.")
    names = list(map(normalize_column_name, table.header))
    if repeated := [name for name in COLUMN_WIDTHS if names.count(name) > 1]:
        raise UserError(f"{path}: the header has more than one column {repeated[0]!r}. Keep one.")
    struck_rows = _find_struck_rows(path, table.sheet)
    corrections = []
    for number, texts in table.rows:
        location = f"{path}, row {number}"
        cells = {name: text for name, text in zip(names, texts, strict=True) if name in COLUMN_WIDTHS}
        action = DROP if number in struck_rows else cells.get("action", "").strip().lower()
        if action not in ("", KEEP, DROP):
            raise UserError(f"{location}: action must be {KEEP}, {DROP} or blank, got {action!r}.")
        if not cells.get("checksum"):  # In a row that was typed in, a blank cell changes nothing.
            cells = {name: text for name, text in cells.items() if text.strip()}
        is_edited = digest_translation(cells) not in cells.get("checksum", "")
        if action or (is_edited and not cells.keys().isdisjoint(EDITABLE_COLUMNS)):
            corrections.append(
                Correction(location, cells | {"id": cells.get("id", "").strip(), "action": action})
            )
    return corrections


def _is_header(cells: Sequence[str]) -> bool:
    names = set(map(normalize_column_name, cells))
    return "id" in names and not names.isdisjoint(("action", *EDITABLE_COLUMNS))


def _find_struck_rows(path: Path, sheet: str | None) -> set[int]:
    """The numbers of the rows with a cell in strikethrough. Reading styles is slow, so only if any has it."""
    styles = zipfile.Path(path, "xl/styles.xml") if zipfile.is_zipfile(path) else None
    if not (styles and styles.exists() and b"strike" in styles.read_bytes()):
        return set()
    import openpyxl

    with path.open("rb") as file:
        rows = openpyxl.load_workbook(file, read_only=True)[sheet].iter_rows()
        return {cell.row for row in rows for cell in row if cell.value is not None and cell.font.strike}


def index_corrections(
    corrections: Sequence[Correction], sources: Sequence[Example]
) -> tuple[dict[str, Correction], list[Correction]]:
    """The corrections by id, and the obsolete ones, whose id no longer names the reviewed question."""
    digests = {source.id: digest_source(source) for source in sources} if corrections else {}
    by_id: dict[str, Correction] = {}
    obsolete = []
    for correction in corrections:
        source_digest = correction.cells.get("checksum", "").partition(":")[0].strip()
        if source_digest and correction.id and source_digest != digests.get(correction.id):
            obsolete.append(correction)
        elif correction.id not in digests:
            raise UserError(f"{correction.location}: no question to translate has the id {correction.id!r}.")
        elif (first := by_id.setdefault(correction.id, correction)).cells != correction.cells:
            raise UserError(f"{correction.location} and {first.location} have the same id. Keep one.")
    return by_id, obsolete


def merge_corrections(
    stored: Mapping[str, Correction], given: Mapping[str, Correction]
) -> dict[str, Correction]:
    """Each cell in `given` overrides the one in `stored`."""
    merged = dict(stored)
    for correction in given.values():
        earlier = stored.get(correction.id, correction)
        merged[correction.id] = replace(correction, cells=earlier.cells | correction.cells)
        if _summarize(earlier) != _summarize(merged[correction.id]):
            print(escape_control_characters(f"{correction.location} overrides {earlier.location}"))
    return merged


def _summarize(correction: Correction) -> tuple[str, str]:
    """Equal for a correction and its copy in the next workbook, which has an action and an exact offset."""
    return correction.cells["action"] or KEEP, digest_translation(correction.cells | {"answer_start": ""})


def apply_corrections(
    pairs: Sequence[Pair], corrections: Mapping[str, Correction]
) -> tuple[list[Pair], dict[str, str]]:
    """The pairs after their corrections, and by id the action that each correction amounts to."""
    results, actions, errors = [], {}, []
    for pair in pairs:
        if correction := corrections.get(pair.source.id):
            original = build_row(pair)
            row = original | correction.cells
            if row["action"] or digest_translation(row) != digest_translation(original):
                actions[correction.id] = row["action"] or KEEP
                try:
                    pair = (
                        replace(pair, drop_reason=DROP_REASON)
                        if row["action"] == DROP
                        else _correct_pair(pair, row, original)
                    )
                except UserError as error:
                    errors.append(f"{correction.location}: {error}")
        results.append(pair)
    if errors:
        raise UserError(
            f"cannot apply {len(errors):,} corrections. Fix each, or set its action to {DROP}:\n  "
            + "\n  ".join(errors[:MAX_LISTED_ERRORS])
        )
    return results, actions


def _correct_pair(pair: Pair, row: Row, original: Row) -> Pair:
    """`original` is the row of `pair` as it is."""
    for column in ("translated_question", "translated_passage"):
        if not row[column].strip():
            raise UserError(f"{column} is blank")
    passage, offset = row["translated_passage"], 0
    if normalize_cell(passage) == normalize_cell(original["translated_passage"]):
        # An unchanged excerpt stands for its whole document.
        passage, offset = select_excerpts(pair)[1]
    else:
        pair = replace(pair, translated=replace(pair.translated, context=passage), sentence_ranges=())
    answers: tuple[Span, ...] = ()
    if row["translated_answer"].strip() or pair.source.answers:
        start, text = _locate_nearest(row["translated_answer"].strip(), passage, row["answer_start"])
        answers = (Span(text, offset + start),)
    translated = replace(pair.translated, question=row["translated_question"].strip(), answers=answers)
    return replace(pair, translated=translated, drop_reason=None, confidence=None)


def _locate_nearest(answer: str, passage: str, answer_start: str) -> tuple[int, str]:
    """The start and text of the occurrence at `answer_start`, else of the nearest, whole words first."""
    if not answer:
        raise UserError("translated_answer is blank")
    expected_start = parse_offset(answer_start) or 0

    def rank_match(match: regex.Match[str]) -> tuple[bool, bool, int]:
        splits_word = any(_WORD_CHARACTERS.match(passage, index - 1) for index in match.span() if index)
        return match.start() != expected_start, splits_word, abs(match.start() - expected_start)

    pattern = r"\s+".join(map(regex.escape, answer.split()))
    if match := min(regex.finditer(pattern, passage, overlapped=True), key=rank_match, default=None):
        return match.start(), match[0]
    span, _ = locate_answer(Span(answer, None), passage)  # In another case or typography.
    if span.start is None:
        raise UserError(f"translated_answer {answer!r} is not in translated_passage")
    return span.start, span.text
