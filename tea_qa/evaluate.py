"""Score a model, or predictions made earlier, on test files."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from tea_qa.calibration import compute_calibration_error
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.fields import add_column_mapping_flag
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.corpus.reading import Corpus, read_corpus
from tea_qa.corpus.validation import Fingerprint, compute_fingerprints, find_leaked, get_scorable_examples
from tea_qa.errors import UserError, escape_control_characters
from tea_qa.flags import add_corpus_arguments
from tea_qa.reader import add_reader_arguments, load_reader
from tea_qa.report.error_report import write_error_report
from tea_qa.runs import (
    PREDICTIONS,
    SUFFIX,
    TEST_CORPUS,
    RunDirectory,
    create_external_record,
    is_run_directory,
    read_run,
    replace_test_files,
    write_evaluation_sheet,
)
from tea_qa.scoring.normalization import METRICS
from tea_qa.scoring.predictions import PredictionFile, group_predictions_by_language, read_predictions
from tea_qa.scoring.results import Json, Predictions, format_table, score
from tea_qa.storage import validate_output_path, write_json

# The reader's flags that change its answers.
READER_FLAGS = ("precision", "min_score", "allow_no_answer")


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    _validate_arguments(args)
    files = [file for spec in args.predictions or () for file in read_predictions(spec)]
    runs = _find_runs([file.path.parent for file in files] or [Path(args.model)])
    # A run's de.json gives the language of a test file that names none.
    file_language = files[0].language if len(files) == 1 else None
    corpora = _read_corpora(args, file_language or _get_source_language(args, runs))
    examples = get_scorable_examples(corpora)
    groups = _read_groups(corpora, args.group_by) if args.group_by else None
    for output in filter(None, [args.output, args.error_report]):
        validate_output_path(output, [file.path for file in files] + [c.source.path for c in corpora])
    examples, properties = _exclude_leaked(examples, runs, corpora, args.allow_training_data)

    # A run's test corpus is scored as that run scored it.
    paths = [corpus.source.path for corpus in corpora if corpus.source.path]
    test_runs = _find_runs([path.parent for path in paths if path.name == TEST_CORPUS])
    if any(run.read_record().get("test_is_translated") for run in test_runs):
        properties["test_is_translated"] = True
    source_language = _get_source_language(args, runs + test_runs)

    if files:
        spans = group_predictions_by_language(files, corpora)
    else:
        spans, calibration = _predict_answers(args, examples)
        properties |= calibration
    predictions = {code: {key: span.text for key, span in own.items()} for code, own in spans.items()}
    results = score(examples, predictions, source_language=source_language, metric=args.metric, groups=groups)
    results |= properties

    label = Path(args.model).resolve().name if args.model else "predictions"
    print(format_table(results, label))
    for language in results["languages"]:
        ids = {row.id for corpus in corpora for row in corpus.examples if row.language == language}
        if unused_count := len(predictions[language].keys() - ids):
            print(f"{language}: {unused_count:,} predictions match no question: ignored.", file=sys.stderr)
    if args.output:
        write_json(args.output, results)
    if args.sheet:
        _write_sheet(args, files, examples, predictions, results)
    if args.error_report:
        write_error_report(args.error_report, label, examples, spans, results)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tea-qa evaluate", description=__doc__, conflict_handler="resolve")
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("--model", metavar="DIR", help="a trained model's directory, or its name on the Hub")
    scored.add_argument(
        "--predictions",
        nargs="+",
        action="extend",
        metavar="[LANG=]FILE",
        help="`tea-qa predict`'s output, a run directory, {id: text} or n-best JSON, or Kaggle's CSV",
    )
    parser.add_argument(
        "--data", nargs="+", action="extend", required=True, metavar="[LANG=]FILE", help="test files"
    )
    parser.add_argument(
        "--metric", choices=METRICS, help="default: by language, the benchmarks' own where there is one"
    )
    add_corpus_arguments(parser)
    add_column_mapping_flag(parser)
    parser.add_argument(
        "--source_lang",
        metavar="LANG",
        help="the language of rows that name none, which averages exclude (default: the run's, else en)",
    )
    add_reader_arguments(parser)
    parser.add_argument(
        "--allow_training_data",
        action="store_true",
        help="also score questions that the run trained on, and mark the results as a training-set score",
    )
    parser.add_argument("--group_by", metavar="COLUMN", help="also score each value of this column of --data")
    parser.add_argument(
        "--error_report", type=Path, metavar="FILE.html", help="also write a page of all answers, worst first"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the scores here, as JSON")
    parser.add_argument(
        "--sheet", type=Path, metavar=f"NAME{SUFFIX}", help="also write a score sheet, for `tea-qa report`"
    )
    return parser


def _validate_arguments(args: argparse.Namespace) -> None:
    for flag in (*READER_FLAGS, "device"):
        if getattr(args, flag) and args.predictions:
            raise UserError(f"--{flag} applies to --model, not to --predictions.")
    if args.error_report and args.error_report.suffix.lower() != ".html":
        raise UserError(f"the name of --error_report must end in .html, got {args.error_report}.")
    outputs = [path.resolve() for path in (args.output, args.sheet, args.error_report) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--output, --sheet and --error_report must name different files.")
    if args.sheet and not args.sheet.name.endswith(SUFFIX):
        raise UserError(f"the name of --sheet must end in {SUFFIX}, so that `tea-qa report` finds it.")
    if args.sheet and args.sheet.exists():
        raise UserError(f"--sheet {args.sheet} exists. Delete it, or name another file.")


def _get_source_language(args: argparse.Namespace, runs: Sequence[RunDirectory]) -> str:
    return normalize_language_code(
        args.source_lang or (runs[0].read_record()["source_language"] if runs else "en")
    )


def _read_corpora(args: argparse.Namespace, default_language: str) -> list[Corpus]:
    options = {"data_dir": args.data_dir, "column_mapping": args.column_mapping}
    corpora = [read_corpus(spec, default_language=default_language, **options) for spec in args.data]
    for corpus in corpora:
        if corpus.dropped:
            print(
                f"{escape_control_characters(corpus.name)}: {len(corpus.dropped):,} questions have an "
                "invalid label or passage. They are still scored; `tea-qa check` lists them.",
                file=sys.stderr,
            )
    return corpora


def _read_groups(corpora: Sequence[Corpus], column: str) -> dict[tuple[str, str], str]:
    """Each question's value in `column`, whose name may differ in letter case and in surrounding spaces."""
    groups: dict[tuple[str, str], str] = {}
    for corpus in corpora:
        names = dict.fromkeys(name for fields in corpus.extra_fields.values() for name in fields)
        matches = [name for name in names if name.strip().casefold() == column.strip().casefold()]
        if not matches:
            raise UserError(
                f"--group_by: {column!r} is none of the extra columns of {corpus.name}: {list(names)}."
            )
        name = column if column in matches else matches[0]
        groups |= {key: fields.get(name, "").strip() for key, fields in corpus.extra_fields.items()}
    return groups


