"""Write a checkpoint as an ONNX model for original text, with any batch size and length."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from modeling_tea import TEAModel
from tea_qa.errors import UserError, require_extra
from tea_qa.models.files import CONFIG_FILE, ONNX_FILE
from tea_qa.models.inference import load_trained_model
from tea_qa.models.loading import get_stock_settings, suppress_transformers_logging
from tea_qa.models.onnx_model import create_session
from tea_qa.models.quantization import quantize_model
from tea_qa.storage import write_json

# The first with a fused attention operator.
OPSET_VERSION = 23
OUTPUT_NAMES = ("start_logits", "end_logits")
# The attributes that `Windower` reads.
TOKENIZER_SETTINGS = ("unk_token_id", "all_special_ids", "model_input_names")
SAMPLE_TOKEN_COUNT = 64
# Relative to the logits' standard deviation. These detect a wrong graph, not a small loss of accuracy.
MAX_ERRORS = {"fp32": 0.01, "int8": 0.7}


class LogitsModel(nn.Module):
    def __init__(self, model: TEAModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        output = self.model(**inputs)
        return tuple(output[name] for name in OUTPUT_NAMES)


def write_onnx_model(name: str | Path, precision: str, directory: Path) -> None:
    """`precision` is fp32 or int8."""
    with require_extra("onnx"):
        from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
        from onnxscript.optimizer import optimize_ir

    model, tokenizer = load_trained_model(name)
    inputs = _create_sample_inputs(tokenizer, model.config.max_seq_length)
    # Another batch size and length.
    test_inputs = {key: ids[[0, 1, 1], :-1] for key, ids in inputs.items()}
    with torch.no_grad():
        expected_logits = torch.stack(LogitsModel(model)(test_inputs)).numpy()
    if precision == "int8":
        quantize_model(model, inputs)
    program = _trace_model(model, inputs)
    # The exporter's own optimisation also fuses rotary positions, into an operator that fails on a batch.
    optimize_ir(program.model)
    # The metadata has stack traces, with local paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(directory / ONNX_FILE, external_data=True)
    _validate_logits(directory / ONNX_FILE, test_inputs, expected_logits, precision)
    tokenizer.save_pretrained(directory)
    tokenizer_settings = {key: getattr(tokenizer, key) for key in TOKENIZER_SETTINGS}
    config = {"onnx_precision": precision, "tokenizer": tokenizer_settings}
    write_json(directory / CONFIG_FILE, config | get_stock_settings(model.config))


def _create_sample_inputs(tokenizer: PreTrainedTokenizerFast, max_length: int) -> dict[str, torch.Tensor]:
    """Two rows of random tokens, the second one padded. They need no data, and favour no language."""
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(len(tokenizer), (SAMPLE_TOKEN_COUNT,), generator=generator).tolist()
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in (token_ids[:8], token_ids)]
    options: dict[str, Any] = {"padding": True, "truncation": True, "return_attention_mask": True}
    return dict(tokenizer([texts[0]] * 2, texts, max_length=max_length, return_tensors="pt", **options))


def _validate_logits(
    path: Path, inputs: dict[str, torch.Tensor], expected: np.ndarray, precision: str
) -> None:
    """Tracing can silently fix a shape or a branch of an encoder's code."""
    try:
        actual = np.stack(
            create_session(path, 1).run(None, {key: ids.numpy() for key, ids in inputs.items()})
        )
    except Exception as error:  # ONNX Runtime raises direct subclasses of Exception.
        raise UserError(f"this model does not run once converted to ONNX: {error}") from error
    is_token = inputs["attention_mask"].bool().numpy()
    difference, deviation = (
        logits[:, is_token].std(axis=1).mean() for logits in (actual - expected, expected)
    )
    if not difference <= MAX_ERRORS[precision] * deviation:
        raise UserError(
            f"this model cannot be converted to ONNX in {precision}: its logits, whose standard deviation is "
            f"{deviation:.2g}, change by {difference:.2g}"
        )


def _trace_model(model: TEAModel, inputs: dict[str, torch.Tensor]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with suppress_transformers_logging(), warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                LogitsModel(model).eval(),
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=OUTPUT_NAMES,
                dynamic_shapes={"inputs": {name: {0: "batch", 1: "length"} for name in inputs}},
                opset_version=OPSET_VERSION,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"torch cannot convert {type(model.backbone).__name__} to ONNX: {cause}") from error
