"""The tables of a comparison."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple
from zlib import crc32

from tea_qa.report.comparison import Comparison, Estimate, Row, estimate_mean
from tea_qa.report.formatting import Best, Cell, Table
from tea_qa.scoring.intervals import CONFIDENCE
from tea_qa.scoring.results import (
    ANSWERABILITY_SUBSETS,
    MEASURES,
    count_questions,
    describe_scoring,
    describe_test_caveats,
    format_interval,
    get_columns,
)

EXTREME_QUESTION_COUNT = 3
SEED_NOTE = "± is the standard deviation over seeds."


def create_validation_tables(comparison: Comparison) -> list[Table]:
    """For each validation set that several rows share, their ranking on it."""
    validated: dict[str, dict[Row, list[dict[str, Any]]]] = {}
    for row in comparison.rows:
        for key, scores in filter(None, (run.find_validation_scores() for run in row.runs)):
            validated.setdefault(key, {}).setdefault(row, []).append(scores)
    return [_create_validation_table(scores) for scores in validated.values() if len(scores) > 1]


def _create_validation_table(scores: dict[Row, list[dict[str, Any]]]) -> Table:
    estimates = {
        row: {measure: estimate_mean([entry[measure] for entry in own]) for measure in MEASURES}
        for row, own in scores.items()
    }
    ranking = sorted(estimates, key=lambda row: -estimates[row]["f1"].mean)
    rows: list[list[Cell]] = [["Method", "Seeds", "Updates", "EM", "F1"]]
    for row in ranking:
        means = [_format_mean(estimates[row][m], [own[m] for own in estimates.values()]) for m in MEASURES]
        rows.append([row.name, str(len(scores[row])), _format_updates(row), *means])
    notes = [f"The best validation F1 is that of {ranking[0].name}."]
    notes += [SEED_NOTE] if any(len(own) > 1 for own in scores.values()) else []
    advice = ["Choose settings by this table: the best of several test scores overstates its model."]
    return Table("Validation scores, averaged over languages", *_drop_empty_columns(rows), notes, advice)


def create_score_tables(comparison: Comparison) -> list[Table]:
    gain_tables = [_create_gain_table(comparison)] if comparison.pairs else []
    return [_create_language_table(comparison), _create_average_table(comparison), *gain_tables]


def _create_language_table(comparison: Comparison) -> Table:
    """The layout of the paper's Tables 1 and 4."""
    columns = list(comparison.rows[0].estimates)
    shown = [row for row in comparison.rows if len(row.estimates) > 1]
    rows: list[list[Cell]] = []
    for row in shown:
        rows.append([row.name, *(_format_pair(row, shown, column) for column in columns)])
        if len(row.runs) > 1:
            deviations = ("/".join(f"{e.sd:.1f}" for e in row.estimates[c].values()) for c in columns)
            rows.append([f"± SD, {len(row.runs)} seeds", *deviations])
        rows += _format_subsets(row, columns)
    results = [run.results for row in shown for run in row.runs]
    notes = [*map(describe_scoring, results[:1]), *comparison.notes]
    notes += [caveat for own in results for caveat in describe_test_caveats(own)]
    if not all(row.runs for row in shown):
        notes.append("Quoted rows are from Yu et al. (ACL 2022), who star their own implementations.")
    return Table("EM/F1 by language", ["Method", *columns], rows, list(dict.fromkeys(notes)))


def _format_pair(row: Row, rows: Sequence[Row], column: str) -> Cell:
    if column not in row.estimates:
        return ""
    rivals = [other.estimates[column] for other in rows if column in other.estimates]
    exact_match, f1 = (_format_score(row.estimates[column][m], [own[m] for own in rivals]) for m in MEASURES)
    return exact_match, "/", f1


def _format_subsets(row: Row, columns: Sequence[str]) -> Iterator[list[Cell]]:
    """Yield the mean scores on the answerable and the unanswerable questions, where a test has both."""
    for name in ANSWERABILITY_SUBSETS:
        if subsets := [run.results[name] for run in row.runs if name in run.results]:
            seeds = list(map(get_columns, subsets))
            cells = {c: "/".join(f"{fmean(s[c][m] for s in seeds):.1f}" for m in MEASURES) for c in seeds[0]}
            yield [f"{name} ({count_questions(subsets[0]):,})", *(cells.get(c, "") for c in columns)]


def _create_average_table(comparison: Comparison) -> Table:
    """The layout of the paper's Tables 2 and 3, plus seeds, updates, standard deviations and intervals."""
    rows: list[list[Cell]] = [
        ["Method", "Baseline", "Seeds", "Updates", "EM", "F1", "F1 interval", "EM gain", "F1 gain"]
    ]
    for row in comparison.rows:
        estimates, f1 = row.estimates["avg"], row.estimates["avg"]["f1"]
        rows.append(
            [
                row.name,
                row.baseline.name if row.baseline else "",
                str(sum(not run.is_external for run in row.runs) or ""),
                _format_updates(row),
                *(
                    _format_mean(estimates[m], [r.estimates["avg"][m] for r in comparison.rows])
                    for m in MEASURES
                ),
                "" if f1.low is None or f1.high is None else format_interval([f1.low, f1.high]),
                *(
                    "" if e.gain is None else f"{e.gain:+z.1f} {_format_gain_interval(e)}"
                    for e in estimates.values()
                ),
            ]
        )
    notes = list(dict.fromkeys(note for row in comparison.rows for note in _describe_estimates(row)))
    return Table(
        "Average over languages",
        *_drop_empty_columns(rows),
        notes + comparison.notes,
        list(_generate_advice(comparison)),
        text_column_count=2 if comparison.pairs else 1,
    )


