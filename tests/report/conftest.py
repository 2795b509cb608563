import csv
from dataclasses import make_dataclass, replace
from itertools import count

import pytest

from tea_qa.corpus.example import Example, Span, digest_examples
from tea_qa.report import command as report
from tea_qa.report.comparison import compare_rows, group_runs
from tea_qa.runs import RunDirectory, create_record, find_runs, read_run
from tea_qa.scoring.results import score

DEFAULTS = {
    "projection_layer": "transformer",
    "map_weight": 1.0,
    "labelled_backtranslations": None,
    "train_file": None,
    "backtranslation_file": None,
    "pivot": None,
    "eval_source_files": None,
    "translator": "local",
    "model_name_or_path": "FacebookAI/xlm-roberta-large",
    "learning_rate": 2e-5,
    "seed": 42,
}
Arguments = make_dataclass("Arguments", [(name, object, value) for name, value in DEFAULTS.items()])
# For each language, which questions are answered correctly.
HALF_CORRECT = {"en": "1111", "bn": "1100", "sw": "11110000"}
QUESTION = Example("", "", "Where?", "in the cave", (Span("cave", 7),))


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def write_run(runs):
    """Write a run directory as training does, without training."""
    numbers = count(1)

    def write(
        method,
        correct=HALF_CORRECT,
        *,
        digests=(),
        question="Where?",
        wrong="field",
        log=(),
        marks=(),
        **flags,
    ):
        is_tea = method == "tea"
        resolved = {"projection": "otp" if is_tea else "none", "map_loss": "cosine" if is_tea else "none"}
        settings = {"method": method} | DEFAULTS | resolved | flags
        test, predictions = [], {}
        for language, bits in correct.items():
            test += [
                replace(QUESTION, id=str(n), language=language, question=question, context=f"in the cave {n}")
                for n in range(len(bits))
            ]
            predictions[language] = {str(n): "cave" if bit == "1" else wrong for n, bit in enumerate(bits)}
        has_pairs = is_tea or method == "grl" or "labelled_backtranslations" in flags
        examples = {
            "originals": "originals",
            "translations": None if method == "zero_shot" else "translations",
            "pairs": f"{settings['pivot']} {settings['translator']}" if has_pairs else None,
            "test": digest_examples(test),
        }
        directory = RunDirectory(runs / f"{next(numbers):02}-{method}")
        data_record = {"examples": examples | dict(digests), "row_hashes": ["private-hash"]}
        data_record |= {"source_language": "en", "training_fingerprints": [], "test_is_translated": False}
        directory.write_record(create_record(settings, [Arguments]) | data_record, {})
        results = score(test, predictions) | {"test_is_translated": False} | dict(marks)
        directory.write_results(test, predictions, results, list(log))
        return directory.path

    return write


@pytest.fixture
def compare_runs(runs):
    return lambda: compare_rows(group_runs([read_run(path) for path in find_runs([runs])])[0])


@pytest.fixture
def print_report(runs, capsys):
    """Return what the command prints for the written runs, with single spaces."""

    def run(*flags):
        report.main([str(runs), *map(str, flags)])
        output = capsys.readouterr()
        return "\n".join(" ".join(line.split()) for line in (output.err + output.out).splitlines())

    return run


@pytest.fixture
def read_csv():
    def read(path):
        with path.open(encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream))

    return read
