"""Answer a question, or a file of them, as lines of JSON.

tea-qa predict --model runs/tea-seed42 --question "Who wrote it?" --context "Ada wrote it."
tea-qa predict --model runs/tea-seed42 --question "Who wrote it?" --contexts_file search_results.csv
tea-qa predict --model runs/tea-seed42 --data questions.csv --output answers.jsonl --top_k 3
"""

import argparse
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from tqdm import tqdm

from tea_qa.corpus.example import Example, validate_field
from tea_qa.corpus.fields import add_column_mapping_flag
from tea_qa.corpus.formats import resolve_source
from tea_qa.corpus.passages import MultiContextRow, Passage, read_passages, stream_multi_context_rows
from tea_qa.decoding import Answer
from tea_qa.errors import CONTROL_CHARACTER, UserError
from tea_qa.models.files import digest_model
from tea_qa.reader import Reader, add_reader_arguments, load_reader
from tea_qa.storage import get_default_data_directory, validate_output_path

# With the model and the rows, these determine the output.
OUTPUT_FLAGS = ("top_k", "translated", "precision", "min_score", "allow_no_answer")


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    _validate_arguments(args)
    stream_rows = _open_input(args)
    # A first pass costs little beside the model. It finds a bad last row now, and gives the bar its total.
    row_count, digest = 0, hashlib.sha256()
    for row in stream_rows():
        digest.update(ascii(row).encode())
        row_count += 1
    if not row_count:
        raise UserError(f"{args.data} holds no questions.")

    reader = load_reader(args)
    destination: Any = nullcontext((sys.stdout.buffer, 0))
    if args.output:
        settings = [version("tea-qa"), digest_model(args.model), *(vars(args)[key] for key in OUTPUT_FLAGS)]
        digest.update(ascii(settings).encode())
        destination = _open_resumable_output(args.output.resolve(), digest.hexdigest())
    with destination as (output, answered_count):
        if answered_count:
            print(f"Resuming after {answered_count:,} of {row_count:,} questions.", file=sys.stderr)
        bar_options = {
            "initial": answered_count,
            "unit": " questions",
            "disable": None if args.data else True,
        }
        with tqdm(desc="Answering", total=row_count, **bar_options) as progress:
            for lines in _answer_rows(reader, islice(stream_rows(), answered_count, None), args):
                output.write(b"".join(lines))
                output.flush()
                progress.update(len(lines))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tea-qa predict", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a trained model's directory, or its name on the Hub")
    add_input = parser.add_mutually_exclusive_group(required=True).add_argument
    add_input("--data", metavar="FILE", help="rows with a question, and a context or a list of contexts")
    add_input("--question", metavar="TEXT", help="one question, on --context or --contexts_file")
    add_context = parser.add_mutually_exclusive_group().add_argument
    add_context("--context", metavar="TEXT", help="the passage for --question")
    add_context("--contexts_file", metavar="PATH", help="a table of passages, or a directory of text files")
    add("--output", type=Path, metavar="FILE.jsonl", help="resumed if interrupted (default: stdout)")
    add("--top_k", type=int, default=1, metavar="K", help="above 1, also list the K best in `answers`")
    add("--translated", action="store_true", help="the text is a translation, and not original text")
    add_reader_arguments(parser)
    add_column_mapping_flag(parser)
    add("--data_dir", type=Path, default=get_default_data_directory(), help="also look here for input files")
    return parser


def _validate_arguments(args: argparse.Namespace) -> None:
    if (args.question is None) != (args.context is None and args.contexts_file is None):
        raise UserError("--question goes with --context or --contexts_file. For a file, give --data alone.")
    if args.top_k < 1:
        raise UserError(f"--top_k must be >= 1, got {args.top_k}")
    for field in ("question", "context"):
        validate_field(vars(args)[field] or "", field)
    if args.output:
        inputs = [path for path in Path(args.model).glob("*") if path.suffix != ".jsonl"]
        if (spec := args.data or args.contexts_file) and (path := resolve_source(spec, args.data_dir).path):
            inputs += [path, *(file for file in path.rglob("*") if file.suffix != ".jsonl")]
        validate_output_path(args.output, inputs)


def _open_input(args: argparse.Namespace) -> Callable[[], Iterable[MultiContextRow]]:
    """The function that starts a pass over the rows. The row of `--question` has an empty id."""
    options = {"data_dir": args.data_dir, "column_mapping": args.column_mapping}
    if args.question is None:
        return partial(stream_multi_context_rows, args.data, **options)
    has_list = args.context is None
    passages = read_passages(args.contexts_file, **options) if has_list else [Passage(args.context)]
    return lambda: [MultiContextRow("", args.question, tuple(passages), has_list)]


@contextmanager
def _open_resumable_output(path: Path, digest: str) -> Iterator[tuple[BinaryIO, int]]:
    """Yield a file to append to, and its number of lines. It replaces `path` once the block completes."""
    directory = path.with_name(f".{path.name}.partial")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / "lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is writing {path}. Wait for it, or name another file.") from None
    with lock:
        with (directory / digest).open("a+b") as file:
            file.seek(0)
            # A kill or a full disk can leave part of a line.
            line_lengths = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(sum(line_lengths))
            yield file, len(line_lengths)
        (directory / digest).replace(path)
    shutil.rmtree(directory)


def _answer_rows(
    reader: Reader, rows: Iterable[MultiContextRow], args: argparse.Namespace
) -> Iterator[list[bytes]]:
    """The output lines, a chunk at a time."""

    def create_examples(row: MultiContextRow) -> list[Example]:
        return [Example(row.id, "und", row.question, p.text, None, not args.translated) for p in row.contexts]

    for chunk in reader.split_into_chunks(rows, create_examples):
        ranked = reader.answer_groups(list(map(create_examples, chunk)), args.top_k)
        yield [
            _encode_line(format_answers(row, answers, args.top_k))
            for row, answers in zip(chunk, ranked, strict=True)
        ]


def format_answers(row: MultiContextRow, answers: list[Answer], top_k: int) -> dict[str, Any]:
    def format_answer(answer: Answer) -> dict[str, Any]:
        fields = asdict(answer)
        if not row.has_context_list:
            del fields["context_index"]
        elif answer.text and (context_id := row.contexts[answer.context_index].id):
            fields["context_id"] = context_id
        return fields

    ranked = list(map(format_answer, answers))
    return ({"id": row.id} if row.id else {}) | ranked[0] | ({"answers": ranked} if top_k > 1 else {})


def _encode_line(fields: dict[str, Any]) -> bytes:
    """JSON allows some control characters unescaped, which a terminal would execute."""
    line = json.dumps(fields, ensure_ascii=False)
    return CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n"
