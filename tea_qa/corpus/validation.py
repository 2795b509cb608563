"""Checks on what a corpus is used for and on joins and leaks between corpora, and `tea-qa check`."""

import argparse
import hashlib
import logging
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from statistics import correlation, median
from typing import NamedTuple, Self
from unicodedata import decimal, normalize

from tea_qa.corpus.example import Example, group_by_language
from tea_qa.corpus.fields import add_column_mapping_flag, format_columns
from tea_qa.corpus.languages import UNSPACED_CHARACTER, is_unspaced
from tea_qa.corpus.reading import Corpus, ValidationIssue, read_corpus
from tea_qa.errors import UserError, escape_control_characters
from tea_qa.flags import add_corpus_arguments

SCRIPT_SAMPLE_ROWS = 50
# An answer of this fraction of its passage gives the whole passage an F1 of 80.
MAX_ANSWER_FRACTION = 2 / 3
# Log-likelihood ratios for misalignment, of a text that differs from its partner and of one that does not.
QUESTION_WEIGHTS = (1.5, -0.45)
PASSAGE_WEIGHTS = (2.5, -1.1)
MIN_CORRELATION, MIN_Z_SCORE = 0.5, 4
MIN_CORRELATION_ROWS = 30
ROW_LIMIT = 3


def validate_unique_ids(examples: Iterable[Example]) -> None:
    for (language, example_id), count in Counter((e.language, e.id) for e in examples).items():
        if count > 1:
            raise UserError(
                f"{count} questions in the language {language} have the id {example_id!r}. If the files are "
                "in different languages, name each as LANG=FILE. Otherwise give every question a unique id: "
                "rows without one are numbered from 1 in each file."
            )


def validate_unambiguous_ids(corpus: Corpus, keys: Iterable[tuple[str, str]]) -> None:
    """Refuse to join or score by a (language, id) that different questions of `corpus` share."""
    for language, example_id in keys:
        if locations := corpus.reused_ids.get((language, example_id)):
            raise UserError(
                f"{corpus.name}: the id {example_id!r} belongs to different questions ({locations[0]} and "
                f"{locations[1]}), so a join or a score by that id is ambiguous. Give each a unique id."
            )


def validate_answers_are_read(corpus: Corpus) -> None:
    if columns := corpus.answer_like_columns:
        raise UserError(
            f"{corpus.name}: no answer was read, but the fields {format_columns(columns)} may hold them. "
            "Give --column_mapping answers=COLUMN, or --column_mapping answers= if the file has none."
        )


def validate_trainable(corpus: Corpus) -> None:
    validate_answers_are_read(corpus)
    labelled_count = sum(bool(example.answers) for example in corpus.examples)
    usable_count = sum(bool(example.answers) for example in corpus.trainable)
    if not corpus.trainable or 2 * usable_count < labelled_count:
        raise UserError(
            f"{corpus.name} cannot be trained on: {usable_count:,} of its {len(corpus.examples):,} questions "
            "have a usable answer. `tea-qa check` lists the causes, and `tea-qa project` finds the answers "
            "in a translation that lacks them."
        )
    _validate_extractive(corpus)


def get_scorable_examples(corpora: Sequence[Corpus]) -> list[Example]:
    """The labelled examples. Scoring the others as unanswerable would reward abstaining."""
    for corpus in corpora:
        validate_scorable(corpus)
        if corpus.unlabelled:
            warning = (
                f"{corpus.name}: {len(corpus.unlabelled):,} of {len(corpus.examples):,} questions are not "
                "labelled, and are not scored. `tea-qa check` lists them."
            )
            logging.getLogger(__name__).warning(escape_control_characters(warning))
    examples = [example for corpus in corpora for example in corpus.examples if example.answers is not None]
    validate_unique_ids(examples)
    return examples


def validate_scorable(corpus: Corpus) -> None:
    validate_answers_are_read(corpus)
    if not any(span.text.strip() for example in corpus.examples for span in example.answers or ()):
        raise UserError(
            f"{corpus.name} cannot be scored: its answers are all missing or blank. Some benchmarks hide "
            "their test answers; use the file that has them, or `tea-qa predict`."
        )
    validate_script(corpus)
    _validate_extractive(corpus)


