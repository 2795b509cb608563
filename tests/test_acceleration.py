import pytest
import tiny
import torch

from tea_qa.models.acceleration import PrepackedLinear, prepare_for_inference, use_partial_embedding
from tea_qa.models.attention import apply_dropout, attend_padded, attend_per_window, attend_with_flash
from tea_qa.models.hardware import get_default_precision
from tea_qa.models.loading import load_config, load_model, load_tokenizer
from tea_qa.training.batches import partition_by_token_count
from tea_qa.windows import Windower

CPU = torch.device("cpu")
LENGTHS = (5, 17, 1, 32)


@pytest.fixture
def model(tiny_checkpoint):
    torch.manual_seed(0)
    return load_model(tiny_checkpoint, load_config(tiny_checkpoint, projection="otp"), for_training=True)


def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed():
    ones = torch.ones(1001, 999)
    torch.manual_seed(0)
    first, second = apply_dropout(ones, 0.1), apply_dropout(ones, 0.1)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert first.mean().item() == pytest.approx(1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, 0.1), first)


@pytest.mark.parametrize("attend", [attend_per_window, attend_padded])
@pytest.mark.parametrize("reach", [None, 3])
def test_attention_and_its_gradients_equal_a_block_mask(attend, reach):
    torch.manual_seed(0)
    states = torch.randn(3, sum(LENGTHS), 2, 8, requires_grad=True)
    mask = torch.block_diag(*(torch.ones(length, length) for length in LENGTHS)).bool()
    if reach:
        mask &= (torch.arange(len(mask)) - torch.arange(len(mask))[:, None]).abs() < reach
    expected = torch.nn.functional.scaled_dot_product_attention(*states.transpose(1, 2), mask).transpose(0, 1)
    actual = attend(states, LENGTHS, 0.0, 8**-0.5, reach)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, states, weights) for output in (actual, expected))
    )


@pytest.mark.parametrize("attend", [attend_per_window, attend_padded])
def test_attention_keeps_its_dropout(attend):
    torch.manual_seed(0)
    output = attend(torch.ones(3, 400, 4, 8), (100,) * 4, 0.1, 1.0, None)
    # Each output is the mean of 100 scaled masks.
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert output.std().item() == pytest.approx((0.1 / 0.9 / 100) ** 0.5, rel=0.1)


def test_the_private_flash_operator_takes_our_arguments():
    """On the meta device, torch checks the call and computes only shapes, so this needs no GPU."""
    states = torch.empty(3, sum(LENGTHS), 2, 8, dtype=torch.bfloat16, device="meta")
    assert attend_with_flash(states, LENGTHS, 0.1, 1.0, reach=3).shape == states.shape[1:]


def test_untrained_rows_still_serve_other_text(model):
    ids = torch.tensor([[0, 7, 8, 9, 2]])
    expected = model(ids).start_logits
    with use_partial_embedding(model, torch.tensor([0, 2, 8])):
        assert model.get_input_embeddings().weight.shape == (3, 32)
        assert torch.equal(model(ids).start_logits, expected)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_a_model_prepared_for_inference_gives_the_same_logits(
    model, monkeypatch, dtype, tolerance, capability
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    ids = [0, *range(5, 40), 2]
    expected = model(torch.tensor([ids])).start_logits
    prepare_for_inference(model, CPU, dtype)
    if dtype == torch.float32:
        assert isinstance(model.otp.intermediate.dense, PrepackedLinear) == (capability == "AVX512")
    torch.testing.assert_close(
        model(**tiny.pack_token_ids([ids], [True], model.config)).start_logits,
        expected,
        atol=tolerance,
        rtol=0,
    )


def test_parts_hold_every_window_once_and_about_as_many_tokens(tiny_checkpoint):
    windower = Windower(load_tokenizer(tiny_checkpoint), load_config(tiny_checkpoint))
    windows = tiny.create_training_windows(tiny.create_examples("en", 32), windower)
    parts = partition_by_token_count(windows, 4)
    assert sorted(map(id, sum(parts, []))) == sorted(map(id, windows))
    totals = [sum(len(item.window.input_ids) for item in part) for part in parts]
    assert max(totals) < 1.05 * min(totals)


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "no"), ((7, 0), "fp16"), ((9, 0), "bf16")])
def test_each_gpu_generation_gets_its_precision(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert get_default_precision(torch.device("cuda")) == expected
