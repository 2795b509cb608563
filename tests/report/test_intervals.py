import math
from pathlib import Path

import numpy as np
import pytest

from tea_qa.report.comparison import compare_rows, compute_t_quantile, group_runs
from tea_qa.runs import Run


def create_run(label, seed, scores):
    """A run in memory, from each language's array of question scores."""
    means = {language: values.mean() for language, values in scores.items()}
    summaries = {
        "avg": np.mean(list(means.values())),
        "med": np.median(list(means.values())),
        "all_in_one": np.concatenate(list(scores.values())).mean(),
    }
    results = {key: {"exact_match": mean, "f1": mean} for key, mean in summaries.items()}
    results["averaged_languages"] = list(scores)
    results["languages"] = {
        language: {"exact_match": mean, "f1": mean, "metric": "squad", "questions": len(scores[language])}
        for language, mean in means.items()
    }
    record = {"label": label, "settings": {"seed": seed}, "examples": {"test": "test"}, "path_digests": {}}
    questions = {
        code: [{"id": f"{code}{n}", "exact_match": x, "f1": x} for n, x in enumerate(values)]
        for code, values in scores.items()
    }
    return Run(Path(f"{label}-{seed}"), record, results, [], questions)


def estimate_gain(runs, column="avg"):
    (comparison,) = compare_rows(group_runs(runs)[0])
    return comparison.rows[-1].estimates[column]["f1"]


@pytest.mark.parametrize(("degrees", "expected"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_t_quantiles_match_the_published_table(degrees, expected):
    assert compute_t_quantile(degrees) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("baseline_seeds", "seeds", "seed_sd", "question_sd", "max_coverage"),
    [
        pytest.param((1, 2, 3), (1, 2, 3), 3, 2, 0.98, id="seed variance dominates"),
        pytest.param((1, 2), (1, 2), 3, 2, 0.99, id="two seeds"),
        pytest.param((1, 2, 3), (1, 2, 3), 0, 20, 0.98, id="question variance dominates"),
        pytest.param((1, 2, 3), (1, 2, 3), 1, 7, 0.995, id="both"),
        pytest.param((1, 2, 3), (4, 5, 6, 7, 8), 3, 2, 0.995, id="unpaired seeds"),
    ],
)
def test_interval_covers_the_true_gain(
    monkeypatch, baseline_seeds, seeds, seed_sd, question_sd, max_coverage
):
    monkeypatch.setattr("tea_qa.report.comparison.SAMPLE_COUNT", 500)
    generator, true_gain, question_count, trial_count, covered_count = np.random.default_rng(0), 2, 50, 300, 0
    for _ in range(trial_count):
        runs, difficulty = [], generator.normal(50, 20, question_count)
        for label, gain, label_seeds in [("STT", 0, baseline_seeds), ("TEA", true_gain, seeds)]:
            method_scores = difficulty + generator.normal(gain, question_sd, question_count)
            for seed in label_seeds:
                noise = generator.normal(generator.normal(0, seed_sd), 2, question_count)
                runs.append(create_run(label, seed, {"sw": method_scores + noise}))
        estimate = estimate_gain(runs)
        covered_count += estimate.gain_low <= true_gain <= estimate.gain_high
    # The sampling error of a 95% rate over 300 trials is 1.3 points.
    assert 0.925 <= covered_count / trial_count <= max_coverage


@pytest.mark.parametrize(
    ("column", "weights"),
    [("sw", (0, 1)), ("avg", (0.5, 0.5)), ("med", (0.5, 0.5)), ("all-in-one", (0.2, 0.8))],
)
def test_equal_seeds_leave_the_paired_interval_over_questions(column, weights):
    generator = np.random.default_rng(0)
    baseline = {"bn": generator.uniform(0, 80, 100), "sw": generator.uniform(0, 80, 400)}
    gains = {language: generator.uniform(-10, 20, len(scores)) for language, scores in baseline.items()}
    runs = [create_run("STT", seed, baseline) for seed in (1, 2)]
    runs += [
        create_run("TEA", seed, {code: baseline[code] + gains[code] for code in gains}) for seed in (1, 2)
    ]
    margin = 1.96 * math.sqrt(
        sum(w**2 * g.var() / len(g) for w, g in zip(weights, gains.values(), strict=True))
    )
    estimate = estimate_gain(runs, column)
    assert estimate.gain == pytest.approx(np.dot(weights, [gain.mean() for gain in gains.values()]))
    assert estimate.gain_high - estimate.gain == pytest.approx(margin, rel=0.04)
    assert estimate_gain([*runs, create_run("TAG", 1, gains)], column) == estimate
