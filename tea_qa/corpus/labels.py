"""Turns the labels of a file, as stated, into verified spans."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tea_qa.corpus.answers import NO_ANSWER, Label, Marker, StatedAnswer
from tea_qa.corpus.example import Span
from tea_qa.corpus.offsets import detect_offset_convention
from tea_qa.corpus.spans import locate_answer

ANSWER_TAG = re.compile(r"(correct|gold|short)?ans(wers?)?(span|text|\d)?")


class VerifiedLabel(NamedTuple):
    """`answers` is None where the row is not labelled. `error` says why the row cannot be trained on."""

    answers: tuple[Span, ...] | None
    repair: str | None = None
    error: str | None = None


class LabelVerifier:
    """Only a whole file shows what an empty list means, and how its spans are tagged and counted."""

    def __init__(self, labels: Sequence[tuple[Label, str]], is_annotation_export: bool) -> None:
        """`labels` has each question's label and passage."""
        items = [(item, context) for label, context in labels for item in label]
        answers = [(item, context) for item, context in items if isinstance(item, StatedAnswer)]
        tags = {answer.tag for answer, _ in answers} - {""}
        self._has_annotations = (
            is_annotation_export or bool(tags) or any(item is Marker.ANNOTATION for item, _ in items)
        )
        # Beside spans that are tagged as answers, the others mark evidence or the like.
        answer_tags = set(filter(ANSWER_TAG.fullmatch, tags))
        self._no_answer_tags = set(filter(NO_ANSWER.fullmatch, tags))
        self._ignored_tags = (tags - answer_tags if answer_tags else set()) | self._no_answer_tags
        self._convention = detect_offset_convention(
            [(context, a.start or 0, a.end or 0) for a, context in answers if a.text is None]
        )

    def verify_label(self, label: Label, question: str, context: str) -> VerifiedLabel:
        stated = [item for item in label if isinstance(item, StatedAnswer)]
        answers = [answer for answer in stated if answer.tag not in self._ignored_tags]
        is_unanswerable = (
            Marker.UNANSWERABLE in label
            or (Marker.EMPTY_LIST in label and not self._has_annotations)
            or any(answer.tag in self._no_answer_tags for answer in stated)
        )
        if self._has_annotations:
            answers = [answer for answer in answers if answer.text is None or answer.text.strip()]
        if not answers and not is_unanswerable:
            if any(answer.tag in self._ignored_tags for answer in stated):
                return VerifiedLabel(None, error="none of its spans is tagged as an answer")
            if Marker.UNSUBMITTED in label:
                return VerifiedLabel(None, error="it is pending, a draft, skipped or rejected")
            return VerifiedLabel(
                None, error="no answer is given (if the passage has none, set is_impossible)"
            )

        spans, repair, error = [], None, None
        for answer in answers:
            span, reason = self._locate_answer(answer, question, context)
            spans.append(span)
            if span.start is None:
                error = error or reason
            else:
                repair = repair or reason
        if error and any(span.start is not None for span in spans):
            repair, error = (
                repair or "one of several answers could not be located, and is not trained on",
                None,
            )
        if (is_unanswerable and answers) or Marker.CONTRADICTORY in label:
            error = "the row is marked both answerable and unanswerable"
        if not question.strip():
            error = "the question is blank"
        if not context or context.isspace():
            error = "the passage is blank"
        # Offsets that select no text leave nothing to score against.
        is_scorable = not spans or any(
            span.text or a.text is not None for span, a in zip(spans, answers, strict=True)
        )
        return VerifiedLabel(tuple(spans) if is_scorable else None, repair, error)

    def _locate_answer(self, answer: StatedAnswer, question: str, context: str) -> tuple[Span, str | None]:
        if answer.text is not None:
            return locate_answer(Span(answer.text, answer.start), context, question)
        if self._convention is None:
            return Span("", None), "most of the file's offsets split words: they must count characters"
        start, end = self._convention.convert_span(context, answer.start or 0, answer.end or 0)
        if end > len(context) or not context[start:end].strip():
            return Span("", None), "the answer's start and end select no text of the passage"
        return Span(context[start:end], start), self._convention.cause
