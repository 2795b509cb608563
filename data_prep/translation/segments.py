"""Texts as lists of sentences, translated in place with the user's glossary enforced."""

import re
import sys
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence

from data_prep.translation.glossary import Glossary, TermMatch
from data_prep.translation.sentences import (
    Range,
    collapse_white_space,
    detect_language_fault,
    split_sentences,
)
from data_prep.translation.translator import Passage, Translation, Translator
from tea_qa.errors import escape_control_characters

# A shorter sentence may give too little evidence of its language.
MIN_IDENTIFIABLE_LENGTH = 60
MAX_LISTED_TERMS = 10
_WHITE_SPACE = re.compile(r"\s+")


class SegmentedText:
    """A text that is split only once, so that its sentences stay paired through several translators."""

    def __init__(self, original: str, language: str, glossary: Glossary) -> None:
        self.original = original
        self.ranges = _merge_split_terms(split_sentences(original, language), glossary.find(original))
        self.sentences = [original[start:end] for start, end in self.ranges]
        self.faults: dict[Range, str] = {}

    def get_inputs(self) -> list[str]:
        """The sentences as a translator receives them: single lines without control characters."""
        return list(map(collapse_white_space, self.sentences))

    def apply_translations(self, translations: Mapping[str, Translation], translator: Translator) -> None:
        """Replace each sentence with its translation, and omit those that failed."""
        inputs, outputs, ranges = [], [], []
        for sentence_range, sentence in zip(self.ranges, self.get_inputs(), strict=True):
            result = translations.get(sentence, {"text": sentence})
            if "fault" in result:
                self.faults[sentence_range] = result["fault"]
            else:
                inputs.append(sentence)
                outputs.append(result["text"])
                ranges.append(sentence_range)
        fault = None
        # A minority of its sentences does not represent a text, and neither does an unchanged half.
        if self.faults and len(self.faults) + (outputs == inputs) > len(ranges):
            fault = next(iter(self.faults.values()))
        elif len(inputs) > 1 and max(map(len, inputs)) < MIN_IDENTIFIABLE_LENGTH:
            texts = " ".join(inputs), " ".join(outputs)
            fault = detect_language_fault(*texts, translator.source, translator.target)
        self.sentences, self.ranges = outputs, ranges
        if fault:
            self.sentences, self.ranges, self.faults = [], [], {(0, len(self.original)): fault}

    def get_faults(self, start: int, end: int) -> list[str]:
        """The faults of the omitted sentences that overlap `original[start:end]`."""
        return [fault for (first, last), fault in self.faults.items() if first < end and start < last]

    def join_sentences(self) -> tuple[str, tuple[tuple[Range, Range], ...]]:
        """The text with the original's separators, and each sentence's range in the original and in it."""
        parts, range_pairs, offset, separator = [], [], 0, ""
        for (start, end), sentence in zip(self.ranges, self.sentences, strict=True):
            parts += [separator, sentence]
            offset += len(separator) + len(sentence)
            range_pairs.append(((start, end), (offset - len(sentence), offset)))
            white_space = _WHITE_SPACE.match(self.original, end)
            separator = white_space[0] if white_space else " "  # Some scripts have no separator.
        return "".join(parts), tuple(range_pairs)


def _merge_split_terms(sentences: Sequence[Range], terms: Iterable[TermMatch]) -> list[Range]:
    """Rejoin the sentences that were split inside a term, as after the first word of "Go! Mobile"."""
    inner_offsets = {offset for term in terms for offset in range(term.start + 1, term.end)}
    merged: list[Range] = []
    for start, end in sentences:
        merged.append((merged.pop()[0] if start in inner_offsets else start, end))
    return merged


def translate_in_place(
    passages: Sequence[tuple[SegmentedText, list[SegmentedText]]], translator: Translator
) -> None:
    """`passages` has each context with its questions."""
    inputs = [
        Passage(
            context.get_inputs(), [sentence for question in questions for sentence in question.get_inputs()]
        )
        for context, questions in passages
    ]
    results = translator.translate_passages(inputs)
    if translator.glossary.translations:
        results = _restore_missing_terms(inputs, results, translator)
        _report_terms(inputs, results, translator)
    for (context, questions), translations in zip(passages, results, strict=True):
        for text in (context, *questions):
            text.apply_translations(translations, translator)
    translator.release()


def _restore_missing_terms(
    passages: Sequence[Passage], results: Sequence[Mapping[str, Translation]], translator: Translator
) -> list[Mapping[str, Translation]]:
    """Translate each sentence that lost a term again, with placeholders for its terms.

    Placeholders hide a term's gender and meaning from the translator, so they are not the first attempt.
    """
    glossary = translator.glossary
    masks = [
        {
            sentence: glossary.mask_terms(sentence)
            for sentence in passage.context + passage.questions
            if sentence in translations
            and glossary.find_missing(sentence, translations[sentence].get("text", ""))
        }
        for passage, translations in zip(passages, results, strict=True)
    ]
    masked_passages = [
        Passage(
            *([masked[sentence] for sentence in sentences if sentence in masked] for sentences in passage)
        )
        for passage, masked in zip(passages, masks, strict=True)
    ]
    masked_results = translator.translate_passages(masked_passages)
    merged: list[Mapping[str, Translation]] = []
    for translations, masked, masked_translations in zip(results, masks, masked_results, strict=True):
        restored: dict[str, Translation] = {
            sentence: {"text": text}
            for sentence in masked
            if (
                text := glossary.unmask_terms(sentence, masked_translations[masked[sentence]].get("text", ""))
            )
        }
        # Passages may share one mapping of the whole corpus, which must not be copied for each.
        merged.append(ChainMap(restored, translations))  # type: ignore[arg-type]
    return merged


def _report_terms(
    passages: Sequence[Passage], results: Sequence[Mapping[str, Translation]], translator: Translator
) -> None:
    glossary = translator.glossary
    found: Counter[str] = Counter()
    missing: Counter[str] = Counter()
    for passage, translations in zip(passages, results, strict=True):
        for sentence in passage.context + passage.questions:
            if text := translations.get(sentence, {}).get("text"):
                found.update(match.term for match in glossary.find(sentence))
                missing.update(glossary.find_missing(sentence, text))
    lines = [
        f"Glossary {translator.source} → {translator.target}: {len(found):,} of "
        f"{len(glossary.translations):,} terms occur, {found.total():,} times; "
        f"{missing.total():,} occurrences did not survive",
        *(f"  missing {count:,}: {term}" for term, count in missing.most_common(MAX_LISTED_TERMS)),
    ]
    print(escape_control_characters("\n".join(lines)), file=sys.stderr)
