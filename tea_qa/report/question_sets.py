"""Find the sets of questions on which runs can be compared, and rescore a run on one of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tea_qa.runs import Run
from tea_qa.scoring.results import ANSWERABILITY_SUBSETS, summarize_scores


class QuestionKey(NamedTuple):
    """Equal for two runs' questions only if their scores can be compared."""

    language: str
    metric: str
    is_training_data: bool
    digest: str
    # Counts the earlier questions with this digest: a test set may repeat a question under another id.
    occurrence: int


@dataclass(frozen=True)
class QuestionSet:
    keys: frozenset[QuestionKey]
    averaged_languages: tuple[str, ...]


def get_test_key(run: Run) -> tuple[Any, ...]:
    """Equal for runs that were scored in the same way on the same test set."""
    results = run.results
    metrics = sorted((code, scores["metric"]) for code, scores in results["languages"].items())
    is_training_data = bool(results.get("test_is_training_data"))
    return _get_corpus_key(run), *metrics, is_training_data, tuple(results["averaged_languages"])


def _get_corpus_key(run: Run) -> str:
    return ascii([run.record["examples"]["test"], *((code, len(own)) for code, own in run.questions.items())])


def index_questions(runs: Sequence[Run]) -> dict[Run, dict[QuestionKey, dict[str, Any]]]:
    """Each run's questions by key. An old run has no digests: it takes those of a run on the same corpus."""
    digests = {
        (_get_corpus_key(run), language): [question["digest"] for question in own]
        for run in runs
        for language, own in run.questions.items()
        if "digest" in own[0]
    }
    indexed: dict[Run, dict[QuestionKey, dict[str, Any]]] = {run: {} for run in runs}
    for run in runs:
        corpus_key, is_training_data = _get_corpus_key(run), bool(run.results.get("test_is_training_data"))
        for language, own in run.questions.items():
            metric, counts = run.results["languages"][language]["metric"], Counter[str]()
            own_digests = digests.get((corpus_key, language), [corpus_key] * len(own))
            for question, digest in zip(own, own_digests, strict=True):
                indexed[run][QuestionKey(language, metric, is_training_data, digest, counts[digest])] = (
                    question
                )
                counts[digest] += 1
    return indexed


def find_question_sets(indexed: dict[Run, dict[QuestionKey, Any]]) -> list[QuestionSet]:
    """Each run's own test, the largest first, and then what each cluster of overlapping tests shares."""
    tests = {
        QuestionSet(frozenset(keys), tuple(r.results["averaged_languages"])) for r, keys in indexed.items()
    }
    own_sets = sorted(tests, key=lambda test: (-len(test.keys), sorted(test.keys), test.averaged_languages))
    shared_sets: list[QuestionSet] = []
    for test in own_sets:
        for index, shared in enumerate(shared_sets):
            if keys := shared.keys & test.keys:
                languages = {key.language for key in keys}
                averaged = languages.intersection(shared.averaged_languages, test.averaged_languages)
                shared_sets[index] = QuestionSet(keys, tuple(sorted(averaged or languages)))
                break
        else:
            shared_sets.append(test)
    return own_sets + [shared for shared in shared_sets if all(shared.keys != test.keys for test in tests)]


def restrict_run(run: Run, questions: dict[QuestionKey, dict[str, Any]], question_set: QuestionSet) -> Run:
    """The run as if tested on `question_set` alone. All runs on one set get the same order of questions."""
    selected: dict[str, list[dict[str, Any]]] = {}
    for key in sorted(question_set.keys):
        selected.setdefault(key.language, []).append(questions[key])
    summary = summarize_scores(selected, question_set.averaged_languages)
    for language, scores in summary["languages"].items():
        scores["metric"] = run.results["languages"][language]["metric"]
    results = {key: value for key, value in run.results.items() if key not in ANSWERABILITY_SUBSETS}
    results |= summary | {"averaged_languages": list(question_set.averaged_languages)}
    return replace(run, results=results, questions=selected)


def describe_metric_conflicts(runs: Sequence[Run]) -> list[str]:
    paths: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for language, scores in run.results["languages"].items():
            paths.setdefault(language, {}).setdefault(scores["metric"], []).append(str(run.path))
    return [
        f"Scores in {language} under different metrics are not compared: "
        + "; ".join(f"{metric} in {', '.join(own)}" for metric, own in by_metric.items())
        + ". To rescore a run, give it to `tea-qa evaluate --predictions` with --sheet."
        for language, by_metric in paths.items()
        if len(by_metric) > 1
    ]
