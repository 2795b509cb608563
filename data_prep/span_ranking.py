"""Chooses an answer's span in a translation with a log-linear model over the best-aligned spans.

No feature names a language or a word. benchmarks/projection_weights.py fits the weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex
from icu4py.breakers import WordBreaker

from data_prep.alignment import Alignment, Sentence, align_tokens, apply_softmax
from data_prep.alignment_windows import iterate_windows
from data_prep.translation.sentences import Range

CANDIDATE_COUNT = 48
# A word improves a candidate when more than this fraction of it is aligned to the answer.
MIN_WORD_WEIGHT = 0.3
# Unicode's rules make one word of "stories.Political", where a space is missing between sentences.
_WORD = regex.compile(r"(?:[^.:]|(?<!\p{Ll}{2})[.:]|[.:](?!\p{Lu}))+|.")
_VISIBLE = regex.compile(r"[^\s\p{Cc}\p{Cf}]")
# Matched at a word's first character.
_WORD_CLASSES = {
    "alphanumeric": r"[\p{L}\p{N}]",
    "number": r"\p{N}",
    "terminator": r"\p{Term}",
    # Not the apostrophe before a number's suffix, as in "1990's".
    "quote": r"(?!(?<=\p{N})['’]\p{Ll})[\p{Quotation_Mark}《》]",
    "bracket": r"(?![\p{Quotation_Mark}《》])[\p{Ps}\p{Pe}]",
    "unspaced": r"(?!\p{Hangul})[\p{EastAsianWidth=W}\p{EastAsianWidth=F}\p{LineBreak=ComplexContext}]",
}
_WORD_CLASS_PATTERNS = {name: regex.compile(pattern) for name, pattern in _WORD_CLASSES.items()}

Features = dict[str, np.ndarray]
# For "span" and for "presence", the weight of each feature.
Weights = Mapping[str, Mapping[str, float]]


class Candidates(NamedTuple):
    """Character ranges in the translation, and one value per range for each feature of the two models."""

    ranges: np.ndarray
    span_features: Features
    presence_features: Features


def select_span(candidates: Candidates, weights: Weights) -> tuple[int, int, float]:
    """Start, end and confidence: P(the translation has the answer) × P(this span | it has)."""
    probabilities = apply_softmax(score_candidates(candidates.span_features, weights["span"]))
    best = probabilities.argmax()
    presence = 1 / (1 + np.exp(-score_candidates(candidates.presence_features, weights["presence"])[best]))
    start, end = candidates.ranges[best].tolist()
    return start, end, float(presence * probabilities[best])


def score_candidates(features: Features, weights: Mapping[str, float]) -> np.ndarray:
    return np.array(list(weights.values())) @ np.stack([features[name] for name in weights])


def find_candidates(
    source: Sequence[Sentence],
    target: Sequence[Sentence],
    answers: Sequence[Range],
    translation: str,
    language: str,
) -> Iterator[tuple[Range, Candidates]]:
    """Yield each answer with its candidates, unless it has no tokens or the translation no words."""
    if not (source and target):
        return
    for source_window, target_window, window_answers in iterate_windows(source, target, answers):
        offset = target_window[0].start
        ranges = split_words(translation[offset : target_window[-1].end], language) + offset
        if not len(ranges):
            continue
        alignment = align_tokens(source_window, target_window)
        words = _Words(translation, ranges, alignment)
        for answer in window_answers:
            in_answer = _compute_overlaps(np.array([answer]), alignment.source.ranges)[0] > 0
            if in_answer.any():
                yield answer, _compute_candidates(words, alignment, in_answer)


def split_words(text: str, language: str) -> np.ndarray:
    """Ranges of words and punctuation marks. ICU has dictionaries for scripts without spaces."""
    ranges, start = [], 0
    # ICU's own offsets count UTF-16 units, so the segments are measured here.
    for segment in WordBreaker(text, language):
        end = start + len(segment)
        if _VISIBLE.match(segment):
            ranges += [word.span() for word in _WORD.finditer(text, start, end)]
        start = end
    return np.array(ranges, dtype=int).reshape(-1, 2)


class _Words:
    """The properties of a translation's words that do not depend on the answer."""

    def __init__(self, text: str, ranges: np.ndarray, alignment: Alignment) -> None:
        self.ranges = ranges
        self.classes = {
            name: np.array([bool(pattern.match(text, start)) for start in ranges[:, 0]], dtype=float)
            for name, pattern in _WORD_CLASS_PATTERNS.items()
        }
        # Multiplied by values of tokens, these matrices give each word's mean and sum.
        overlaps = _compute_overlaps(ranges, alignment.target.ranges)
        self.token_mean = overlaps / np.maximum(overlaps.sum(axis=1, keepdims=True), 1)
        self.token_sum = overlaps / np.maximum(overlaps.sum(axis=0), 1)
        self.token_counts = self.token_sum.sum(axis=1)
        self.vectors = self.token_mean @ alignment.target.vectors
        token_starts, token_ends = alignment.target.ranges.T
        first_tokens = token_ends[:-1].searchsorted(ranges[:, 0], "right")
        last_tokens = token_starts[1:].searchsorted(ranges[:, 1])
        self.similarity = np.maximum.reduceat(alignment.similarity, first_tokens, axis=1)

        # Spaces are ignored in scripts that need none: in XQuAD's Chinese they reveal the gold span.
        is_spaced = 1 - self.classes["unspaced"]
        is_joined = (ranges[1:, 0] == ranges[:-1, 1]) * is_spaced[1:] * is_spaced[:-1]
        is_plain = 1 - self.classes["terminator"] - self.classes["quote"] - self.classes["bracket"]
        vectors = alignment.target.vectors
        # One value for each gap between two words.
        self.gap_features = {
            "no space": is_joined,
            "compound": is_joined * is_plain[1:] * is_plain[:-1],
            "token similarity": (vectors[last_tokens[:-1]] * vectors[first_tokens[1:]]).sum(axis=1),
        }


