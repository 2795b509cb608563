"""Turns a file's rows into examples with verified labels and languages."""

import gc
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tea_qa.corpus.answers import Label, parse_label
from tea_qa.corpus.columns import (
    find_annotation_column,
    find_answer_like_columns,
    get_unread_columns,
    is_annotation_export,
)
from tea_qa.corpus.example import Example, group_by_language
from tea_qa.corpus.fields import FIELD_ALIASES, Schema, convert_to_text, format_columns, normalize_name
from tea_qa.corpus.formats import Source, resolve_source
from tea_qa.corpus.labels import LabelVerifier
from tea_qa.corpus.languages import detect_other_language, normalize_language_code, parse_tydiqa_language
from tea_qa.corpus.layouts import Row, parse_rows
from tea_qa.errors import UserError, escape_control_characters

LANGUAGE_SAMPLE_SIZE = 40


@dataclass(frozen=True, slots=True)
class ValidationIssue:
    """What was wrong with a row. `location` is its position in the file, such as "line 7"."""

    location: str
    id: str
    reason: str


@dataclass(frozen=True)
class Corpus:
    """`examples` has every question and `trainable` those with a valid label.

    The others are in `dropped`, which is still scored, or in `unlabelled`, whose `answers` are None.
    `has_ids` is False where any id is a row number assigned on reading. A corpus written from such a file
    stores those numbers, so it has ids, and they identify the rows of its source even if it lacks some.
    `merged_rows` has the (language, row number) of each row without an id that repeats an earlier question.
    """

    source: Source
    examples: list[Example] = field(default_factory=list)
    trainable: list[Example] = field(default_factory=list)
    repaired: list[ValidationIssue] = field(default_factory=list)
    dropped: list[ValidationIssue] = field(default_factory=list)
    has_ids: bool = True
    merged_rows: set[tuple[str, str]] = field(default_factory=set)
    # For each (language, id), the row's columns that are not read, as text.
    extra_fields: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    unlabelled: list[ValidationIssue] = field(default_factory=list)
    # The locations of the different questions that share a (language, id). They become `ID#1`, `ID#2`.
    reused_ids: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    # In a file from which no answer was read, the columns that seem to hold them.
    answer_like_columns: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def sha256(self) -> str:
        """Of the file as stored, or of the examples where they come from the Hub."""
        if self.source.path:
            with self.source.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(ascii(example).encode())
        return digest.hexdigest()

    def format_summary(self) -> str:
        languages = Counter(example.language for example in self.examples)
        counts = [f"{code} {count:,}" if len(languages) > 1 else code for code, count in languages.items()]
        noun = "question" if len(self.examples) == 1 else "questions"
        size = f"{escape_control_characters(self.name)}: {len(self.examples):,} {noun} ({', '.join(counts)})"
        if self.answer_like_columns:
            return f"{size}, with the unread fields {format_columns(self.answer_like_columns)}"
        if not self.trainable and not self.dropped and not self.unlabelled:
            return f"{size}, without answers"
        unanswerable_count = sum(not example.answers for example in self.trainable)
        return (
            f"{size}, {len(self.trainable):,} fit for training"
            + (f" ({unanswerable_count:,} unanswerable)" if unanswerable_count else "")
            + f", {len(self.repaired):,} repaired, {len(self.dropped):,} left out of training"
            + (f", {len(self.unlabelled):,} not labelled" if self.unlabelled else "")
        )


class ParsedRow(NamedTuple):
    """A row as stated: `id` and `language` are empty where it has none."""

    number: str
    location: str
    id: str
    language: str
    question: str
    context: str
    label: Label
    unread_columns: dict[str, str]


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Reading makes many objects and no cycles. Searching them for cycles takes 40% of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def read_corpus(
    spec: str | Source,
    *,
    default_language: str = "en",
    data_dir: Path | None = None,
    is_original: bool = True,
    column_mapping: Sequence[str] | None = None,
) -> Corpus:
    """Read `[LANG=]FILE` or `[LANG=]hf:OWNER/NAME[:CONFIG]:SPLIT`."""
    source = spec if isinstance(spec, Source) else resolve_source(spec, data_dir)
    schema = Schema(column_mapping)
    rows = _read_labelled_rows(source, schema)
    if column := _find_overriding_column(rows, schema):
        aliases = {**FIELD_ALIASES, "answers": ()}
        schema = Schema([*(column_mapping or ()), f"answers={column}"], aliases=aliases)
        rows = _read_labelled_rows(source, schema)
    if not rows:
        raise UserError(f"{source.name} contains no questions.")
    schema.validate_mapping(source.name, ["answers"])
    rows = _select_language(rows, source)

    corpus = Corpus(source, has_ids=all(row.id for row in rows))
    questions = _merge_repeats(rows, corpus, normalize_language_code(default_language))
    _add_examples(corpus, questions, schema, is_original)
    labels = [example.answers for example in corpus.examples]
    if None in labels and not any(labels) and schema.mapping.get("answers") != "":
        unread_rows = [(row.context, row.unread_columns) for row in rows]
        corpus.answer_like_columns.extend(find_answer_like_columns(unread_rows, schema))
    _validate_languages(corpus)
    return corpus


def _read_labelled_rows(source: Source, schema: Schema) -> list[ParsedRow]:
    contexts: dict[str, str] = {}

    def parse_row(row: Row) -> ParsedRow:
        # A passage's questions share one copy of it, which is validated once.
        value: Any = row.fields["context"]
        context = contexts.get(value) if isinstance(value, str) else None
        if context is None:
            context = convert_to_text(value, "context")
            context = contexts.setdefault(context, context)
        label = parse_label(row.columns, row.fields, context)
        unread_columns = get_unread_columns(row)
        return ParsedRow(
            str(row.number), row.location, *_parse_question(row, source), context, label, unread_columns
        )

    return list(parse_rows(source, schema, parse_row))


