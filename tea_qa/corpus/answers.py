"""Parses a row's label as the file states it, in any nesting of texts, spans and annotations."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from tea_qa.corpus.cells import (
    SERIALIZED_VALUE,
    deserialize_cell,
    deserialize_if_list,
    find_number_spellings,
    parse_answer_text,
    parse_offset,
)
from tea_qa.corpus.example import Span
from tea_qa.corpus.fields import FIELD_ALIASES, Schema, convert_to_text, normalize_name
from tea_qa.corpus.spans import locate_answer
from tea_qa.errors import UserError

EXCLUSION_FLAGS = ("is_cancelled", "is_skipped", "is_rejected")
STATUS_FIELDS = ("status", *EXCLUSION_FLAGS)
# The keys of an object inside the answers. `answers` and `annotation` may hold further objects.
ANSWER_SCHEMA = Schema(
    required=(),
    aliases={
        "answers": ("text", "texts", "answertext", "spantext", "answer", "answers", "span", "spans"),
        "annotation": ("value", "values", "result"),
        "answer_start": (
            *("answerstart", "answerstarts", "answersstarts", "start", "starts", "startoffset", "startchar"),
            *("startindex", "startposition", "spanstart", "begin", "offset"),
            *("charspans", "offsets", "span", "spans"),
        ),
        "answer_end": ("answerend", "end", "ends", "endoffset", "endchar", "endindex", "endposition"),
        "tag": ("label", "labels"),
        "control": ("fromname", "fromid"),
        "reviews": ("reviews",),
        **{field: FIELD_ALIASES[field] for field in STATUS_FIELDS},
    },
)
# Beside a list of answers, each of these may be a list with an item for each.
PARALLEL_FIELDS = ("answer_start", "answer_end", "tag", "status")
TRUE_WORDS = {"true", "1", "1.0", "yes", "y", "t"}
FALSE_WORDS = {"false", "0", "0.0", "no", "n", "f"}
NO_ANSWER = re.compile(
    r"\W?(no.?answer|(answer.?)?not.?given|(un|not.?)answerable|cannotanswer|answernotfound)\W?", re.I
)
# QuAC and SubjQA append these to each passage, for annotators to select.
NO_ANSWER_TOKENS = ("CANNOTANSWER", "ANSWERNOTFOUND")
UNSUBMITTED_STATUS = re.compile(
    r"pending|draft|to.?do|unlabell?ed|discard(ed)?|reject(ed)?|skip(ped)?|ignored?|cancell?ed", re.I
)
# Prodigy's `answer` is a decision on the task, and no text.
DECISIONS = ("accept", "reject", "ignore")


class StatedAnswer(NamedTuple):
    """`text` is None where only offsets are given. `tag` is the class that the annotator gave the span."""

    text: str | None
    start: int | None = None
    end: int | None = None
    tag: str = ""


class Marker(Enum):
    """What a label states besides its answers."""

    UNANSWERABLE = auto()
    # Unanswerable in a data set, and not yet labelled in an annotation tool's export.
    EMPTY_LIST = auto()
    BLANK = auto()
    # A record of an annotation tool, with or without a span.
    ANNOTATION = auto()
    UNSUBMITTED = auto()
    CONTRADICTORY = auto()


# Concatenating two labels of a question merges them. It is empty where the row has no field for answers.
Label = list[StatedAnswer | Marker]


def parse_label(columns: dict[Any, Any], fields: dict[str, Any], context: str) -> Label:
    """`fields` are the `columns` that the schema matched. Offsets are not yet verified."""
    if (decision := columns.get("answer")) in DECISIONS and ("spans" in columns or decision not in context):
        spans = columns.get("spans") if fields.get("answers") is decision else fields.get("answers")
        fields = fields | {"answers": None, "annotation": spans, "status": decision}
    if not _is_impossible(fields):
        return _parse_answer_fields(fields, context)
    if _is_unsubmitted(fields):
        return [Marker.UNSUBMITTED]
    # The flag overrides a placeholder such as "n/a". Text that is in the passage may be a label.
    with suppress(UserError):
        for item in _parse_answer_fields(fields, context):
            span = Span(item.text or "", item.start) if isinstance(item, StatedAnswer) else None
            if span and locate_answer(span, context)[0].start is not None:
                return [Marker.UNANSWERABLE, Marker.CONTRADICTORY]
    return [Marker.UNANSWERABLE]


def _parse_flag(value: object) -> bool | None:
    word = "" if value is None else str(value).strip().lower()
    return True if word in TRUE_WORDS else False if word in FALSE_WORDS else None


def _is_impossible(fields: dict[str, Any]) -> bool | None:
    """None where the row does not say."""
    if "is_impossible" in fields and (
        word := convert_to_text(fields["is_impossible"], "is_impossible").strip()
    ):
        flag = True if NO_ANSWER.fullmatch(word) else _parse_flag(word)
        if flag is None:
            raise UserError(f"is_impossible should be true or false, but is {word[:60]!r}.")
        return flag
    if (value := fields.get("is_answerable")) is None:
        return None
    flag = False if NO_ANSWER.fullmatch(str(value)) else _parse_flag(value)
    return None if flag is None else not flag


def _is_unsubmitted(fields: dict[str, Any]) -> bool:
    status, reviews = fields.get("status"), fields.get("reviews")
    last_review = reviews[-1] if isinstance(reviews, list) and reviews else None
    return bool(
        (isinstance(status, str) and UNSUBMITTED_STATUS.fullmatch(status.strip()))
        or any(_parse_flag(fields[flag]) for flag in fields.keys() & EXCLUSION_FLAGS)
        or (isinstance(last_review, dict) and last_review.get("accepted") is False)
    )


def _parse_answer_fields(fields: dict[str, Any], context: str) -> Label:
    if fields.keys().isdisjoint(("answers", "detected_answers", "answer_end", *STATUS_FIELDS)):
        return []
    answers, start = fields.get("answers"), deserialize_if_list(fields.get("answer_start"))
    is_blank = "answers" in fields and (answers is None or (isinstance(answers, str) and not answers.strip()))
    if (
        isinstance(answers, str)
        and SERIALIZED_VALUE.match(answers)
        and not _is_quoted(answers, start, context)
    ):
        answers = deserialize_cell(answers)
    fields = fields | {"answers": answers, "answer_start": start}
    if isinstance(answers, list) or isinstance(start, list):
        for field in fields.keys() & {"answer_end", "status"}:
            fields[field] = deserialize_if_list(fields[field])
    if is_blank:  # Unlike a blank cell alone, -1 shows that the row was labelled.
        fields["answers"] = "" if str(start).startswith("-1") else None
    label = list(_parse_fields(fields, context))
    if "detected_answers" in fields and not _is_unsubmitted(fields):
        # MRQA scores against `answers`, and has their offsets in this field.
        detected = list(_parse_value(deserialize_if_list(fields["detected_answers"]), context))
        texts = {item.text for item in detected if isinstance(item, StatedAnswer)}
        label = detected + [item for item in label if isinstance(item, Marker) or item.text not in texts]
    if label == [Marker.BLANK] and fields.keys().isdisjoint(("answers", "detected_answers")):
        return []
    return label or [Marker.BLANK if _is_impossible(fields) is False else Marker.EMPTY_LIST]


def _is_quoted(cell: str, start: Any, context: str) -> bool:
    """A passage can quote a list. It can also contain `[]` by chance, so only an offset makes that text."""
    if cell.strip("[] "):
        return cell.strip() in context
    offset = None if isinstance(start, list) else parse_offset(start)
    return offset is not None and context.startswith(cell, offset)


def _parse_value(value: Any, context: str) -> Iterator[StatedAnswer | Marker]:
    if isinstance(value, dict):
        yield from _parse_object(value, context)
    elif not isinstance(value, list | tuple):
        yield from _parse_fields({"answers": value}, context)
    elif span := _parse_span_list(value, context):
        yield span
    else:
        for item in value:
            yield from _parse_value(item, context)


def _parse_object(value: dict[Any, Any], context: str) -> Iterator[StatedAnswer | Marker]:
    text, start = value.get("text"), value.get("answer_start")
    if len(value) == 2 and isinstance(text, str) and type(start) is int:  # The common case skips matching.
        yield _create_answer(text, start, None, "", context)
        return
    fields = ANSWER_SCHEMA.get_fields(value)
    if "control" in fields:
        # Label Studio's results also hold choices, ratings, relations and comments.
        result = fields.get("annotation")
        result = result if isinstance(result, dict) else {}
        if any(_is_no_answer_choice(fields["control"], choice) for choice in _as_list(result.get("choices"))):
            yield Marker.UNANSWERABLE
        if "start" not in result and not ("text" in result and "answer" in str(fields["control"]).lower()):
            return
    elif value and fields.keys().isdisjoint(("answers", "annotation", "answer_end", *STATUS_FIELDS)):
        raise UserError(f'an answer needs a "text", or a "start" and an "end", but has only {list(value)}.')
    yield from _parse_fields(fields, context)


def _is_no_answer_choice(control: object, choice: object) -> bool:
    """The choice says so itself, or is the value of a control such as `is_impossible`."""
    name, flag = normalize_name(str(control)), _parse_flag(choice)
    flag_field = "is_impossible" if flag else "is_answerable"
    return bool(NO_ANSWER.fullmatch(str(choice))) or (flag is not None and name in FIELD_ALIASES[flag_field])


def _parse_fields(fields: dict[str, Any], context: str) -> Iterator[StatedAnswer | Marker]:
    """The fields of a row and of an answer object have the same meaning."""
    content = fields.get("answers")
    if content is None and "annotation" in fields:
        content = fields["annotation"]
        yield Marker.ANNOTATION
    status = fields.get("status")
    if _is_unsubmitted(fields):
        yield Marker.UNSUBMITTED
    elif isinstance(status, str) and NO_ANSWER.fullmatch(status):
        yield Marker.UNANSWERABLE
    elif (
        isinstance(content, list) and _has_parallel_fields(fields) and not _parse_span_list(content, context)
    ):
        for item_fields in _transpose_fields(content, fields):
            yield from _parse_fields(item_fields, context)
    elif isinstance(content, dict | list | tuple):
        yield from _parse_value(content, context)
    else:
        text = None if content is None or content != content else parse_answer_text(content, context)
        tag = normalize_name(str(next(iter(_as_list(fields.get("tag"))), "")))
        has_offsets = text is not None or "answer_end" in fields
        positions = (
            _parse_positions(fields.get("answer_start"), fields.get("answer_end")) if has_offsets else []
        )
        for start, end in positions or [(None, None)]:
            yield _create_answer(text, start, end, tag, context)


def _has_parallel_fields(fields: dict[str, Any]) -> bool:
    return any(map(fields.get, PARALLEL_FIELDS)) or fields.get("answer_start") == 0


def _transpose_fields(answers: list[Any], fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Lists that are parallel to the answers, as Hugging Face stores a list of objects."""
    items = [{"answers": answer} for answer in answers]
    for field in PARALLEL_FIELDS:
        values = _as_list(fields.get(field))
        if len(values) == len(items):
            for item, value in zip(items, values, strict=True):
                item[field] = value
        elif field == "answer_start" and items and any(parse_offset(value) is not None for value in values):
            raise UserError(f"there are {len(items)} answers but {len(values)} offsets.")
    return items


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _parse_positions(start: Any, end: Any) -> list[tuple[Any, Any]]:
    """Each (start, end) of one answer. `start` may itself be a pair, an object, or a list of either."""
    if isinstance(start, dict):
        fields = ANSWER_SCHEMA.get_fields(start)
        return _parse_positions(fields.get("answer_start"), fields.get("answer_end"))
    if not isinstance(start, list | tuple):
        return [(start, end)]
    if isinstance(end, list) and len(end) == len(start):
        return list(zip(start, end, strict=True))
    if list(map(type, start)) == [int, int]:
        return [(start[0], start[1])]
    return [position for item in start for position in _parse_positions(item, None)]