def validate_script(corpus: Corpus) -> None:
    """A Chinese file read as English would get a plausible but meaningless score."""
    sample = corpus.examples[:SCRIPT_SAMPLE_ROWS]
    text = "".join(example.context[:500] for example in sample if not is_unspaced(example.language))
    if not corpus.source.language and len(UNSPACED_CHARACTER.findall(text)) > len(text) / 3:
        raise UserError(
            f"{corpus.name} is in a script without spaces, so its score depends on its language. "
            f"Name that, as in zh={corpus.name}."
        )


def _validate_extractive(corpus: Corpus) -> None:
    get_stripped_length = cache(lambda context: len(context.strip()))
    answerable = [example for example in corpus.examples if example.answers]
    count = sum(
        any(
            len(span.text) >= MAX_ANSWER_FRACTION * get_stripped_length(example.context)
            and normalize_text(span.text) in normalize_text(example.context)
            for span in example.answers or ()
        )
        for example in answerable
    )
    if 2 * count > len(answerable):
        raise UserError(
            f"{corpus.name}: in {count:,} of {len(answerable):,} questions the answer is all or most of the "
            "passage, so returning the passage would outscore a trained model. Such data, as in an FAQ, "
            "calls for retrieval, not extractive question answering."
        )


def validate_alignment(source: Corpus, other: Corpus) -> None:
    """Raise UserError unless the rows that a join by id would pair are translations of each other."""
    for corpus, partner_corpus in ((source, other), (other, source)):
        # A file written from `corpus` has its unique ids, such as 7#1, and joins with it.
        ids = {e.id for e in partner_corpus.examples} | {key[1] for key in partner_corpus.reused_ids}
        validate_unambiguous_ids(corpus, (key for key in corpus.reused_ids if key[1] in ids))
    by_key = {(example.language, example.id): example for example in source.examples}
    by_id = {example.id: example for example in reversed(source.examples)}
    groups = defaultdict(list)
    for example in other.examples:
        if partner := by_key.get((example.language, example.id), by_id.get(example.id)):
            groups[partner.language, example.language].append((partner, example))
    by_row_number = not (source.has_ids and other.has_ids)
    source_count, other_count = (len(corpus.examples) + len(corpus.merged_rows) for corpus in (source, other))
    for pairs in groups.values():
        cause = find_misalignment(pairs, by_row_number)
        if not other.has_ids and other_count != source_count:
            cause = f"they have {other_count:,} and {source_count:,} rows"
        if cause:
            raise UserError(
                f"{other.name} and {source.name} cannot be joined by "
                f"{'row number, as ids are missing' if by_row_number else 'id'}: {cause}. "
                "Give each question the same unique id in both files."
            )


def find_misalignment(pairs: Sequence[tuple[Example, Example]], by_row_number: bool) -> str | None:
    """Why these pairs cannot be translations of each other, or None.

    Under explicit ids only the questions must correspond, as MLQA's passages are not translations.
    """
    if not pairs:
        return None
    checks = [("question", pairs, QUESTION_WEIGHTS)]
    if by_row_number:
        # Whether each side starts a new passage. A translator may vary one passage, or merge two
        # near-duplicates, but only a shift does both.
        boundaries = [
            (tuple(old.context != new.context for old, new in zip(previous, pair, strict=True)), pair)
            for previous, pair in pairwise(pairs)
        ]
        unmatched = [(starts, pair[1].id) for starts, pair in boundaries if starts[0] != starts[1]]
        if len({starts for starts, _ in unmatched}) > 1:
            return f"a passage starts at row {unmatched[0][1]} in only one of them"
        first_pairs = [*pairs[:1], *(pair for starts, pair in boundaries if any(starts))]
        checks.append(("context", first_pairs, PASSAGE_WEIGHTS))
    for field, checked, weights in checks:
        texts = [(getattr(source, field), getattr(other, field)) for source, other in checked]
        if (index := _find_mismatched_range(texts, weights)) is not None:
            return f"from id {checked[index][1].id!r} on, their {field}s differ in length or in numbers"
    return None


