"""Selects the sentences to align around each answer, so that the cost is linear in a document's length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.alignment import Sentence, count_tokens, embed_sentences
from data_prep.translation.sentences import Range

# Texts of up to this many tokens are aligned whole, once for all their answers.
MAX_WHOLE_TEXT_TOKENS = 512
MARGIN_TOKENS = 100
# By how many sentences a margin's match may deviate from a one-to-one continuation of the answer's match.
MAX_MARGIN_SHIFT = 2
MAX_TOKEN_RATIO = 2
# The first and last sentence have no margin to cover the other parts of a translation that splits them.
EDGE_SENTENCES = 2
# A sentence is compared with this many target sentences, centred on its relative position.
BAND_SENTENCES = 1000
# In units of cosine similarity: for each target sentence skipped or repeated, and the most for one jump.
SKIP_COST = 0.1
MAX_JUMP_COST = 0.5


def iterate_windows(
    source: Sequence[Sentence], target: Sequence[Sentence], answers: Sequence[Range]
) -> Iterator[tuple[Sequence[Sentence], Sequence[Sentence], Sequence[Range]]]:
    """Yield source sentences, the target sentences that translate them, and the answers to find there."""
    # The index of each sentence's first token, then the token count.
    source_bounds, target_bounds = (np.cumsum([0, *count_tokens(text)]) for text in (source, target))
    if max(source_bounds[-1], target_bounds[-1]) <= MAX_WHOLE_TEXT_TOKENS:
        yield source, target, answers
        return
    matches = match_sentences(embed_sentences(source), embed_sentences(target))
    shifts = matches - np.arange(len(source))
    sentence_starts = np.array([sentence.start for sentence in source])
    groups = defaultdict(list)
    for start, end in answers:
        first, last = (sentence_starts.searchsorted([start, end - 1], "right") - 1).clip(min=0)
        groups[first, last].append((start, end))
    for (first, last), group in groups.items():
        indices = np.arange(
            source_bounds[1:].searchsorted(source_bounds[first] - MARGIN_TOKENS, "right"),
            source_bounds[:-1].searchsorted(source_bounds[last + 1] + MARGIN_TOKENS),
        )
        # The margins end where a section was moved or omitted, because unmatched text distorts the alignment.
        indices = indices[np.abs(shifts[indices] - shifts[indices.clip(first, last)]) <= MAX_MARGIN_SHIFT]
        start, end = indices[0], indices[-1] + 1
        # This bounds the target window even if the answer's own sentences have distant matches.
        distances = np.abs(target_bounds[matches[start:end]] - target_bounds[matches[first]])
        max_distance = MAX_TOKEN_RATIO * (source_bounds[end] - source_bounds[start])
        nearby = matches[start:end][distances <= max_distance]
        target_start = max(0, nearby.min() - EDGE_SENTENCES * (start == 0))
        target_end = nearby.max() + 1 + EDGE_SENTENCES * (end == len(source))
        yield source[start:end], target[target_start:target_end], group


def match_sentences(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The index of a `target` vector for each `source` vector, by Viterbi decoding within a band.

    The preference for consecutive matches tells repeated clauses apart. Jumps pass omitted or moved sections.
    """
    width = min(len(target), BAND_SENTENCES)
    columns = np.arange(width)
    band_centers = np.arange(len(source)) * len(target) // len(source)
    band_starts = (band_centers - width // 2).clip(0, len(target) - width)
    totals = -np.minimum(SKIP_COST * columns, MAX_JUMP_COST)
    backpointers = np.empty((len(source), width), dtype=np.int16)
    for index, (start, shift) in enumerate(zip(band_starts, np.diff(band_starts, prepend=0), strict=True)):
        # A match follows one of the three nearest columns of the previous band, or its best column.
        positions = columns + shift
        nearest = (positions - np.arange(3)[:, None]).clip(0, width - 1)
        previous = np.vstack([nearest, np.full(width, totals.argmax())])
        options = totals[previous] - np.minimum(SKIP_COST * np.abs(positions - previous - 1), MAX_JUMP_COST)
        backpointers[index] = previous[options.argmax(axis=0), columns]
        totals = options.max(axis=0) + target[start : start + width] @ source[index]
    path = [totals.argmax()]
    for row in backpointers[:0:-1]:
        path.append(row[path[-1]])
    return band_starts + path[::-1]