def _parse_span_list(items: list[Any] | tuple[Any, ...], context: str) -> StatedAnswer | None:
    """`[start, end]`, also with a text or a tag, or `[text, start]`. None for a list of answers."""
    if not 2 <= len(items) <= 3:
        return None
    offsets = [item for item in items if type(item) is int]
    texts = [item for item in items if isinstance(item, str)]
    if not offsets or len(offsets) + len(texts) < len(items) or len(texts) > 1 or len(offsets) > 2:
        return None
    if texts and offsets[0] >= 0 and context.startswith(texts[0], offsets[0]):
        return StatedAnswer(texts[0], offsets[0])
    if len(offsets) < 2 or not 0 <= offsets[0] <= offsets[1]:
        return None
    if not texts and all(offset in find_number_spellings(context) for offset in offsets):
        return None  # Two numeric answers.
    if isinstance(items[0], str) and items[0] in context:
        return StatedAnswer(items[0], offsets[0])
    return StatedAnswer(None, offsets[0], offsets[1], normalize_name("".join(texts)))


def _create_answer(text: str | None, start: Any, end: Any, tag: str, context: str) -> StatedAnswer | Marker:
    if text is None:
        start = parse_offset(start)
        end = None if start is None else parse_offset(end, "answer_end")
        has_span = start is not None and end is not None and start <= end and end > 0
        return StatedAnswer(None, start, end, tag) if has_span else Marker.BLANK
    if NO_ANSWER.fullmatch(text) and (text in NO_ANSWER_TOKENS or text.lower() not in context.lower()):
        return Marker.UNANSWERABLE
    if "\\n" in text and text not in context:  # Label Studio escapes the line breaks in a span's text.
        text = text.replace("\\n", "\n")
    return StatedAnswer(convert_to_text(text, "answer"), parse_offset(start), None, tag)
