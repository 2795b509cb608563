import itertools
import os

import pytest
import tiny
import torch
from tiny import perturb_weights
from transformers import AutoModelForQuestionAnswering, XLMRobertaForQuestionAnswering

from modeling_tea import XLMRobertaForTEAQuestionAnswering as TEAModel
from tea_qa.errors import UserError
from tea_qa.models.attention import use_packed_attention
from tea_qa.models.loading import load_config, load_model

LENGTHS = [9, 23, 5, 16]
FLAGS = [True, False, False, True]


@pytest.fixture
def model(tiny_checkpoint):
    torch.manual_seed(1)
    return TEAModel.from_pretrained(tiny_checkpoint)


@pytest.fixture
def batch():
    ids = torch.randint(4, 100, (len(LENGTHS), max(LENGTHS)), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    return {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()}


def stack_logits(output):
    return torch.stack([output.start_logits, output.end_logits], dim=-1)


def test_translated_rows_get_the_stock_models_logits(model, tiny_checkpoint, batch):
    stock = XLMRobertaForQuestionAnswering.from_pretrained(tiny_checkpoint)
    stock.qa_outputs.load_state_dict(model.qa_outputs.state_dict())
    ours = model(**batch, is_original=torch.zeros(4, dtype=torch.bool))
    assert torch.equal(stack_logits(ours), stack_logits(stock(**batch)))


@pytest.mark.parametrize(
    ("layer", "start"), list(itertools.product(["transformer", "mlp"], ["random", "identity"]))
)
@pytest.mark.parametrize(
    ("projection", "expected"),
    [("otp", FLAGS), ("top", [not flag for flag in FLAGS]), ("all", [True] * 4), ("none", [False] * 4)],
)
def test_each_row_takes_its_route_padded_and_packed(
    tiny_checkpoint, batch, projection, layer, start, expected
):
    settings = {"projection": projection, "projection_layer": layer, "projection_init": start}
    model = perturb_weights(TEAModel.from_pretrained(tiny_checkpoint, **settings))
    windows = [ids[:length] for ids, length in zip(batch["input_ids"], LENGTHS, strict=True)]
    unbatched = []
    for window, takes_layer in zip(windows, expected, strict=True):
        hidden = model.roberta(window[None]).last_hidden_state
        unbatched.append(model.qa_outputs(model.otp(hidden) if takes_layer else hidden)[0])

    padded = stack_logits(model(**batch, is_original=torch.tensor(FLAGS)))
    packed_inputs = tiny.pack_token_ids(windows, FLAGS, model.config)
    # Without the packed attention function, a packed row is padded in groups.
    torch.testing.assert_close(stack_logits(model(**packed_inputs))[0], torch.cat(unbatched))
    use_packed_attention(model)
    packed = stack_logits(model(**packed_inputs))
    torch.testing.assert_close(padded[batch["attention_mask"].bool()], torch.cat(unbatched))
    torch.testing.assert_close(packed[0], torch.cat(unbatched))
    assert torch.equal(stack_logits(model(**batch, is_original=FLAGS)), padded)


def test_rows_without_a_flag_are_originals(model, batch):
    assert torch.equal(stack_logits(model(**batch)), stack_logits(model(**batch, is_original=[True] * 4)))


def test_a_wrong_number_of_flags_is_refused(model, batch):
    with pytest.raises(ValueError, match="is_original has 1 flags for 4 rows"):
        model(**batch, is_original=[True])


def test_the_loss_leaves_out_padding_and_unlabelled_rows(model, batch):
    positions = torch.tensor([3, -100, -100, -100])
    together = model(**batch, start_positions=positions, end_positions=positions).loss
    unbatched = model(
        batch["input_ids"][:1, :9], start_positions=positions[:1], end_positions=positions[:1]
    ).loss
    torch.testing.assert_close(together, unbatched)


def test_the_new_layer_is_initialised_like_any_other(model):
    assert model.otp.intermediate.dense.weight.std().item() == pytest.approx(0.1, rel=0.1)
    assert torch.equal(model.otp.output.LayerNorm.weight, torch.ones(32))


@pytest.mark.parametrize("layer", ["transformer", "mlp"])
def test_an_identity_layer_changes_nothing_at_first(tiny_checkpoint, batch, tmp_path, layer):
    # A pretrained encoder's output is not normalised, which a random one's would be.
    perturb_weights(TEAModel.from_pretrained(tiny_checkpoint, projection="none")).save_pretrained(tmp_path)
    settings = {"projection": "otp", "projection_layer": layer}
    model = TEAModel.from_pretrained(tmp_path, projection_init="identity", **settings)
    assert torch.equal(stack_logits(model(**batch)), stack_logits(model(**batch, is_original=[False] * 4)))
    assert model.num_parameters() == TEAModel.from_pretrained(tmp_path, **settings).num_parameters()


@pytest.mark.parametrize("start", ["random", "identity"])
def test_saving_and_loading_keep_the_logits(tiny_checkpoint, batch, tmp_path, start):
    model = perturb_weights(TEAModel.from_pretrained(tiny_checkpoint, projection_init=start))
    model.save_pretrained(tmp_path)
    for loaded in (
        AutoModelForQuestionAnswering.from_pretrained(tmp_path),
        load_model(tmp_path, load_config(tmp_path)),
    ):
        assert type(loaded) is TEAModel
        assert torch.equal(
            stack_logits(loaded(**batch, is_original=FLAGS)), stack_logits(model(**batch, is_original=FLAGS))
        )


def test_bin_weights_load(model, batch, tmp_path):
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(
        stack_logits(load_model(tmp_path, load_config(tmp_path))(**batch)), stack_logits(model(**batch))
    )


def test_code_in_bin_weights_is_not_run(model, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    model.config.save_pretrained(tmp_path)
    torch.save({"weight": DirectoryCreator()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot load the model"):
        load_model(tmp_path, load_config(tmp_path))
    assert not (tmp_path / "created").exists()
