"""Training and answering on a GPU, against the same on the CPU in fp32."""

from functools import cache

import families
import numpy as np
import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tea_qa import Reader
from tea_qa.models.attention import attend_padded, attend_per_window, attend_with_flash
from tea_qa.models.hardware import DTYPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Bounds on the relative error, in the Euclidean norm.
TOLERANCES = {"no": 1e-4, "bf16": 0.05, "fp16": 0.01}
METHOD_FLAGS = [
    *(f"--method {name}" for name in ("tea", "stt", "zero_shot", "tag", "tst", "grl", "filter")),
    "--projection top --projection_layer mlp --map_loss mse",
    "--projection_init identity --map_loss contrastive --gradient_accumulation_steps 2",
    "--activation_checkpointing true",
]


def get_relative_error(actual, expected):
    actual, expected = (torch.as_tensor(values).detach().cpu().double() for values in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def skip_unless_supported(precision):
    if precision == "bf16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")


@pytest.fixture(scope="module")
def record_updates(tiny_data, tmp_path_factory):
    @cache
    def record(checkpoint, flags, device, precision):
        """Each update's loss and gradient. The learning rate is 0, so rounding does not accumulate."""
        directory, gradients = tmp_path_factory.mktemp("run"), []

        def record_gradient(optimizer, *_):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            assert {parameter.device.type for parameter in parameters} == {device}
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in parameters]).cpu())

        with register_optimizer_step_pre_hook(record_gradient):
            tiny.run_training(
                *tiny.get_run_flags(checkpoint, tiny_data, directory),
                *("--use_cpu", device == "cpu", "--mixed_precision", precision, "--learning_rate", 0),
                *("--max_steps", 8, "--max_grad_norm", 1e9, *flags.split()),
                *("--eval_files", "en=test.en.json"),  # FILTER would translate other languages.
            )
        log = tiny.read_json(directory / "log.json")
        return [entry["loss"] for entry in log if "loss" in entry], gradients

    return record


def assert_updates_match(record_updates, checkpoint, flags, precision):
    skip_unless_supported(precision)
    expected_losses, expected_gradients = record_updates(checkpoint, flags, "cpu", "no")
    losses, gradients = record_updates(checkpoint, flags, "cuda", precision)
    assert get_relative_error(losses, expected_losses) < TOLERANCES[precision] / 5
    # fp16 skips the updates that overflow while it lowers its loss scale.
    pairs = zip(gradients, expected_gradients, strict=True)
    applied = [pair for pair in pairs if precision != "fp16" or pair[0].isfinite().all()]
    assert len(applied) >= 3
    assert get_relative_error(*map(torch.cat, zip(*applied, strict=True))) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("flags", METHOD_FLAGS)
def test_each_method_has_the_cpus_loss_and_gradients(record_updates, no_dropout_checkpoint, flags, precision):
    assert_updates_match(record_updates, no_dropout_checkpoint, flags, precision)


@pytest.fixture(scope="module", params=families.FAMILIES)
def family_checkpoint(request, tmp_path_factory):
    return families.write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_family_has_the_cpus_loss_and_gradients(record_updates, family_checkpoint, precision):
    assert_updates_match(record_updates, family_checkpoint, "--method stt", precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_reader_has_the_cpus_logits(family_checkpoint, precision):
    skip_unless_supported(precision)
    examples, logits = tiny.create_examples("en", 40), []
    for device, dtype in (("cuda", DTYPES[precision]), ("cpu", torch.float32)):
        reader = Reader.from_pretrained(family_checkpoint, device=device, dtype=dtype)
        windows = [reader.windower.cut(item) for item, _ in reader.windower.tokenize(examples)]
        logits.append(np.hstack(reader.compute_logits(examples, windows)))
    assert get_relative_error(*logits) < TOLERANCES[precision]


@pytest.mark.parametrize("reach", [None, 3])
@pytest.mark.parametrize("attend", [attend_with_flash, attend_padded])
def test_attention_kernels_equal_the_cpus(attend, reach):
    skip_unless_supported("bf16")
    torch.manual_seed(0)
    lengths, results = (5, 170, 1, 32), []
    states, weights = torch.randn(3, sum(lengths), 2, 64), torch.randn(sum(lengths), 2, 64)
    for function, inputs in ((attend, states.cuda().half()), (attend_per_window, states)):
        output = function(inputs.requires_grad_(), lengths, 0.0, 0.125, reach)
        results.append(torch.cat([output[None], *torch.autograd.grad(output, inputs, weights.to(output))]))
    assert get_relative_error(*results) < 0.005
