"""The ways in which tools count offsets, and which of them a file of spans without text uses."""

import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import regex

from tea_qa.corpus.languages import UNSPACED_CHARACTER

# How other tools count the text before an answer.
OFFSET_UNITS: dict[str, Callable[[str], int]] = {
    "the offset counted UTF-8 bytes": lambda before: len(before.encode()),
    "the offset counted UTF-16 units": lambda before: len(before.encode("utf-16-le")) // 2,
    "the offset counted CRLF as one character": lambda before: len(before) - before.count("\r\n"),
    "the offset counted line ends as CRLF": lambda before: len(before.replace("\n", "\r\n")),
    "the offset skipped the passage's leading white space": lambda before: len(before.lstrip()),
    "the offset counted composed letters": lambda before: len(unicodedata.normalize("NFC", before)),
    "the offset counted decomposed letters": lambda before: len(unicodedata.normalize("NFD", before)),
}
# A block ends before a letter or digit that composes with nothing, so the units of blocks add up.
BLOCK = regex.compile(r".{1,500}.*?(?=[^\W\p{M}\p{Join_Control}\u1160-\u11ff]|\Z)", regex.DOTALL)
SPAN_SAMPLE_SIZE = 50
# Of the spans that a convention changes, it must put this fraction on word boundaries.
MIN_ALIGNED_FRACTION = 0.9
# Offsets that count tokens split a word in about 9 of 10 spans. Affixes and slips split far fewer.
MAX_MISALIGNED_FRACTION = 2 / 3
# Korean answers end before a particle, inside the word.
INSIDE_WORD = regex.compile(r"[^\W\p{Hangul}]{2}")

# A passage, and a start and an end in it.
OffsetSpan = tuple[str, int, int]


def count_units_before(context: str, count_units: Callable[[str], int], index: int) -> int:
    """Equals `count_units(context[:index])`, in a time that does not grow with the passage."""
    starts, unit_counts = _index_blocks(context, count_units)
    block = bisect_right(starts, index) - 1
    return unit_counts[block] + count_units(context[starts[block] : index])


@lru_cache(maxsize=len(OFFSET_UNITS) + 1)  # The questions on a passage are consecutive.
def _index_blocks(context: str, count_units: Callable[[str], int]) -> tuple[list[int], list[int]]:
    """The offset of each block, in characters and in units."""
    blocks = BLOCK.findall(context)
    return [0, *accumulate(map(len, blocks))], [0, *accumulate(map(count_units, blocks))]


class OffsetConvention(NamedTuple):
    """`cause` is None for the usual one: characters, with the end exclusive."""

    cause: str | None = None
    count_units: Callable[[str], int] = len
    end_shift: int = 0

    def convert_span(self, context: str, start: int, end: int) -> tuple[int, int]:
        """The bounds in characters. They exceed the passage's length where the offsets do."""
        return self._convert_offset(context, start), self._convert_offset(context, end + self.end_shift)

    def _convert_offset(self, context: str, offset: int) -> int:
        if self.count_units is len:
            return offset
        count_before = partial(count_units_before, context, self.count_units)
        index = bisect_right(range(len(context) + 1), offset, key=count_before) - 1
        return index if count_before(index) == offset else index + 1


def detect_offset_convention(spans: Sequence[OffsetSpan]) -> OffsetConvention | None:
    """Annotators select whole words, so a wrong convention shows as spans that split words.

    None where most spans do so under every convention.
    """
    usual = OffsetConvention()
    misaligned = [span for span in spans if not _is_aligned(*span)]
    if not misaligned:
        return usual
    # A convention may change only the few passages that have an emoji, so those spans are sampled apart.
    sample = list(dict.fromkeys([*misaligned[:SPAN_SAMPLE_SIZE], *spans[:SPAN_SAMPLE_SIZE]]))
    conventions = [OffsetConvention(cause, count_units) for cause, count_units in OFFSET_UNITS.items()]
    for convention in (*conventions, OffsetConvention("the end offset was inclusive", end_shift=1)):
        changes = [
            (_is_aligned(context, start, end), _is_aligned(context, *bounds))
            for context, start, end in sample
            if (bounds := convention.convert_span(context, start, end)) != (start, end)
        ]
        before, after = (sum(change[index] for change in changes) for index in (0, 1))
        if after > 2 * before and after >= MIN_ALIGNED_FRACTION * len(changes):
            return convention
    return None if len(misaligned) > max(1, MAX_MISALIGNED_FRACTION * len(spans)) else usual


def _is_aligned(context: str, start: int, end: int) -> bool:
    boundaries = (context[index - 1 : index + 1] for index in (start, end) if index)
    return end <= len(context) and not any(
        INSIDE_WORD.match(pair) and not UNSPACED_CHARACTER.search(pair) for pair in boundaries
    )
