import json
import shutil

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tea_qa import Reader
from tea_qa.calibration import calibrate_score, compute_calibration_error, fit_calibration
from tea_qa.corpus.example import Example, Span
from tea_qa.decoding import Answer
from tea_qa.models.loading import load_config, load_model

EXAMPLE = Example("1", "en", "Who?", "Ada or Bo", (Span("Ada", 0),))
CALIBRATION = {"slope": 0.5, "intercept": -1.0}


def create_answers(scores, is_correct):
    pairs = zip(scores, is_correct, strict=True)
    return [EXAMPLE] * len(scores), [Answer("Ada" if correct else "Bo", 0, 0, s) for s, correct in pairs]


def sample_overconfident_answers(count, seed):
    generator = np.random.default_rng(seed)
    log_odds = generator.normal(1, 2, count)
    is_correct = generator.random(count) < 1 / (1 + np.exp(1 - 0.5 * log_odds))
    return 1 / (1 + np.exp(-log_odds)), is_correct


def test_the_error_is_the_weighted_gap_between_confidence_and_accuracy():
    answers = create_answers([0.91, 0.95, 1.0, 0.2], [True, True, False, True])
    assert compute_calibration_error(*answers) == pytest.approx((0.86 + 0.8) / 4)


def test_an_empty_answer_is_correct_only_for_an_unanswerable_question():
    unanswerable, abstention = Example("2", "en", "Who?", "Ada", ()), Answer("", 0, 0, 1.0)
    assert compute_calibration_error([unanswerable], [abstention]) == 0
    assert compute_calibration_error([EXAMPLE], [abstention]) == 1


def test_a_large_sample_recovers_the_true_mapping():
    calibration = fit_calibration(*create_answers(*sample_overconfident_answers(4000, seed=0)))
    assert json.loads(json.dumps(calibration)) == pytest.approx(CALIBRATION, abs=0.1)


def test_a_small_sample_lowers_the_error_on_new_questions():
    calibration = fit_calibration(*create_answers(*sample_overconfident_answers(300, seed=1)))
    scores, is_correct = sample_overconfident_answers(4000, seed=2)
    calibrated = [calibrate_score(score, calibration) for score in scores]
    assert compute_calibration_error(*create_answers(scores, is_correct)) > 0.2
    assert compute_calibration_error(*create_answers(calibrated, is_correct)) < 0.05


def test_few_answers_leave_scores_nearly_unchanged():
    assert fit_calibration([], []) == {"slope": 1, "intercept": 0}
    calibration = fit_calibration(*create_answers([0.4, 0.6], [False, True]))
    assert calibrate_score(0.8, calibration) == pytest.approx(0.8, abs=0.03)


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=30))
def test_any_sample_gives_probabilities_in_the_same_order(rows):
    calibration = fit_calibration(*create_answers(*zip(*rows, strict=True)))
    calibrated = [calibrate_score(score, calibration) for score in (0, 1e-30, 0.1, 0.5, 0.9, 1)]
    assert calibrated == sorted(calibrated) and calibrated[0] == 0 and calibrated[-1] <= 1


def test_reader_applies_the_stored_calibration_and_training_discards_it(trained_run, tmp_path):
    path, answers = shutil.copytree(trained_run, tmp_path / "run") / "config.json", []
    for calibration in (None, CALIBRATION):
        path.write_text(json.dumps(tiny.read_json(path) | {"calibration": calibration}))
        answers.append(Reader.from_pretrained(path.parent).top_answers("Where?", "the fox is in cave", 3))
    raw, calibrated = answers
    assert [a.text for a in calibrated] == [a.text for a in raw]
    expected = [1 / (1 + np.e * (1 / a.score - 1) ** 0.5) for a in raw]
    assert [a.score for a in calibrated] == pytest.approx(expected)
    assert load_model(path.parent, load_config(path.parent), for_training=True).config.calibration is None
