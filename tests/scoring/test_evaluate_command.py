import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny

from tea_cli import main
from tea_qa.corpus.writing import write_corpus
from tea_qa.storage import write_json

RELEASE_RUNS = Path(__file__).parents[1] / "format1/runs"
ROWS = [
    {"id": "1", "question": "Who came?", "context": "Ann came late.", "answer": "Ann"},
    {"id": "2", "question": "When?", "context": "Ann came late.", "answer": "late"},
]
CORRECT, HALF = {"1": "Ann", "2": "late"}, {"1": "Ann", "2": "early"}


def format_json_lines(predictions, **fields):
    return "".join(json.dumps({"id": key, "text": text} | fields) + "\n" for key, text in predictions.items())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run/predictions").mkdir(parents=True)
    contents = {
        "test.json": ROWS,
        "both.json": [row | {"language": language} for language in ("de", "ru") for row in ROWS],
        "run/predictions/de.json": CORRECT,
        "run/predictions/ru.json": HALF,
        "run/results.json": {"languages": {}},
        "run/run.json": (RELEASE_RUNS / "tea/run.json").read_text(),
        "faq.json": [row | {"answer": row["context"]} for row in ROWS],
        "ru.json": HALF,
        "out.json": HALF,
        "listed.json": [{"id": int(key), "prediction_text": text} for key, text in HALF.items()],
        "other-ids.json": {"a": "Ann"},
        "extra.json": CORRECT | {"3": "Bo"},
        "right.jsonl": format_json_lines(CORRECT, start=0, end=3, score=0.5),
        "aligned.jsonl": format_json_lines(CORRECT) + format_json_lines(HALF),
        "tagged.jsonl": format_json_lines(HALF, language="ru") + format_json_lines(CORRECT, language="de"),
    }
    for name, content in contents.items():
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("predictions", "data", "expected"),
    [
        ("run", "de=test.json ru=test.json", {"de": 100, "ru": 50}),
        ("run/predictions", "both.json", {"de": 100, "ru": 50}),
        ("run/predictions", "ru=test.json", {"ru": 50}),
        ("run/predictions/ru.json", "test.json", {"ru": 50}),
        ("out.json", "sw=test.json", {"sw": 50}),
        ("listed.json", "test.json", {"en": 50}),
        ("right.jsonl", "test.json", {"en": 100}),
        ("de=right.jsonl ru=ru.json", "de=test.json ru=test.json", {"de": 100, "ru": 50}),
        ("aligned.jsonl", "both.json", {"de": 100, "ru": 50}),
        ("tagged.jsonl", "de=test.json ru=test.json", {"de": 100, "ru": 50}),
    ],
)
def test_prediction_formats(capsys, predictions, data, expected):
    main(f"evaluate --predictions {predictions} --data {data} --output new/results.json".split())
    languages = json.loads(Path("new/results.json").read_text())["languages"]
    assert {language: scores["f1"] for language, scores in languages.items()} == expected
    assert "all-in-one" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("other-ids.json --data test.json", "no prediction matches"),
        (
            "run/predictions/de.json --data ru=test.json",
            "no prediction matches a question in the language ru",
        ),
        ("out.json --data de=test.json ru=test.json", "belongs to questions in de, ru"),
        ("aligned.jsonl --data test.json", "two different predictions"),
        ("out.json --data test.json test.json", "have the id '1'"),
        ("test.json --data test.json", "test.json, line 1: a prediction has no text"),
        ("run/results.json --data test.json", "a prediction has no text"),
        ("missing.json --data test.json", "there is no file"),
        ("out.json --data test.json --output out.json", "one of the input files"),
        ("out.json --data test.json --output run", "is a directory"),
        ("out.json --data test.json --output scores.CSV", "is written as JSON"),
        ("out.json --data faq.json", "calls for retrieval"),
        ("out.json --data test.json --allow_no_answer", "applies to --model"),
        ("out.json --data test.json --min_score 0.5", "--min_score applies to --model"),
        ("out.json --data test.json --error_report test.json", "must end in .html"),
        ("out.json --data test.json --group_by topic", "'topic' is none of the extra columns of test.json"),
    ],
)
def test_invalid_input_is_refused(arguments, cause):
    with pytest.raises(SystemExit, match=f"error: .*{cause}"):
        main(f"evaluate --predictions {arguments}".split())