def _find_mismatched_range(texts: Sequence[tuple[str, str]], weights: tuple[float, float]) -> int | None:
    """The index from which too many pairs differ for translations, by a cumulative sum (CUSUM) test."""
    ratio = median((len(other) + 1) / (len(source) + 1) for source, other in texts)
    threshold = math.log(len(texts)) + 3
    total, start = 0.0, 0
    for index, (source, other) in enumerate(texts):
        shorter, longer = sorted((len(source), len(other) / ratio))
        numbers = _find_numbers(source), _find_numbers(other)
        differs = longer > 1.35 * shorter + 8 or (all(numbers) and numbers[0].isdisjoint(numbers[1]))
        total += weights[0] if differs else weights[1]
        if total <= 0:
            total, start = 0.0, index + 1
        elif total > threshold:
            return start
    return None


def _find_numbers(text: str) -> set[str]:
    """Digit sequences of any script, in ASCII. Single digits are skipped: translators often spell them."""
    return {"".join(str(decimal(digit)) for digit in number) for number in re.findall(r"\d\d+", text)}


def join_pairs(
    originals: Sequence[Example], backtranslations: Sequence[Example]
) -> dict[tuple[str, str], Example]:
    """The back-translation of each original that has one, under the original's (language, id)."""
    validate_unique_ids(backtranslations)
    by_key = {(example.language, example.id): example for example in backtranslations}
    keys = [(example.language, example.id) for example in originals]
    pairs = {key: by_key[key] for key in keys if key in by_key}
    if not pairs:
        raise UserError(
            "no back-translation has the language and id of an original: the back-translations start with "
            f"{list(by_key)[:2]} and the originals with {keys[:2]}. Make them from the same training file."
        )
    return pairs


def normalize_text(text: str) -> str:
    """Equal for texts that differ only in Unicode form, letter case or white space."""
    return " ".join(normalize("NFKC", text).casefold().split())


class Fingerprint(NamedTuple):
    """What leak detection needs of a row, without its text. Stored in `run.json`."""

    language: str
    id_hash: str
    text_hash: str
    numbers_hash: str  # Of the numbers in the passage; empty where it has none.
    question_length: int
    context_length: int

    @classmethod
    def parse(cls, serialized: str) -> Self:
        language, id_hash, text_hash, numbers_hash, *lengths = serialized.split(",")
        return cls(language, id_hash, text_hash, numbers_hash, *map(int, lengths))

    def serialize(self) -> str:
        return ",".join(map(str, self))


def compute_fingerprints(examples: Sequence[Example]) -> list[Fingerprint]:
    passages = {
        context: (_hash_text(normalize_text(context)), _hash_text(" ".join(sorted(_find_numbers(context)))))
        for context in {example.context for example in examples}
    }
    fingerprints = []
    for example in examples:
        passage_hash, numbers_hash = passages[example.context]
        text_hash = _hash_text(passage_hash + normalize_text(example.question))
        hashes = _hash_text(example.id), text_hash, numbers_hash
        fingerprints.append(
            Fingerprint(example.language, *hashes, len(example.question), len(example.context))
        )
    return fingerprints


def _hash_text(text: str) -> str:
    return text and hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=7).hexdigest()


def find_leaked(examples: Sequence[Example], others: Sequence[Fingerprint]) -> set[Example]:
    """The examples that occur in `others`: the same question on the same passage, or its translation."""
    if not others:
        return set()
    fingerprints = dict(zip(examples, compute_fingerprints(examples), strict=True))
    text_hashes = {other.text_hash for other in others}
    leaked = {example for example, row in fingerprints.items() if row.text_hash in text_hashes}
    for language, other_rows in group_by_language(others).items():
        by_id = {other.id_hash: other for other in other_rows}
        by_number = {str(number): other for number, other in enumerate(other_rows, 1)}
        for rows in group_by_language(e for e in examples if e.language != language).values():
            joins = [{row: other for row in rows if (other := by_id.get(fingerprints[row].id_hash))}]
            # A translation may keep the order but not the ids.
            if len(rows) == len(other_rows):
                joins.append(dict(zip(rows, other_rows, strict=True)))
            # On either side, ids may be row numbers, which skip the repeated rows that reading merged.
            joins.append({row: by_number[row.id] for row in rows if row.id in by_number})
            joins.append(
                {row: other for n, row in enumerate(rows, 1) if (other := by_id.get(_hash_text(str(n))))}
            )
            for join in joins:
                if _is_parallel([(fingerprints[row], other) for row, other in join.items()]):
                    leaked.update(join)
    return leaked


