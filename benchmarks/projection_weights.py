"""Fit data_prep/span_weights.json to the tuning languages and the tuning half of XQuAD.

python -m benchmarks.projection_weights --data_dir DIR
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from benchmarks.harness import print_header, print_row
from benchmarks.projection import TUNING_LANGUAGES, read_xquad
from data_prep.alignment import TokenEncoder
from data_prep.projection import WEIGHTS_PATH, ProjectionArguments, pair_by_id
from data_prep.span_ranking import (
    Candidates,
    Features,
    Weights,
    find_candidates,
    score_candidates,
    select_span,
)
from data_prep.translation.sentences import Range, split_sentences
from tea_qa.corpus.example import Example
from tea_qa.errors import exit_on_user_error
from tea_qa.storage import get_default_data_directory

L2_PENALTY = 1.0
NEWTON_STEPS = 30
# The presence model sees one corrupted translation for this many intact ones.
CORRUPTION_STRIDE = 5
CORRUPTIONS = ["sentence removed", "answer removed", "answer replaced"]
THRESHOLDS = [0.1, 0.2, 0.4, 0.6]


def corrupt_translations(translations: Sequence[Example]) -> Iterator[Example]:
    """Yield each translation without its answer, by each of CORRUPTIONS in turn."""
    for index, (example, corruption) in enumerate(zip(translations, cycle(CORRUPTIONS))):
        start, end = _get_answer_range(example)
        replacement = ""
        if corruption == "sentence removed":
            sentences = split_sentences(example.context, example.language)
            removed = [(first, last) for first, last in sentences if first < end and start < last]
            start, end = removed[0][0], removed[-1][1]
        elif corruption == "answer replaced":
            other = translations[index - len(translations) // 2]
            replacement = other.context[slice(*_get_answer_range(other))]
        yield replace(example, context=example.context[:start] + replacement + example.context[end:])


def collect_candidates(
    sources: Sequence[Example], translations: Sequence[Example], encoder: TokenEncoder
) -> list[Candidates | None]:
    """The candidates for each translation, or None if it has no text."""
    pairs = pair_by_id(sources, translations)
    texts = [(row.context, row.language) for pair in pairs for row in (pair.source, pair.translated)]
    sentences = encoder.encode_texts(texts)
    results = []
    for pair, source, target, text in zip(pairs, sentences[::2], sentences[1::2], texts[1::2], strict=True):
        answer = _get_answer_range(pair.source)
        results.append(dict(find_candidates(source, target, [answer], *text)).get(answer))
    return results


def _get_answer_range(example: Example) -> Range:
    assert example.answers and (start := example.answers[0].start) is not None
    return start, start + len(example.answers[0].text)


def fit_weights(intact: Sequence[tuple[Candidates, Range]], corrupted: Sequence[Candidates]) -> Weights:
    """`intact` has the candidates and the gold range of each question."""
    span_weights = fit_conditional_logit(
        [
            (candidates.span_features, int(index))
            for candidates, gold in intact
            for index in np.flatnonzero((candidates.ranges == gold).all(axis=1))
        ]
    )

    def get_presence_options(candidates: Candidates) -> Features:
        """Option 0 is the best span, and option 1, whose features are zero, is its absence."""
        best = score_candidates(candidates.span_features, span_weights).argmax()
        return {name: np.array([values[best], 0]) for name, values in candidates.presence_features.items()}

    present = [(get_presence_options(candidates), 0) for candidates, _ in intact]
    absent = [(get_presence_options(candidates), 1) for candidates in corrupted]
    return {"span": span_weights, "presence": fit_conditional_logit(present + absent)}


def fit_conditional_logit(choices: Sequence[tuple[Features, int]]) -> dict[str, float]:
    """Each choice has the features of its options and the correct option's index. Uses Newton's method."""
    names = list(choices[0][0])
    matrices = [np.stack([features[name] for name in names], axis=1) for features, _ in choices]
    # Relative to the correct option, whose logit is then zero.
    options = np.concatenate(
        [matrix - matrix[index] for matrix, (_, index) in zip(matrices, choices, strict=True)]
    )
    sizes = [len(matrix) for matrix in matrices]
    starts = np.cumsum([0, *sizes[:-1]])
    weights = np.zeros(len(names))
    for _ in range(NEWTON_STEPS):
        odds = np.exp(options @ weights)
        weighted = options * (odds / np.add.reduceat(odds, starts).repeat(sizes))[:, None]
        means = np.add.reduceat(weighted, starts)
        hessian = weighted.T @ options - means.T @ means + L2_PENALTY * np.eye(len(names))
        step = np.linalg.solve(hessian, means.sum(axis=0) + L2_PENALTY * weights)
        # A full step overshoots far from the optimum.
        weights -= step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-3:
            break
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=get_default_data_directory())
    options = parser.parse_args()

    english = read_xquad(options.data_dir, "en", "tuning")
    encoder = TokenEncoder(ProjectionArguments.alignment_model)
    intact: list[tuple[Candidates, Range]] = []
    corrupted: dict[str, list[Candidates]] = {corruption: [] for corruption in CORRUPTIONS}
    for language in TUNING_LANGUAGES:
        gold = read_xquad(options.data_dir, language, "tuning")
        found = collect_candidates(
            english, [*gold, *corrupt_translations(gold[::CORRUPTION_STRIDE])], encoder
        )
        intact += [
            (candidates, _get_answer_range(row))
            for candidates, row in zip(found, gold, strict=False)
            if candidates
        ]
        for candidates, corruption in zip(found[len(gold) :], cycle(CORRUPTIONS)):
            if candidates:
                corrupted[corruption].append(candidates)
    weights = fit_weights(intact, list(chain(*corrupted.values())))
    WEIGHTS_PATH.write_text(json.dumps(weights, indent=2) + "\n")

    print(f"Wrote {WEIGHTS_PATH}. The share of answers that each --min_answer_confidence drops:")
    print_header("Translation", *map(str, THRESHOLDS))
    for title, rows in {"intact": [candidates for candidates, _ in intact], **corrupted}.items():
        confidences = np.array([select_span(candidates, weights)[2] for candidates in rows])
        print_row([title, *(f"{np.mean(confidences < threshold):.1%}" for threshold in THRESHOLDS)])


if __name__ == "__main__":
    with exit_on_user_error():
        main()
