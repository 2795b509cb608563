"""Whole runs, as users start them."""

import os
import re

import psutil
import pytest
import tiny
import torch
from experiment_data.mirror import mirror  # noqa: F401
from training.faults import assert_same_weights, read_updates, run_in_children

import tea_cli
from tea_qa import Reader, runs
from tea_qa.calibration import fit_calibration
from tea_qa.corpus.example import Example
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus
from tea_qa.models.loading import load_config, load_model
from tea_qa.scoring.results import collect_predictions, score
from tea_qa.training import trainer

# By flags, the loss of each update of `tiny.get_run_flags` under tea-qa 0.1.0, with dropout.
RELEASE_LOSSES = tiny.read_json(tiny.ROOT / "tests/format1/losses.json")


@pytest.mark.parametrize("extra_flags", RELEASE_LOSSES)
def test_fixed_seed_gives_the_releases_losses(get_finished_run, extra_flags):
    losses = [entry["loss"] for entry in read_updates(get_finished_run(extra_flags))]
    assert losses == pytest.approx(RELEASE_LOSSES[extra_flags], rel=1e-4)


def test_run_writes_its_model_predictions_and_record(trained_run):
    assert {path.name for path in trained_run.iterdir() if not path.name.startswith(".")} == {
        *("config.json", "model.safetensors", "modeling_tea.py", "tokenizer.json", "tokenizer_config.json"),
        *("predictions", "results.json", "run.json", "log.json", "questions.json", "test.json"),
    }
    assert len(tiny.read_json(trained_run / "predictions/ru.json")) == 7
    results = tiny.read_json(trained_run / "results.json")
    assert results["avg"]["f1"] == results["languages"]["ru"]["f1"]
    assert "pairs.jsonl" in tiny.read_json(trained_run / "run.json")["data"]
    assert "tea_packed" not in (trained_run / "config.json").read_text()


def test_every_parameter_is_trained(trained_run, tiny_checkpoint):
    torch.manual_seed(42)
    before = load_model(tiny_checkpoint, load_config(tiny_checkpoint, projection="otp"), for_training=True)
    after = tiny.load_weights(trained_run)
    for name, initial in before.state_dict().items():
        assert 0 < (after[name] - initial).abs().max() < 0.02, name


def test_tiny_model_overfits_a_tiny_set_with_unanswerable_questions(flags, tmp_path):
    examples = tiny.create_examples("en", 6)
    examples.append(Example("none", "en", "Where is the cave?", "the fox is in forest.", ()))
    write_corpus(tmp_path / "few.json", examples)
    data = ["--train_file", tmp_path / "few.json", "--eval_files", tmp_path / "few.json"]
    recipe = ["--max_steps", 150, "--learning_rate", 5e-3, "--logging_steps", 50, "--save_strategy", "no"]
    tiny.run_training(*flags, *data, *recipe, "--max_train_samples", 7, "--allow_training_data=true")
    assert tiny.read_json(tmp_path / "run/results.json")["avg"] == {"exact_match": 100, "f1": 100}
    assert tiny.read_json(tmp_path / "run/predictions/en.json")["none"] == ""

    scores = tmp_path / "scores.json"
    paths = [f"--model={tmp_path}/run", f"--data={tmp_path}/few.json", f"--output={scores}"]
    tea_cli.main(["evaluate", *paths, "--allow_training_data"])
    assert tiny.read_json(scores)["avg"] == {"exact_match": 100, "f1": 100}


@pytest.mark.parametrize(("method", "sees_translations"), [("stt", True), ("zero_shot", False)])
def test_baseline_has_no_projection_layer_and_no_mapping_loss(get_finished_run, method, sees_translations):
    directory = get_finished_run(f"--method {method}")
    updates = read_updates(directory)
    assert any(entry["loss_translated"] for entry in updates) == sees_translations
    assert "loss_mapping" not in updates[0]
    assert not any(name.startswith("otp") for name in tiny.load_weights(directory))


@pytest.mark.parametrize("choice", ["--load_best_model_at_end", "--save_strategy=best"])
def test_best_checkpoint_is_chosen_on_the_validation_files(flags, tmp_path, choice):
    validation = ["--validation_files", "ru=validation.json", choice, "--eval_steps", 2]
    tiny.run_training(*flags, *validation, "--save_total_limit", 99)
    tiny.run_training(*flags, *validation)  # Showing the run again must not prune what it kept.
    scores = {e["step"]: e for e in tiny.read_json(tmp_path / "run/log.json") if "eval_f1" in e}
    assert all("eval_en_f1" not in entry for entry in scores.values())
    best = max(scores, key=lambda step: scores[step]["eval_f1"])
    assert best != max(scores)
    assert_same_weights(tmp_path / "run", tmp_path / f"run/checkpoint-{best}")


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_validation_and_the_final_test_give_the_same_scores(flags, tmp_path, precision):
    """A run rejects a file in both roles, so two runs of the same training swap the roles."""
    flags += ["--mixed_precision", precision, "--eval_strategy", "epoch", "--learning_rate", 5e-3]
    scores = {}
    for name, other_name in [("test.ru.json", "validation.json"), ("validation.json", "test.ru.json")]:
        files = ["--validation_files", f"ru={name}", "--eval_files", f"ru={other_name}"]
        tiny.run_training(*flags, *files, "--output_dir", tmp_path / name)
        last_values = {
            k: v for entry in tiny.read_json(tmp_path / name / "log.json") for k, v in entry.items()
        }
        scores["eval", name], scores["test", other_name] = last_values["eval_f1"], last_values["test_f1"]
    assert scores["eval", "test.ru.json"] == scores["test", "test.ru.json"]
    assert scores["eval", "validation.json"] == scores["test", "validation.json"]
    assert len(set(scores.values())) == 2


