"""The example type that every stage uses, and the limits on its text."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from tea_qa.errors import UserError

# Both are far above real use.
MAX_QUESTION_CHARACTERS = 100_000
MAX_PASSAGE_CHARACTERS = 5_000_000

# Anything with a `language`.
Row = TypeVar("Row", bound=Any)


@dataclass(frozen=True, slots=True)
class Span:
    """A gold answer. `start` counts characters of the context; None where the text was not found there."""

    text: str
    start: int | None


@dataclass(frozen=True, slots=True)
class Example:
    """A question on a passage, keyed by (language, id).

    `answers` is None where the data gives no label, and empty where the passage holds no answer.
    """

    id: str
    language: str
    question: str
    context: str
    answers: tuple[Span, ...] | None = None
    is_original: bool = True


def group_by_language(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.language, []).append(row)
    return groups


def digest_examples(examples: Iterable[Example]) -> str:
    """Equal for the same examples in the same order, whatever files they came from."""
    digest = hashlib.sha256()
    serialize_context = lru_cache(maxsize=1)(lambda context: json.dumps(context).encode())
    for e in examples:
        answers = [(span.text, span.start) for span in e.answers or ()]
        # One JSON list for each example, in parts, so that a long passage is serialized once.
        digest.update(f"{json.dumps([e.language, e.id, e.question])[:-1]}, ".encode())
        digest.update(serialize_context(e.context))
        digest.update(f", {json.dumps(answers)}]".encode())
    return digest.hexdigest()


def validate_text(question: str, context: str, location: str) -> None:
    try:
        validate_field(question, "question")
        validate_field(context, "context")
    except UserError as error:
        raise UserError(f"{location}: {error}") from None


def validate_field(text: str, field: str) -> None:
    """Reject text that is over the length limit, or that cannot be tokenized or written as UTF-8."""
    limit = MAX_QUESTION_CHARACTERS if field == "question" else MAX_PASSAGE_CHARACTERS
    if len(text) > limit:
        advice = "Are question and context swapped?" if field == "question" else "Split it into several."
        raise UserError(f"{field} has {len(text):,} characters and the limit is {limit:,}. {advice}")
    try:
        if not text.isascii():
            text.encode("utf-32")
    except UnicodeEncodeError as error:
        raise UserError(f"{field} contains an unpaired surrogate at offset {error.start}.") from None