def _is_parallel(pairs: Sequence[tuple[Fingerprint, Fingerprint]]) -> bool:
    """Equal ids prove nothing, as unrelated files reuse them. Translation preserves lengths and numbers."""
    passages = {(row.context_length, other.context_length) for row, other in pairs}
    questions = [(row.question_length, other.question_length) for row, other in pairs]
    numbers = [row.numbers_hash == other.numbers_hash for row, other in pairs if row.numbers_hash]
    has_equal_numbers = len(pairs) < MIN_CORRELATION_ROWS and 2 * sum(numbers) > len(numbers)
    return has_equal_numbers or _is_correlated(questions) or _is_correlated(list(passages))


def _is_correlated(lengths: Sequence[tuple[int, int]]) -> bool:
    columns = [[math.log1p(length) for length in column] for column in zip(*lengths, strict=True)]
    if len(lengths) <= 3 or any(len(set(column)) == 1 for column in columns):
        return False
    # Fisher's z-test. Unrelated lengths can be collinear by chance, hence the upper limit.
    coefficient = min(correlation(*columns), 0.95)
    return coefficient > MIN_CORRELATION and math.atanh(coefficient) * (len(lengths) - 3) ** 0.5 > MIN_Z_SCORE


def count_leaked(examples: Sequence[Example], others: Sequence[Example]) -> int:
    return len(find_leaked(examples, compute_fingerprints(others)))


def run_check(argv: list[str]) -> None:
    """Show what is read from data files: what is repaired, what is left out of training, and why."""
    parser = argparse.ArgumentParser(prog="tea-qa check", description=run_check.__doc__)
    parser.add_argument("files", nargs="+", metavar="[LANG=]FILE")
    parser.add_argument("--all", action="store_true", help=f"list every row, not {ROW_LIMIT} for each reason")
    add_corpus_arguments(parser)
    add_column_mapping_flag(parser)
    args = parser.parse_args(argv)

    usable: list[Corpus] = []
    for spec in args.files:
        try:
            corpus = read_corpus(
                spec,
                default_language=args.source_lang,
                data_dir=args.data_dir,
                column_mapping=args.column_mapping,
            )
            for line in _describe_corpus(corpus, usable, None if args.all else ROW_LIMIT):
                print(escape_control_characters(line), flush=True)
            validate_answers_are_read(corpus)
            if (corpus.dropped or corpus.unlabelled) and not corpus.trainable:
                raise UserError(f"{corpus.name}: no row has an answer that can be located in its passage.")
            usable.append(corpus)
        except (UserError, PermissionError) as error:
            print(f"error: {escape_control_characters(error)}", file=sys.stderr)
    if len(usable) < len(args.files):
        sys.exit(1)


def _describe_corpus(corpus: Corpus, earlier: list[Corpus], row_limit: int | None) -> Iterator[str]:
    yield corpus.format_summary()
    reused = [
        ValidationIssue(location, example_id, "they can be trained on, but not joined or scored by that id")
        for (_, example_id), locations in corpus.reused_ids.items()
        for location in locations
    ]
    outcomes = {
        "repaired": corpus.repaired,
        "left out of training": corpus.dropped,
        "not labelled, so neither trained on nor scored": corpus.unlabelled,
        "share an id with another question": reused,
    }
    for outcome, issues in outcomes.items():
        for reason, count in Counter(issue.reason for issue in issues).items():
            yield f"  {count:,} {outcome}: {reason}"
            rows = [f"    {issue.location}, id {issue.id}" for issue in issues if issue.reason == reason]
            yield from rows[:row_limit]
            if row_limit and count > row_limit:
                yield f"    and {count - row_limit:,} more (--all lists them)"
    for other in earlier:
        if shared_count := count_leaked(corpus.examples, other.examples):
            yield f"  {shared_count:,} of its questions are also in {other.name}"
