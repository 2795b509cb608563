"""Examines the columns that no field has matched, which may hold the answers under another name."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tea_qa.corpus.fields import Schema, normalize_name
from tea_qa.corpus.layouts import Row

# An annotation tool lets its user name the column, but its values have keys of the tool's own.
ANNOTATION_KEY = re.compile(r"""\s*[\[{].*?["'](result|user_id|labels)["']\s*:""", re.DOTALL)
SPAN_VALUE = re.compile(r"""\s*\[(.*?["']start(_offset)?["']\s*:|\s*\[\s*\d+,\s*\d+)""", re.DOTALL)
# A Label Studio annotation, or a span that is tagged as an answer.
ANSWER_ANNOTATION = re.compile(r"""["']from_name["']|["']labels?["']:\W*(\w+\W?)?ans""", re.IGNORECASE)
ANNOTATION_NAME = re.compile(r"labels?|spans|entities|annotations|completions|.*responses")
PREDICTION_NAME = re.compile(r"predict|suggest|draft")
ANSWER_NAME = re.compile(
    r"answer(?!able)|^(ans|a|gold|reply|response|solution|targets?|output)$|span(?!ish)|groundtruth"
)
# These often occur in the passage too.
METADATA_NAME = re.compile(r"id$|title|topic|subject|category|name|source|version")
VALUE_SAMPLE_SIZE = 200

# A nested value can be as long as the passage, and be inherited by each of its questions.
_ABBREVIATOR = reprlib.Repr()
_ABBREVIATOR.maxlevel, _ABBREVIATOR.maxdict, _ABBREVIATOR.maxstring = 8, 40, 100

# A row's passage and its unread columns.
UnreadRow = tuple[str, dict[str, str]]


def get_unread_columns(row: Row) -> dict[str, str]:
    """They include a status, which is of interest whatever it means for the label."""
    read_names = [name for field, name in row.names.items() if field != "status"]
    return {str(name): format_value(value) for name, value in row.columns.items() if name not in read_names}


def format_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return _ABBREVIATOR.repr(value)
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _sample_values(rows: Sequence[UnreadRow]) -> dict[str, list[tuple[str, str]]]:
    """For each column, its first values that are not empty, with their passages."""
    samples: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for context, columns in rows:
        for name, value in columns.items():
            if len(samples[name]) < VALUE_SAMPLE_SIZE and value.strip("[] "):
                samples[name].append((value, context))
    return samples


def find_annotation_column(rows: Sequence[UnreadRow], has_answers: bool) -> str | None:
    """The column of an annotation tool's labels, if exactly one is the most likely.

    Where the rows have answers, they were imported into the tool. Only spans that it recorded as answers
    replace them: other spans may be entities or evidence.
    """
    ranks = {}
    for column, sample in _sample_values(rows).items():
        name = normalize_name(column)
        has_spans = any(SPAN_VALUE.match(value) for value, _ in sample)
        is_annotation = (
            any(ANNOTATION_KEY.match(value) for value, _ in sample)
            or column.strip().lower().endswith(".responses")
            or (name == "annotations" and not sample)
        )
        if has_answers:
            is_answer = "answer" in name or any(ANSWER_ANNOTATION.search(value) for value, _ in sample)
            is_candidate = is_annotation and has_spans and is_answer
        else:
            is_candidate = is_annotation or (has_spans and name in ("label", "labels", "spans"))
        if is_candidate and not PREDICTION_NAME.search(name):
            stem = name.replace("responses", "")
            ranks[column] = (stem in ("answer", "answers"), has_spans, bool(ANSWER_NAME.search(stem)))
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    return best[0] if len(best) == 1 else None


def is_annotation_export(schema: Schema) -> bool:
    """Whether the columns' names show an annotation tool, in which an empty list is the initial label."""
    return any(
        (field == "id" and normalize_name(column) == "externalid")
        or (field == "answers" and ANNOTATION_NAME.fullmatch(normalize_name(column)))
        for column, field in schema.columns.items()
    )


def find_answer_like_columns(rows: Sequence[UnreadRow], schema: Schema) -> list[str]:
    """The columns whose name suggests answers, or whose values are mostly spans or part of the passage."""
    columns = []
    if {"answers", "answer_end"}.isdisjoint(schema.columns.values()):  # A start alone is no answer.
        columns += [str(column) for column, field in schema.columns.items() if field == "answer_start"]
    for column, sample in _sample_values(rows).items():
        name = normalize_name(column)
        match_count = sum(
            bool(SPAN_VALUE.match(value) or ANNOTATION_KEY.match(value) or _is_excerpt(value, context))
            for value, context in sample
        )
        has_answer_values = 2 * match_count > len(sample) and not METADATA_NAME.search(name)
        has_answer_name = ANSWER_NAME.search(name) or ANNOTATION_NAME.fullmatch(name)
        if sample and not schema.columns.get(column) and (has_answer_name or has_answer_values):
            columns.append(column)
    return columns


def _is_excerpt(value: str, context: str) -> bool:
    """A row number or a code of one or two characters is in most passages by chance."""
    text = value.strip("[]'\" ")
    return (len(text) > 2 or not text.isascii()) and text in context
