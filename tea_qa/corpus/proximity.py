"""Chooses among an answer's occurrences by the question's words around each."""

from collections.abc import Sequence

import regex

# Character trigrams need neither spaces nor a stemmer. A Han character or Hangul syllable is a term alone.
TERM = regex.compile(r"[\p{Han}\p{Hangul}]|\w{3}")
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
# In characters: how far terms are searched on each side, and the distance at which one counts half.
SEARCH_DISTANCE, HALF_WEIGHT_DISTANCE = 200, 50
OTHER_SENTENCE_WEIGHT = 0.3
# Annotators prefer the first occurrence.
FIRST_OCCURRENCE_BONUS = 0.5


def select_nearest_occurrence(matches: Sequence[tuple[int, int]], context: str, question: str) -> int:
    """The index of the match with the most terms of the question nearby. Rare terms weigh more."""
    # The text before a match is reversed, so that `find` gives a distance on both sides.
    befores = [context[max(start - SEARCH_DISTANCE, 0) : start].casefold()[::-1] for start, _ in matches]
    afters = [context[end : end + SEARCH_DISTANCE].casefold() for _, end in matches]
    all_text = "\n".join(befores)[::-1] + "\n" + "\n".join(afters)
    terms = dict.fromkeys(TERM.findall(question.casefold(), overlapped=True))
    counts = {term: count for term in terms if (count := all_text.count(term))}
    # Short passages are counted about once for each match, as the searched ranges overlap.
    overlap = max(len(all_text) / len(context), 1)
    weights = [(overlap / max(count, overlap)) ** 0.5 for count in counts.values()]
    reversed_terms = [term[::-1] for term in counts]
    scores = []
    for before, after in zip(befores, afters, strict=True):
        proximities = map(
            max, _get_proximities(before, reversed_terms), _get_proximities(after, list(counts))
        )
        scores.append(sum(weight * proximity for weight, proximity in zip(weights, proximities, strict=True)))
    scores[0] += FIRST_OCCURRENCE_BONUS
    return scores.index(max(scores))


def _get_proximities(text: str, terms: list[str]) -> list[float]:
    """For each term, 1 at the start of `text`, falling with distance, and 0 where it is absent."""
    sentence_length = match.start() if (match := SENTENCE_END.search(text)) else len(text)
    return [
        (1 if distance < sentence_length else OTHER_SENTENCE_WEIGHT) / (1 + distance / HALF_WEIGHT_DISTANCE)
        if distance >= 0
        else 0
        for distance in map(text.find, terms)
    ]
