"""Replacements for a model's modules that compute the same result in less time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.activations import GELUActivation

from modeling_tea import TEAModel
from tea_qa.models.attention import PACKED_ENCODERS, apply_dropout, get_encoder_config


class FastDropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return apply_dropout(input, self.p) if self.training else input


def use_fast_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, FastDropout(module.p).train(module.training))


class PartialEmbedding(nn.Module):
    """An embedding with gradients and optimiser state for only the rows in `token_ids`.

    Without weight decay, Adam never moves a row whose gradient is always zero, so the result is the same. The
    table is 69% of xlm-roberta-base. The state dict holds all of it, so checkpoints stay ordinary ones.
    """

    def __init__(self, embedding: nn.Embedding, token_ids: torch.Tensor) -> None:
        super().__init__()
        # Plain attributes: DDP would broadcast buffers.
        self.table = embedding.weight.detach()
        self.token_ids = token_ids.to(self.table.device)
        self.row_indices = torch.full((len(self.table),), -1, device=self.table.device)
        self.row_indices[self.token_ids] = torch.arange(len(token_ids), device=self.table.device)
        self.weight = nn.Parameter(self.table[self.token_ids], embedding.weight.requires_grad)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        rows = self.row_indices[input_ids]
        trained = nn.functional.embedding(rows.clamp(min=0), self.weight)
        return torch.where(rows.unsqueeze(-1) >= 0, trained, self.table[input_ids])

    def update_table(self) -> torch.Tensor:
        return self.table.index_copy_(0, self.token_ids, self.weight.detach())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.update_table()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        self.table.copy_(state_dict[f"{prefix}weight"])
        self.weight.detach().copy_(self.table[self.token_ids])


@contextmanager
def use_partial_embedding(model: TEAModel, token_ids: torch.Tensor) -> Iterator[None]:
    embedding = model.backbone.get_input_embeddings()
    if type(embedding) is not nn.Embedding:  # A subclass may scale or quantise its rows.
        yield
        return
    partial_embedding = PartialEmbedding(embedding, token_ids)
    model.backbone.set_input_embeddings(partial_embedding)
    try:
        yield
    finally:
        partial_embedding.update_table()
        model.backbone.set_input_embeddings(embedding)


class PrepackedLinear(nn.Module):
    """A linear layer whose weight is converted to oneDNN's layout once, through torch's private operators."""

    def __init__(self, linear: nn.Linear, fuse_gelu: bool) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 1024)
        self.bias = linear.bias
        self.activation: tuple[str, list[float], str] = (
            ("gelu", [], "none") if fuse_gelu else ("none", [], "")
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed_weight, self.bias, *self.activation)

    @staticmethod
    def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
        # With AVX2 alone, oneDNN's products are a fifth slower than torch's default ones.
        if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
            return False
        return torch.backends.mkldnn.is_available() and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )


def prepare_for_inference(model: TEAModel, device: torch.device, dtype: torch.dtype) -> TEAModel:
    """Change the model in place: it can be neither trained nor saved afterwards. The head stays in fp32."""
    model.eval().requires_grad_(False).to(device)
    is_packed = get_encoder_config(model.config).model_type in PACKED_ENCODERS
    parts = [model.backbone]
    if is_packed:
        # A lookup gains nothing from 16 bits, and converting the table would read all of it from disk.
        embeddings = model.backbone.embeddings
        embeddings.register_forward_hook(lambda module, inputs, output: output.to(dtype))
        parts = [child for child in model.backbone.children() if child is not embeddings]
    for part in filter(None, (*parts, model.otp)):
        # Not `part.to(dtype)`, which would round the buffers of rotary positions.
        for parameter in part.parameters():
            parameter.data = parameter.data.to(dtype)
        if is_packed and PrepackedLinear.is_faster(device, dtype):
            _prepack_linear_layers(part)
    return model


def _prepack_linear_layers(part: nn.Module) -> None:
    for parent in list(part.modules()):
        fuse_gelu = type(getattr(parent, "intermediate_act_fn", None)) is GELUActivation
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, PrepackedLinear(child, fuse_gelu))
        if fuse_gelu:
            parent.intermediate_act_fn = nn.Identity()