def test_another_programs_run_json_does_not_make_a_run():
    write_json(Path("run/run.json"), {"tool": "other"})
    main("evaluate --predictions run/predictions/ru.json --data test.json --output scores.json".split())
    assert tiny.read_json("scores.json")["languages"]["en"]["f1"] == 50


@pytest.fixture(scope="module")
def russian_run(tmp_path_factory, tiny_checkpoint):
    """Trained on the parallel Russian and English of `all.json`, with passages held out for testing."""
    directory = tmp_path_factory.mktemp("russian")
    examples = tiny.create_examples("ru", 40) + tiny.create_examples("en", 40)
    write_corpus(directory / "all.json", examples)
    tiny.run_training(
        *("--model_name_or_path", tiny_checkpoint, "--output_dir", directory / "run", "--use_cpu"),
        *("--method", "zero_shot", "--train_file", directory / "all.json", "--source_lang", "ru"),
        *("--max_steps", 1, "--global_batch_size", 4, "--mixed_precision", "no", *tiny.WINDOW_FLAGS),
    )
    return directory / "run"


def evaluate(*arguments):
    main(["evaluate", *map(str, arguments), "--output", "scores.json"])
    return tiny.read_json("scores.json")


@pytest.mark.parametrize("flag", ["--model", "--predictions"])
def test_a_run_gets_its_own_scores_on_its_train_file(russian_run, flag):
    arguments = [flag, russian_run, "--data", russian_run.parent / "all.json"]
    expected = tiny.read_json(russian_run / "results.json")
    del expected["test_is_translated"]
    assert expected["averaged_languages"] == ["en"]
    results = evaluate(*arguments)
    assert (results.pop("calibration_error", None) is None) == (flag == "--predictions")
    assert results == expected | {"excluded_leaked": 72}
    assert evaluate(*arguments, "--source_lang", "en")["averaged_languages"] == ["ru"]


def test_a_run_without_fingerprints_is_scored_on_its_held_out_rows(russian_run):
    record = tiny.read_json(shutil.copytree(russian_run, Path("copy")) / "run.json")
    del record["training_fingerprints"]
    write_json(Path("copy/run.json"), record)
    results = evaluate("--model", "copy", "--data", russian_run.parent / "all.json")
    assert results["excluded_leaked"] == 72
    assert results["languages"] == tiny.read_json(russian_run / "results.json")["languages"]


def test_a_training_set_score_needs_the_flag_and_is_marked(capsys):
    """The run is of format 1, which stores only the checksums of its files."""
    arguments = ["--model", RELEASE_RUNS / "tea", "--data", RELEASE_RUNS / "data/en.json"]
    with pytest.raises(SystemExit, match="trained on all 14 questions.*--allow_training_data"):
        evaluate(*arguments)
    results = evaluate(*arguments, "--allow_training_data")
    assert results["test_is_training_data"] and results["languages"]["en"]["questions"] == 14
    assert "training-set score" in capsys.readouterr().out

    test_file = RELEASE_RUNS / "data/test.en.json"
    results = evaluate("--model", RELEASE_RUNS / "tea", "--data", test_file, "--allow_training_data")
    assert results.keys().isdisjoint({"test_is_training_data", "excluded_leaked"})


def test_a_translation_of_the_training_rows_is_excluded(russian_run):
    write_corpus(
        Path("copy.json"), [replace(e, context=f"{e.context} ok") for e in tiny.create_examples("en", 40)]
    )
    results = evaluate("--model", russian_run, "--data", "copy.json")
    assert (results["excluded_leaked"], results["languages"]["en"]["questions"]) == (36, 4)


def test_a_model_is_scored_on_the_answers_that_it_gives(russian_run):
    from tea_qa import Reader

    reader = Reader.from_pretrained(russian_run)
    rows = [row | {"context": row["context"] * 20} for row in ROWS]
    agreeing = [row | {"answer": reader.answer(row["question"], row["context"]).text} for row in rows]
    Path("agreeing.json").write_text(json.dumps(agreeing))
    Path("differing.json").write_text(json.dumps([row | {"answer": "Bo"} for row in rows]))
    languages = evaluate("--model", russian_run, "--data", "de=agreeing.json", "fi=differing.json")[
        "languages"
    ]
    assert (languages["de"]["exact_match"], languages["fi"]["exact_match"]) == (100, 0)