def _exclude_leaked(
    examples: list[Example],
    runs: Sequence[RunDirectory],
    corpora: Sequence[Corpus],
    allow_training_data: bool,
) -> tuple[list[Example], Json]:
    """The questions to score, and the entries of the results that say what was found."""
    leaked = {row for run in runs for row in find_leaked(examples, _read_training_fingerprints(run, corpora))}
    if not leaked:
        return examples, {}
    if allow_training_data:
        return examples, {"test_is_training_data": True}
    if len(leaked) == len(examples):
        raise UserError(
            f"the run was trained on all {len(leaked):,} questions of --data, or on their translations. "
            "Name other files, or give --allow_training_data for a score marked as a training-set score."
        )
    return [example for example in examples if example not in leaked], {"excluded_leaked": len(leaked)}


def _find_runs(directories: Sequence[Path]) -> list[RunDirectory]:
    """The runs that a model or prediction files belong to."""
    paths = [directory.resolve() for directory in directories]
    paths = [
        path.parent if re.fullmatch(r"predictions|checkpoint-\d+", path.name) else path for path in paths
    ]
    return [RunDirectory(path) for path in dict.fromkeys(paths) if is_run_directory(path)]


def _read_training_fingerprints(run: RunDirectory, corpora: Sequence[Corpus]) -> list[Fingerprint]:
    record = run.read_record()
    if "training_fingerprints" in record:
        return [Fingerprint.parse(serialized) for serialized in record["training_fingerprints"]]
    # Format 1 has only file checksums, which identify a training file among the test files.
    flags = record["provenance"]["flags"]
    specs = [flags.get("train_file", ""), *flags.get("translated_files", [])]
    training_names = [spec.rpartition("=")[2] for spec in specs]
    builtin_name = rf"goldp\.{record['source_language']}\.train|(translate|sample)\.train"
    checksums = set()
    for key, checksum in record["data"].items():
        name = re.sub(r" \(\d+\)$", "", key)  # Files of one name are numbered, training files first.
        if name in training_names:
            training_names.remove(name)
            checksums.add(checksum)
        elif "train_file" not in flags and re.search(builtin_name, name):
            checksums.add(checksum)
    has_held_out = "train_file" in flags and "eval_files" not in flags and run.is_finished()
    files = read_predictions(str(run.path)) if has_held_out else []
    held_out = {(file.language, example_id) for file in files for _, example_id, _ in file.rows}
    rows = [row for corpus in corpora if corpus.sha256 in checksums for row in corpus.trainable]
    languages = record["training_languages"]
    return compute_fingerprints(
        [e for e in rows if e.language in languages and (e.language, e.id) not in held_out]
    )


