"""Locates an answer whose offset is missing or wrong."""

import re
import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate, islice, product

import regex

from tea_qa.corpus.example import Span
from tea_qa.corpus.languages import UNSPACED_CHARACTER
from tea_qa.corpus.offsets import OFFSET_UNITS, count_units_before
from tea_qa.corpus.proximity import select_nearest_occurrence

# Stripping a passage, or counting from 1, moves every offset by a character or a few.
MAX_OFFSET_ERROR = 3
# In a script with spaces, anything shorter occurs inside other words by chance, as "no" does in "north".
MIN_SUBWORD_LENGTH = 4
# Beyond this, a choice among the occurrences is a guess, and its cost is unbounded.
MAX_OCCURRENCES = 1000

NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# Keyboards differ in the Arabic and Persian yeh and kaf, and copied right-to-left text has direction marks.
PLAIN_TYPOGRAPHY = str.maketrans(
    "‘’“”„‐–—−\u06cc\u06a9", '\'\'"""----\u064a\u0643', "\xad\u200b\ufeff\u200e\u200f\u202a\u202b\u202c"
)
# Without Hangul, as Korean answers end before a particle, inside the word.
CASELESS_LETTERS = regex.compile(r"[[\p{Lo}\p{M}]--\p{Hangul}]{2}", regex.VERSION1)
WHITE_SPACE = re.compile(r"\s+")

Bounds = tuple[int, int]


def locate_answer(answer: Span, context: str, question: str = "") -> tuple[Span, str | None]:
    """The answer as the passage spells it, and what was wrong. `start` is None without clear evidence."""
    text, offset = answer.text.strip(), answer.start
    if not text:
        return Span(answer.text, None), "the answer is blank (if the passage has none, set is_impossible)"
    if offset is not None and context.startswith(answer.text, offset):
        return answer, None

    # Folding is slow, and most answers occur exactly.
    searches = (cache(lambda: _find_exact(text, context)), cache(lambda: _find_folded(text, context)))
    if offset is not None:
        for find_matches in searches:
            if offset_match := _match_by_offset(find_matches(), context, offset):
                return _build_span(text, context, *offset_match)

    for is_valid, find_matches in product((_is_whole_word, _is_valid_subword), searches):
        matches = find_matches()
        nearby = [] if offset is None else [m for m in matches if abs(m[0] - offset) <= MAX_OFFSET_ERROR]
        nearby = [match for match in nearby if is_valid(context, match)]
        if len(nearby) == 1:
            return _build_span(text, context, nearby[0], "the offset was a few characters off")
        valid = list(islice((match for match in matches if is_valid(context, match)), MAX_OCCURRENCES + 1))
        if len(valid) == 1:
            cause = None if offset is None else "the offset was wrong, but the answer occurs once"
            return _build_span(text, context, valid[0], cause)
        if valid and offset is None and len(valid) <= MAX_OCCURRENCES:
            valid = [match for match in valid if not _splits_caseless_word(context, match)] or valid
            start, end = valid[select_nearest_occurrence(valid, context, question)]
            cause = "the answer occurs several times, so the one nearest the question's words was chosen"
            return Span(context[start:end], start), cause
        if valid:
            return Span(answer.text, None), "the answer occurs several times and no offset says which"
    is_present = any(find_matches() for find_matches in searches)
    cause = "only inside another word or number" if is_present else "not in the passage"
    return Span(answer.text, None), f"the answer is {cause}"


def _build_span(text: str, context: str, match: Bounds, cause: str | None) -> tuple[Span, str | None]:
    span = Span(context[match[0] : match[1]], match[0])
    return span, cause if span.text == text else "the letter case, Unicode form or typography differed"


def _match_by_offset(matches: list[Bounds], context: str, offset: int) -> tuple[Bounds, str] | None:
    """The match that the offset points at, if all conventions that reach a match agree on it."""
    causes: dict[Bounds, str] = {}
    for cause, count in {"the answer had white space around it": len, **OFFSET_UNITS}.items():
        index = bisect_left(matches, offset, key=lambda match: count_units_before(context, count, match[0]))
        if index < len(matches) and count_units_before(context, count, matches[index][0]) == offset:
            if count is len:
                return matches[index], cause
            causes.setdefault(matches[index], cause)
    return causes.popitem() if len(causes) == 1 else None


def _find_all(text: str, context: str) -> Iterator[int]:
    start = context.find(text)
    while start >= 0:
        yield start
        start = context.find(text, start + 1)


def _find_exact(text: str, context: str) -> list[Bounds]:
    return [(start, start + len(text)) for start in _find_all(text, context)]


def _fold_text(text: str) -> str:
    """Ignore case, normal form, invisible characters, and the style of spaces, quotes and dashes."""
    caseless = unicodedata.normalize("NFKD", WHITE_SPACE.sub(" ", text)).casefold()
    return unicodedata.normalize("NFKD", caseless).translate(PLAIN_TYPOGRAPHY)


@lru_cache(maxsize=1)  # The questions on a passage come one after another.
def _fold_context(context: str) -> tuple[str, "array[int]"]:
    """The folded text, and the offset in it of each of the passage's characters."""
    width_by_character = {character: len(_fold_text(character)) for character in set(context)}
    widths = list(map(width_by_character.__getitem__, context))
    for run in re.finditer(r"(?<=\s)\s+", context):
        widths[run.start() : run.end()] = [0] * len(run[0])
    return _fold_text(context), array("q", accumulate(widths, initial=0))


def _find_folded(text: str, context: str) -> list[Bounds]:
    (folded, offsets), folded_text = _fold_context(context), _fold_text(text)
    matches = []
    for found in _find_all(folded_text, folded) if folded_text else ():
        start, end = bisect_right(offsets, found) - 1, bisect_left(offsets, found + len(folded_text))
        if (offsets[start], offsets[end]) == (found, found + len(folded_text)):
            matches.append((start, end))
    return matches


def _get_inner_boundaries(context: str, match: Bounds) -> list[int]:
    return [index for index in match if 0 < index < len(context)]


def _has_valid_boundaries(context: str, match: Bounds) -> bool:
    """Whether the match leaves every mark with its letter and every number in one piece."""
    for index in _get_inner_boundaries(context, match):
        # Hangul's vowels and finals, once decomposed, belong to their syllable as marks do to a letter.
        if unicodedata.category(context[index])[0] == "M" or "\u1160" <= context[index] <= "\u11ff":
            return False
        numbers = NUMBER.finditer(context, max(index - 2, 0), index + 2)
        if any(number.start() < index < number.end() for number in numbers):
            return False
    return True


def _is_whole_word(context: str, match: Bounds) -> bool:
    return _has_valid_boundaries(context, match) and not any(
        _has_case(context[index - 1]) and _has_case(context[index])
        for index in _get_inner_boundaries(context, match)
    )


def _splits_caseless_word(context: str, match: Bounds) -> bool:
    """Such a match may be right, as after an Arabic prefix, but a separate word is more likely."""
    pairs = (context[index - 1 : index + 1] for index in _get_inner_boundaries(context, match))
    return any(CASELESS_LETTERS.match(pair) and not UNSPACED_CHARACTER.search(pair) for pair in pairs)


def _is_valid_subword(context: str, match: Bounds) -> bool:
    """Finnish and Russian inflect the answer, and German joins it to its neighbours."""
    return match[1] - match[0] >= MIN_SUBWORD_LENGTH and _has_valid_boundaries(context, match)


def _has_case(character: str) -> bool:
    """Scripts without case often join words, so only the others show where a word ends."""
    return character.islower() or character.isupper()
