"""Reports on shared questions, on models that are no runs, and on sweeps."""

import json
import re
import shutil

import pytest
import tiny

from tea_cli import main
from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError
from tea_qa.runs import read_run

FORMAT1 = tiny.ROOT / "tests/format1/runs"


def run_command(*arguments):
    main(list(map(str, arguments)))


def get_scores(comparison):
    return {row.name: row.estimates["avg"]["f1"].mean for row in comparison.rows}


def create_validation(f1, digest="labels"):
    scores = {"exact_match": f1 - 10, "f1": f1}
    languages = {"sw": scores | {"metric": "squad"}}
    return {
        "validation": {
            "avg": scores,
            "languages": languages,
            "averaged_languages": ["sw"],
            "labels_digest": digest,
        }
    }


def test_runs_are_compared_on_shared_questions_and_keep_their_own_scores(write_run, compare_runs, runs):
    write_run("stt", {"bn": "00", "sw": "110000"})
    write_run("tea", {"sw": "1110", "te": "0"})
    shared, stt, tea = compare_runs()
    assert (shared.title, get_scores(shared)) == ("Test 1: 4 questions in sw", {"STT": 50, "TEA": 75})
    assert shared.notes == ["Only the 4 shared questions count: STT has 8; TEA has 5."]
    assert (get_scores(stt), get_scores(tea)) == ({"STT": pytest.approx(100 / 6)}, {"TEA": 37.5})

    run_command("report", runs, "--sheets_dir", runs.parent / "sheets")
    shutil.rmtree(runs)
    (runs.parent / "sheets").rename(runs)
    assert get_scores(compare_runs()[0]) == {"STT": 50, "TEA": 75}


def test_any_model_joins_a_report_on_a_runs_test_corpus(
    trained_run, abstaining_checkpoint, tiny_data, runs, compare_runs
):
    test_corpus = trained_run / "test.json"
    expected = [
        e for code in ("en", "ru") for e in read_corpus(str(tiny_data / f"test.{code}.json")).examples
    ]
    assert read_corpus(str(test_corpus)).examples == expected
    shutil.copytree(trained_run, runs / "tea")
    run_command(
        "evaluate",
        "--model",
        abstaining_checkpoint,
        "--data",
        test_corpus,
        "--sheet",
        runs / "stock.sheet.json",
    )
    flags = ["--min_score", 1, "--sheet", runs / "strict.sheet.json"]
    run_command("evaluate", "--model", trained_run, "--data", test_corpus, *flags)

    (comparison,) = compare_runs()
    rows = {row.name: row for row in comparison.rows}
    assert rows.keys() == {"TEA", "TEA, min_score=1.0", abstaining_checkpoint.name}
    assert get_scores(comparison)["TEA"] == tiny.read_json(trained_run / "results.json")["avg"]["f1"]
    assert get_scores(comparison)["TEA, min_score=1.0"] == 0
    estimate = rows["TEA"].estimates["avg"]["f1"]
    assert rows["TEA"].baseline is rows[abstaining_checkpoint.name]
    assert estimate.gain_low <= estimate.gain <= estimate.gain_high
    assert str(abstaining_checkpoint.parent) not in (runs / "stock.sheet.json").read_text()


def test_predictions_join_a_released_sheet_on_the_same_test(runs, compare_runs, tmp_path):
    runs.mkdir()
    shutil.copy(FORMAT1 / "tea.sheet.json", runs)
    files = [FORMAT1 / f"data/test.{code}.json" for code in ("en", "ru")]
    gold = {e.id: e.answers[0].text for file in files for e in read_corpus(str(file)).examples}
    (tmp_path / "gold.json").write_text(json.dumps(gold))
    run_command(
        "evaluate",
        "--predictions",
        tmp_path / "gold.json",
        "--data",
        *files,
        "--sheet",
        runs / "gold.sheet.json",
    )
    (comparison,) = compare_runs()
    stored_f1 = tiny.read_json(FORMAT1 / "tea.sheet.json")["results"]["avg"]["f1"]
    assert get_scores(comparison) == {"TEA": stored_f1, "gold.json": 100}


