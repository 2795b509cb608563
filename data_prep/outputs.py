"""Writes the data commands' outputs, but replaces only a file that they wrote and nobody edited."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from data_prep.cache import get_cache_path
from tea_qa.corpus.example import Example, digest_examples
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError, escape_control_characters


def is_replaceable(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size or _get_marker_path(path).exists()


def mark_as_generated(path: Path) -> None:
    _get_marker_path(path).touch()


def write_corpora(outputs: Iterable[tuple[Path, Sequence[Example]]]) -> None:
    conflicts = []
    for path, examples in outputs:
        name = escape_control_characters(path)
        if is_replaceable(path):
            write_corpus(path, examples)
            mark_as_generated(path)
            print(f"Wrote {len(examples):,} questions to {name}")
        elif _contains_examples(path, examples):
            print(f"{name} already holds these {len(examples):,} questions")
        else:
            conflicts.append(name)
    if conflicts:
        raise UserError(
            f"did not overwrite {', '.join(conflicts)}: edited, or not written by this command. To get the "
            "new output, move the file or name another path; the results are cached."
        )


def _get_marker_path(path: Path) -> Path:
    """An empty file in the cache whose name records that this exact content was generated."""
    return get_cache_path("outputs", hashlib.sha256(path.read_bytes()).hexdigest())


def _contains_examples(path: Path, examples: Sequence[Example]) -> bool:
    with suppress(UserError):
        return digest_examples(read_corpus(str(path)).examples) == digest_examples(examples)
    return False
