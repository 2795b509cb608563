"""Kills, full disks and directories that must not be overwritten."""

import resource
import shutil

import pytest
import tiny
import torch
from training.faults import assert_same_weights, inject_fault, run_in_children, run_until_interrupt

from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError
from tea_qa.runs import RunDirectory
from tea_qa.training import trainer


@pytest.fixture
def flags(flags):
    return [*flags, "--save_steps", 1]


@pytest.mark.parametrize(("interval_seconds", "expected"), [(120, []), (0, ["checkpoint-1"])])
def test_default_saves_keep_a_minimum_interval(
    get_flags, run_directory, monkeypatch, interval_seconds, expected
):
    monkeypatch.setattr(trainer, "MIN_SAVE_INTERVAL_SECONDS", interval_seconds)
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_FACTOR", 10**6)
    run_until_interrupt(get_flags(run_directory), step_number=5)
    assert [path.name for path in run_directory.glob("checkpoint-*")] == expected


def test_run_that_is_killed_repeatedly_equals_an_uninterrupted_one(flags, run_directory, get_finished_run):
    # An epoch has five updates, so the run ends in the middle of one.
    flags += ["--max_steps", "9"]
    kills = [
        ("transformers:Trainer", "_save_optimizer_and_scheduler", 3),  # In a save.
        ("transformers:Trainer", "training_step", 4),  # In the first step of an epoch.
        ("tea_qa.training.trainer:TEATrainer", "answer_examples", 1),  # After the last update.
    ]
    _, second, third = (run_in_children(flags, kill_after=kill).stdout for kill in kills)
    assert "update 2/" not in second and "update 5/" in second and "update 5/" not in third
    assert [path.name for path in run_directory.glob("checkpoint-*")] == ["checkpoint-9"]
    tiny.run_training(*flags)
    assert_same_weights(run_directory, get_finished_run("--max_steps 9"))
    assert not list(run_directory.glob("checkpoint-*"))


@pytest.mark.parametrize("method", ["tea", "tag", "grl"])
def test_resuming_prints_no_warning_and_claims_no_new_weights(flags, method):
    flags += ["--method", method, "--max_steps", 3]
    run_until_interrupt(flags, step_number=3)
    # In a new process, as Transformers prints some warnings only once.
    output = run_in_children(flags)
    assert "resuming from checkpoint-2\nupdate 3/" in output.stdout
    assert output.stderr == ""
    assert "initialised at random" not in output.stdout


def test_two_processes_resume_after_a_kill(flags, run_directory, tmp_path):
    run_in_children([*flags, "--output_dir", tmp_path / "uninterrupted"], process_count=2)
    run_in_children(flags, process_count=2, kill_after=("transformers:Trainer", "_save_rng_state", 4))
    output = run_in_children(flags, process_count=2).stdout
    assert "update 3/" not in output and "update 4/" in output
    assert_same_weights(run_directory, tmp_path / "uninterrupted")


def test_finished_run_is_shown_and_not_trained_again(trained_run, flags, run_directory, capsys):
    shutil.copytree(trained_run, run_directory)
    modification_time = (run_directory / "model.safetensors").stat().st_mtime_ns
    tiny.run_training(*flags)
    assert "all-in-one" in capsys.readouterr().out
    with pytest.raises(UserError, match="a finished run with other settings .seed was 42 and is now 1"):
        tiny.run_training(*flags, "--seed", 1)
    assert (run_directory / "model.safetensors").stat().st_mtime_ns == modification_time


def test_unfinished_run_is_not_resumed_on_other_settings_data_or_tokens(tiny_checkpoint, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    encoder = shutil.copytree(tiny_checkpoint, tmp_path / "encoder")
    flags = [*tiny.get_run_flags(encoder, data, tmp_path / "run"), "--save_steps", 1]
    run_until_interrupt(flags, step_number=3)

    with pytest.raises(UserError, match="an unfinished run with other settings .learning_rate"):
        tiny.run_training(*flags, "--learning_rate", 1e-4)
    tokenizer = encoder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("▁fox", "▁wolf"))
    with pytest.raises(UserError, match="other features"):
        tiny.run_training(*flags)
    write_corpus(data / "ru.json", tiny.create_examples("ru", 12, seed=9))
    with pytest.raises(UserError, match="other data .ru.json"):
        tiny.run_training(*flags)


def test_directory_of_other_files_or_of_a_live_run_is_rejected(flags, run_directory):
    live_run = RunDirectory(run_directory)
    live_run.acquire_lock()
    with pytest.raises(UserError, match="another run is writing"):
        tiny.run_training(*flags)
    live_run.release_lock()
    assert not run_directory.exists()
    run_directory.mkdir()
    (run_directory / "config.json").write_text("mine")
    with pytest.raises(UserError, match="not a run's"):
        tiny.run_training(*flags)


def test_failed_write_gives_advice_and_the_run_then_finishes(trained_run, flags, run_directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model_size = (trained_run / "model.safetensors").stat().st_size
    # First the weights do not fit, and then the optimiser's state.
    for size in (model_size // 2, model_size + 1000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(UserError, match="free some space"):
                tiny.run_training(*flags)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    tiny.run_training(*flags)
    assert_same_weights(run_directory, trained_run)


@pytest.mark.parametrize("disabled_flag", ["--save_strategy", "--logging_strategy"])
def test_diverged_run_stops_and_saves_no_model(flags, run_directory, disabled_flag):
    with pytest.raises(UserError, match="diverged.*Lower --learning_rate"):
        tiny.run_training(*flags, "--learning_rate", 1e30, disabled_flag, "no")
    assert not (run_directory / "model.safetensors").exists()


def test_advice_for_out_of_memory_works(flags, monkeypatch, capsys):
    inject_fault(monkeypatch, 3, lambda: torch.empty(2**50))
    with pytest.raises(UserError, match="out of memory.*--per_device_train_batch_size"):
        tiny.run_training(*flags)
    capsys.readouterr()
    tiny.run_training(*flags, "--per_device_train_batch_size", 2)
    lines = capsys.readouterr().out.splitlines()
    updates = [line.split("/")[0] for line in lines if line.startswith("update")]
    assert updates == [f"update {number}" for number in range(3, 11)]
