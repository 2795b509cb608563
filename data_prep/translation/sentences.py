"""Splits text into sentences, and detects the ways in which their translation fails without an error."""

import re
from collections.abc import Iterator
from itertools import pairwise

import regex
import sentencex

from tea_qa.corpus.languages import detect_other_language, get_related_languages

Range = tuple[int, int]

# Sentence-level models lose clauses in longer input. This is also within every service's limits.
MAX_SENTENCE_LENGTH = 500
MIN_LENGTH_RATIO = 0.35
MAX_LENGTH_RATIO = 3.0
# Short sentences vary too much in length for a ratio alone to be meaningful.
LENGTH_TOLERANCE = 20
# The length of a repetition that is still normal, as in a long number.
REPETITION_TOLERANCE = 10

# sentencex takes quadratic time, and pairs quotation marks over any distance, so it gets a line in blocks.
BLOCK_LENGTH = 4000

# A line break ends a heading or a list item, unless lower case follows, as in wrapped text.
_LINE_END = regex.compile(r"\n(?![ \t]*+\p{Ll})|\Z")
_ABBREVIATION_BEFORE_NUMBER = regex.compile(r"(?<=\b(?:\p{Lu}\p{Ll}{0,3}|\p{Ll}{1,2})\.\s*)\d")
_SPLIT_POINTS_BY_PRIORITY = [
    regex.compile(pattern, regex.REVERSE)
    for pattern in (r"[.!?;:]\s|[。；]", r",\s|[，、،]", r"\s", r"\P{M}(?!\p{M})")
]
_SEPARATORS = regex.compile(r"[\s\p{Cc}\p{Cs}\uffff]+")
_REPETITION = re.compile(r"(.{1,60}?)\1\1\1+", re.DOTALL)
_SYLLABLE = regex.compile(r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}\p{Ethiopic}]")
# A word in lower case, or two letters of a script without case.
_PROSE_WORD = regex.compile(r"(?<!\S)\p{Ll}|(?:\p{Lo}\p{M}*){2}")
_ERROR_PHRASE = re.compile(
    r"server error|bad gateway|gateway time|service (?:temporarily )?unavailable|too many requests"
    r"|that.s an error|try again later|something went wrong|unusual traffic|rate limit|quota exceeded"
)
_ERROR_WORD = re.compile(rf"\b(?:error|http|forbidden)\b|{_ERROR_PHRASE.pattern}")
_STATUS_CODE = re.compile(r"\b(?:40\d|429|50\d)\b")
_ERROR_MARKUP = re.compile(r'<html|<!doctype|\{\s*"error"')


def split_sentences(text: str, language: str) -> list[Range]:
    """Character ranges, in order, with only white space outside them."""
    ends = [0]
    for line_end in _LINE_END.finditer(text):
        ends += [*_find_sentence_ends(text, ends[-1], line_end.start(), language), line_end.end()]
    return [sentence for start, end in pairwise(ends) for sentence in _split_long_sentence(text, start, end)]


def _find_sentence_ends(text: str, start: int, line_end: int, language: str) -> Iterator[int]:
    """The end offset of each sentence of `text[start:line_end]`."""
    while start < line_end:
        stop = min(line_end, start + BLOCK_LENGTH)
        boundaries = sentencex.get_sentence_boundaries(language, text[start:stop])[:-1]
        ends = [start + boundary["end_index"] for boundary in boundaries]
        ends = [end for end in ends if not _ABBREVIATION_BEFORE_NUMBER.match(text, end)]  # "Vol. 2"
        yield from ends
        # The next block starts with the sentence that this one truncated.
        start = ends[-1] if ends and stop < line_end else stop
    yield line_end


def _split_long_sentence(text: str, start: int, end: int) -> Iterator[Range]:
    while start < end:
        stop = min(end, start + MAX_SENTENCE_LENGTH)
        if stop < end:
            earliest = start + MAX_SENTENCE_LENGTH // 3
            matches = (pattern.search(text, earliest, stop + 1) for pattern in _SPLIT_POINTS_BY_PRIORITY)
            stop = next((min(match.end(), stop) for match in matches if match), stop)
        segment = text[start:stop]
        if segment.strip():
            yield stop - len(segment.lstrip()), start + len(segment.rstrip())
        start = stop


def collapse_white_space(text: str) -> str:
    """Control characters count as white space."""
    return _SEPARATORS.sub(" ", text).strip()


def detect_fault(sentence: str, translation: str | None, source: str, target: str) -> str | None:
    """What is wrong with the `translation` of `sentence` from language `source` to `target`, or None."""
    if translation is None:
        return "cut off"
    if not any(map(str.isalnum, translation)):
        return "empty"
    if is_error_page(sentence, translation, target):
        return "replaced by an error page"
    excess = _measure_repetition(translation) - REPETITION_TOLERANCE
    if excess > 0 and excess > 2 * _measure_repetition(sentence):
        return "looping"
    expected_length, length = _measure_length(sentence), _measure_length(translation)
    if length < MIN_LENGTH_RATIO * (expected_length - LENGTH_TOLERANCE):
        return "cut off"
    if length > MAX_LENGTH_RATIO * expected_length + LENGTH_TOLERANCE:
        return "overlong"
    return detect_language_fault(sentence, translation, source, target)


def detect_language_fault(text: str, translation: str, source: str, target: str) -> str | None:
    """Whether `translation` is a copy of `text`, or is otherwise not in the language `target`."""
    words, output_words = text.split(), translation.split()
    if output_words != words:
        detected = detect_other_language([translation], target)
        if detected and detected not in get_related_languages(source):
            # A correct translation copies what `text` quotes in a third language.
            new_words = [word for word in output_words if word not in words]
            detected = detect_other_language([" ".join(new_words)], target)
        return "in the wrong language" if detected else None
    # Names, titles and short phrases may stay the same; a question hardly ever does.
    min_word_count = 2 if text.endswith("?") else max(4, len(words) / 2)
    may_stay_unchanged = (
        count_prose_words(text) < min_word_count
        or get_related_languages(source) & get_related_languages(target)
        or detect_other_language([text], source)  # A quotation.
    )
    return None if may_stay_unchanged else "identical to its input"


def is_error_page(sentence: str, translation: str, target: str) -> bool:
    """Only what `sentence` lacks is evidence, since a text may be about errors."""

    def is_added(pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(translation.lower())) and not pattern.search(sentence.lower())

    # An English error phrase alone may be a correct translation into English.
    return (
        is_added(_ERROR_MARKUP)
        or (target != "en" and is_added(_ERROR_PHRASE))
        or (is_added(_ERROR_WORD) and is_added(_STATUS_CODE))
    )


def count_prose_words(text: str) -> int:
    return len(_PROSE_WORD.findall(text))


def _measure_repetition(text: str) -> int:
    return max((len(match[0]) for match in _REPETITION.finditer(text)), default=0)


def _measure_length(text: str) -> float:
    """A character that writes a whole syllable counts as 2.5 letters."""
    return len(text) + 1.5 * len(_SYLLABLE.findall(text))
