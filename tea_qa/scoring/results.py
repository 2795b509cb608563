"""Exact match and F1: for a question, for each language, and across languages as in the paper's Table 1."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import numpy as np

from tea_qa.corpus.example import Example, group_by_language
from tea_qa.errors import UserError, escape_control_characters
from tea_qa.scoring.intervals import CONFIDENCE, Sample, estimate_interval
from tea_qa.scoring.normalization import METRICS, get_default_metric, tokenize_answer

Json = dict[str, Any]
Predictions = Mapping[str, Mapping[str, str]]
Scores = dict[str, float]
# By language, each question's `id`, `is_answerable` and scores.
Questions = dict[str, list[Json]]

MEASURES = ("exact_match", "f1")
SUMMARY_HEADINGS = {"med": "med", "all_in_one": "all-in-one", "avg": "avg"}
# Each subset's key in the results, with its questions' value of `is_answerable`.
ANSWERABILITY_SUBSETS = {"answerable": True, "unanswerable": False}


def collect_predictions(examples: Iterable[Example], texts: Iterable[str]) -> Predictions:
    """Language to id to text, from one answer text for each example."""
    predictions: dict[str, dict[str, str]] = {}
    for example, text in zip(examples, texts, strict=True):
        predictions.setdefault(example.language, {})[example.id] = text
    return predictions


def score(
    examples: Iterable[Example],
    predictions: Predictions,
    *,
    source_language: str = "en",
    metric: str | None = None,
    groups: Mapping[tuple[str, str], str] | None = None,
) -> Json:
    """The content of `results.json`. `predictions` maps language to id to text; a missing one scores 0.

    `groups` maps each (language, id) to the name of a group, which is also scored by itself.
    """
    if metric is not None and metric not in METRICS:
        raise UserError(f"there is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
    by_language = dict(sorted(group_by_language(examples).items()))
    if not by_language:
        raise UserError("there are no questions to score.")

    details: dict[str, Json] = {}
    questions: Questions = {}
    for language, own in by_language.items():
        predicted = predictions.get(language, {})
        missing_count = sum(example.id not in predicted for example in own)
        if missing_count == len(own):
            found = f"theirs look like {next(iter(predicted))!r}" if predicted else "there are none for it"
            raise UserError(
                f"no prediction matches a question in the language {language}: the questions' ids look like "
                f"{own[0].id!r}, and {found}. Were the predictions made on this data?"
            )
        details[language] = {"missing": missing_count, "metric": metric or get_default_metric(language)}
        questions[language] = score_questions(own, predicted, details[language]["metric"])

    targets = [language for language in questions if language != source_language] or [source_language]
    results = summarize_scores(questions, targets)
    for language, scores in results["languages"].items():
        scores |= details[language]
    if groups is not None:
        partition = _partition_questions(questions, lambda code, question: groups[code, question["id"]])
        results["groups"] = {name: summarize_scores(partition[name], targets) for name in sorted(partition)}
    # Tells a report which runs were validated on the same questions.
    labels = sorted([code, q["id"], q["answers"]] for code, own in questions.items() for q in own)
    digest = hashlib.sha256(json.dumps(labels).encode()).hexdigest()
    return results | {"averaged_languages": targets, "labels_digest": digest}


def score_questions(examples: Sequence[Example], predictions: Mapping[str, str], metric: str) -> list[Json]:
    """One language's entry of `Questions`, with the gold answers."""
    has_unanswerable = any(example.answers == () for example in examples)
    questions = []
    for example in examples:
        answers = [span.text for span in example.answers or ()]
        if has_unanswerable and example.answers:
            # SQuAD 2.0 ignores a gold answer such as ".", which an abstention matches. SQuAD 1.1 keeps it.
            spans = [span for span in example.answers if tokenize_answer(span.text, example.language, metric)]
            example = replace(example, answers=tuple(spans))
        scores = score_question(example, predictions.get(example.id), metric)
        questions.append(
            {"id": example.id, "answers": answers, "is_answerable": is_answerable(answers)} | scores
        )
    return questions


def is_answerable(answers: Iterable[str]) -> bool:
    return any(text.strip() for text in answers)


def score_question(example: Example, prediction: str | None, metric: str) -> Scores:
    """The best over the gold answers, in percent."""
    if example.answers is None:
        raise UserError(f"the question with the id {example.id!r} has no answer to be scored against.")
    if prediction is None:
        return dict.fromkeys(MEASURES, 0.0)
    predicted = tokenize_answer(prediction, example.language, metric)
    golds = [tokenize_answer(s.text, example.language, metric) for s in example.answers if s.text.strip()]
    if not golds:
        # As in SQuAD 2.0: where the passage contains no answer, only an empty prediction is right.
        return dict.fromkeys(MEASURES, 0.0 if predicted else 100.0)
    return {
        "exact_match": 100.0 * (predicted in golds),
        "f1": max(_compute_f1(predicted, gold) for gold in golds),
    }


def _compute_f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 200 * shared / (len(predicted) + len(gold)) if shared else 0.0


def summarize_scores(questions: Questions, averaged_languages: Sequence[str]) -> Json:
    """The means and their intervals. A subset without `averaged_languages` has no summary columns."""
    summary: Json = {
        "languages": {
            code: _aggregate(fmean, own) | {"questions": len(own)} for code, own in questions.items()
        },
        "intervals": {
            "languages": {code: _estimate_intervals([own], [1]) for code, own in questions.items()}
        },
    }
    if averaged := [own for code, own in questions.items() if code in averaged_languages]:
        means = [_aggregate(fmean, own) for own in averaged]
        summary["avg"], summary["med"] = _aggregate(fmean, means), _aggregate(median, means)
        summary["all_in_one"] = _aggregate(fmean, [question for own in averaged for question in own])
        summary["intervals"]["avg"] = _estimate_intervals(averaged, [1] * len(averaged))
        summary["intervals"]["all_in_one"] = _estimate_intervals(averaged, list(map(len, averaged)))
    partition = _partition_questions(questions, lambda _, question: question.get("is_answerable"))
    if len(partition) > 1:
        for name, value in ANSWERABILITY_SUBSETS.items():
            summary[name] = summarize_scores(partition[value], averaged_languages)
    return summary


