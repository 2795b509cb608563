"""Load a checkpoint for answering, and run it in torch."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from modeling_tea import TEAModel
from tea_qa.errors import UserError
from tea_qa.models.acceleration import prepare_for_inference
from tea_qa.models.attention import pack_windows
from tea_qa.models.hardware import DTYPES, get_default_device, get_default_precision
from tea_qa.models.loading import load_config, load_model, load_tokenizer
from tea_qa.models.onnx_model import is_onnx_export
from tea_qa.windows import Window


def load_trained_model(name: str | Path) -> tuple[TEAModel, PreTrainedTokenizerFast]:
    if is_onnx_export(name):
        raise UserError(f"{name} is an ONNX export. Name the model that it was exported from.")
    config, tokenizer = load_config(name), load_tokenizer(name)
    if hasattr(config, "fusion_layers"):
        raise UserError(
            f"{name} was trained with FILTER, which needs a source-language side for each question. "
            "Its scores are in the run's results.json; to answer questions, train with another method."
        )
    return load_model(name, config), tokenizer


def load_for_inference(
    name: str | Path, device_name: str | torch.device | None, precision: str | None
) -> tuple[TEAModel, PreTrainedTokenizerFast]:
    device = _resolve_device(device_name)
    dtype = {**DTYPES, "fp32": torch.float32}[precision or get_default_precision(device)]
    model, tokenizer = load_trained_model(name)
    return prepare_for_inference(model, device, dtype), tokenizer


def compute_packed_logits(
    model: TEAModel, windows: Sequence[Window], is_original: Sequence[bool]
) -> torch.Tensor:
    output = model(**pack_windows(windows, is_original, model.config, model.device))
    return torch.cat([output.start_logits, output.end_logits])


def _resolve_device(name: str | torch.device | None) -> torch.device:
    default = get_default_device()
    indices = range(torch.accelerator.device_count()) if default.type != "cpu" else ()
    available = dict.fromkeys(["cpu", default.type, *(f"{default.type}:{index}" for index in indices)])
    if name is not None and str(name) not in available:
        raise UserError(f"device must be one of {', '.join(available)}, got {str(name)!r}")
    return default if name is None else torch.device(name)
