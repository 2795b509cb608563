"""From the logits of a question's windows to its answers.

A span's log-odds are its start and end logits minus those of its window's no-answer token. One softmax covers
the spans of all windows and passages and the empty answer, so their probabilities are comparable.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

from tea_qa.windows import NO_ANSWER, Passage, Window

# Among this many most probable spans, those with one text add up, as overlapping windows repeat a span.
MERGED_SPAN_COUNT = 10
# In log-odds for each mean answer length. Otherwise one candidate's start is often joined to another's end.
LENGTH_PENALTY = 0.2

# Korean attaches its particles to the word, and scripts without spaces do not show where a word ends.
SPACED_LETTER = r"[\p{L}--[\p{Hangul}\p{Line_Break=ID}\p{Line_Break=SA}\p{scx=Kana}\p{scx=Han}\p{Tibetan}]]"
BEFORE_MARK = regex.compile(r"\p{M}")
INSIDE_WORD = regex.compile(rf"\p{{M}}|(?<={SPACED_LETTER}\p{{M}}*){SPACED_LETTER}|(?<=\d)\d", regex.VERSION1)
# A span this probable may cut a word, as labels do before a Telugu suffix or after an Arabic prefix.
# It is below a half, because two overlapping windows divide a span's probability.
MIN_PARTIAL_WORD_PROBABILITY = 0.45
# Bounds the widening of a span in text that lacks its spaces.
MAX_WORD_CHARACTERS = 40
# Tokenizers join marks such as ። and 。 to a word. Unlike the ASCII full stop, they end no abbreviation.
SEPARATOR = r"[\s[\p{Terminal_Punctuation}--\p{ASCII}]]"
TRIMMED_TEXT = regex.compile(rf"(?!{SEPARATOR}).(?:.*(?!{SEPARATOR}).)?", regex.VERSION1 | regex.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    """Always `contexts[context_index][start:end] == text`. An empty text means that there is no answer."""

    text: str
    start: int
    end: int
    score: float
    context_index: int = 0


class ScoredPassage(NamedTuple):
    """`logits` has one (2, tokens) array for each window."""

    context: str
    passage: Passage
    windows: Sequence[Window]
    logits: Sequence[np.ndarray]


class RankedSpan(NamedTuple):
    log_odds: float
    context_index: int
    first: int
    last: int


def decode_answers(passages: Sequence[ScoredPassage], config: Any, top_k: int = 1) -> list[Answer]:
    """Up to `top_k` answers with distinct texts, best first. `score` is the text's probability."""
    spans, log_total = _rank_spans(passages, config, MERGED_SPAN_COUNT * top_k)
    best: dict[str, Answer] = {}
    for rank, span in enumerate(spans):
        answer = _create_answer(passages[span.context_index], span, exp(span.log_odds - log_total))
        if not answer:
            continue
        first = best.setdefault(answer.text, answer)
        if first is not answer and rank < MERGED_SPAN_COUNT:
            best[answer.text] = replace(first, score=min(first.score + answer.score, 1.0))
    if config.allows_no_answer or not best:
        best[""] = Answer("", 0, 0, exp(-log_total) if best else 0.0)
    return sorted(best.values(), key=lambda answer: -answer.score)[:top_k]


def _rank_spans(passages: Sequence[ScoredPassage], config: Any, count: int) -> tuple[list[RankedSpan], float]:
    """The `count` most probable spans, best first, and the logarithm of the softmax's denominator."""
    spans, log_total = [], 0.0
    for index, (_, passage, windows, logits) in enumerate(passages):
        for window, window_logits in zip(windows, logits, strict=True) if len(passage.ids) else ():
            odds = _compute_span_log_odds(window, window_logits, config)
            highest = odds.max()
            log_total = np.logaddexp(log_total, highest + np.log(np.exp(odds - highest).sum()))
            for position in np.argpartition(-odds, min(count, odds.size) - 1, axis=None)[:count].tolist():
                token, extent = divmod(position, odds.shape[1])
                if (log_odds := float(odds[token, extent])) > -np.inf:
                    first = window.first_token + token
                    spans.append(RankedSpan(log_odds, index, first, first + extent))
    spans.sort(key=lambda span: (-span.log_odds, span))
    return spans[:count], log_total


def _compute_span_log_odds(window: Window, logits: np.ndarray, config: Any) -> np.ndarray:
    """Row i and column j are for the passage tokens i to i + j, or -inf where those leave the window."""
    start, end = logits[:, window.passage_slice].astype(float) - logits[:, [NO_ANSWER]]
    width = min(config.max_answer_length, len(end))
    penalty = LENGTH_PENALTY * (np.arange(1, width + 1) / config.mean_answer_length - 1)
    return start[:, None] + sliding_window_view(np.append(end, [-np.inf] * (width - 1)), width) - penalty


def _create_answer(scored: ScoredPassage, span: RankedSpan, score: float) -> Answer | None:
    """Widens the tokens to whole words, then trims white space and sentence marks from their edges."""
    context, passage = scored.context, scored.passage
    if passage.shares_start_with_next(span.last):
        return None
    invalid_cut = BEFORE_MARK if score > MIN_PARTIAL_WORD_PROBABILITY else INSIDE_WORD
    start = _find_boundary(context, passage.get_character_range(span.first)[0], -1, invalid_cut)
    end = _find_boundary(context, passage.get_character_range(span.last)[1], 1, invalid_cut)
    match = TRIMMED_TEXT.search(context, start, end)
    return Answer(match[0], match.start(), match.end(), score, span.context_index) if match else None


def _find_boundary(context: str, offset: int, direction: int, invalid_cut: regex.Pattern[str]) -> int:
    for candidate in range(offset, offset + direction * MAX_WORD_CHARACTERS, direction):
        if candidate == 0 or not invalid_cut.match(context, candidate):
            return candidate
    return offset
