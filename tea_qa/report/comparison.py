"""Group runs into named rows, and estimate each row's scores and its gain over a baseline."""

import csv
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from tea_qa.report.question_sets import find_question_sets, get_test_key, index_questions, restrict_run
from tea_qa.runs import DATA_SETTINGS, LABEL_SETTINGS, METHOD_LABELS, Run
from tea_qa.scoring.intervals import CONFIDENCE, NORMAL_QUANTILE, Sample, compute_mean_covariance
from tea_qa.scoring.results import MEASURES, count_questions, create_sample, get_columns

SAMPLE_COUNT = 4_000
# The label, the seeds, the test set and the digests stand for these.
UNNAMED_SETTINGS = {*LABEL_SETTINGS, *"method method_code seed data_seed eval_files max_eval_samples".split()}
# No digest covers the validation files, and a run without pretraining has none to differ from.
DIGESTED_SETTINGS = (DATA_SETTINGS | {"dataset", "target_langs"}) - {"validation_files", "pretrain_files"}
# The paper's test set: TyDiQA-GoldP's development set, without English.
PAPER_TEST = {"ar": 921, "bn": 113, "fi": 782, "id": 565, "ko": 276, "ru": 812, "sw": 499, "te": 669}


class Estimate(NamedTuple):
    mean: float
    # The sample standard deviation over seeds.
    sd: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    # The interval of a single model's score, over the test questions.
    low: float | None = None
    high: float | None = None


@dataclass(eq=False)
class Row:
    """One configuration, with a run for each seed. A row that is quoted from the paper has no runs."""

    name: str
    runs: list[Run] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    # Of each kind of training examples, of the method's code, and of a local base model.
    digests: dict[str, str] = field(default_factory=dict)
    custom_name: str | None = None
    baseline: "Row | None" = None
    # By column, then by measure.
    estimates: dict[str, dict[str, Estimate]] = field(default_factory=dict)

    def find_other_data(self, other: "Row") -> list[str]:
        """The kinds of training examples that both rows read, with different content."""
        kinds = self.digests.keys() & other.digests.keys() & self.runs[0].record["examples"].keys()
        return sorted(kind for kind in kinds if self.digests[kind] != other.digests[kind])


@dataclass(frozen=True)
class Comparison:
    """The rows that were tested on a set of questions, with their scores on only those."""

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> list[tuple[Row, Row]]:
        return [(row, row.baseline) for row in self.rows if row.baseline]


def group_runs(runs: Sequence[Run]) -> tuple[list[Row], dict[Run, Run]]:
    """The rows, and for each run that is omitted, the run whose settings, seed and test it duplicates."""
    rows: dict[str, Row] = {}
    duplicates = {}
    for run in sorted(runs, key=lambda run: run.record["settings"].get("seed", 0)):
        record, code_digest = run.record, run.record["settings"].get("method_code")
        settings = {n: _format_setting(v) for n, v in record["settings"].items() if n not in UNNAMED_SETTINGS}
        digests = record["examples"] | record["path_digests"] | {"code": code_digest}
        digests = {kind: digest for kind, digest in digests.items() if digest and kind != "test"}
        # Where a digest exists it decides, so that a file may be renamed between seeds.
        identity = {n: v for n, v in settings.items() if n not in DIGESTED_SETTINGS and v != "null"} | digests
        key = json.dumps([record["label"], identity], sort_keys=True)
        row = rows.setdefault(key, Row(record["label"], [], settings, digests))
        same_test_runs = (other for other in row.runs if get_test_key(other) == get_test_key(run))
        if original := next((other for other in same_test_runs if other.seed == run.seed), None):
            duplicates[run] = original
        else:
            row.runs.append(run)
    return list(rows.values()), duplicates


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_setting, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def compare_rows(rows: Sequence[Row], baseline_paths: Collection[Path] = ()) -> list[Comparison]:
    """A comparison of named rows with their estimates for each set of questions, most rows first."""
    indexed = index_questions([run for row in rows for run in row.runs])
    groups = []
    for question_set in find_question_sets(indexed):
        test_sizes = {}
        for row in rows:
            covering = [run for run in row.runs if indexed[run].keys() >= question_set.keys]
            # Where a seed was tested twice, the test that is closest to the set counts.
            by_seed = {run.seed: run for run in sorted(covering, key=lambda run: -len(indexed[run]))}
            if runs := [restrict_run(run, indexed[run], question_set) for run in by_seed.values()]:
                test_sizes[replace(row, runs=runs)] = max(len(indexed[run]) for run in by_seed.values())
        groups.append(test_sizes)
    groups.sort(key=len, reverse=True)
    return [_create_comparison(number, group, baseline_paths) for number, group in enumerate(groups, 1)]


