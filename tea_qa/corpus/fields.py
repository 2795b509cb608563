"""Finds a row's fields among a file's columns: by alias, or as `--column_mapping` names them."""

import argparse
import logging
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from tea_qa.corpus.example import validate_field
from tea_qa.errors import UserError, escape_control_characters

# Where a row has several of a field's aliases, the first one listed is read.
FIELD_ALIASES: Mapping[str, Sequence[str]] = {
    "id": ("id", "qid", "questionid", "exampleid", "externalid"),
    "language": ("language", "lang", "languagecode"),
    "question": ("question", "questiontext", "questions", "query"),
    "context": ("context", "passage", "passagetext", "paragraph", "contexts", "contexttext", "text"),
    "answers": ("answers", "answertext", "answerstext", "answer"),
    "answer_start": ("answerstart", "answersanswerstart", "startposition", "start", "offset"),
    "answer_end": ("answerend", "answersanswerend", "endposition", "end"),
    "detected_answers": ("detectedanswers",),
    "is_impossible": ("isimpossible", "unanswerable", "impossible", "noanswer"),
    "is_answerable": ("isanswerable", "answerable", "hasanswer"),
    "status": ("reviewstatus", "lastaction", "status", "answercategory"),
    "is_cancelled": ("wascancelled", "cancelled"),
    "is_skipped": ("isskipped", "skipped"),
    "is_rejected": ("isrejected", "rejected"),
}
MAX_LISTED_COLUMNS = 30


def add_column_mapping_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column_mapping",
        nargs="+",
        action="extend",
        metavar="FIELD=COLUMN",
        help="which column holds a field, as in context=review answers=span. FIELD= reads none",
    )


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(name))).casefold()


class Schema:
    """The names of each field, and the fields that a row must have.

    `columns` has every name in the rows parsed so far, with its field, or None where it is not read.
    """

    def __init__(
        self,
        column_mapping: Sequence[str] | None = None,
        required: Sequence[str] = ("question", "context"),
        aliases: Mapping[str, Sequence[str]] = FIELD_ALIASES,
    ) -> None:
        self.required, self.aliases = required, aliases
        self.mapping = dict(map(_parse_mapping_entry, column_mapping or ()))
        self.columns: dict[Any, str | None] = {}
        self.match_names = lru_cache(maxsize=256)(self._match_names)

    def get_mapped_names(self, field: str) -> list[str]:
        """A column may be named with the object that holds it, or without the affix that Argilla adds."""
        name = normalize_name(re.sub(r"^(data|fields)\.", "", self.mapping.get(field, "")))
        return [name, f"{name}responses", f"responses{name}"] if name else []

    def is_header(self, cells: Iterable[Any]) -> bool:
        return not self._get_missing_fields(cells)

    def create_header_error(self, names: Sequence[Any]) -> UserError:
        """Says which required fields `names` lacks."""
        missing = self._get_missing_fields(names)
        message = f"there is no {' and no '.join(missing)} among the fields {format_columns(names)}."
        if missing == ["context"] and "question" in self.required:
            message += (
                " tea-qa extracts an answer from a passage, so it needs the passage's text. Questions and "
                "answers alone, as in an FAQ, call for retrieval."
            )
        if self.aliases.keys() <= FIELD_ALIASES.keys():
            flag = " ".join(f"{field}=COLUMN" for field in missing)
            message += f" If a field has another name, give --column_mapping {flag}."
        return UserError(message)

    def _get_missing_fields(self, cells: Iterable[Any]) -> list[str]:
        names = set(map(normalize_name, cells))
        mapped = {field: self.get_mapped_names(field) for field in self.mapping}
        unmapped_names = names.difference(*mapped.values())
        return [
            field
            for field in self.required
            if names.isdisjoint(mapped.get(field, ())) and unmapped_names.isdisjoint(self._get_aliases(field))
        ]

    def _get_aliases(self, field: str) -> Sequence[str]:
        """They still apply under a mapping, as one command may read files of several layouts."""
        return () if self.mapping.get(field) == "" else self.aliases[field]

    def _match_names(self, names: tuple[Any, ...]) -> dict[str, Any]:
        """Maps each field to its spelling in `names`, ignoring case, spaces and punctuation."""
        unread: dict[str, list[Any]] = {}
        for name in names:
            unread.setdefault(normalize_name(name), []).append(name)
        matches: dict[str, Any] = {}

        def match_field(field: str, aliases: Iterable[str]) -> None:
            alias = next((alias for alias in aliases if alias in unread), None)
            if alias and field in self.aliases and field not in matches and self.mapping.get(field) != "":
                matches[field], *others = unread.pop(alias)
                if others:
                    raise UserError(f"{matches[field]!r} and {others[0]!r} could both be the {field}.")

        for field in self.mapping:
            match_field(field, self.get_mapped_names(field))
        for field, aliases in self.aliases.items():
            # The status of the answers themselves takes precedence over the row's.
            own_status = [f"{normalize_name(matches.get('answers'))}status"] if field == "status" else []
            match_field(field, [*own_status, *aliases])
        if "answer_start" in matches:
            match_field("answers", ["text"])
        return matches

    def get_fields(self, columns: Mapping[Any, Any]) -> dict[str, Any]:
        return {field: columns[name] for field, name in self.match_names(tuple(columns)).items()}

    def validate_mapping(self, source_name: str, fields: Container[str]) -> None:
        """One mapping serves all of a command's files, so a file may have none of its columns."""
        names = set(map(normalize_name, self.columns))
        mapping = {field: column for field, column in self.mapping.items() if column}
        absent = [field for field in mapping if names.isdisjoint(self.get_mapped_names(field))]
        for field in filter(fields.__contains__, absent):
            message = (
                f"{source_name} has no column {mapping[field]!r} for --column_mapping {field}=. "
                f"Its fields are {format_columns(self.columns)}."
            )
            is_missing = field not in self.columns.values()
            if is_missing and len(absent) < len(mapping):
                raise UserError(message)
            if is_missing or get_close_matches(normalize_name(mapping[field]), list(names), cutoff=0.8):
                logging.getLogger(__name__).warning(escape_control_characters(message))


def _parse_mapping_entry(entry: str) -> tuple[str, str]:
    name, separator, column = entry.partition("=")
    for field, aliases in FIELD_ALIASES.items():
        if separator and normalize_name(name) in (normalize_name(field), *aliases):
            return field, column.strip()
    raise UserError(
        f"--column_mapping takes FIELD=COLUMN, got {entry!r}. The fields are {', '.join(FIELD_ALIASES)}."
    )


def format_columns(names: Iterable[Any]) -> str:
    return str([str(name).strip()[:60] for name in names][:MAX_LISTED_COLUMNS])


def convert_to_text(value: object, field: str) -> str:
    if isinstance(value, str):
        validate_field(value, field)
        return value
    if value is None or value != value:  # pandas writes NaN for a missing value.
        return ""
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    if isinstance(value, list) and len(value) == 1:
        return convert_to_text(value[0], field)
    raise UserError(f"{field} should be text, but is {type(value).__name__} {str(value)[:60]}.")
