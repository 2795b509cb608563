"""Merge and divide training data. Rows are selected by hash, so by neither seed, method nor file order."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from tea_qa.corpus.example import Example, group_by_language
from tea_qa.corpus.reading import Corpus
from tea_qa.corpus.validation import find_misalignment, normalize_text, validate_alignment
from tea_qa.errors import UserError

HELD_OUT_FRACTION = 0.1
MAX_CALIBRATION_FRACTION = 0.05
MIN_CALIBRATION_ROWS = 30
# Two languages of one file that are aligned for this many rows are meant to be parallel.
PARALLEL_PREFIX_ROWS = 30


def limit_per_language(examples: list[Example], limit: int | None) -> list[Example]:
    """Keep `limit` rows of each language, in their order. Parallel files keep the same questions."""
    if limit is None:
        return examples
    kept_ids = {
        language: set(heapq.nsmallest(limit, (row.id for row in rows), key=_hash_text))
        for language, rows in group_by_language(examples).items()
    }
    return [example for example in examples if example.id in kept_ids[example.language]]


def select_calibration_rows(examples: Sequence[Example], limit: int) -> list[Example]:
    """Whole passages with at most `limit` questions, or none if too few can be spared."""
    limit = min(limit, int(MAX_CALIBRATION_FRACTION * len(examples)))
    by_passage = defaultdict(list)
    for example in examples:
        by_passage[example.context].append(example)
    selected: list[Example] = []
    for context in sorted(by_passage, key=_hash_text):
        if len(selected) + len(by_passage[context]) <= limit:
            selected += by_passage[context]
    return selected if len(selected) >= MIN_CALIBRATION_ROWS else []


def merge_corpora(corpora: Sequence[Corpus]) -> Corpus:
    """Separately labelled files reuse ids such as 1, 2, 3. A later file's number then prefixes its ids."""
    merged, *others = corpora
    for number, corpus in enumerate(others, 2):
        # Across languages, explicit ids link a question to its translations.
        keys = {(example.language, example.id) for example in merged.examples}
        has_collision = not corpus.has_ids or any((e.language, e.id) in keys for e in corpus.examples)
        prefix = f"{number}-" if has_collision else ""
        merged = replace(
            merged,
            examples=merged.examples + [replace(e, id=prefix + e.id) for e in corpus.examples],
            trainable=merged.trainable + [replace(e, id=prefix + e.id) for e in corpus.trainable],
            merged_rows=merged.merged_rows
            | {(language, prefix + row) for language, row in corpus.merged_rows},
            has_ids=merged.has_ids and corpus.has_ids,
            reused_ids=merged.reused_ids | ({} if prefix else corpus.reused_ids),
        )
    return merged


def split_by_passage(
    originals: Corpus, translations: list[Corpus], source_language: str
) -> tuple[list[Example], list[Example]]:
    """Hold out a tenth of the passages, with their translations. Return the training and the test rows."""
    normalize = cache(normalize_text)
    partners = _find_partners(originals, translations, source_language)
    linked = {normalize(row.context) for row in partners}
    held_out: set[str] = set()
    for language, rows in group_by_language(originals.examples).items():
        is_source = language == source_language
        contexts = {row.context for row in rows if row.answers is not None}
        # One spelling of each passage. A translated passage follows its source.
        spellings = {normalize(context): context for context in sorted(contexts)}
        candidates = [text for key, text in spellings.items() if is_source or key not in linked]
        count = max(round(HELD_OUT_FRACTION * len(candidates)), int(is_source))
        held_out.update(map(normalize, heapq.nsmallest(count, candidates, key=_hash_text)))
    held_out |= {normalize(row.context) for row in partners if normalize(partners[row].context) in held_out}

    corpora = [originals, *translations]
    training = [
        row for corpus in corpora for row in corpus.trainable if normalize(row.context) not in held_out
    ]
    if not any(row.is_original for row in training):
        raise UserError(f"{originals.name} has one passage, too few to hold one out. Give --eval_files.")
    # Where languages divide their passages differently, a row's source may still be a training row.
    test = [
        row
        for corpus in corpora
        for row in corpus.examples
        if row.answers is not None
        and {normalize(e.context) for e in (row, partners.get(row, row))} <= held_out
    ]
    return training, test


def _find_partners(
    originals: Corpus, translations: Iterable[Corpus], source_language: str
) -> dict[Example, Example]:
    """Maps each row that translates another to that row, which is in the source language if possible."""
    groups = group_by_language(originals.examples)
    partners: dict[Example, Example] = {}
    # By id, and by index within a language for a multilingual file without ids.
    known: dict[str | int, Example] = {}
    for rows in (groups.pop(source_language), *groups.values()):
        # Rows that were merged on reading still take an index.
        merged = [number for language, number in originals.merged_rows if language == rows[0].language]
        numbers = sorted([row.id for row in rows] + merged, key=lambda number: (len(number), number))
        indices = {number: index for index, number in enumerate(numbers)}
        keyed = {row.id if originals.has_ids else indices[row.id]: row for row in rows}
        pairs = [(known[key], row) for key, row in keyed.items() if key in known]
        cause = find_misalignment(pairs, not originals.has_ids)
        if not cause:
            partners |= {row: partner for partner, row in pairs}
        elif not originals.has_ids and not find_misalignment(pairs[:PARALLEL_PREFIX_ROWS], True):
            raise UserError(
                f"{originals.name} has no ids, and its {rows[0].language} rows are misaligned with its "
                f"{pairs[0][0].language} rows: {cause}. Give parallel questions the same id."
            )
        known = keyed | {row.id: row for row in rows} | known
    for corpus in translations:
        if not any(row.id in known for row in corpus.examples):
            raise UserError(
                f"{corpus.name} shares no id with {originals.name}, so the same passages cannot be held out "
                "of both for testing. Give --eval_files."
            )
        validate_alignment(originals, corpus)
        partners |= {row: known[row.id] for row in corpus.examples if row.id in known}
    return partners


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
