"""Compare finished runs in the layout of the paper's tables, with spread over seeds and intervals."""

import argparse
import csv
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tea_qa.errors import UserError
from tea_qa.report import tables
from tea_qa.report.comparison import Comparison, Estimate, Row, add_paper_rows, compare_rows, group_runs
from tea_qa.report.formatting import escape_line, escape_markdown
from tea_qa.report.question_sets import describe_metric_conflicts
from tea_qa.report.tables import Disagreement
from tea_qa.runs import SUFFIX, Run, find_runs, is_finished, read_run, write_sheets
from tea_qa.storage import write_atomically

ROW_FIELDS = ("test", "method", "baseline")
LATEX_LABELS = ("languages", "average", "gains")


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    for flag, directory in {"--output_dir": args.output_dir, "--sheets_dir": args.sheets_dir}.items():
        if directory and directory.exists() and not directory.is_dir():
            raise UserError(f"{flag} {directory} is a file. Name a directory.")
    baseline_paths = {path.resolve() for path in find_runs(args.baseline)}
    if baseline_paths and not any(map(is_finished, baseline_paths)):
        raise UserError("--baseline names no finished run. Give its command again to resume it.")
    paths = find_runs(args.runs + args.baseline)
    runs = [read_run(path) for path in paths if is_finished(path)]
    if not runs:
        raise UserError(f"no run has finished: {', '.join(map(str, paths))}. Repeat a command to resume it.")

    rows, duplicates = group_runs(runs)
    omissions = [f"Left out, as it is unfinished: {path}" for path in paths if not is_finished(path)]
    for run, original in duplicates.items():
        omissions.append(f"Left out, as it has the settings and seed of {original.path}: {run.path}")
    omissions += describe_metric_conflicts(runs)
    for line in omissions:
        print(escape_line(line), file=sys.stderr)
    # A flag that names an omitted duplicate applies to its original.
    originals = {run.path.resolve(): duplicates.get(run, run) for run in runs}
    for path, name in args.name:
        _name_row(rows, [originals.get(own.resolve()) for own in find_runs([Path(path)])], path, name)
    comparisons = compare_rows(rows, {run.path for path, run in originals.items() if path in baseline_paths})
    if args.quote_paper:
        comparisons = add_paper_rows(comparisons)
    for comparison in comparisons:
        own_tables = tables.create_validation_tables(comparison) + tables.create_score_tables(comparison)
        texts = [table.format_terminal() for table in own_tables]
        print(escape_line(comparison.title), *texts, sep="\n\n", end="\n\n")

    if args.output_dir:
        _write_report(args.output_dir, comparisons, omissions)
        print(f"Wrote report.md, with its LaTeX, CSV and plots, to {escape_line(args.output_dir)}")
    if args.sheets_dir:
        sheets = _assign_sheet_paths([run for run in runs if run.has_texts], args.sheets_dir)
        write_sheets(sheets)
        print(f"Wrote a score sheet for each run directory ({len(sheets)}) to {escape_line(args.sheets_dir)}")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tea-qa report", description=__doc__)
    add_path = partial(parser.add_argument, type=Path, metavar="DIR")
    add_path("runs", nargs="+", metavar="RUN_DIR", help="a run, a score sheet, or a directory of them")
    add_path("--output_dir", help="also write Markdown, LaTeX, CSV and plots here")
    add_path("--sheets_dir", help="also save each run's scores here, without any text")
    add_path(
        "--baseline", action="append", default=[], help="compare with this run and its seeds, not with STT"
    )
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("RUN_DIR", "NAME"),
        help="name this run's row",
    )
    parser.add_argument("--quote_paper", action="store_true", help="add the paper's rows, marked as quoted")
    return parser