def test_scores_under_different_metrics_are_compared_only_after_rescoring(
    write_run, compare_runs, print_report, runs, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("tea_qa.scoring.results.get_default_metric", lambda _: "squad")
        old_run = write_run("stt", {"am": "10"}, wrong="cave።")
    write_run("tea", {"am": "10"}, wrong="cave።")
    assert list(map(get_scores, compare_runs())) == [{"STT": 50}, {"TEA": 100}]
    assert (
        f"Scores in am under different metrics are not compared: squad in {old_run}; words in"
        in print_report()
    )

    run_command(
        "evaluate",
        "--predictions",
        old_run,
        "--data",
        old_run / "test.json",
        "--sheet",
        runs / "stt.sheet.json",
    )
    assert list(map(get_scores, compare_runs())) == [{"STT": 100, "TEA": 100}, {"STT": 50}]


def test_released_korean_scores_are_not_taken_for_scores_by_syllable(tmp_path):
    text = (FORMAT1 / "tea.sheet.json").read_text().replace('"ru"', '"ko"').replace('"squad"', '"characters"')
    (tmp_path / "old.sheet.json").write_text(text)
    languages = read_run(tmp_path / "old.sheet.json").results["languages"]
    assert (languages["en"]["metric"], languages["ko"]["metric"]) == ("characters", "characters-0.1.0")


def test_report_shows_answerable_and_unanswerable_questions_apart(tmp_path, runs, print_report):
    rows = [
        {"question": f"Who {n}?", "context": "Ann came.", "answers": [] if n else ["Ann"]} for n in range(4)
    ]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    (tmp_path / "empty.json").write_text(json.dumps(dict.fromkeys("1234", "")))
    flags = ["--data", tmp_path / "test.json", "--sheet", runs / "empty.sheet.json"]
    run_command("evaluate", "--predictions", tmp_path / "empty.json", *flags)
    expected = [
        "empty.json" + " 75.0/75.0" * 4,
        "answerable (1)" + " 0.0/0.0" * 4,
        "unanswerable (3)" + " 100.0/100.0" * 4,
    ]
    assert "\n".join(expected) in print_report()


def test_sweep_is_ranked_by_validation_scores(write_run, print_report):
    write_run("tea", {"sw": "1111"}, learning_rate=1e-5, marks=create_validation(60))
    write_run("tea", {"sw": "1000"}, learning_rate=3e-5, marks=create_validation(70))
    write_run("tea", {"sw": "1100"}, learning_rate=5e-5, marks=create_validation(90, digest="other labels"))
    text = print_report()
    assert (
        "EM F1\nTEA, learning_rate=3e-05 1 60.0 70.0\nTEA, learning_rate=1e-05 1 50.0 60.0\nThe best" in text
    )
    assert (
        text.index("Validation scores") < text.index("EM/F1 by language") and "--validation_files" not in text
    )


def test_sweep_without_validation_scores_is_pointed_out(write_run, print_report, tmp_path):
    write_run("tea", learning_rate=1e-5)
    write_run("tea", learning_rate=3e-5)
    assert "--validation_files" in print_report("--output_dir", tmp_path)
    assert "validation" not in (tmp_path / "tables.tex").read_text()


def test_older_sweep_is_ranked_by_the_log_entries_of_its_saved_models(write_run, print_report):
    log = [{"eval_exact_match": f1, "eval_f1": f1, "step": step} for step, f1 in enumerate([50, 80, 60])]
    write_run("stt", log=log)
    write_run("tea", log=log, load_best_model_at_end=True, metric_for_best_model="f1")
    assert "EM F1\nTEA 1 80.0 80.0\nSTT 1 60.0 60.0\n" in print_report()


def test_setting_that_an_older_run_lacks_names_the_rows(write_run, compare_runs):
    write_run("tea")
    write_run("tea", seed=1, new_setting=3)
    assert get_scores(compare_runs()[0]).keys() == {"TEA, new_setting=null", "TEA, new_setting=3"}


def test_latex_has_bold_best_scores_labels_names_and_updates(write_run, print_report, tmp_path):
    stages = [
        {"train_runtime": 1.0, "step": 40},
        {"loss": 1.0, "step": 5},
        {"train_runtime": 1.0, "step": 60},
    ]
    write_run("stt", {"bn": "11", "sw": "1000", "te": "10"}, log=stages[:1])
    tea = write_run("tea", {"bn": "10", "sw": "1111", "te": "10"}, log=stages)
    print_report("--output_dir", tmp_path, "--name", tea, "[Ours] 100%")
    latex = (tmp_path / "tables.tex").read_text()
    assert r"STT & \textbf{100.0}/\textbf{100.0} & 25.0/25.0 & \textbf{50.0}/\textbf{50.0} &" in latex
    assert r"{}[Ours] 100\% & STT & 1 & 100 & \textbf{66.7} & \textbf{66.7} &" in latex
    assert "STT &  & 1 & 40 & 58.3 & 58.3 &" in latex
    assert re.findall(r"\\label{tab:test1-(\w+)}", latex) == ["languages", "average", "gains"]


def test_name_must_identify_one_row(write_run, print_report, runs):
    stt, tea = write_run("stt"), write_run("tea")
    with pytest.raises(UserError, match="it matches 2"):
        print_report("--name", runs, "Ours")
    with pytest.raises(UserError, match="'Ours' to two rows"):
        print_report("--name", stt, "Ours", "--name", tea, "Ours")
