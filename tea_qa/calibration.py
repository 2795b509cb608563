"""Map the decoder's score to the probability that the answer is an exact match (Platt scaling)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tea_qa.corpus.example import Example
from tea_qa.decoding import Answer
from tea_qa.scoring.results import get_default_metric, score_question

# The slope and intercept that leave a score unchanged. A Gaussian prior around them steadies a small sample.
IDENTITY = np.array([1.0, 0.0])
PRIOR_PRECISION = np.diag([4.0, 1.0])
# A positive slope keeps the ranking of answers.
MIN_SLOPE = 0.05
# Bounds the log-odds, which are infinite at 0 and 1.
SCORE_MARGIN = 1e-6
FIT_ITERATIONS = 2000
BIN_COUNT = 10


def fit_calibration(examples: Sequence[Example], answers: Sequence[Answer]) -> dict[str, float]:
    """The value of `config.calibration`, from an uncalibrated Reader's best answers to held-out questions."""
    scores, is_correct = _label_answers(examples, answers)
    features = np.column_stack([_compute_log_odds(scores), np.ones_like(scores)])
    # An upper bound of the Hessian. Unlike Newton's steps, these cannot diverge.
    inverse_hessian = np.linalg.inv(features.T @ features / 4 + PRIOR_PRECISION)
    weights = IDENTITY.copy()
    for _ in range(FIT_ITERATIONS):
        residuals = _compute_sigmoid(features @ weights) - is_correct
        weights -= inverse_hessian @ (features.T @ residuals + PRIOR_PRECISION @ (weights - IDENTITY))
    return {"slope": max(float(weights[0]), MIN_SLOPE), "intercept": float(weights[1])}


def calibrate_score(score: float, calibration: Mapping[str, float] | None) -> float:
    """A score of 0, which an empty passage gets, stays 0."""
    if not calibration or not score:
        return score
    return float(_compute_sigmoid(calibration["slope"] * _compute_log_odds(score) + calibration["intercept"]))


def compute_calibration_error(examples: Sequence[Example], answers: Sequence[Answer]) -> float:
    """The expected calibration error, from 0 to 1, over bins of equal width."""
    scores, is_correct = _label_answers(examples, answers)
    bins = (scores * BIN_COUNT).astype(int).clip(max=BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, scores - is_correct)).sum() / len(scores))


def _label_answers(examples: Sequence[Example], answers: Sequence[Answer]) -> tuple[np.ndarray, np.ndarray]:
    is_correct = [
        score_question(example, answer.text, get_default_metric(example.language))["exact_match"] > 0
        for example, answer in zip(examples, answers, strict=True)
    ]
    return np.array([answer.score for answer in answers]), np.array(is_correct)


def _compute_log_odds(scores: Any) -> Any:
    scores = np.clip(scores, SCORE_MARGIN, 1 - SCORE_MARGIN)
    return np.log(scores / (1 - scores))


def _compute_sigmoid(log_odds: Any) -> Any:
    return 1 / (1 + np.exp(-log_odds))
