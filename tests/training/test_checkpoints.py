"""What a run saves, and training that starts from a trained checkpoint."""

import os
import stat

import pytest
import tiny
import torch
from training.faults import assert_same_weights
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, XLMRobertaForQuestionAnswering

from modeling_tea import WINDOW_SETTINGS
from tea_qa import Reader
from tea_qa.corpus.example import Example
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError

SETTING_NAMES = ("projection", "projection_layer", "projection_init", "translation_tag_id", *WINDOW_SETTINGS)
MLP_FLAGS = "--projection_layer mlp --allow_no_answer --max_answer_length 77 --max_steps 1"


@pytest.fixture
def continue_training(flags, run_directory, capsys):
    """Takes one update at learning rate 0 without window flags, and returns the output."""

    def train_from(checkpoint, *extra_flags):
        start = flags.index(tiny.WINDOW_FLAGS[0])
        own_flags = [*flags[:start], *flags[start + len(tiny.WINDOW_FLAGS) :], *extra_flags]
        capsys.readouterr()
        tiny.run_training(
            *own_flags, "--model_name_or_path", checkpoint, "--learning_rate=0", "--max_steps=1"
        )
        return capsys.readouterr().out

    return train_from


def read_settings(directory):
    config = tiny.read_json(directory / "config.json")
    return {name: config[name] for name in SETTING_NAMES}


@pytest.mark.parametrize(
    ("first_flags", "method", "expected"),
    [
        (MLP_FLAGS, "zero_shot", {"projection": "otp", "allows_no_answer": True, "max_answer_length": 77}),
        (MLP_FLAGS, "tea", {"projection_layer": "mlp", "max_seq_length": 48, "doc_stride": 8}),
        ("--projection_init identity --max_steps 2", "tea", {"projection_init": "identity"}),
        ("--method tag", "zero_shot", {"projection": "none"}),
        ("--method tag", "tag", {"projection": "none"}),
        ("--method stt", "stt", {"max_seq_length": 48, "doc_stride": 8}),
    ],
)
def test_checkpoint_keeps_its_settings_and_weights(
    get_finished_run, continue_training, run_directory, first_flags, method, expected
):
    checkpoint = get_finished_run(first_flags)
    output = continue_training(checkpoint, "--method", method)
    assert read_settings(run_directory) == read_settings(checkpoint) | expected == read_settings(checkpoint)
    assert_same_weights(run_directory, checkpoint)
    assert len(AutoTokenizer.from_pretrained(run_directory)) == len(AutoTokenizer.from_pretrained(checkpoint))
    assert "initialised" not in output and "unused" not in output


def test_flags_override_the_checkpoints_settings(get_finished_run, continue_training, run_directory):
    expected = {"max_seq_length": 64, "doc_stride": 4, "max_answer_length": 5}
    window_flags = [f"--{name}={value}" for name, value in expected.items()]
    output = continue_training(
        get_finished_run(MLP_FLAGS),
        "--method=stt",
        "--projection=none",
        "--allow_no_answer=false",
        *window_flags,
    )
    expected |= {"projection": "none", "allows_no_answer": False}
    assert tiny.read_json(run_directory / "run.json")["label"] == "STT"
    assert expected.items() <= read_settings(run_directory).items()
    assert "in the checkpoint but unused: otp.intermediate, otp.output\n" in output


def test_new_weights_are_named(get_finished_run, continue_training):
    output = continue_training(get_finished_run(MLP_FLAGS), "--projection_layer", "transformer")
    assert "initialised at random: otp.attention\n" in output


def test_trained_layer_cannot_get_another_initialisation(trained_run, continue_training):
    with pytest.raises(UserError, match="identity is for a new projection layer"):
        continue_training(trained_run, "--projection_init", "identity")


def test_unanswerable_training_question_enables_abstention(flags, run_directory, tmp_path, trained_run):
    unanswerable = Example("none", "en", "Where is the cave?", "the fox is in forest.", ())
    write_corpus(tmp_path / "en.json", [*tiny.create_examples("en", 3), unanswerable])
    tiny.run_training(*flags, "--train_file", tmp_path / "en.json", "--method=zero_shot", "--max_steps=1")
    assert read_settings(run_directory)["allows_no_answer"]
    assert not read_settings(trained_run)["allows_no_answer"]


@pytest.mark.parametrize("method", ["stt", "tst", "grl", "zero_shot"])
def test_method_without_extra_parts_saves_the_stock_model(get_finished_run, method):
    directory = get_finished_run(f"--method {method}")
    assert not list(directory.glob("*.py")) and "auto_map" not in tiny.read_json(directory / "config.json")
    model, loading_info = AutoModelForQuestionAnswering.from_pretrained(directory, output_loading_info=True)
    assert type(model) is XLMRobertaForQuestionAnswering and not any(loading_info.values())

    texts = "Where is the fox?", "the fox is in cave."
    inputs = AutoTokenizer.from_pretrained(directory)(*texts, return_tensors="pt")
    expected = Reader.from_pretrained(directory, device="cpu", dtype=torch.float32).model(**inputs)
    torch.testing.assert_close(model(**inputs).start_logits, expected.start_logits)


@pytest.mark.parametrize("method", ["tea", "tag", "filter"])
def test_method_with_extra_parts_saves_the_tea_model(get_finished_run, method):
    directory = get_finished_run(f"--method {method}")
    assert tiny.read_json(directory / "config.json")["model_type"] == "xlm-roberta-tea"
    assert (directory / "modeling_tea.py").exists()


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_file_mode_of_the_weights_follows_the_umask(flags, run_directory, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        tiny.run_training(*flags, "--max_steps", 2, "--save_total_limit", 1)
    finally:
        os.umask(previous_umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in run_directory.rglob("*.safetensors")]
    assert len(modes) > 1 and set(modes) == {expected_mode}