def _describe_estimates(row: Row) -> Iterator[str]:
    if len(row.runs) > 1:
        yield SEED_NOTE
    if len(row.runs) == 1:
        yield f"The F1 interval ({CONFIDENCE:.0%}) is one model's, over test questions."
    if not row.baseline:
        return
    if row.estimates["avg"]["f1"].gain_low is None:
        yield "A gain from one seed has no interval and no verdict: another may score quite differently."
    else:
        yield f"In brackets: the {CONFIDENCE:.0%} interval, over test questions, and over seeds if several."
    if kinds := " and ".join(row.find_other_data(row.baseline)):
        yield f"{row.name} and its baseline, {row.baseline.name}, were trained on different {kinds}."


def _generate_advice(comparison: Comparison) -> Iterator[str]:
    runs = [row.runs[0] for row in comparison.rows if row.runs]
    if not comparison.pairs and len(runs) > 1:
        yield "No gains, as there is no STT run on this test. Name another run with --baseline."
    labels = [run.record["label"] for run in runs]
    if len(set(labels)) < len(labels) and not create_validation_tables(comparison):
        yield "To choose among a method's settings, train with the same --validation_files, not by this test."


def _drop_empty_columns(rows: list[list[Cell]]) -> tuple[list[str], list[list[Cell]]]:
    """Split off the first row as the headers."""
    filled_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    headers, *body = map(list, zip(*filled_columns, strict=True))
    return list(map(str, headers)), body


def _format_score(estimate: Estimate, rivals: Sequence[Estimate]) -> str:
    """`rivals` includes the estimate. Scores that are printed alike are equally good."""
    text = f"{estimate.mean:.1f}"
    return Best(text) if len(rivals) > 1 and text == f"{max(e.mean for e in rivals):.1f}" else text


def _format_mean(estimate: Estimate, rivals: Sequence[Estimate]) -> Cell:
    return _format_score(estimate, rivals), "" if estimate.sd is None else f" ± {estimate.sd:.1f}"


def _format_updates(row: Row) -> str:
    return ", ".join(dict.fromkeys(str(run.update_count) for run in row.runs if run.update_count))


def _create_gain_table(comparison: Comparison) -> Table:
    languages = list(comparison.rows[0].runs[0].questions)
    rows: list[list[Cell]] = []
    for row, _ in comparison.pairs:
        estimates = [row.estimates[language]["f1"] for language in languages]
        rows.append([row.name, *(f"{estimate.gain:+z.1f}" for estimate in estimates)])
        if estimates[0].gain_low is not None:
            rows.append([f"{CONFIDENCE:.0%} interval", *map(_format_gain_interval, estimates)])
    return Table("F1 gain over the baseline, by language", ["Method", *languages], rows)


def _format_gain_interval(estimate: Estimate) -> str:
    return "" if estimate.gain_low is None else f"({estimate.gain_low:+z.1f}, {estimate.gain_high:+z.1f})"


def create_run_table(comparison: Comparison) -> Table:
    rows = [
        [row.name, str(run.path), run.seed, str(run.update_count or "")]
        + [f"{run.results['avg'][measure]:.1f}" for measure in MEASURES]
        for row in comparison.rows
        for run in row.runs
    ]
    return Table("Runs", ["Method", "Path", "Seed", "Updates", "EM", "F1"], rows, text_column_count=2)


class Disagreement(NamedTuple):
    """A question on which two rows differ, with each row's distinct answers and mean F1 over its seeds."""

    language: str
    id: str
    question: str
    gold: str
    answer: str
    f1: float
    baseline_answer: str
    baseline_f1: float

    @property
    def gain(self) -> float:
        return self.f1 - self.baseline_f1


def find_disagreements(row: Row, baseline: Row) -> list[Disagreement]:
    """From the row's greatest gain in F1 to its greatest loss."""

    def summarize_answers(side: Row, language: str, index: int) -> tuple[str, float]:
        questions = [run.questions[language][index] for run in side.runs]
        predictions = dict.fromkeys(question["prediction"] for question in questions)
        return " | ".join(predictions), fmean(question["f1"] for question in questions)

    items = []
    for language, questions in row.runs[0].questions.items():
        for index, question in enumerate(questions):
            gold = " | ".join(dict.fromkeys(question["answers"]))
            answers = summarize_answers(row, language, index) + summarize_answers(baseline, language, index)
            items.append(Disagreement(language, question["id"], question["question"], gold, *answers))
    # Means over different numbers of seeds can differ by rounding alone.
    return sorted((item for item in items if round(item.gain, 6)), key=lambda item: (-item.gain, item))


def create_question_table(row: Row, baseline: Row, disagreements: list[Disagreement]) -> Table:
    # Many questions tie at 100 points, and in test order those shown would all be of one language.
    items = sorted(disagreements, key=lambda item: (-item.gain, crc32(ascii(item).encode())))
    better, worse = [item for item in items if item.gain > 0], [item for item in items if item.gain < 0]
    rows = [
        [item.language, item.question, item.gold, item.answer, item.baseline_answer, f"{item.gain:+z.1f}"]
        for item in better[:EXTREME_QUESTION_COUNT] + worse[-EXTREME_QUESTION_COUNT:]
    ]
    equal_count = sum(map(len, row.runs[0].questions.values())) - len(items)
    return Table(
        f"Greatest differences: {row.name} against {baseline.name}",
        ["Language", "Question", "Gold", row.name, baseline.name, "F1 gain"],
        rows,
        [f"Questions by F1: {len(better):,} better, {len(worse):,} worse, {equal_count:,} the same."],
        text_column_count=5,
    )
