"""The figures' targets through Make, and what makes each a fair comparison."""

from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
import tiny

from experiments import figures
from experiments.study import Study
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus


def read_examples(path):
    return read_corpus(str(path)).examples


def test_figure1_trains_and_tests_within_each_language(run_target, root, spanish, tmp_path):
    write_corpus(tmp_path / "both.json", tiny.create_examples("en", 14) + read_examples(spanish[0]))
    data = ["--train_file", tmp_path / "both.json", "--eval_files", "en=test.en.json", f"es={spanish[1]}"]
    run_target("figure1", *data, "--pivot", "es", LANGS="en es")

    table = pd.read_csv(root / "reports/figure1/figure1.csv").set_index(["language", "trained on"])
    for language, pivot in [("en", "es"), ("es", "en")]:
        directory = root / f"figure1/{language}-via-{pivot}"
        originals, translated = (read_examples(directory / f"figure1.{arm}.json") for arm in figures.ARMS)
        assert [e.id for e in originals] == [e.id for e in translated]
        assert {e.context for e in originals}.isdisjoint(e.context for e in translated)
        for arm in figures.ARMS:
            record, results = (
                tiny.read_json(directory / f"{arm}-seed42/{n}.json") for n in ("run", "results")
            )
            assert record["training_languages"] == list(results["languages"]) == [language]
            assert f"figure1.{arm}.json" in record["data"]
            assert table["F1"][language, arm] == pytest.approx(results["avg"]["f1"])
    assert {"figure1.png", "report.md"} < {path.name for path in (root / "reports/figure1").iterdir()}


def test_each_bar_is_the_mean_of_its_own_language_and_arm(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "save_plot", lambda path, draw: drawn.append(draw()))
    scores = {("fi", "trained"): 10, ("ar", "trained"): 30, ("ar", "untrained"): 50, ("fi", "untrained"): 70}
    rows = [
        {"language": language, "arm": arm, "seed": seed, "F1": score + seed}
        for (language, arm), score in scores.items()
        for seed in (1, 3)
    ]
    figures.save_bar_chart(rows, "arm", ["F1"], tmp_path / "figure")
    (axes,) = drawn[0].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["fi", "ar"]
    heights = {c.get_label(): list(c.datavalues) for c in axes.containers if hasattr(c, "datavalues")}
    assert heights == {"trained": [12, 32], "untrained": [72, 52]}


def test_a_question_lost_on_the_round_trip_is_in_neither_arm(base, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "backtranslate_examples", lambda examples, *_, **__: examples[:4:-1])
    note = figures.write_arms(Study([f"--config={base}"], []), "en", "es", tmp_path)
    originals, translated = (
        [e.id for e in read_examples(tmp_path / f"figure1.{arm}.json")] for arm in figures.ARMS
    )
    assert originals == translated == [f"0-{number}" for number in range(5, 14)]
    assert "9 of 14" in note


def test_figure2_learns_a_difference_and_is_tested_in_another_language(run_target, root, spanish, tmp_path):
    originals = tiny.create_examples("en", 60)
    write_corpus(tmp_path / "many.json", originals)
    pairs = [replace(e, question=e.question.replace("the ", ""), answers=None) for e in originals]
    write_corpus(tmp_path / "pairs.jsonl", [replace(e, context=e.context.replace("the ", "")) for e in pairs])
    data = ["--train_file", tmp_path / "many.json", "--backtranslation_file", tmp_path / "pairs.jsonl"]
    recipe = ["--max_steps", 60, "--learning_rate", 3e-3, "--save_strategy", "no"]
    run_target("figure2", *data, *recipe, "--eval_files", f"es={spanish[1]}")

    table = pd.read_csv(root / "reports/figure2/figure2.csv").set_index(["language", "classifier"])
    assert table["accuracy"]["en", "trained"] > 90
    assert table["accuracy"]["en", "untrained"] < 75
    assert table["pairs"]["en", "trained"] == 12
    assert table["pairs"]["es", "untrained"] == 3
    assert (root / "reports/figure2/figure2.png").exists()


def test_the_classifier_resumes_and_is_not_trained_twice(run_target, interrupt_training):
    steps = interrupt_training(2)
    with pytest.raises(KeyboardInterrupt):
        run_target("figure2", LANGS="en")
    run_target("figure2", LANGS="en")
    run_target("figure2", LANGS="en")
    # The last is the untrained classifier's one step, at a learning rate of 0.
    assert [step for _, step in steps] == [0, 1, 1, 0]


def test_the_classifier_trains_in_one_language_and_both_classes_are_of_one_size(base, spanish, tmp_path):
    study = Study([f"--config={base}", "--eval_files", f"es={spanish[1]}", "en=test.en.json"], [])
    figures.write_classifier_corpora(study, [], tmp_path)
    originals, translated, test = (
        read_examples(tmp_path / f"figure2.{name}") for name in ("train.json", "pairs.jsonl", "test.json")
    )
    # Nine of the fourteen originals have a pair.
    assert [e.language for e in originals] == [e.language for e in translated] == ["en"] * 7
    assert Counter((e.language, e.answers[0].text) for e in test) == {
        ("en", "original"): 2,
        ("en", "translated"): 2,
        ("es", "original"): 3,
        ("es", "translated"): 3,
    }


def test_questions_on_one_passage_stay_on_one_side_of_the_split():
    examples = [replace(e, context=f"passage {n % 10}") for n, e in enumerate(tiny.create_examples("en", 50))]
    training, test = figures.split_by_passage([(example, example) for example in examples])
    assert (len(training), len(test)) == (40, 10)
    assert {pair[0].context for pair in training}.isdisjoint(pair[0].context for pair in test)
