"""Examples paired with their translations, and the projection of their answers. Loads torch lazily."""

import hashlib
import json
import sys
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from data_prep.cache import ResultCache
from data_prep.translation.sentences import Range
from tea_qa.corpus.example import Example, Span
from tea_qa.errors import UserError
from tea_qa.flags import flag

# Both are part of the cache's name. Increment the version with any change of code that moves a span.
METHOD_VERSION = 2
WEIGHTS_PATH = Path(__file__).with_name("span_weights.json")
EXCERPTS_PER_BATCH = 64
# A longer cache key makes a batch of its own, because a batch's token vectors are all in memory.
MAX_BATCHED_KEY_LENGTH = 10_000
MAX_EXCERPT_LENGTH = 1_000_000
# The cost of one answer is quadratic in its length.
MAX_ANSWER_LENGTH = 3_000


@dataclass
class ProjectionArguments:
    alignment_model: str = flag(
        "sentence-transformers/LaBSE",
        "The multilingual encoder, by Hub name or directory, that finds answers in translations.",
    )
    min_answer_confidence: float = flag(
        0.1, "From 0 to 1. An answer whose span is less probable than this is dropped."
    )

    def __post_init__(self) -> None:
        if not 0 <= self.min_answer_confidence <= 1:
            raise UserError(f"--min_answer_confidence is from 0 to 1, not {self.min_answer_confidence}.")


@dataclass(frozen=True)
class Pair:
    """`sentence_ranges` pairs ranges of the two contexts in order, where their alignment is known.

    `confidence` is that of the first answer in `translated`. A pair that was dropped for its confidence has
    that of its best answer. It is None where no answer was projected.
    """

    source: Example
    translated: Example
    sentence_ranges: tuple[tuple[Range, Range], ...] = ()
    drop_reason: str | None = None
    confidence: float | None = None


class Excerpt(NamedTuple):
    """The sentences that hold an answer, and their translation. The field order is in the cache's keys."""

    source: str
    source_language: str
    translation: str
    target_language: str


def report_and_filter_pairs(pairs: Sequence[Pair], title: str) -> list[Example]:
    """Print how many questions were kept and why the others were dropped, and return the kept ones."""
    kept = [pair.translated for pair in pairs if not pair.drop_reason]
    reasons = Counter(pair.drop_reason for pair in pairs if pair.drop_reason)
    summary = f"{title}: kept {len(kept):,} of {len(pairs):,} questions ({len(kept) / (len(pairs) or 1):.1%})"
    summary += "".join(f"\n  dropped {count:,}: {reason}" for reason, count in reasons.most_common())
    if pairs and not kept:
        raise UserError(summary)
    print(summary, file=sys.stderr)
    return kept


def pair_by_id(sources: Sequence[Example], translations: Sequence[Example]) -> list[Pair]:
    """Join an existing translation to its source, and discard the translation's own answers."""
    by_id = {source.id: source for source in sources}
    if len(by_id) < len(sources):
        raise UserError("the source holds an id in several languages. Select one with LANG=FILE.")
    pairs = []
    for translation in translations:
        translated = replace(translation, answers=None, is_original=False)
        reason = None
        if translation.id not in by_id:
            reason = "no labelled source question has this id"
        elif not (translation.question.strip() and translation.context.strip()):
            reason = "translation empty"
        pairs.append(Pair(by_id.get(translation.id, translated), translated, drop_reason=reason))
    return pairs


def project_answers(pairs: Sequence[Pair], arguments: ProjectionArguments) -> list[Pair]:
    """Give each pair's translation the projected answers, or the pair a reason to drop it."""
    answers = defaultdict(list)
    for pair in pairs:
        for excerpt, answer, _ in _locate_answers(pair):
            if not _find_exceeded_limit(excerpt, answer):
                answers[excerpt].append(answer)
    spans = _project_spans(answers, arguments.alignment_model) if answers else {}
    return [_label_pair(pair, spans, arguments.min_answer_confidence) for pair in pairs]


def _find_exceeded_limit(excerpt: Excerpt, answer: Range) -> str | None:
    if max(len(excerpt.source), len(excerpt.translation)) > MAX_EXCERPT_LENGTH:
        return f"over {MAX_EXCERPT_LENGTH:,} characters to align; split it"
    if answer[1] - answer[0] > MAX_ANSWER_LENGTH:
        return f"answer of over {MAX_ANSWER_LENGTH:,} characters"
    return None