def _predict_answers(
    args: argparse.Namespace, examples: Sequence[Example]
) -> tuple[dict[str, dict[str, Span]], Json]:
    """Language to id to span, and the entry of the results about calibration."""
    stream = load_reader(args).answer_all((example.question, example.context) for example in examples)
    answers = dict(
        zip(examples, tqdm(stream, total=len(examples), unit="question", disable=None), strict=True)
    )
    spans: dict[str, dict[str, Span]] = {}
    for example, answer in answers.items():
        spans.setdefault(example.language, {})[example.id] = Span(answer.text, answer.start)
    # An answer that --min_score withholds has the score 0, which is not the model's estimate.
    given = {example: answer for example, answer in answers.items() if answer.score}
    if not given:
        return spans, {}
    return spans, {"calibration_error": compute_calibration_error(list(given), list(given.values()))}


def _write_sheet(
    args: argparse.Namespace,
    files: Sequence[PredictionFile],
    examples: Sequence[Example],
    predictions: Predictions,
    results: Json,
) -> None:
    """A finished run's model, or its own predictions, keep its record. Anything else is named as given."""
    paths = [file.path.resolve() for file in files] or [Path(args.model).resolve()]
    directories = {path.parents[1] if files and path.parent.name == PREDICTIONS else path for path in paths}
    reader_flags = "".join(f", {flag}={value}" for flag in READER_FLAGS if (value := getattr(args, flag)))
    if len(directories) == 1 and RunDirectory(directory := directories.pop()).is_finished():
        run = read_run(directory)
        record = replace_test_files(run.record, args.data)
        # Validation ran without the reader's flags, so its scores do not hold with them.
        log = [entry for entry in run.log if not (reader_flags and "eval_f1" in entry)]
        if "validation" in run.results and not reader_flags:
            results = results | {"validation": run.results["validation"]}
    else:
        record, log = create_external_record(paths[0].name if paths[0].exists() else args.model, paths), []
    record["label"] += reader_flags
    write_evaluation_sheet(args.sheet, record, log, examples, predictions, results)