def _name_row(rows: Sequence[Row], runs: Sequence[Run | None], path: str, name: str) -> None:
    matches = [row for row in rows if any(run in runs for run in row.runs)]
    if len(matches) != 1:
        raise UserError(f"--name {path} must match one row of the report, but it matches {len(matches)}.")
    if any(row.custom_name == name and row is not matches[0] for row in rows):
        raise UserError(f"--name gives {name!r} to two rows.")
    matches[0].custom_name = name


def _assign_sheet_paths(runs: Sequence[Run], directory: Path) -> list[tuple[Path, Run]]:
    """Runs of one name, as from two configs, keep the parent directories that distinguish them."""
    paths = [run.path.resolve() for run in runs]
    sheets = []
    for path, run in zip(paths, runs, strict=True):
        root = os.path.commonpath([other.parent for other in paths if other.name == path.name])
        sheets.append((directory / f"{path.relative_to(root)}{SUFFIX}", run))
    return sheets


def _write_report(directory: Path, comparisons: Sequence[Comparison], omissions: Sequence[str]) -> None:
    from tea_qa.report import plots  # Late, as printing does not need matplotlib.

    markdown, latex = list(map(escape_markdown, omissions)), [r"% Needs \usepackage{booktabs,graphicx}"]
    question_rows: list[Sequence[Any]] = [(*ROW_FIELDS, *Disagreement._fields)]
    for number, comparison in enumerate(comparisons, 1):
        markdown.append(f"# {escape_markdown(comparison.title)}")
        for index, table in enumerate(tables.create_validation_tables(comparison), 1):
            markdown.append(table.format_markdown())
            latex.append(table.format_latex("", f"tab:test{number}-validation{index}"))
        for table, name in zip(tables.create_score_tables(comparison), LATEX_LABELS, strict=False):
            markdown.append(table.format_markdown())
            latex.append(table.format_latex(comparison.title, f"tab:test{number}-{name}"))
        for name, description, draw, has_content in [
            ("gain", "F1 gain by language", plots.draw_gains, comparison.pairs),
            ("loss", "Loss terms", plots.draw_losses, plots.find_loss_terms(comparison)),
        ]:
            if has_content:
                plots.save_plot(directory / f"{name}-{number}.png", partial(draw, comparison))
                markdown.append(f"![{description}]({name}-{number}.png)")
        for row, baseline in comparison.pairs:
            if all(run.has_texts for run in row.runs + baseline.runs):
                disagreements = tables.find_disagreements(row, baseline)
                markdown.append(tables.create_question_table(row, baseline, disagreements).format_markdown())
                question_rows += [
                    (comparison.title, row.name, baseline.name, *item) for item in disagreements
                ]
        if comparison.rows[0].runs:
            markdown.append(tables.create_run_table(comparison).format_markdown())
    for name, text in {
        "report.md": "\n\n".join(markdown) + "\n",
        "tables.tex": "\n\n".join(latex) + "\n",
        "scores.csv": _format_csv(_list_scores(comparisons)),
        "questions.csv": _format_csv(question_rows),
    }.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(text.encode())


def _list_scores(comparisons: Sequence[Comparison]) -> list[Sequence[Any]]:
    rows: list[Sequence[Any]] = [(*ROW_FIELDS, "source", "seeds", "column", "measure", *Estimate._fields)]
    for comparison in comparisons:
        for row in comparison.rows:
            names = comparison.title, row.name, row.baseline and row.baseline.name
            source = ("measured", len(row.runs)) if row.runs else ("quoted", None)
            for column, estimates in row.estimates.items():
                rows += [(*names, *source, column, measure, *values) for measure, values in estimates.items()]
    return rows


def _format_csv(rows: Sequence[Sequence[Any]]) -> str:
    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:z.4f}"
        text = "" if value is None else escape_line(value)
        # A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it.
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    stream = io.StringIO()
    csv.writer(stream).writerows(map(format_cell, row) for row in rows)
    return "\N{BYTE ORDER MARK}" + stream.getvalue()  # Excel needs it to read UTF-8.
