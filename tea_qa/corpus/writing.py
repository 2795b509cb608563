"""Writes examples to a file that `read_corpus` reads back unchanged."""

import gzip
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tea_qa.corpus.example import Example
from tea_qa.corpus.formats import MAX_FILE_BYTES, get_format_suffix
from tea_qa.errors import UserError
from tea_qa.storage import write_atomically

# Longer than any paragraph. A passage of this length is a document, and is not repeated for each question.
MIN_DOCUMENT_CHARACTERS = 10_000


def validate_corpus_suffix(path: Path) -> None:
    """Reject a name that implies a format other than JSON. Call it before the work that fills the file."""
    suffix = get_format_suffix(path)
    if suffix not in (".json", ".jsonl", ""):
        raise UserError(
            f"{path}: a corpus is written as JSON, not as {suffix}. "
            "Use a name that ends in .json or .jsonl, optionally followed by .gz."
        )


def write_corpus(path: Path, examples: Iterable[Example]) -> None:
    """SQuAD JSON, or JSON Lines where no row has a label or the name ends in `.jsonl`; gzip for `.gz`.

    A corpus of documents has each passage once, with all its questions, which may change their order.
    """
    validate_corpus_suffix(path)
    examples = list(examples)
    has_documents = _has_documents(examples)
    if has_documents:
        ranks = {context: rank for rank, context in enumerate(dict.fromkeys(e.context for e in examples))}
        examples.sort(key=lambda example: ranks[example.context])
    records: Iterable[dict[str, Any]]
    if get_format_suffix(path) != ".jsonl" and any(example.answers is not None for example in examples):
        version = "v2.0" if any(example.answers == () for example in examples) else "1.1"
        records = [
            {"version": version, "data": [{"title": "", "paragraphs": [*_group_by_passage(examples)]}]}
        ]
    elif has_documents:
        records = _group_by_passage(examples)
    else:
        records = (_serialize_question(example) | {"context": example.context} for example in examples)
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with write_atomically(path) as temporary_path, open_file(temporary_path, "wb") as file:
        file.writelines(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records)


def _has_documents(examples: list[Example]) -> bool:
    """Also true where repeating the passages, at up to 4 bytes a character, would approach the size limit."""
    counts = Counter(example.context for example in examples)
    return sum(len(example.context) for example in examples) > MAX_FILE_BYTES // 8 or any(
        count > 1 and len(context) >= MIN_DOCUMENT_CHARACTERS for context, count in counts.items()
    )


def _group_by_passage(examples: list[Example]) -> Iterator[dict[str, Any]]:
    for context, group in groupby(examples, key=lambda example: example.context):
        yield {"context": context, "qas": [_serialize_question(example) for example in group]}


def _serialize_question(example: Example) -> dict[str, Any]:
    question: dict[str, Any] = {"id": example.id, "language": example.language, "question": example.question}
    if example.answers is not None:
        question["answers"] = [
            {"text": span.text, "answer_start": -1 if span.start is None else span.start}
            for span in example.answers
        ]
    if example.answers == ():
        question["is_impossible"] = True
    return question
