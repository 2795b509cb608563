import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tea_qa.report.formatting import Table, escape_line
from tea_qa.report.plots import draw_gains, draw_losses

SPECIAL_TEXT = "$\\frac$ a|b <b>50%</b> [x](y) _z_ & \x1b[31m\nঢাকা"
PIECES = [*"\\`*_[]()<>|&~#!$:-.ab \n\t", "www.", "http://", "&amp;", "<b>", "**"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_markdown_shows_any_text_as_it_is(text):
    table = Table("Title", ["Text", "Number"], [[text, "1"]], [])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table.format_markdown())
    *_, cell, number = (token for token in tokens if token.type == "inline")
    assert {child.type for child in cell.children} <= {"text", "code_inline"}
    assert ("".join(child.content for child in cell.children), number.content) == (escape_line(text), "1")


@pytest.mark.filterwarnings("error")
def test_special_characters_in_names_and_questions_stay_text(write_run, print_report, tmp_path, read_csv):
    log = [{"step": 1, "loss": 2.0}]
    write_run("stt", {"sw": "10"}, question="=1+1", wrong="@cell", log=log)
    write_run("tea", {"sw": "00"}, question="=1+1", wrong="-2+3", log=log, model_name_or_path=SPECIAL_TEXT)
    text = print_report("--output_dir", tmp_path)
    assert "\x1b" not in text and r"\x1b[31m ঢাকা" in text

    (question,) = read_csv(tmp_path / "questions.csv")
    assert (question["question"], question["answer"]) == ("'=1+1", "'-2+3")
    assert {score["gain"] for score in read_csv(tmp_path / "scores.csv")} == {"", "-50.0000"}
    assert "<b>" not in MarkdownIt().enable("table").render((tmp_path / "report.md").read_text("utf-8"))
    assert r"\frac" not in (tmp_path / "tables.tex").read_text("utf-8")


def test_latex_commands_are_escaped_in_cells_and_captions():
    text = r"\input{a_b} 5% & $x^2$ --y"
    latex = Table("Title", ["Text", "Number"], [[text, "1.50"]]).format_latex(text, "tab:text")
    assert latex.count(r"\textbackslash{}input\{a\_b\} 5\% \& \$x\^{}2\$ -{}-y") == 2
    assert r"\begin{tabular}{lr}" in latex and "1.50" in latex


def test_plots_show_consecutive_stages_and_each_interval(compare_runs, write_run):
    first = [{"stage": 1, "step": step, "loss": 3.0} for step in (5, 10)] + [
        {"stage": 1, "step": 12, "train_loss": 3.0}
    ]
    second = [{"stage": 2, "step": step, "loss": 2.0, "loss_teaching": 0.5} for step in (5, 10)]
    second.append({"stage": 2, "step": 15, "loss": None})
    for seed in (1, 2):
        write_run("stt", {"bn": "00", "sw": "1111"}, seed=seed)
    write_run("filter", {"bn": "11", "sw": "1100"}, seed=1)
    write_run("tag", {"bn": "11", "sw": "1100"})
    write_run("filter", {"bn": "11", "sw": "1100"}, log=first + second)
    (comparison,) = compare_runs()

    steps = {
        p.get_title(): [list(line.get_xdata()) for line in p.lines] for p in draw_losses(comparison).axes
    }
    assert steps == {"total": [[5, 10], [17, 22]], "teaching": [[17, 22]]}

    panel, one_seed_panel = draw_gains(comparison).axes
    points, intervals = panel.collections
    assert list(points.get_offsets()[:, 0]) == [100, -50, 25]
    bounds = [bound for segment in intervals.get_segments() for bound in segment[:, 0]]
    assert bounds == pytest.approx([100, 100, -99, -1, 0.5, 49.5], abs=1.5)
    assert len(one_seed_panel.collections) == 1
