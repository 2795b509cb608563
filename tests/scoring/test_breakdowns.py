"""Intervals, and scores by answerability and by the user's column. The rows are model-written."""

import json
from pathlib import Path

import numpy as np
import pytest

from tea_cli import main
from tea_qa.corpus.example import Example, Span
from tea_qa.scoring.intervals import Sample, estimate_interval
from tea_qa.scoring.results import format_table, score


def create_examples(language, answers):
    return [
        Example(str(index), language, "?", "", (Span(text, None),) if text else ())
        for index, text in enumerate(answers)
    ]


def test_a_model_that_always_abstains_scores_0_on_answerable_questions():
    examples = create_examples("en", ["", "Oslo"]) + create_examples("de", ["Bonn", "", "", ""])
    examples += create_examples("fi", ["Turku"])
    results = score(examples, {code: dict.fromkeys("0123", "") for code in ("en", "de", "fi")})
    assert results["avg"]["f1"] == 37.5
    assert results["answerable"]["avg"] == {"exact_match": 0, "f1": 0}
    assert results["unanswerable"]["avg"] == {"exact_match": 100, "f1": 100}
    assert {code: s["questions"] for code, s in results["unanswerable"]["languages"].items()} == {
        "de": 3,
        "en": 1,
    }
    lines = [" ".join(line.split()) for line in format_table(results, "model").splitlines()]
    assert "answerable (3)" + " 0.0/0.0" * 6 in lines and "unanswerable (4)" + " 100.0/100.0" * 5 in lines


def test_gold_answer_without_tokens_is_ignored_only_beside_unanswerable_questions():
    example, predictions = (
        Example("a", "en", "?", "", (Span(".", None), Span("Oslo", None))),
        {"en": {"a": ""}},
    )
    assert score([example], predictions)["avg"]["exact_match"] == 100
    assert (
        score([example, *create_examples("en", [""])], predictions)["answerable"]["avg"]["exact_match"] == 0
    )


def test_a_test_without_unanswerable_questions_has_no_subsets():
    assert (
        score(create_examples("en", ["Oslo"]), {"en": {"0": ""}})
        .keys()
        .isdisjoint({"answerable", "unanswerable"})
    )


def test_group_by_scores_each_value_of_a_column(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [("de", "ships", "Ann"), ("de", " ships ", "Bo"), ("de", "", "Ann"), ("en", "\x1b[2Jmaps", "Bo")]
    lines = [f"{n},{code},{topic},Who?,Ann met Bo.,{answer}" for n, (code, topic, answer) in enumerate(rows)]
    Path("test.csv").write_text("\n".join(["id,language,Topic,question,context,answer", *lines]))
    Path("answers.json").write_text(json.dumps(dict.fromkeys("0123", "Ann")))
    flags = "--group_by topic --output scores.json --sheet a.sheet.json"
    main(f"evaluate --predictions answers.json --data test.csv {flags}".split())

    groups = json.loads(Path("scores.json").read_text())["groups"]
    assert {name: group.get("avg", {}).get("f1") for name, group in groups.items()} == {
        "": 100,
        "ships": 50,
        "\x1b[2Jmaps": None,  # It has only the source language, which averages omit.
    }
    output = " ".join(capsys.readouterr().out.split())
    assert (
        "ships (2) 50.0/50.0" in output
        and "(blank) (1) 100.0/100.0" in output
        and r"\x1b[2Jmaps (1) 0.0/0.0" in output
    )
    assert "ships" not in Path("a.sheet.json").read_text()


def test_interval_of_exact_match_is_agresti_coulls():
    """Computed from the formula, for 81 of 263 and for 10 of 10."""
    for correct_count, size, expected in [(81, 263, [25.52, 36.63]), (10, 10, [67.91, 100])]:
        sample = Sample(range(size), 100.0 * (np.arange(size) < correct_count))
        assert estimate_interval([sample], [1]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("language_count", "size", "accuracy", "is_parallel"),
    [(1, 20, 0.9, False), (1, 300, 0.6, False), (6, 20, 0.9, False), (6, 20, 0.9, True), (6, 100, 0.6, True)],
)
def test_interval_covers_the_true_mean(language_count, size, accuracy, is_parallel):
    generator, covered_count, trial_count = np.random.default_rng(0), 0, 2000
    for _ in range(trial_count):
        # A wrong answer has a partial F1 of 25 on average. Translations of a question share their outcome.
        is_correct = generator.random((1 if is_parallel else language_count, size)) < accuracy
        scores = np.where(is_correct, 100, generator.uniform(0, 50, (language_count, size)))
        ids = np.broadcast_to(np.arange(is_correct.size).reshape(is_correct.shape), scores.shape).tolist()
        samples = list(map(Sample, ids, scores))
        low, high = estimate_interval(samples, [1] * language_count)
        covered_count += low <= 25 + 75 * accuracy <= high
    assert 0.93 <= covered_count / trial_count <= 0.995