def test_time_estimate_comes_early_and_progress_needs_no_bar(flags, tmp_path, monkeypatch, capsys):
    def get_estimated_updates(*extra_flags):
        tiny.run_training(*flags, "--max_steps", 6, "--logging_steps", 5, *extra_flags)
        output = capsys.readouterr()
        assert "update 5/6: loss" in output.out and "Training" not in output.err
        return re.findall(r"estimated time remaining after update (\d+): \d:\d\d:\d\d\n", output.out)

    assert get_estimated_updates() == ["4"]
    monkeypatch.setattr(trainer, "PROGRESS_INTERVAL_SECONDS", 0)
    assert get_estimated_updates("--output_dir", tmp_path / "slow") == list("23456")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch can use this machine's GPU")
def test_unusable_gpu_is_reported_first(flags, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 470.82'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    flags.remove("--use_cpu")
    tiny.run_training(*flags, "--max_steps", 1)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "cannot use this machine's GPU (Tesla V100, 470.82)" in first_line and "pip install" in first_line

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tiny.run_training(*flags, "--max_steps", 1)
    assert "GPU" not in capsys.readouterr().out


def test_bf16_run_finishes_on_a_cpu_without_native_bf16(flags, run_directory):
    flags += ["--mixed_precision", "bf16", "--max_steps", 2]
    # oneDNN reads this limit once in a process.
    assert "in bf16" in run_in_children(flags, ONEDNN_MAX_CPU_ISA="AVX2").stdout
    assert len(tiny.read_json(run_directory / "predictions/ru.json")) == 7


def test_local_model_is_hashed_once(flags, tiny_checkpoint, monkeypatch):
    digest_path, hashed_paths = runs._digest_path, []
    monkeypatch.setattr(runs, "_digest_path", lambda path: hashed_paths.append(path) or digest_path(path))
    tiny.run_training(*flags, "--max_steps", 1)
    assert hashed_paths == [tiny_checkpoint]


def test_papers_run_from_download_to_table(mirror, tiny_checkpoint, tmp_path, capsys):  # noqa: F811
    flags = ["--translator", "apertium", "--pivot", "es", "--model_name_or_path", tiny_checkpoint]
    tiny.run_training(*flags, "--max_steps", 2, "--logging_steps", 1, "--output_dir", tmp_path)
    results = tiny.read_json(tmp_path / "results.json")
    assert results["averaged_languages"] == ["ar", "bn", "fi", "id", "ko", "ru", "sw", "te"]
    assert len(tiny.read_json(tmp_path / "run.json")["training_languages"]) == 9
    assert sum(entry.get("loss_mapping", 0) for entry in tiny.read_json(tmp_path / "log.json")) > 0
    assert "all-in-one" in capsys.readouterr().out


def test_accelerate_launches_the_sample(tiny_checkpoint, tmp_path):
    flags = ["--dataset", "sample", "--model_name_or_path", tiny_checkpoint, "--output_dir", tmp_path]
    flags += ["--max_train_samples", 8, "--max_eval_samples", 4, "--max_steps", 2]
    output = tiny.wait_for_process(
        tiny.start_python("-m", "accelerate.commands.launch", "run_tea_qa.py", *flags)
    )
    assert set(tiny.read_json(tmp_path / "results.json")["languages"]) == {"en", "ru", "zh"}
    assert "all-in-one" in output
    assert "LOAD REPORT" not in output
    assert ("(threads: 1)" in output) == (psutil.cpu_count(logical=False) == 1)


def test_local_models_that_differ_only_in_bin_weights_have_different_digests(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    settings, digests = {"method": "stt", "model_name_or_path": str(tmp_path)}, []
    for value in (0.0, 1.0, 0.0):
        torch.save({"weight": torch.tensor(value)}, tmp_path / "pytorch_model.bin")
        digests.append(runs.create_record(settings, [])["path_digests"])
    assert digests[0] == digests[2] != digests[1]


def test_dropout_flag_gives_the_losses_of_a_checkpoint_without_dropout(
    get_finished_run, no_dropout_checkpoint
):
    flags = ["", "--dropout 0", f"--model_name_or_path {no_dropout_checkpoint}"]
    default, disabled, expected = (
        [entry["loss"] for entry in read_updates(get_finished_run(f))] for f in flags
    )
    assert default != disabled == expected


def test_scores_are_calibrated_on_the_validation_set_whose_scores_are_saved(get_finished_run, tiny_data):
    run = get_finished_run("--validation_files ru=validation.json")
    examples = read_corpus(f"ru={tiny_data / 'validation.json'}").examples
    reader = Reader.from_pretrained(run, device="cpu", dtype="fp32")
    stored, reader.model.config.calibration = reader.model.config.calibration, None
    answers = list(reader.answer_all((example.question, example.context) for example in examples))
    assert stored == pytest.approx(fit_calibration(examples, answers)) != {"slope": 1, "intercept": 0}
    expected = score(examples, collect_predictions(examples, (answer.text for answer in answers)))
    assert tiny.read_json(run / "results.json")["validation"] == expected

    # Neither the test set nor the starting checkpoint calibrates a run.
    continued = get_finished_run(f"--model_name_or_path {run} --max_steps 1")
    assert not tiny.read_json(continued / "config.json").get("calibration")