def _locate_answers(pair: Pair) -> Iterator[tuple[Excerpt, Range, int]]:
    """For each answer: its excerpt, its range in that, and the excerpt's offset in the translation."""
    source, translated = pair.source, pair.translated
    sentences = pair.sentence_ranges or (((0, len(source.context)), (0, len(translated.context))),)
    for answer in source.answers or ():
        if pair.drop_reason or answer.start is None:
            continue
        start, end = answer.start, answer.start + len(answer.text)
        first = bisect_right(sentences, start, key=lambda ranges: ranges[0][1])
        if overlapping := sentences[first : bisect_left(sentences, end, key=lambda ranges: ranges[0][0])]:
            (source_start, _), (target_start, _) = overlapping[0]
            (_, source_end), (_, target_end) = overlapping[-1]
            excerpt = Excerpt(
                source.context[source_start:source_end],
                source.language,
                translated.context[target_start:target_end],
                translated.language,
            )
            yield excerpt, (start - source_start, end - source_start), target_start


def _project_spans(answers: dict[Excerpt, list[Range]], model: str) -> dict[tuple[Excerpt, Range], Any]:
    """`select_span` of each answer, or None. Those of one excerpt share its vectors, and one cache entry."""
    from data_prep.alignment import TokenEncoder
    from data_prep.span_ranking import find_candidates, select_span
    from data_prep.translation.local import explain_load_errors, get_model_version

    excerpts = {json.dumps(item, ensure_ascii=False): item[0] for item in answers.items()}
    weights = json.loads(WEIGHTS_PATH.read_bytes())
    load_encoder = cache(TokenEncoder)

    def project_batch(keys: Sequence[str]) -> list[list[Any]]:
        batch = [excerpts[key] for key in keys]
        # Each excerpt gives two (text, language) pairs.
        texts = [side for excerpt in batch for side in (excerpt[:2], excerpt[2:])]
        sentences = load_encoder(model).encode_texts(texts)
        results = []
        for excerpt, source, target in zip(batch, sentences[::2], sentences[1::2], strict=True):
            found = find_candidates(source, target, answers[excerpt], *excerpt[2:])
            selected = {answer: select_span(candidates, weights) for answer, candidates in found}
            results.append([selected.get(answer) for answer in answers[excerpt]])
        return results

    method = f"method {METHOD_VERSION} {hashlib.sha256(json.dumps(weights).encode()).hexdigest()}"
    with explain_load_errors(model, "--alignment_model"):
        span_cache = ResultCache("answers", f"{get_model_version(model)} {method}")
    spans: dict[str, Any] = {}
    for is_long, batch_size, noun in (False, EXCERPTS_PER_BATCH, "excerpts"), (True, 1, "documents"):
        keys = [key for key in excerpts if (len(key) > MAX_BATCHED_KEY_LENGTH) == is_long]
        spans |= span_cache.get_or_compute(
            keys, project_batch, batch_size=batch_size, description=f"Aligning {noun}"
        )
    return {
        (excerpt, answer): span
        for key, excerpt in excerpts.items()
        for answer, span in zip(answers[excerpt], spans[key], strict=True)
    }


def _label_pair(pair: Pair, spans: dict[tuple[Excerpt, Range], Any], min_confidence: float) -> Pair:
    if pair.drop_reason:
        return pair
    confidences: dict[Span, float] = {}
    for excerpt, answer, offset in _locate_answers(pair):
        if limit := _find_exceeded_limit(excerpt, answer):
            return replace(pair, drop_reason=limit)
        if span := spans[excerpt, answer]:
            start, end, confidence = span
            confidences.setdefault(Span(excerpt.translation[start:end], offset + start), confidence)
    answers = tuple(span for span, confidence in confidences.items() if confidence >= min_confidence)
    if answers or pair.source.answers == ():
        confidence = confidences[answers[0]] if answers else None
        return replace(pair, translated=replace(pair.translated, answers=answers), confidence=confidence)
    if not confidences:
        return replace(pair, drop_reason="no answer to align")
    reason = f"answer confidence below {min_confidence:g}"
    return replace(pair, drop_reason=reason, confidence=max(confidences.values()))
