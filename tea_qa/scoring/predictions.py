"""Reads predictions made earlier, by this tool or another, and assigns each to its question."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tea_qa.corpus.example import Span
from tea_qa.corpus.fields import FIELD_ALIASES, Schema, convert_to_text, normalize_name
from tea_qa.corpus.formats import (
    Source,
    decode_stream,
    get_format_suffix,
    open_binary,
    read_json_values,
    read_rows,
    resolve_source,
)
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.corpus.reading import Corpus
from tea_qa.corpus.validation import validate_unambiguous_ids
from tea_qa.errors import UserError
from tea_qa.runs import PREDICTIONS, is_run_directory
from tea_qa.storage import TABLE_SUFFIXES

# `text` and `answer` come last, as a file that repeats the test's columns has the passage and gold there.
PREDICTION_ALIASES = {
    **{field: FIELD_ALIASES[field] for field in ("id", "language", "question")},
    "prediction": ("predictiontext", "prediction", "predictionstring", "predictedanswer", "text", "answer"),
}
SCHEMA = Schema(required=["id", "prediction"], aliases=PREDICTION_ALIASES)
EXPECTED_FORMAT = '{"ID": "TEXT", ...}, or rows with "id" and "text"'

# The language that the row states, the question's id, and the prediction.
PredictionRow = tuple[str | None, str, Span]


@dataclass(frozen=True)
class PredictionFile:
    """`language` is None where neither LANG= nor a run's layout gives one."""

    path: Path
    language: str | None
    rows: list[PredictionRow]


def read_predictions(spec: str) -> list[PredictionFile]:
    """Read `[LANG=]FILE`, a directory of `LANG.json` files, or the run directory that contains one."""
    source = resolve_source(spec)
    if source.path is None:
        raise UserError(f"{spec}: predictions are read from files only.")
    if not source.path.is_dir():
        # Only a run names its files by language: a user's `my.json` is not Burmese.
        parent = source.path.resolve().parent
        is_run_file = parent.name == PREDICTIONS and is_run_directory(parent.parent)
        language = source.language or (_parse_file_name(source.path) if is_run_file else None)
        return [_read_file(source.path, language)]
    nested = source.path / PREDICTIONS
    directory = nested if nested.is_dir() else source.path
    languages = {path: _parse_file_name(path) for path in sorted(directory.glob("*.json"))}
    if not any(languages.values()):
        raise UserError(f"{directory} contains no predictions: they are named by language, as in de.json.")
    return [_read_file(path, language) for path, language in languages.items() if language]


def group_predictions_by_language(
    files: Sequence[PredictionFile], corpora: Sequence[Corpus]
) -> dict[str, dict[str, Span]]:
    """Language to id to span. Ids repeat across languages, so a prediction's language is never guessed."""
    examples = [example for corpus in corpora for example in corpus.examples]
    merged_rows = {key for corpus in corpora for key in corpus.merged_rows}
    languages_by_id = defaultdict(list)
    for language, example_id in [*((e.language, e.id) for e in examples), *sorted(merged_rows)]:
        languages_by_id[example_id].append(language)

    # Reading renames the questions that share an id to ID#1, ID#2.
    stated_ids = [
        stem if (e.language, stem := e.id.rpartition("#")[0]) in corpora[0].reused_ids else e.id
        for e in examples
    ]

    predictions: dict[str, dict[str, Span]] = {}
    for file in files:
        # `tea-qa predict` answers one file row by row, which tells its repeated ids apart.
        is_aligned = len(corpora) == 1 and [row[1] for row in file.rows] == stated_ids
        for index, (stated, stated_id, span) in enumerate(file.rows):
            example_id = examples[index].id if is_aligned else stated_id
            known = file.language or stated or (examples[index].language if is_aligned else None)
            # An id of no question is kept under some language, so that it can be counted and reported.
            candidates = [known] if known else languages_by_id.get(example_id, [examples[0].language])
            if len(candidates) > 1:
                raise UserError(
                    f"{file.path}: the id {example_id!r} belongs to questions in {', '.join(candidates)}. "
                    "Say which language the predictions are for, as in --predictions LANG=FILE."
                )
            for corpus in corpora:
                validate_unambiguous_ids(corpus, [(candidates[0], example_id)])
            if (candidates[0], example_id) in merged_rows:
                continue  # The question is scored once, under the number of its first row.
            if predictions.setdefault(candidates[0], {}).setdefault(example_id, span).text != span.text:
                raise UserError(f"{file.path}: the id {example_id!r} has two different predictions.")
    return predictions


def _parse_file_name(path: Path) -> str | None:
    try:
        return normalize_language_code(path.stem)
    except UserError:
        return None


def _read_file(path: Path, language: str | None) -> PredictionFile:
    rows: list[PredictionRow] = []
    is_table = get_format_suffix(path) in TABLE_SUFFIXES
    values = read_rows(Source(str(path), path, None), SCHEMA) if is_table else _read_json_values(path)
    for location, value in values:
        try:
            for item in value if isinstance(value, list) else [value]:
                rows += _parse_item(item)
        except UserError as error:
            raise UserError(f"{path}, {location}: {error} Expected {EXPECTED_FORMAT}.") from None
    if not rows:
        raise UserError(f"{path} contains no predictions.")
    return PredictionFile(path, language, rows)


def _read_json_values(path: Path) -> Iterator[tuple[str, Any]]:
    with open_binary(path, str(path)) as stream, decode_stream(stream, str(path)) as text:
        yield from ((f"line {number}", value) for number, value in read_json_values(text, str(path)))


def _parse_item(item: Any) -> Iterator[PredictionRow]:
    if not isinstance(item, dict):
        raise UserError(f"{str(item)[:60]!r} has no id.")
    if "id" not in item and not SCHEMA.is_header(item):
        yield from ((None, key.strip(), _parse_prediction(value)) for key, value in item.items())
        return
    fields = SCHEMA.get_fields(item)
    language = convert_to_text(fields.get("language"), "language").strip()
    example_id = convert_to_text(fields["id"], "id").strip()
    yield normalize_language_code(language) if language else None, example_id, _parse_prediction(item)


def _parse_prediction(value: Any) -> Span:
    """A text, an object with a text, or an n-best list of either, whose first item is the prediction."""
    if isinstance(value, list):
        value = value[0] if value else ""
    if not isinstance(value, dict):
        return Span(convert_to_text(value, "prediction"), None)
    names = SCHEMA.match_names(tuple(value))
    # Beside a question, `answer` may be the gold answer, which would score 100.
    if "prediction" not in names or ("question" in names and normalize_name(names["prediction"]) == "answer"):
        raise UserError(f"a prediction has no text, only the fields {list(value)[:20]}.")
    text, start = convert_to_text(value[names["prediction"]], "prediction"), value.get("start")
    return Span(text, start if isinstance(start, int) else None)
