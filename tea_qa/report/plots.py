"""The plots of a comparison: each loss term over training, and the gain in each language."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tea_qa.report.comparison import Comparison
from tea_qa.report.formatting import escape_line
from tea_qa.runs import Run
from tea_qa.scoring.intervals import CONFIDENCE
from tea_qa.storage import write_atomically

# Without the first two, a name with dollar signs would be parsed as a formula.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "savefig.dpi": 130}
LINE_STYLES = ("-", "--", ":", "-.")


def save_plot(path: Path, draw: Callable[[], Figure]) -> None:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(), write_atomically(path) as temporary_path:
        # A script that the font lacks is drawn as boxes, and the tables have the name in full.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        draw().savefig(temporary_path, format="png", bbox_inches="tight")


def find_loss_terms(comparison: Comparison) -> list[str]:
    names = (name for row in comparison.rows for run in row.runs for entry in run.log for name in entry)
    return [name for name in dict.fromkeys(names) if name.partition("_")[0] == "loss"]


def draw_losses(comparison: Comparison) -> Figure:
    terms = find_loss_terms(comparison)
    figure, panels = _create_panels(len(terms), height=2.9)
    styles: dict[Any, dict[str, Any]] = {
        row: {"color": f"C{index % 10}", "linestyle": LINE_STYLES[index // 10 % 4], "linewidth": 1.1}
        for index, row in enumerate(row for row in comparison.rows if row.runs)
    }
    for term, panel in zip(terms, panels, strict=True):
        panel.set(title=_wrap_label(term.partition("_")[2] or "total"), xlabel="update")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for row, style in styles.items():
            for is_later_stage, steps, values in (c for run in row.runs for c in _get_curves(run, term)):
                # A single point would be invisible without a marker.
                marker = "o" if is_later_stage or len(steps) == 1 else ""
                panel.plot(steps, values, marker=marker, markevery=[0], markersize=4, **style)
    handles = [Line2D([], [], label=_wrap_label(row.name), **style) for row, style in styles.items()]
    figure.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle("Loss terms: a line for each seed, a dot where a later stage starts")
    return figure


def _get_curves(run: Run, term: str) -> Iterator[tuple[bool, list[int], list[float]]]:
    """Yield a curve for each stage. A stage's steps restart at 0, so they are offset by the earlier ones."""
    offset = 0
    for _, group in groupby((e for e in run.log if "step" in e), key=lambda entry: entry.get("stage")):
        entries = list(group)
        if logged := [entry for entry in entries if entry.get(term) is not None]:
            yield offset > 0, [offset + entry["step"] for entry in logged], [entry[term] for entry in logged]
        offset += entries[-1]["step"]


def draw_gains(comparison: Comparison) -> Figure:
    run = comparison.rows[0].runs[0]
    labels = {code: f"{escape_line(code)} ({len(items):,})" for code, items in run.questions.items()}
    colors = ["C0" if code in run.results["averaged_languages"] else "grey" for code in labels] + ["C1"]
    labels["avg"] = "avg"
    positions = range(len(labels))
    figure, panels = _create_panels(len(comparison.pairs), height=max(2.2, 1 + 0.22 * len(labels)))
    for (row, baseline), panel in zip(comparison.pairs, panels, strict=True):
        estimates: list[Any] = [row.estimates[column]["f1"] for column in labels]
        has_intervals = estimates[0].gain_low is not None
        panel.axvline(0, color="black", linewidth=0.7)
        panel.scatter([estimate.gain for estimate in estimates], positions, c=colors, s=20, zorder=3)
        if has_intervals:
            panel.hlines(positions, [e.gain_low for e in estimates], [e.gain_high for e in estimates], colors)
        panel.set_yticks(positions, list(labels.values()))
        panel.set_ylim(len(labels) - 0.5, -0.5)
        panel.set_title(_wrap_label(row.name + ("" if has_intervals else " (one seed: no interval)")))
        panel.set_xlabel(_wrap_label(f"F1 gain over {baseline.name}"))
        panel.sharex(panels[0])
    panels[0].autoscale(axis="x")
    figure.suptitle(f"By language (questions), with {CONFIDENCE:.0%} intervals; grey is not in avg")
    return figure


def _create_panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(count / 3)
    column_count = math.ceil(count / row_count)
    figure = Figure((4.2 * column_count, height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _wrap_label(text: str) -> str:
    return textwrap.fill(escape_line(text), 44, max_lines=4, placeholder=" …")