def _find_overriding_column(rows: list[ParsedRow], schema: Schema) -> str | None:
    """The column that alone holds the answers, if the rows were read with another or none."""
    columns = [column for column, field in schema.columns.items() if field == "answers"]
    if schema.mapping.get("answers") == "":
        return None
    if not set(map(normalize_name, columns)).isdisjoint(schema.get_mapped_names("answers")):
        # Rows that lack the mapped column were read by an alias.
        return schema.mapping["answers"] if len(columns) > 1 else None
    return find_annotation_column([(row.context, row.unread_columns) for row in rows], bool(columns))


def _parse_question(row: Row, source: Source) -> tuple[str, str, str]:
    """The id, the language and the question."""
    return (
        convert_to_text(row.fields.get("id"), "id").strip(),
        _parse_language(row.fields["language"], source) if "language" in row.fields else "",
        convert_to_text(row.fields["question"], "question"),
    )


def _parse_language(value: object, source: Source) -> str:
    text = convert_to_text(value, "language").strip()
    try:
        return text and normalize_language_code(text)
    except UserError as error:
        if source.language:  # The value still distinguishes its rows from those of other languages.
            return text
        raise UserError(f"{error} Or name the language with LANG=FILE.") from None


def _get_language(row: ParsedRow) -> str | None:
    return row.language or parse_tydiqa_language(row.id)


def _select_language(rows: list[ParsedRow], source: Source) -> list[ParsedRow]:
    """LANG= selects from a file of several languages, and relabels a file of one: translations keep ids."""
    if source.language is None:
        return rows
    counts = Counter(map(_get_language, rows))
    languages = sorted(filter(None, counts))
    has_blank_cells = None in counts and any(row.language for row in rows)
    if len(languages) < 2 and not has_blank_cells:
        return rows
    if source.language not in languages:
        raise UserError(f"{source.name} contains {', '.join(languages)}, but no {source.language}.")
    if None in counts:
        warning = f"{source.name}: {counts[None]:,} rows have no language and are skipped."
        logging.getLogger(__name__).warning(escape_control_characters(warning))
    return [row for row in rows if _get_language(row) == source.language]


def _merge_repeats(
    rows: list[ParsedRow], corpus: Corpus, default_language: str
) -> dict[tuple[str, str], ParsedRow]:
    """Each question under its (language, id). Many files give a question one row for each of its answers."""
    questions: dict[tuple[str, str, str, str], ParsedRow] = {}
    assigned_ids: dict[tuple[str, str, str], str] = {}
    for row in rows:
        language = corpus.source.language or _get_language(row) or default_language
        example_id = row.id or assigned_ids.setdefault((language, row.question, row.context), row.number)
        first = questions.setdefault((language, example_id, row.question, row.context), row)
        if first is not row:
            first.label.extend(row.label)
            if not row.id and row.number != example_id:
                corpus.merged_rows.add((language, row.number))

    id_counts = Counter(key[:2] for key in questions)
    keyed = {}
    for (language, example_id, _, _), row in questions.items():
        if id_counts[language, example_id] > 1:
            locations = corpus.reused_ids.setdefault((language, example_id), [])
            locations.append(row.location)
            candidates = ((language, f"{example_id}#{number}") for number in count(len(locations)))
            _, example_id = next(key for key in candidates if key not in id_counts and key not in keyed)
        keyed[language, example_id] = row
    return keyed


def _add_examples(
    corpus: Corpus, questions: dict[tuple[str, str], ParsedRow], schema: Schema, is_original: bool
) -> None:
    labels = [(row.label, row.context) for row in questions.values()]
    verifier = LabelVerifier(labels, is_annotation_export(schema))
    has_labels = any(label for label, _ in labels)
    for (language, example_id), row in questions.items():
        answers, repair, error = verifier.verify_label(row.label, row.question, row.context)
        example = Example(example_id, language, row.question, row.context, answers, is_original)
        corpus.examples.append(example)
        corpus.extra_fields[language, example_id] = row.unread_columns
        if error:
            if has_labels:
                issues = corpus.unlabelled if answers is None else corpus.dropped
                issues.append(ValidationIssue(row.location, example_id, error))
            continue
        if repair:
            corpus.repaired.append(ValidationIssue(row.location, example_id, repair))
            example = replace(example, answers=tuple(s for s in answers or () if s.start is not None))
        corpus.trainable.append(example)


def _validate_languages(corpus: Corpus) -> None:
    """A wrong language selects the wrong metric, translator and averages, and nothing else would fail."""
    # A file that reuses its ids may hold a translation after its originals.
    second_ids = {f"{example_id}#2" for _, example_id in corpus.reused_ids}
    second_examples = (example for example in corpus.examples if example.id in second_ids)
    groups = [*group_by_language(corpus.examples).items(), *group_by_language(second_examples).items()]
    for language, examples in groups:
        sample = examples[:: len(examples) // LANGUAGE_SAMPLE_SIZE + 1]
        if detected := detect_other_language([example.context for example in sample], language):
            raise UserError(
                f"{corpus.name}: the passages that are read as {language} are in {detected}. Name the file "
                f"as {detected}={corpus.name}; if it mixes languages, give each row its `language` field."
            )
