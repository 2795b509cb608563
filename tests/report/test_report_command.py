import re
import shutil

import pytest
import tiny

from tea_qa.errors import UserError
from tea_qa.report import command as report

BETTER = {"en": "1111", "bn": "1110", "sw": "01111100"}


def test_trained_runs_are_reported_without_torch(tmp_path, trained_run, tiny_checkpoint, tiny_data, read_csv):
    stt, output = tmp_path / "stt", tmp_path / "report"
    tiny.run_training(*tiny.get_run_flags(tiny_checkpoint, tiny_data, stt), "--method", "stt")
    program = "import sys, tea_cli; tea_cli.main(); assert not {'torch', 'transformers'} & set(sys.modules)"
    tiny.wait_for_process(
        tiny.start_python("-c", program, "report", trained_run, stt, "--output_dir", output)
    )

    tea_f1, stt_f1 = (tiny.read_json(run / "results.json")["avg"]["f1"] for run in (trained_run, stt))
    scores = {(r["method"], r["column"], r["measure"]): r for r in read_csv(output / "scores.csv")}
    assert float(scores["TEA", "avg", "f1"]["mean"]) == pytest.approx(tea_f1, abs=1e-4)
    assert float(scores["TEA", "avg", "f1"]["gain"]) == pytest.approx(tea_f1 - stt_f1, abs=1e-4)
    for plot in ("gain-1.png", "loss-1.png"):
        assert (output / plot).read_bytes().startswith(b"\x89PNG")
        assert f"]({plot})" in (output / "report.md").read_text(encoding="utf-8")


def test_only_rows_of_several_seeds_show_a_spread(write_run, print_report):
    write_run("stt")
    assert "±" not in print_report()
    write_run("tea", seed=1)
    write_run("tea", BETTER, seed=2)
    text = print_report()
    assert "Method bn en sw med all-in-one avg" in text
    assert "\nSTT 1 50.0 50.0 " in text
    assert "\nTEA STT 2 59.4 ± 13.3 59.4 ± 13.3 +9.4 +9.4\n" in text
    assert text.count("± SD, 2 seeds 17.7/17.7 0.0/0.0 8.8/8.8") == text.count("± SD") == 1


def test_narrow_terminal_gets_folded_tables(write_run, runs, capsys, monkeypatch):
    write_run("stt")
    write_run("tea", BETTER)
    monkeypatch.setenv("COLUMNS", "50")
    report.main([str(runs)])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 50
    assert "75.0/75.0" in text and "68.8/68.8" in text


def test_run_counts_once_and_unfinished_ones_are_named(write_run, runs, print_report):
    stt, unfinished = write_run("stt"), write_run("tea")
    (unfinished / "results.json").unlink()
    shutil.copytree(stt, runs / "more" / "copy")
    (runs / "more" / "cycle").symlink_to(runs)
    (runs / "preparing").mkdir()
    (runs / "preparing" / ".lock").touch()
    text = print_report(stt)
    assert f"unfinished: {unfinished}\n" in text and f"unfinished: {runs / 'preparing'}\n" in text
    assert f"settings and seed of {stt}: {runs / 'more' / 'copy'}\n" in text
    assert "\nSTT 1 50.0 50.0 " in text and "TEA" not in text


def test_any_run_can_be_the_baseline(write_run, print_report):
    write_run("zero_shot", BETTER)
    tea = write_run("tea")
    assert "no STT run on this test" in print_report()
    assert re.search(r"\nZero-shot TEA 1 68.8 68.8 \S+ \+18.8 \+18.8\n", print_report("--baseline", tea))


def test_baseline_on_other_training_data_is_pointed_out(write_run, print_report):
    write_run("stt")
    write_run("tea", digests={"translations": "other"})
    assert "TEA and its baseline, STT, were trained on different translations." in print_report()


def test_papers_rows_need_their_flag(write_run, print_report):
    write_run("stt")
    assert "quoted" not in print_report()
    assert "STT, LM=VECO (quoted, Table 4) 57.5/77.0" in print_report("--quote_paper")


def test_questions_are_listed_from_gain_to_loss(write_run, print_report, tmp_path, read_csv):
    write_run("stt")
    write_run("tea", seed=1)
    write_run("tea", BETTER, seed=2, wrong="river")
    print_report("--output_dir", tmp_path)
    questions = read_csv(tmp_path / "questions.csv")
    assert [
        (q["language"], q["id"], q["answer"], q["baseline_answer"], float(q["f1"])) for q in questions
    ] == [
        ("bn", "2", "field | cave", "field", 50),
        ("sw", "4", "field | cave", "field", 50),
        ("sw", "5", "field | cave", "field", 50),
        ("sw", "0", "cave | river", "cave", 50),
    ]
    assert "3 better, 1 worse, 12 the same" in (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("results.json", None, "no run has finished"),
        ("run.json", None, "holds no run"),
        ("questions.json", None, "questions.json' is missing"),
        ("questions.json", '{"bn": []}', "disagree on the questions in bn"),
        ("predictions/sw.json", "{", "sw.json is not JSON"),
        ("results.json", "[]", "is damaged"),
        ("results.json", '{"languages": {}}', "'med' is missing"),
        ("run.json", '{"format_version": 99}', "newer tea-qa"),
    ],
)
def test_damaged_run_is_rejected_with_the_cause(write_run, print_report, name, content, cause):
    path = write_run("stt") / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(UserError, match=cause):
        print_report()


def test_wrong_paths_are_rejected(write_run, print_report, tmp_path):
    run, unfinished = write_run("stt"), write_run("tea")
    (unfinished / "results.json").unlink()
    for flags, cause in [
        ([tmp_path / "nowhere"], "nowhere is not a directory"),
        (["--output_dir", run / "run.json"], "is a file"),
        (["--baseline", unfinished], "no finished run"),
    ]:
        with pytest.raises(UserError, match=cause):
            print_report(*flags)


def test_interval_needs_two_seeds_on_each_side(write_run, print_report):
    write_run("stt", seed=1)
    write_run("tea", BETTER, seed=1)
    write_run("tea", BETTER, seed=2)
    assert "no verdict" in print_report() and "+18.8 (" not in print_report()
    write_run("stt", seed=2)
    assert "+18.8 (" in print_report() and "no verdict" not in print_report()


def test_leak_marks_are_in_every_format(write_run, print_report, tmp_path):
    write_run(
        "stt", marks={"test_is_training_data": True, "excluded_leaked": 1234, "excluded_from_training": 5678}
    )
    texts = [print_report("--output_dir", tmp_path)]
    texts += [(tmp_path / name).read_text("utf-8") for name in ("report.md", "tables.tex")]
    assert all("training-set scores" in text and "1,234" in text and "5,678" in text for text in texts)
    assert "training-set scores" in (tmp_path / "scores.csv").read_text("utf-8")
