"""How far a mean score depends on which questions were sampled for the test."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
NORMAL_QUANTILE = 1.96


class Sample(NamedTuple):
    """One language's question ids, and their scores from 0 to 100."""

    ids: Sequence[Hashable]
    scores: np.ndarray


def compute_mean_covariance(samples: Sequence[Sample]) -> np.ndarray:
    """The covariance of the samples' means. Scores of one id, as in parallel test sets, may be correlated."""
    rows: dict[Hashable, int] = {}
    indices = [[rows.setdefault(key, len(rows)) for key in sample.ids] for sample in samples]
    residuals = np.zeros((len(rows), len(samples)))
    for column, (_, scores) in enumerate(samples):
        residuals[indices[column], column] = (scores - scores.mean()) / len(scores)
    return residuals.T @ residuals


def estimate_interval(samples: Sequence[Sample], weights: Sequence[float]) -> list[float]:
    """The bounds of the weighted average of the samples' means.

    About two pseudo-questions that score 0 and two that score 100 are added, as in the Agresti-Coull
    interval. Without them, a small test on which every answer is right would get an interval of no width.
    """
    shares = np.array(weights) / sum(weights)
    id_weights: dict[Hashable, float] = defaultdict(float)
    for sample, share in zip(samples, shares.tolist(), strict=True):
        for key in sample.ids:
            id_weights[key] += share / len(sample.ids)
    # The reciprocal of Kish's effective sample size.
    question_weight = sum(weight**2 for weight in id_weights.values())
    pseudo_weight = NORMAL_QUANTILE**2 / 2 * question_weight
    mean, total_weight = shares @ [sample.scores.mean() for sample in samples], 1 + 2 * pseudo_weight
    center = (mean + 100 * pseudo_weight) / total_weight
    added_squares = (mean - center) ** 2 + pseudo_weight * (center**2 + (100 - center) ** 2)
    variance = shares @ compute_mean_covariance(samples) @ shares + question_weight * added_squares
    margin = NORMAL_QUANTILE * np.sqrt(variance) / total_weight
    return [max(float(center - margin), 0.0), min(float(center + margin), 100.0)]
