"""One self-contained HTML page with each question, its gold answer and its prediction, worst first."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from tea_qa.corpus.example import Example, Span, group_by_language
from tea_qa.scoring.normalization import tokenize_answer
from tea_qa.scoring.results import (
    describe_scoring,
    describe_test_caveats,
    is_answerable,
    score_question,
    score_questions,
)
from tea_qa.storage import write_atomically

ERROR_KINDS = (
    *("wrong location", "too long", "too short", "partial overlap"),
    *("wrongly abstained", "wrongly answered", "no prediction", "correct"),
)
# A longer stretch of text keeps only its margins, so that the page does not grow with the documents' length.
MAX_SEGMENT_CHARACTERS = 1200
MARGIN_CHARACTERS = 250


class Segment(NamedTuple):
    """A stretch of the passage, with the CSS classes of the answers that cover it."""

    text: str
    classes: str


@dataclass(frozen=True)
class Entry:
    example: Example
    prediction: str | None
    kind: str
    f1: float
    segments: list[Segment]


def write_error_report(
    path: Path,
    label: str,
    examples: Sequence[Example],
    predictions: Mapping[str, Mapping[str, Span]],
    results: Mapping[str, Any],
) -> None:
    languages = results["languages"]
    entries = []
    for language, own in group_by_language(examples).items():
        spans, metric = predictions[language], languages[language]["metric"]
        questions = score_questions(own, {key: span.text for key, span in spans.items()}, metric)
        entries += [_create_entry(e, spans.get(e.id), metric, q) for e, q in zip(own, questions, strict=True)]
    # An exact match has an F1 of 0 where the metric removes the whole answer.
    entries.sort(key=lambda entry: (entry.kind == "correct", entry.f1))
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"shorten": _shorten_text, "direction": _detect_direction}
    template = environment.from_string((files("tea_qa.report") / "error_report.html").read_text("utf-8"))
    with write_atomically(path) as temporary_path:
        template.stream(
            label=label,
            entries=entries,
            languages=languages,
            kinds=ERROR_KINDS,
            counts=Counter((entry.example.language, entry.kind) for entry in entries),
            totals=Counter(entry.kind for entry in entries),
            notes=[describe_scoring(results), *describe_test_caveats(results)],
        ).dump(str(temporary_path), "utf-8", "backslashreplace")


def _create_entry(example: Example, prediction: Span | None, metric: str, scores: Mapping[str, Any]) -> Entry:
    text = None if prediction is None else prediction.text
    # The gold answer that the prediction comes closest to.
    gold = max(
        (span for span in example.answers or () if is_answerable([span.text])),
        key=lambda span: score_question(replace(example, answers=(span,)), text, metric)["f1"],
        default=None,
    )
    predicted_range = _locate_span(prediction, example.context, gold)
    gold_range = _locate_span(gold, example.context, prediction)
    if prediction is None:
        kind = "no prediction"
    elif scores["exact_match"]:
        kind = "correct"
    elif gold is None:
        kind = "wrongly answered"
    elif not prediction.text.strip():
        kind = "wrongly abstained"
    elif predicted_range and gold_range:
        kind = _classify_overlap(set(predicted_range), set(gold_range))
    else:
        tokens = (set(tokenize_answer(span.text, example.language, metric)) for span in (prediction, gold))
        kind = _classify_overlap(*tokens)
    segments = _split_passage(example.context, {"gold": gold_range, "predicted": predicted_range})
    return Entry(example, text, kind, scores["f1"], list(segments))


def _locate_span(span: Span | None, context: str, other: Span | None) -> range:
    """The span's offsets, or else those of its text's occurrence nearest to `other`; empty if it has none."""
    if span is None or not span.text.strip():
        return range(0)
    start = span.start
    if start is None or start < 0 or not context.startswith(span.text, start):
        anchor = other.start or 0 if other else 0
        found = context.find(span.text, anchor), context.rfind(span.text, 0, anchor + len(span.text))
        start = min((index for index in found if index >= 0), key=lambda i: abs(i - anchor), default=None)
    return range(0) if start is None else range(start, start + len(span.text))


def _classify_overlap(predicted: set[Any], gold: set[Any]) -> str:
    """From two sets of offsets, or of tokens where an answer is not in the passage."""
    if predicted.isdisjoint(gold):
        return "wrong location"
    return "too long" if predicted > gold else "too short" if predicted < gold else "partial overlap"


def _split_passage(context: str, ranges: Mapping[str, range]) -> Iterator[Segment]:
    boundaries = {0, len(context), *(bound for own in ranges.values() for bound in (own.start, own.stop))}
    for start, end in pairwise(sorted(boundaries)):
        classes = " ".join(name for name, own in ranges.items() if start in own)
        yield Segment(_shorten_text(context[start:end]), classes)


def _shorten_text(text: str) -> str:
    if len(text) <= MAX_SEGMENT_CHARACTERS:
        return text
    return f"{text[:MARGIN_CHARACTERS]} [\N{HORIZONTAL ELLIPSIS}] {text[-MARGIN_CHARACTERS:]}"


def _detect_direction(text: str) -> str:
    """By most of the letters: HTML's `auto` follows the first, and an Arabic text may start with a name."""
    counts = Counter(map(unicodedata.bidirectional, text[:MARGIN_CHARACTERS]))
    return "rtl" if counts["R"] + counts["AL"] > counts["L"] else "ltr"
