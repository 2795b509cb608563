"""A table for the terminal, Markdown or LaTeX. A user's text stays text in each format."""

import re
import shutil
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES, tabulate

from tea_qa.errors import escape_control_characters

# Markup, and what GitHub turns into links, formulas or emoji. An underscore within a word is none of these.
MARKDOWN = re.compile(r"[\\`\[\]<>&~$@#]|^\*|\*.|:\S|www\.|(?<![^\W_])_|_(?![^\W_])", re.IGNORECASE)
LATEX_ESCAPES = str.maketrans(LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}"})


class Best(str):
    """The best score of its column, which LaTeX sets in bold."""


# A text, or its parts.
Cell = str | tuple[str, ...]


def escape_line(text: object) -> str:
    return escape_control_characters(" ".join(str(text).split()))


def format_code_span(text: str) -> str:
    text = escape_line(text)
    fence, padding = create_fence(text, 1), " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def create_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(backticks) + 1 for backticks in re.findall("`+", text))])


def escape_markdown(text: str) -> str:
    # Backslashes would not stop GitHub from linking an address, and code spans do.
    words = escape_line(text).split()
    return " ".join(format_code_span(word) if MARKDOWN.search(word) else word for word in words)


def _escape_latex(cell: Cell) -> str:
    if isinstance(cell, tuple):
        return "".join(
            rf"\textbf{{{part}}}" if isinstance(part, Best) else part.translate(LATEX_ESCAPES)
            for part in cell
        )
    # Two hyphens would be set as a dash, and a row's first [ or * would be an argument of the line break.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", escape_line(cell).translate(LATEX_ESCAPES))


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: Sequence[Sequence[Cell]]
    notes: list[str] = field(default_factory=list)
    # For the user of the command, and so not part of a LaTeX caption.
    advice: list[str] = field(default_factory=list)
    # The leading columns, which are aligned left. The others hold numbers.
    text_column_count: int = 1

    def format_terminal(self) -> str:
        """Columns that do not fit are wrapped below the others."""
        width = shutil.get_terminal_size((160, 24)).columns
        headers, *rows = self._format_cells(lambda cell: escape_line("".join(cell)))
        frame = pd.DataFrame(rows, columns=headers).set_index(headers[0])
        with pd.option_context("display.unicode.east_asian_width", True):
            grid = frame.rename_axis(index=None, columns=headers[0]).to_string(line_width=width)
        notes = [
            textwrap.fill(escape_line(n), width, break_on_hyphens=False) for n in self.notes + self.advice
        ]
        return "\n".join([self.title, *(line.rstrip(" \\") for line in grid.splitlines()), *notes])

    def format_markdown(self) -> str:
        # A vertical bar ends a cell even inside a code span.
        cells = self._format_cells(lambda cell: escape_markdown("".join(cell)).replace("|", r"\|"))
        alignments = ["left" if i < self.text_column_count else "right" for i in range(len(self.headers))]
        grid = (
            tabulate(cells, "firstrow", "pipe", colalign=alignments, disable_numparse=True)
            if self.rows
            else ""
        )
        notes = escape_markdown(" ".join(self.notes + self.advice))
        return "\n\n".join(filter(None, [f"## {escape_markdown(self.title)}", grid, notes]))

    def format_latex(self, subject: str, label: str) -> str:
        """`label` is for cross-references, and is not escaped."""
        header, *body = (" & ".join(row) + r" \\" for row in self._format_cells(_escape_latex))
        alignments = ("l" * self.text_column_count).ljust(len(self.headers), "r")
        caption = " ".join(filter(None, [f"{self.title}.", subject and f"{subject}.", *self.notes]))
        lines = [
            r"\begin{table*}\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            rf"\caption{{{_escape_latex(caption)}}}",
            rf"\label{{{label}}}",
            r"\end{table*}",
        ]
        return "\n".join(lines)

    def _format_cells(self, format_cell: Callable[[Cell], str]) -> list[list[str]]:
        return [list(map(format_cell, row)) for row in [self.headers, *self.rows]]