def _create_comparison(
    number: int, test_sizes: dict[Row, int], baseline_paths: Collection[Path]
) -> Comparison:
    """`test_sizes` maps each row to the number of questions in its own test."""
    rows = _name_rows(list(test_sizes))
    candidates = (
        [row for row in rows if any(run.path in baseline_paths for run in row.runs)]
        or [row for row in rows if row.runs[0].record["label"] == "STT"]
        or [row for row in rows if row.runs[0].is_external][:1]
    )
    for row in rows:
        row.baseline = _select_baseline(row, candidates)
        row.estimates = _estimate_scores(row)
    results = rows[0].runs[0].results
    question_count = count_questions(results)
    is_translated = any(run.results.get("test_is_translated") for row in rows for run in row.runs)
    title = f"Test {number}: {question_count:,} questions in {' '.join(results['languages'])}"
    title += ", held out and translated" if is_translated else ""
    title += ", training-set scores" if results.get("test_is_training_data") else ""
    larger = [f"{row.name} has {test_sizes[row]:,}" for row in rows if test_sizes[row] > question_count]
    notes = [f"Only the {question_count:,} shared questions count: {'; '.join(larger)}."] if larger else []
    return Comparison(title, rows, notes)


def _name_rows(rows: Sequence[Row]) -> list[Row]:
    """Extend the labels to distinct names, and sort the rows as the paper's tables do."""
    details = {row: [name for name in sorted(row.settings) if _is_notable(name, row, rows)] for row in rows}
    for row, settings in details.items():
        row.name += "".join(f", {n.replace('model_name_or_path', 'LM')}={row.settings[n]}" for n in settings)
    # A run lacks the settings that were added after it, and those that had no effect on it.
    for name in sorted({name for row in rows for name in row.settings} - DIGESTED_SETTINGS):
        _extend_names({row: f"{name}={row.settings.get(name, 'null')}" for row in rows})
    for kind in sorted({kind for row in rows for kind in row.digests}):
        _extend_names({row: f"{kind} {row.digests.get(kind, 'unknown')[:8]}" for row in rows})
    name_counts = Counter(row.name for row in rows)
    for row in [row for row in rows if name_counts[row.name] > 1]:
        row.name += f", in {row.runs[0].path}"
    ranks = {label: rank for rank, label in enumerate(METHOD_LABELS.values())}
    for row in rows:
        row.name = row.custom_name or row.name
    return sorted(rows, key=lambda row: (ranks.get(row.runs[0].record["label"], len(ranks)), row.name))


def _extend_names(suffixes: dict[Row, str]) -> None:
    """Append the suffixes where they tell rows of one name apart."""
    variant_counts = Counter(name for name, _ in {(row.name, suffix) for row, suffix in suffixes.items()})
    for row in [row for row in suffixes if variant_counts[row.name] > 1]:
        row.name += f", {suffixes[row]}"


def _is_notable(name: str, row: Row, rows: Sequence[Row]) -> bool:
    """Whether the setting distinguishes `row`, with a value that is neither the default nor the usual one."""
    peers = [other for other in rows if name in other.settings]
    differing = [other for other in peers if other.settings[name] != row.settings[name]]
    if not any(name not in DIGESTED_SETTINGS or row.find_other_data(other) for other in differing):
        return False
    if name == "pivot":  # The paper's Table 3 names every pivot.
        return True
    defaults = [p.settings[name] for p in peers if name not in p.runs[0].record["provenance"]["flags"]]
    (mode, mode_count), (_, next_count) = Counter(peer.settings[name] for peer in peers).most_common(2)
    return row.settings[name] not in (defaults or ([mode] if mode_count > next_count else []))


def _select_baseline(row: Row, candidates: Sequence[Row]) -> Row | None:
    """The candidate that shares most settings and digests. Candidates are compared with the first one."""
    if row in candidates:
        return None if row is candidates[0] else candidates[0]
    items = {*row.settings.items(), *row.digests.items()}
    return max(candidates, key=lambda c: len(items & {*c.settings.items(), *c.digests.items()}), default=None)


def _estimate_scores(row: Row) -> dict[str, dict[str, Estimate]]:
    results, baseline = row.runs[0].results, row.baseline
    intervals = get_columns(results["intervals"]) if len(row.runs) == 1 else {}
    estimates: dict[str, dict[str, Estimate]] = {column: {} for column in get_columns(results)}
    for measure in MEASURES:
        question_errors = {}
        if baseline and _has_gain_interval(row, baseline):
            question_errors = _estimate_question_errors(row, baseline, measure)
        for column in estimates:
            scores = {run.seed: get_columns(run.results)[column][measure] for run in row.runs}
            estimate = estimate_mean(list(scores.values()))
            if column in intervals:
                low, high = intervals[column][measure]
                estimate = estimate._replace(low=low, high=high)
            if baseline:
                baseline_scores = {r.seed: get_columns(r.results)[column][measure] for r in baseline.runs}
                gain = estimate.mean - fmean(baseline_scores.values())
                estimate = estimate._replace(gain=gain)
                if question_errors:
                    margin = _compute_margin(scores, baseline_scores, question_errors[column])
                    estimate = estimate._replace(gain_low=gain - margin, gain_high=gain + margin)
            estimates[column][measure] = estimate
    return estimates


