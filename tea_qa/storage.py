"""Where the project keeps files, and how it writes them."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from tea_qa.errors import UserError

# A run creates these when it finishes, so their names are reserved from its start.
RUN_OUTPUT_PATTERNS = "results.json log.json questions.json test.json config.json predictions/*.json".split()
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet")


def get_cache_directory() -> Path:
    """The directory of everything that can be regenerated: converted models and translations."""
    return Path(os.environ.get("TEA_QA_CACHE") or user_cache_path("tea-qa"))


def get_default_data_directory() -> Path:
    return Path(os.environ.get("TEA_QA_DATA") or get_cache_directory() / "data")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """NaN and infinities are written as null, because JSON has no literal for them."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(finite, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def validate_output_path(output: Path, inputs: Iterable[Path | None]) -> None:
    """A JSON output must not be named as a table, or replace an input or a file of any run or model."""
    # Writing replaces the directory entry, which must not happen to a device or a pipe.
    if output.exists() and not output.is_file():
        kind = "a directory" if output.is_dir() else "not a regular file"
        raise UserError(f"the output {output} is {kind}. Name a file.")
    if output.exists() and any(path and output.samefile(path) for path in inputs):
        raise UserError(f"the output {output} is one of the input files. Name another file.")
    if output.suffix.lower() in TABLE_SUFFIXES:
        raise UserError(f"the output {output} is written as JSON. Use a name that ends in .json or .jsonl.")
    # Either end of a symbolic link may be the protected file.
    for path in (output.parent.resolve() / output.name, output.resolve()):
        directory = path.parent.parent if path.parent.name == "predictions" else path.parent
        has_weights = any(any(directory.glob(f"*.{suffix}")) for suffix in ("safetensors", "bin", "onnx"))
        is_model = has_weights and (directory / "config.json").exists()
        # No run or model has a JSON Lines or HTML file, so that is the output of an earlier command.
        is_protected = path.suffix not in (".jsonl", ".html") and (
            path.exists() or any(map(path.match, RUN_OUTPUT_PATTERNS))
        )
        if is_protected and (is_model or (directory / "run.json").exists()):
            raise UserError(
                f"the output {output} would replace a file of the run or model directory {directory}. "
                "Name another file."
            )
