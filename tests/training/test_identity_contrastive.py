"""The projection layer that starts as the identity, and the contrastive loss."""

import math
import shutil

import pytest
import tiny
import torch
from training.faults import assert_same_weights, read_updates, run_until_interrupt

from tea_qa import Reader
from tea_qa.models.loading import load_config, load_model
from tea_qa.storage import write_json
from tea_qa.training.losses.mapping import compute_distances

EXTRA_FLAGS = ["--method", "tea", *tiny.IDENTITY_CONTRASTIVE_FLAGS, "--per_device_train_batch_size", "4"]
QUESTION, CONTEXT = "Where is the fox?", "the fox is in cave."


@pytest.fixture
def identity_run(get_finished_run):
    return get_finished_run(" ".join(EXTRA_FLAGS))


@pytest.mark.parametrize(("kind", "expected"), [("cosine", 0), ("mse", 0), ("contrastive", math.log(4))])
def test_only_the_contrastive_loss_penalises_collapsed_vectors(kind, expected):
    collapsed, distinct = torch.ones(4, 2, 4), torch.eye(4)[:, None].expand(4, 2, 4)
    assert compute_distances(collapsed, kind).tolist() == pytest.approx([expected] * 4, abs=1e-6)
    assert compute_distances(distinct, kind).tolist() == pytest.approx([0] * 4, abs=1e-6)


def test_every_parameter_of_the_identity_layer_is_trained(identity_run, tiny_checkpoint):
    torch.manual_seed(42)
    config = load_config(tiny_checkpoint, projection="otp", projection_init="identity")
    initial = load_model(tiny_checkpoint, config, for_training=True).otp.state_dict()
    trained = tiny.load_weights(identity_run)
    assert len(initial) == 16
    del initial["attention.key.bias"]  # The softmax cancels it, so its gradient is zero.
    for name, weight in initial.items():
        # The upper bound shows that these are the run's initial weights.
        assert 1e-4 < (trained[f"otp.{name}"] - weight).abs().max() < 0.02, name


def test_trained_identity_layer_is_used_in_answering(identity_run):
    reader = Reader.from_pretrained(identity_run, dtype=torch.float32)
    projected, bypassed = (reader.answer(QUESTION, CONTEXT, is_original=flag) for flag in (True, False))
    assert projected.score != pytest.approx(bypassed.score, rel=1e-3)
    answers = {e.id: reader.answer(e.question, e.context).text for e in tiny.create_examples("ru", 7, seed=2)}
    assert answers == tiny.read_json(identity_run / "predictions/ru.json")


def test_resuming_replays_the_dropout_of_the_precomputed_negatives(identity_run, flags, run_directory):
    run_until_interrupt([*flags, *EXTRA_FLAGS], step_number=7)
    tiny.run_training(*flags, *EXTRA_FLAGS)
    assert_same_weights(run_directory, identity_run)


def test_config_without_projection_init_describes_a_random_layer(trained_run, run_directory):
    shutil.copytree(trained_run, run_directory)
    config = tiny.read_json(run_directory / "config.json")
    del config["projection_init"]
    write_json(run_directory / "config.json", config)
    actual, expected = (Reader.from_pretrained(path) for path in (run_directory, trained_run))
    assert actual.answer(QUESTION, CONTEXT) == expected.answer(QUESTION, CONTEXT)


def test_contrastive_loss_without_negatives_is_zero(flags, run_directory):
    sizes = ["--global_batch_size", 1, "--max_steps", 12, "--save_strategy", "no"]
    tiny.run_training(*flags, "--map_loss", "contrastive", *sizes)
    assert {entry["loss_mapping"] for entry in read_updates(run_directory)} == {0}
