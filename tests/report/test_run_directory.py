"""What the training command does with a directory that already has content."""

import json
import shutil

import pytest
import tiny

from tea_qa.errors import UserError
from tea_qa.report import command as report
from tea_qa.runs import RunDirectory, create_record, read_run

FORMAT1 = tiny.ROOT / "tests/format1/runs"


def read_tree(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")
    }


@pytest.fixture
def run_path(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def flags(tiny_checkpoint, tiny_data, run_path):
    return tiny.get_run_flags(tiny_checkpoint, tiny_data, run_path)


@pytest.fixture
def unfinished_run(flags, run_path, monkeypatch):
    """A run that was interrupted after its last checkpoint."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_results", interrupt)
        tiny.run_training(*flags, "--max_steps", 2)
    return [*flags, "--max_steps", 2]


@pytest.mark.parametrize(
    "record", [None, "not JSON", "[]", "{}", '{"format_version": 1, "settings": {}}', '{"format_version": 2}']
)
@pytest.mark.parametrize("other_file", ["checkpoint-5/pytorch_model.bin", "results.json"])
def test_directory_of_another_program_is_rejected_untouched(flags, run_path, record, other_file):
    (run_path / other_file).parent.mkdir(parents=True)
    (run_path / other_file).write_text("{}")
    if record:
        (run_path / "run.json").write_text(record)
    before = read_tree(run_path)
    with pytest.raises(UserError, match="not a run's"):
        tiny.run_training(*flags)
    assert read_tree(run_path) == before


def test_run_resumes_with_other_paths_and_unused_translator_flags(
    unfinished_run, tiny_checkpoint, tiny_data, run_path, tmp_path
):
    record = tiny.read_json(run_path / "run.json")
    tiny.run_training(
        *unfinished_run,
        *("--model_name_or_path", shutil.copytree(tiny_checkpoint, tmp_path / "copied-encoder")),
        *("--train_file", f"en={shutil.copy(tiny_data / 'en.json', tmp_path / 'renamed.json')}"),
        *("--translated_files", f"ru={tiny_data}/./ru.json", "--translator", "apertium"),
        *("--translation_beams", 4, "--min_answer_confidence", 0.9),
    )
    assert read_run(run_path).record["path_digests"] == record["path_digests"] != {}
    assert "translator" not in record["settings"]


def test_run_does_not_resume_from_another_model_of_the_same_name(unfinished_run, tiny_checkpoint, tmp_path):
    other_model = tiny.write_checkpoint(tmp_path / tiny_checkpoint.name, dropout=0.3)
    with pytest.raises(UserError, match="model_name_or_path has other content"):
        tiny.run_training(*unfinished_run, "--model_name_or_path", other_model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"method_code": "edited"}, "source code of --method my:Loss has changed"),
        ({"smoothing": 0.2}, "smoothing was 0.1 and is now 0.2"),
        ({"new_flag": 3}, "new_flag was None and is now 3"),
        ({"pivot": "ko"}, "pivot was de and is now ko"),
    ],
)
def test_finished_run_is_not_shown_for_other_code_or_settings(write_run, change, cause):
    settings = {"method_code": "original", "smoothing": 0.1}
    directory = RunDirectory(write_run("my:Loss", digests={"pairs": "pairs"}, **settings))
    settings = directory.read_record()["settings"]
    directory.validate_resume_state(create_record(settings, []))
    with pytest.raises(UserError, match=cause):
        directory.validate_resume_state(create_record(settings | change, []))


def test_finished_run_is_not_shown_for_the_same_files_in_other_roles(trained_run, flags, run_path):
    shutil.copytree(trained_run, run_path)
    with pytest.raises(UserError, match="other data .*the translations examples differ"):
        tiny.run_training(
            *flags, "--translated_files", "ru=test.ru.json", "--eval_files", "en=test.en.json", "ru=ru.json"
        )


def test_showing_a_finished_run_writes_nothing(trained_run, flags, run_path, capsys):
    shutil.copytree(trained_run, run_path, ignore=shutil.ignore_patterns(".lock"))
    before = read_tree(run_path)
    tiny.run_training(*flags)
    assert "all-in-one" in capsys.readouterr().out and read_tree(run_path) == before


def test_summary_escapes_control_characters(write_run):
    summary = RunDirectory(write_run("\x1b[2J:Loss", question="\x1b[31m?", wrong="\x07")).format_summary()
    assert "\x1b" not in summary and "\\x1b[31m?" in summary and "50.0/50.0" in summary


def test_record_and_sheet_hold_no_absolute_path(flags, tiny_data, run_path, tmp_path):
    tiny.run_training(*flags, "--max_steps", 1, "--train_file", tiny_data / "en.json", "--run_name", run_path)
    report.main([str(run_path), "--sheets_dir", str(tmp_path)])
    for path in (run_path / "run.json", tmp_path / "run.sheet.json"):
        assert tmp_path.parent.name not in path.read_text() and "en.json" in path.read_text()


@pytest.fixture
def format1_flags(run_path, tmp_path):
    """The command that made the format 1 runs. A finished or rejected run reads only the model's config."""
    encoder = tiny.write_checkpoint(tmp_path / "encoder")
    return tiny.get_run_flags(encoder, FORMAT1 / "data", run_path)


@pytest.mark.parametrize("has_projection_init", [True, False])
def test_finished_format1_run_is_shown_and_reported(format1_flags, run_path, capsys, has_projection_init):
    shutil.copytree(FORMAT1 / "tea", run_path)
    if not has_projection_init:
        record = tiny.read_json(run_path / "run.json")
        del record["settings"]["projection_init"]
        (run_path / "run.json").write_text(json.dumps(record))
    before = read_tree(run_path)
    tiny.run_training(*format1_flags)
    assert "0.0/4.1" in capsys.readouterr().out
    with pytest.raises(UserError, match="projection_init was random and is now identity"):
        tiny.run_training(*format1_flags, "--projection_init", "identity")
    report.main([str(run_path)])
    assert "TEA 1 10 0.0 4.1" in " ".join(capsys.readouterr().out.split())
    assert read_tree(run_path) == before


def test_unfinished_format1_run_is_rejected_with_advice_that_works(format1_flags, run_path, tmp_path):
    shutil.copytree(FORMAT1 / "unfinished", run_path)
    before, checkpoint = read_tree(run_path), run_path / "checkpoint-3"
    with pytest.raises(UserError, match=f"0.1.0, which cannot resume.*--model_name_or_path {checkpoint} "):
        tiny.run_training(*format1_flags)
    tiny.run_training(
        *format1_flags, "--model_name_or_path", checkpoint, "--output_dir", tmp_path / "new", "--max_steps", 1
    )
    assert RunDirectory(tmp_path / "new").is_finished() and read_tree(run_path) == before


def test_format1_run_gives_a_sheet_without_paths_and_keeps_its_format1_sheet(run_path, tmp_path):
    shutil.copytree(FORMAT1 / "tea", run_path)
    record = tiny.read_json(run_path / "run.json")
    record["settings"] |= {"train_file": "/secret/en.json", "model_name_or_path": "/secret/encoder"}
    (run_path / "run.json").write_text(json.dumps(record))
    report.main([str(run_path), "--sheets_dir", str(tmp_path / "new")])
    assert "secret" not in (tmp_path / "new/run.sheet.json").read_text()

    sheet_path = shutil.copy(FORMAT1 / "tea.sheet.json", tmp_path / "tea.sheet.json")
    report.main([str(FORMAT1 / "tea"), "--sheets_dir", str(tmp_path)])
    assert sheet_path.read_bytes() == (FORMAT1 / "tea.sheet.json").read_bytes()
