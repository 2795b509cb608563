"""Reads the input of `predict`: passages alone, and questions that each have one or several."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tea_qa.corpus.cells import deserialize_if_plural
from tea_qa.corpus.fields import FIELD_ALIASES, Schema, convert_to_text
from tea_qa.corpus.formats import decode_stream, open_binary, resolve_source
from tea_qa.corpus.layouts import Row, parse_rows
from tea_qa.errors import UserError, escape_control_characters

TEXT_SUFFIXES = (".txt", ".md", ".rst")
PASSAGE_ALIASES = {
    "id": ("contextid", "passageid", "id", "documentid", "docid"),
    "context": (*FIELD_ALIASES["context"], "content", "body", "document", "pagecontent"),
}


@dataclass(frozen=True, slots=True)
class Passage:
    """`id` is None where the data gives none."""

    text: str
    id: str | None = None


@dataclass(frozen=True, slots=True)
class MultiContextRow:
    """A question with its passages. `has_context_list` is False where the row has one plain `context`."""

    id: str
    question: str
    contexts: tuple[Passage, ...]
    has_context_list: bool


def stream_multi_context_rows(
    spec: str, *, data_dir: Path | None = None, column_mapping: Sequence[str] | None = None
) -> Iterator[MultiContextRow]:
    """Every row in order, whether it has a `context` or a list of `contexts`. Answers are not read."""
    parse_row = partial(_parse_row, _create_passage_schema(None))
    return parse_rows(resolve_source(spec, data_dir), Schema(column_mapping), parse_row)


def read_passages(
    spec: str, *, data_dir: Path | None = None, column_mapping: Sequence[str] | None = None
) -> list[Passage]:
    """The passages of a table, or one for each text file. A file's id is its path in the directory."""
    source, schema = resolve_source(spec, data_dir), _create_passage_schema(column_mapping)
    if source.path and source.path.is_dir():
        passages = _read_directory(source.path)
    elif source.path and _is_plain_text(source.path, schema):
        passages = [Passage(_read_text(source.path), source.path.name)]
    else:
        passages = list(parse_rows(source, schema, lambda row: _create_passage(row.fields)))
    if not passages:
        raise UserError(f"{source.name} contains no passages: rows, or files in {', '.join(TEXT_SUFFIXES)}.")
    return passages


def _create_passage_schema(column_mapping: Sequence[str] | None) -> Schema:
    return Schema(column_mapping, required=["context"], aliases=PASSAGE_ALIASES)


def _create_passage(fields: dict[str, Any]) -> Passage:
    passage_id = convert_to_text(fields.get("id"), "id").strip()
    return Passage(convert_to_text(fields["context"], "context"), passage_id or None)


def _parse_row(passage_schema: Schema, row: Row) -> MultiContextRow:
    contexts = deserialize_if_plural(row.names["context"], row.fields["context"])
    passages = []
    for context in contexts if isinstance(contexts, list) else [contexts]:
        fields = passage_schema.get_fields(context) if isinstance(context, dict) else {"context": context}
        if "context" not in fields:
            raise UserError(f'a passage needs a "text", but has only {list(context)}.')
        passages.append(_create_passage(fields))
    row_id = convert_to_text(row.fields.get("id"), "id").strip() or str(row.number)
    question = convert_to_text(row.fields["question"], "question")
    return MultiContextRow(row_id, question, tuple(passages), isinstance(contexts, list))


def _read_directory(directory: Path) -> list[Passage]:
    passages, skipped_names = [], []
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if not path.is_file() or "/." in f"/{name}":
            continue
        if path.suffix.lower() in TEXT_SUFFIXES:
            passages.append(Passage(_read_text(path), name))
        else:
            skipped_names.append(name)
    if skipped_names:
        warning = (
            f"{directory}: {len(skipped_names):,} files, such as {skipped_names[0]}, are skipped. "
            f"Only {', '.join(TEXT_SUFFIXES)} files are read."
        )
        logging.getLogger(__name__).warning(escape_control_characters(warning))
    return passages


def _is_plain_text(path: Path, schema: Schema) -> bool:
    """A spreadsheet saves a table with tabs as .txt too."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    with open_binary(path, str(path)) as stream, decode_stream(stream, str(path)) as text:
        return not schema.is_header(text.readline().split("\t"))


def _read_text(path: Path) -> str:
    with open_binary(path, str(path)) as stream, decode_stream(stream, str(path)) as text:
        try:
            return convert_to_text(text.read(), "context")
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