def estimate_mean(scores: Sequence[float]) -> Estimate:
    return Estimate(fmean(scores), stdev(scores) if len(scores) > 1 else None)


def _has_gain_interval(row: Row, baseline: Row) -> bool:
    """One seed shows nothing of a method's variance. Beside an external model, the models are the subject."""
    return (
        min(len(row.runs), len(baseline.runs)) > 1 or row.runs[0].is_external or baseline.runs[0].is_external
    )


def _compute_margin(
    scores: dict[str, float], baseline_scores: dict[str, float], question_error: float
) -> float:
    """Half the width of an interval that covers the choice of both seeds and questions.

    Each source's standard error is scaled by its own quantile before they are added in quadrature (Banerjee's
    interval). Pooling their degrees of freedom, or resampling the seeds, covers too little with few seeds.
    """
    samples = [list(scores.values()), list(baseline_scores.values())]
    if scores.keys() == baseline_scores.keys():
        # Runs of one seed share their initial head and data order, so their scores are paired.
        samples = [[scores[seed] - baseline_scores[seed] for seed in scores]]
    samples = [sample for sample in samples if len(sample) > 1]
    margins = [compute_t_quantile(len(sample) - 1) * stdev(sample) / len(sample) ** 0.5 for sample in samples]
    return float(np.linalg.norm([*margins, NORMAL_QUANTILE * question_error]))


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """The CONFIDENCE quantile of Student's |t|. If t = sqrt(df) tan(a), a has density cos(a)^(df - 1)."""
    edges = np.linspace(0, np.pi / 2, 1_001)
    cumulative = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return degrees_of_freedom**0.5 * np.tan(np.interp(CONFIDENCE, cumulative / cumulative[-1], edges[1:]))


def _estimate_question_errors(row: Row, baseline: Row, measure: str) -> dict[str, float]:
    """By column, the standard error of the gain over paired samples of each language's questions.

    The languages' means are drawn from their normal approximation, as the median has no closed form.
    """
    first_run, samples = row.runs[0], []
    for language, questions in first_run.questions.items():
        for side in (row, baseline):
            scores = np.mean(
                [create_sample(run.questions[language], measure).scores for run in side.runs], axis=0
            )
            samples.append(Sample([question["id"] for question in questions], scores))
    joint_draws = np.random.default_rng(0).multivariate_normal(
        [sample.scores.mean() for sample in samples], compute_mean_covariance(samples), SAMPLE_COUNT
    )
    draws = dict(
        zip(first_run.questions, np.split(joint_draws, len(first_run.questions), axis=1), strict=True)
    )
    languages = first_run.results["averaged_languages"]
    averaged = np.stack([draws[language] for language in languages])
    sizes = [len(first_run.questions[language]) for language in languages]
    draws["med"], draws["avg"] = np.median(averaged, axis=0), averaged.mean(axis=0)
    draws["all-in-one"] = np.average(averaged, axis=0, weights=sizes)
    return {column: float(np.std(means[:, 0] - means[:, 1])) for column, means in draws.items()}


def add_paper_rows(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Append the figures of Yu et al. (ACL 2022) to each comparison on their test set, or to a new one."""
    rows = []
    for cells in csv.DictReader((files("tea_qa.report") / "paper.csv").read_text().splitlines()):
        row = Row(f"{cells.pop('method')} (quoted, {cells.pop('source')})")
        for column in filter(cells.get, cells):
            means = map(float, cells[column].split("/"))
            row.estimates[column] = dict(zip(MEASURES, map(Estimate, means), strict=True))
        rows.append(row)
    matches = [comparison for comparison in comparisons if _has_paper_test(comparison.rows[0].runs[0])]
    if not matches:
        return [*comparisons, Comparison("Quoted from the paper, on another test: TyDiQA-GoldP", rows)]
    return [replace(c, rows=c.rows + rows) if c in matches else c for c in comparisons]


def _has_paper_test(run: Run) -> bool:
    sizes = {language: len(run.questions[language]) for language in run.results["averaged_languages"]}
    return sizes == PAPER_TEST and not run.results.get("test_is_training_data")