def _compute_candidates(words: _Words, alignment: Alignment, in_answer: np.ndarray) -> Candidates:
    # The fraction of each word that is aligned to the answer.
    weights = words.token_mean @ alignment.balanced[in_answer].sum(axis=0)
    starts, ends = _find_top_subarrays(np.sqrt(words.token_counts) * (weights - MIN_WORD_WEIGHT))

    def sum_inside(values: np.ndarray) -> np.ndarray:
        totals = _accumulate(values)
        return totals[ends] - totals[starts]

    features = {}
    for name, values in _compute_word_features(words, alignment, in_answer, weights).items():
        # The start and end of the text count as terminators.
        padded = _pad(values, name == "terminator")
        features[f"{name} of all words"] = sum_inside(values)
        features[f"{name} of edge words"] = values[starts] + values[ends - 1]
        features[f"{name} of adjacent words"] = padded[starts] + padded[ends + 1]
    for name, values in words.gap_features.items():
        features[f"{name} at boundaries"] = _pad(values)[starts] + _pad(values)[ends]

    classes, aligned_counts = words.classes, words.token_counts * weights
    answer_similarity = words.similarity[in_answer]
    similarity = np.array(
        [answer_similarity[:, start:end].max(axis=1).mean() for start, end in zip(starts, ends, strict=True)]
    )
    features |= {
        "aligned tokens": sum_inside(aligned_counts - MIN_WORD_WEIGHT * words.token_counts),
        "answer similarity": similarity,
        "unpaired quote": sum_inside(classes["quote"]) % 2,
        "unpaired bracket": sum_inside(classes["bracket"]) % 2,
        "quoted": classes["quote"][starts] * classes["quote"][ends - 1],
        "number before a word": classes["number"][ends - 1]
        * _pad(classes["alphanumeric"] - classes["number"])[ends + 1],
    }
    # The balanced alignment links an answer even if the translation lost it, which similarity reveals.
    token_counts = sum_inside(words.token_counts) + 1e-9
    answer_links = words.token_sum @ alignment.backward[in_answer].sum(axis=0)
    presence_features = {
        "bias": np.ones(len(starts)),
        "log answer similarity": np.log(similarity.clip(min=0.01)),
        "log answer length": np.full(len(starts), np.log(in_answer.sum())),
        "alignment F1": 2 * sum_inside(aligned_counts) / (token_counts + aligned_counts.sum()),
        "links to answer": sum_inside(answer_links) / token_counts,
    }
    ranges = np.stack([words.ranges[starts, 0], words.ranges[ends - 1, 1]], axis=1)
    return Candidates(ranges, features, presence_features)


def _compute_word_features(
    words: _Words, alignment: Alignment, in_answer: np.ndarray, weights: np.ndarray
) -> Features:
    first, last = np.flatnonzero(in_answer)[[0, -1]]
    from_answer, from_rest = (
        words.token_sum @ (rows @ alignment.forward) for rows in (in_answer, ~in_answer)
    )
    # For each word, the weighted sum of the other words' vectors.
    other_words = weights @ words.vectors - weights[:, None] * words.vectors
    return {
        "links from answer": from_answer.clip(max=1),
        "links from rest": from_rest.clip(max=1),
        "unlinked": (1 - from_answer - from_rest).clip(min=0) * words.classes["alphanumeric"],
        "links to answer": words.token_mean @ alignment.backward[in_answer].sum(axis=0),
        "links to last token": words.token_mean @ alignment.balanced[last],
        "links to preceding token": words.token_mean @ alignment.balanced[:first][-1:].sum(axis=0),
        "similarity": words.similarity[in_answer].max(axis=0),
        "cohesion": (words.vectors * other_words).sum(axis=1) / (weights.sum() - weights + MIN_WORD_WEIGHT),
        "linked punctuation": weights * (1 - words.classes["alphanumeric"]),
        **{name: words.classes[name] for name in ("terminator", "quote", "bracket")},
    }


def _find_top_subarrays(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Start and end indices of the CANDIDATE_COUNT non-empty subarrays with the largest sums."""
    totals = _accumulate(values)
    # Only the starts and ends whose own best subarrays are among the top ones can occur.
    best_by_start = np.maximum.accumulate(totals[:0:-1])[::-1] - totals[:-1]
    best_by_end = totals[1:] - np.minimum.accumulate(totals[:-1])
    starts, ends = np.meshgrid(_find_top_indices(best_by_start), _find_top_indices(best_by_end) + 1)
    starts, ends = starts[starts < ends], ends[starts < ends]
    top = _find_top_indices(totals[ends] - totals[starts])
    return starts[top], ends[top]


def _find_top_indices(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:CANDIDATE_COUNT]


def _accumulate(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], values.cumsum()])


def _pad(values: np.ndarray, padding: float = 0) -> np.ndarray:
    return np.concatenate([[padding], values, [padding]])


def _compute_overlaps(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The number of characters that each pair of ranges shares."""
    shared = np.minimum(rows[:, 1, None], columns[:, 1]) - np.maximum(rows[:, 0, None], columns[:, 0])
    return shared.clip(min=0).astype(np.float32)
