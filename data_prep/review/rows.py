"""A pair as a row of the review workbook."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import regex

from data_prep.projection import Pair
from tea_qa.corpus.example import Example, Span

KEEP, DROP = "keep", "drop"
EDITABLE_COLUMNS = ("translated_question", "translated_answer", "translated_passage", "answer_start")
# A longer passage is shown as the sentences around the answer, in about half this length.
MAX_EXCERPT_LENGTH = 4000
# Excel's limit is 32,767 UTF-16 units, and a character may take two.
MAX_CELL_LENGTH = 16_000
# XML cannot hold these, or spreadsheets change them when they save a file.
_CONTROL_CHARACTER = regex.compile(r"[^\P{Cc}\n]|[\ufffe\uffff]")

# The cells of a row, by column.
Row = dict[str, str]


class Excerpt(NamedTuple):
    """The displayed part of a passage, and its offset in the whole."""

    text: str
    offset: int


def build_row(pair: Pair) -> Row:
    source_excerpt, excerpt = select_excerpts(pair)
    source_answer, answer = (get_first_answer(side.answers) for side in (pair.source, pair.translated))
    row = {
        "id": pair.source.id,
        "drop_reason": pair.drop_reason or "",
        "source_question": pair.source.question,
        "translated_question": pair.translated.question,
        "source_answer": source_answer.text,
        "translated_answer": answer.text,
        "source_passage": source_excerpt.text,
        "translated_passage": excerpt.text,
        "source_answer_start": str((source_answer.start or 0) - source_excerpt.offset),
        "answer_start": str(
            (_estimate_start(pair) if answer.start is None else answer.start) - excerpt.offset
        ),
        "language": pair.translated.language,
    }
    row = {column: format_cell(text) for column, text in row.items()}
    return row | {"checksum": f"{digest_source(pair.source)}:{digest_translation(row)}"}


def get_first_answer(answers: Iterable[Span] | None) -> Span:
    return next(iter(answers or ()), Span("", None))


def digest_source(source: Example) -> str:
    """Tells whether an id still names what was reviewed. A file may ask one question of many passages."""
    return _digest_texts([source.question, get_first_answer(source.answers).text, source.context])


def digest_translation(row: Mapping[str, str]) -> str:
    """Tells an edited row from one that an earlier translation left as it was."""
    return _digest_texts(row.get(column, "") for column in EDITABLE_COLUMNS)


def _digest_texts(texts: Iterable[str]) -> str:
    return hashlib.blake2b("\n".join(map(normalize_cell, texts)).encode(), digest_size=6).hexdigest()


def normalize_cell(text: str) -> str:
    """Equal before and after a spreadsheet saves the cell."""
    return " ".join(format_cell(text).split())


def format_cell(text: str) -> str:
    """Offsets stay valid, as each character is replaced by one."""
    return _CONTROL_CHARACTER.sub(" ", text[:MAX_CELL_LENGTH])


def select_excerpts(pair: Pair) -> tuple[Excerpt, Excerpt]:
    """Both passages, or their sentences around the answer: a document in every row would be quadratic."""
    source, translation, ranges = pair.source.context, pair.translated.context, pair.sentence_ranges
    if len(source) <= MAX_EXCERPT_LENGTH:
        return Excerpt(source, 0), Excerpt(translation, 0)
    answer = get_first_answer(pair.source.answers)
    start = max(0, (answer.start or 0) - MAX_EXCERPT_LENGTH // 4)
    end = (answer.start or 0) + len(answer.text) + MAX_EXCERPT_LENGTH // 4
    first = bisect_right(ranges, start, key=lambda sentence: sentence[0][1])
    sentences = ranges[first : bisect_left(ranges, end, key=lambda sentence: sentence[0][0])]
    if not sentences:
        return Excerpt(source[start:end], start), Excerpt("" if ranges else translation, 0)
    (source_start, _), (target_start, _) = sentences[0]
    (_, source_end), (_, target_end) = sentences[-1]
    start, end = min(start, source_start), max(end, source_end)
    return Excerpt(source[start:end], start), Excerpt(translation[target_start:target_end], target_start)


def _estimate_start(pair: Pair) -> int:
    """Where an answer that was not projected should be, from the position of the source's."""
    start, ranges = get_first_answer(pair.source.answers).start or 0, pair.sentence_ranges
    if not (index := bisect_right(ranges, start, key=lambda sentence: sentence[0][0])):
        return 0
    (source_start, _), (target_start, target_end) = ranges[index - 1]
    return min(target_start + start - source_start, target_end)