def _partition_questions(questions: Questions, get_key: Callable[[str, Json], Any]) -> dict[Any, Questions]:
    partition: dict[Any, Questions] = {}
    for language, own in questions.items():
        for question in own:
            partition.setdefault(get_key(language, question), {}).setdefault(language, []).append(question)
    return partition


def _aggregate(average: Callable[[list[float]], float], scores: Sequence[Mapping[str, Any]]) -> Json:
    return {measure: average([entry[measure] for entry in scores]) for measure in MEASURES}


def _estimate_intervals(languages: Sequence[list[Json]], weights: Sequence[float]) -> Json:
    return {m: estimate_interval([create_sample(own, m) for own in languages], weights) for m in MEASURES}


def create_sample(questions: Sequence[Json], measure: str) -> Sample:
    return Sample([question["id"] for question in questions], np.array([q[measure] for q in questions]))


def get_columns(summary: Mapping[str, Any]) -> Json:
    """The entries of a summary, or of its intervals, by table heading: the languages, then the averages."""
    averages = {heading: summary[key] for key, heading in SUMMARY_HEADINGS.items() if key in summary}
    return summary["languages"] | averages


def count_questions(summary: Mapping[str, Any]) -> int:
    return sum(scores["questions"] for scores in summary["languages"].values())


def format_interval(bounds: Sequence[float]) -> str:
    return f"{bounds[0]:.1f}-{bounds[1]:.1f}"


def format_table(results: Mapping[str, Any], label: str) -> str:
    """Rows of EM/F1 under their headings, wrapped to the terminal's width, and how they were scored."""
    rows = [("EM/F1", {heading: heading for heading in get_columns(results)}), *_format_rows(results, label)]
    labels = [escape_control_characters(label).replace("\n", r"\n") for label, _ in rows]
    margin = max(map(len, labels))
    terminal_width = shutil.get_terminal_size((160, 24)).columns
    blocks: list[list[str]] = []
    for heading in get_columns(results):
        column = [cells.get(heading, "") for _, cells in rows]
        width = max(map(len, column)) + 2
        if not blocks or len(blocks[-1][0]) + width > terminal_width:
            blocks.append([label.ljust(margin) for label in labels])
        blocks[-1] = [line + cell.rjust(width) for line, cell in zip(blocks[-1], column, strict=True)]
    return "\n\n".join([*map("\n".join, blocks), escape_control_characters(_format_notes(results))])


def _format_rows(
    summary: Mapping[str, Any], label: str, indent: str = ""
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the label and cells of the scores, of their intervals, and then of each subset."""
    columns = get_columns(summary)
    yield indent + label, {heading: f"{s['exact_match']:.1f}/{s['f1']:.1f}" for heading, s in columns.items()}
    indent += "  "
    if "intervals" in summary:  # The results of earlier versions have none.
        intervals = get_columns(summary["intervals"])
        yield f"{indent}F1, {CONFIDENCE:.0%} CI", {h: format_interval(b["f1"]) for h, b in intervals.items()}
    subsets = [(name, summary[name]) for name in ANSWERABILITY_SUBSETS if name in summary]
    for name, subset in [*subsets, *summary.get("groups", {}).items()]:
        yield from _format_rows(subset, f"{name or '(blank)'} ({count_questions(subset):,})", indent)


def _format_notes(results: Mapping[str, Any]) -> str:
    notes = [describe_scoring(results)]
    for language, scores in results["languages"].items():
        if missing := scores["missing"]:
            notes.append(
                f"{language}: {missing:,} of {scores['questions']:,} have no prediction and score 0."
            )
    if "calibration_error" in results:
        notes.append(
            f"Expected calibration error of the answers' scores: {results['calibration_error']:.3f}."
        )
    return "\n".join(notes + describe_test_caveats(results))


def describe_scoring(results: Mapping[str, Any]) -> str:
    """Which metric each language has, and which languages the averages omit."""
    metrics: dict[str, list[str]] = {}
    for language, scores in results["languages"].items():
        metrics.setdefault(scores["metric"], []).append(language)
    named = [
        f"{metric} ({' '.join(codes)})" if len(metrics) > 1 else metric for metric, codes in metrics.items()
    ]
    text = f"Metric: {', '.join(named)}."
    if omitted := [code for code in results["languages"] if code not in results["averaged_languages"]]:
        text += f" med, all-in-one and avg leave out {', '.join(omitted)}."
    return text


def describe_test_caveats(results: Mapping[str, Any]) -> list[str]:
    """The sentences that must accompany the scores in `results`."""
    caveats = []
    if results.get("test_is_training_data"):
        caveats.append("These are training-set scores: the model was trained on test questions.")
    if leaked_count := results.get("excluded_leaked"):
        caveats.append(
            f"Test questions excluded from the scores because training saw them: {leaked_count:,}."
        )
    if excluded_count := results.get("excluded_from_training"):
        caveats.append(f"Rows excluded from training because they are evaluation data: {excluded_count:,}.")
    if results.get("test_is_translated"):
        caveats.append("The target languages' test questions are translations; native text may score lower.")
    return caveats