def test_allow_no_answer_lets_a_stock_checkpoint_abstain(abstaining_checkpoint):
    # Without articles and punctuation, which would be scored as an empty prediction.
    row = {"question": "Where?", "context": "fox in forest"}
    Path("squad2.json").write_text(
        json.dumps([row | {"id": "1", "answer": []}, row | {"id": "2", "answer": "cave"}])
    )
    arguments = ["--model", abstaining_checkpoint, "--data", "squad2.json"]
    assert evaluate(*arguments, "--allow_no_answer")["avg"] == {"exact_match": 50, "f1": 50}
    assert evaluate(*arguments)["avg"] == {"exact_match": 0, "f1": 0}


@pytest.mark.parametrize(
    "output",
    [
        "run/results.json",
        "run/predictions/de.json",
        "run/predictions/fi.json",
        "run/log.json",
        "model/config.json",
        "model/tokenizer.json",
        "link.json",
    ],
)
def test_the_output_never_replaces_a_file_of_a_run_or_model(output):
    Path("model").mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        Path("model", name).write_text("{}")
    Path("link.json").symlink_to("run/results.json")
    before = {path: path.read_bytes() for path in Path().rglob("*.json")}
    with pytest.raises(SystemExit, match="a file of the run or model directory"):
        main(f"evaluate --predictions out.json --data test.json --output {output}".split())
    assert {path: path.read_bytes() for path in Path().rglob("*.json")} == before


@pytest.mark.parametrize("output", ["run/other_scores.json", "config.json"])
def test_other_outputs_are_written(output):
    Path("config.json").write_text("{}")
    main(f"evaluate --predictions out.json --data test.json --output {output}".split())
    assert tiny.read_json(output)["avg"]["f1"] == 50


def test_non_finite_numbers_are_written_as_null():
    write_json(Path("log.json"), [{"loss": math.nan, "norms": (math.inf, -math.inf, 0.1), "text": "NaN"}])
    assert tiny.read_json("log.json") == [{"loss": None, "norms": [None, None, 0.1], "text": "NaN"}]


def test_version(capsys):
    with pytest.raises(SystemExit, match="^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"tea-qa {version('tea-qa')}\n"


def test_file_names_are_escaped(capsys):
    Path("\x1b[2J.json").write_text(json.dumps([ROWS[0], ROWS[1] | {"answer": "never"}]))
    evaluate("--predictions", "out.json", "--data", "\x1b[2J.json")
    assert capsys.readouterr().err.startswith("\\x1b[2J.json: 1 questions")


def test_unused_predictions_are_reported(capsys):
    main(["evaluate", "--predictions", "extra.json", "--data", "test.json"])
    assert "1 predictions match no question" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["--help", "check test.json", "evaluate --predictions out.json --data test.json"]
)
def test_no_heavy_library_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tea_cli", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "tea_qa" in imported
    assert imported.isdisjoint({"torch", "transformers", "datasets", "evaluate"})


def test_calibration_error_is_that_of_the_answers_that_are_given(russian_run, capsys):
    from tea_qa import Reader

    answers = list(
        Reader.from_pretrained(russian_run).answer_all((r["question"], r["context"]) for r in ROWS)
    )
    Path("wrong.json").write_text(json.dumps([row | {"answer": "Bo"} for row in ROWS]))
    arguments = ["--model", russian_run, "--data", "en=wrong.json"]
    low, high = sorted(answer.score for answer in answers)
    assert evaluate(*arguments)["calibration_error"] == pytest.approx((low + high) / 2)
    assert f"calibration error of the answers' scores: {(low + high) / 2:.3f}" in capsys.readouterr().out
    assert evaluate(*arguments, "--min_score", (low + high) / 2)["calibration_error"] == pytest.approx(high)


def test_a_runs_test_corpus_keeps_its_source_language_and_its_mark(russian_run):
    shutil.copytree(russian_run, "copy")
    write_json(Path("copy/run.json"), tiny.read_json("copy/run.json") | {"test_is_translated": True})
    shutil.copytree("copy/predictions", "other")
    results = evaluate("--predictions", "other", "--data", "copy/test.json")
    assert (results["averaged_languages"], results["test_is_translated"]) == (["en"], True)
