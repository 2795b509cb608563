import csv

import pytest
import tiny

from tea_qa.report.comparison import compare_rows, group_runs
from tea_qa.report.tables import create_score_tables
from tea_qa.runs import find_runs, read_run

RESULTS = tiny.ROOT / "results"
PAGE_LINES = (tiny.ROOT / "docs/results.md").read_text(encoding="utf-8").splitlines()
PAGE_ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE_LINES]


@pytest.mark.parametrize("study", sorted(RESULTS.glob("*/")), ids=lambda path: path.name)
def test_results_page_has_the_averages_of_the_published_sheets(study):
    rows, duplicates = group_runs([read_run(path) for path in find_runs([study])])
    (comparison,) = compare_rows(rows)
    table = create_score_tables(comparison)[1]
    # The page names some rows in its own words, and gives gains only for a study with several seeds.
    has_seeds = any(len(row.runs) > 1 for row in rows)
    headers = ["Updates", "EM", "F1", *(["EM gain", "F1 gain"] if has_seeds else [])]
    expected = [["".join(row[table.headers.index(name)]).strip() for name in headers] for row in table.rows]
    assert not duplicates and expected
    assert [row for row in expected if row not in [each[-len(headers) :] for each in PAGE_ROWS]] == []


def test_results_page_has_the_accuracies_of_figure_2():
    scores = csv.DictReader((RESULTS / "figure2.csv").read_text(encoding="utf-8").splitlines())
    trained = [score for score in scores if score["classifier"] == "trained"]
    expected = [[score["language"], score["pairs"], f"{float(score['accuracy']):.1f}"] for score in trained]
    assert expected and [row for row in expected if row not in PAGE_ROWS] == []
