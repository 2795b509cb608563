import json
import re

import pytest
import tiny

from tea_cli import main
from tea_qa.runs import read_run

BETTER = {"en": "1111", "bn": "1110", "sw": "01111100"}


def report(*arguments):
    main(["report", *map(str, arguments)])


def test_sheets_give_the_report_of_their_runs_and_hold_no_text(write_run, runs, tmp_path, read_csv):
    log = [{"step": 1, "loss": 2.0}]
    write_run("stt", log=log)
    write_run("tea", seed=1, log=log)
    write_run("tea", BETTER, seed=2, log=log)
    report(runs, "--output_dir", tmp_path / "whole", "--sheets_dir", tmp_path / "sheets")
    report(tmp_path / "sheets", "--output_dir", tmp_path / "again")

    for name in ("scores.csv", "tables.tex", "gain-1.png", "loss-1.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert read_csv(tmp_path / "whole" / "questions.csv")
    assert not read_csv(tmp_path / "again" / "questions.csv")
    written = "".join(path.read_text() for path in (tmp_path / "sheets").iterdir())
    assert not any(word in written for word in ("Where", "cave", "field", "private-hash"))


def test_sheets_and_directories_mix_and_a_directory_wins_over_its_sheet(
    write_run, runs, print_report, tmp_path
):
    stt = write_run("stt")
    print_report("--sheets_dir", runs / "00-sheets")
    write_run("tea", BETTER)
    sheet = runs / "00-sheets" / "01-stt.sheet.json"
    assert f"settings and seed of {stt}: {sheet}\n" in print_report()
    stt.rename(tmp_path / "gone")
    assert re.search(r"\nTEA STT 1 68.8 68.8 \S+ \+18.8 \+18.8\n", print_report("--baseline", sheet))


def test_sheet_holds_no_server_address_or_data_directory(write_run, runs, tmp_path):
    flags = {"pretrain_files": ["private/squad.json"], "glossary_file": "private/terms.csv"}
    write_run("tea", translation_base_url="http://private.invalid/v1", **flags)
    report(runs, "--sheets_dir", tmp_path)
    text = (tmp_path / "01-tea.sheet.json").read_text()
    assert "private" not in text and "squad.json" in text and "terms.csv" in text


def test_order_of_a_sheets_keys_changes_nothing(write_run, runs, tmp_path, capsys):
    write_run("stt")
    write_run("tea", BETTER)
    report(runs, "--sheets_dir", tmp_path / "sheets")
    capsys.readouterr()
    report(tmp_path / "sheets")
    as_written = capsys.readouterr().out
    path = tmp_path / "sheets" / "01-stt.sheet.json"
    reordered = json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    path.write_text(json.dumps(reordered, indent=2))
    report(tmp_path / "sheets")
    assert capsys.readouterr().out == as_written


def test_no_sheet_is_replaced_by_another_runs(write_run, runs, print_report, tmp_path):
    first, sheets = write_run("stt"), tmp_path / "sheets"
    print_report("--sheets_dir", sheets)
    print_report("--sheets_dir", sheets)
    expected = (sheets / "01-stt.sheet.json").read_bytes()
    (runs / "more").mkdir()
    same_name_run = write_run("stt", BETTER, seed=1).rename(runs / "more" / first.name)
    print_report("--sheets_dir", tmp_path / "new")
    assert (tmp_path / "new" / "01-stt.sheet.json").read_bytes() == expected
    assert read_run(tmp_path / "new" / "more" / "01-stt.sheet.json").seed == "1"
    with pytest.raises(SystemExit, match="holds another run's sheet"):
        report(same_name_run, "--sheets_dir", sheets)
    assert (sheets / "01-stt.sheet.json").read_bytes() == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sheet: sheet.update(format_version=99), "newer tea-qa"),
        (lambda sheet: sheet.pop("log"), "'log' is missing"),
        (lambda sheet: sheet["scores"]["bn"]["f1"].pop(), "disagree on the questions in bn"),
    ],
)
def test_damaged_sheet_is_rejected_with_the_cause(write_run, tmp_path, change, cause):
    report(write_run("stt"), "--sheets_dir", tmp_path)
    path = tmp_path / "01-stt.sheet.json"
    sheet = tiny.read_json(path)
    change(sheet)
    path.write_text(json.dumps(sheet))
    with pytest.raises(SystemExit, match=cause):
        report(path)


def test_sheet_on_other_files_is_that_of_a_run_tested_on_them(
    trained_run, tiny_checkpoint, tiny_data, tmp_path
):
    files, sheet = [f"ru={tiny_data / 'validation.json'}"], tmp_path / "evaluated.sheet.json"
    model = ["--model", str(trained_run), "--data_dir", str(tiny_data)]
    main(["evaluate", *model, "--data", *files, "--sheet", str(sheet)])
    tiny.run_training(
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path / "tested"), "--eval_files", *files
    )
    report(tmp_path / "tested", "--sheets_dir", tmp_path)

    evaluated, tested = tiny.read_json(sheet), tiny.read_json(tmp_path / "tested.sheet.json")
    assert str(tiny_data) not in sheet.read_text()
    assert evaluated["scores"] == tested["scores"] and len(tested["scores"]["ru"]["f1"]) == 5
    assert evaluated["results"]["languages"] == tested["results"]["languages"]
    for part in ("settings", "examples"):
        assert evaluated["run"][part] == tested["run"][part]


def test_sheet_that_cannot_be_made_is_rejected_before_the_work(write_run, tmp_path):
    run, taken = write_run("stt"), tmp_path / "taken.sheet.json"
    taken.touch()
    for flags, cause in [
        (["--model", run, "--sheet", "a.sheet.json", "--output", "a.sheet.json"], "different files"),
        (["--model", run, "--sheet", "a.json"], "must end in .sheet.json"),
        (["--model", run, "--sheet", taken], "exists"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main(["evaluate", "--data", "missing.json", *map(str, flags)])
