"""int8 replacements for a model's modules. They compute only once they are exported to ONNX.

Plain dynamic quantisation has one scale for a whole activation, and RoBERTa-like encoders have outliers that
leave the other values few levels. Some channels are large in every token, so these are scaled down and their
weights up (SmoothQuant, Xiao et al., 2023). Some tokens are large inside the feed-forward block, so each
token has its own scale there.
"""

from typing import Any

import torch
from torch import nn
from transformers.activations import GELUActivation

from modeling_tea import TEAModel

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, where a larger weight could saturate.
MAX_WEIGHT = 64
MAX_EMBEDDING = 127
MIN_SCALE = 1e-6


class QuantizedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, channel_maxima: torch.Tensor) -> None:
        super().__init__()
        self.scales_tokens = linear.in_features > linear.out_features
        channel_scales = channel_maxima.clamp(min=channel_maxima.median()).clamp(min=MIN_SCALE).sqrt()
        weight, scales = _quantize_rows(
            linear.weight * (1 if self.scales_tokens else channel_scales), MAX_WEIGHT
        )
        self.weight, self.weight_scales = nn.Buffer(weight.T.contiguous()), nn.Buffer(scales.flatten())
        self.channel_factors = nn.Buffer(1 / channel_scales)
        self.bias = nn.Buffer(
            torch.zeros(linear.out_features) if linear.bias is None else linear.bias.detach()
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.scales_tokens:
            return self._multiply(hidden * self.channel_factors, self.bias)
        token_scales = torch.maximum(hidden.amax(-1, True), -hidden.amin(-1, True)) + MIN_SCALE
        return self._multiply(hidden * token_scales.reciprocal()) * token_scales + self.bias

    def _multiply(self, hidden: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul",
            (hidden, self.weight, self.weight_scales, None, bias),
            dtype=hidden.dtype,
            shape=(*hidden.shape[:-1], len(self.bias)),
            version=1,
        )


class QuantizedEmbedding(nn.Module):
    """Gains no speed, but the table is most of a multilingual model's size."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight, self.scales = map(nn.Buffer, _quantize_rows(embedding.weight, MAX_EMBEDDING))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        look_up = nn.functional.embedding
        return look_up(input_ids, self.weight).float() * look_up(input_ids, self.scales)


@torch.no_grad()
def quantize_model(model: TEAModel, sample_inputs: dict[str, torch.Tensor]) -> None:
    """Change the model in place, except for its head. `sample_inputs` reveal the outlier channels."""
    channel_maxima: dict[nn.Module, torch.Tensor] = {}

    def record_maxima(linear: nn.Module, inputs: Any) -> None:
        channel_maxima[linear] = inputs[0].abs().flatten(0, -2).amax(0)

    for part in filter(None, (model.backbone, model.otp)):
        for module in part.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(record_maxima)
    model(**sample_inputs)
    for name, module in list(model.named_modules()):
        if module in channel_maxima:
            model.set_submodule(name, QuantizedLinear(module, channel_maxima[module]))
        elif type(module) is GELUActivation:
            # Faster, with an error far below that of quantisation.
            model.set_submodule(name, nn.GELU(approximate="tanh"))
    if type(embedding := model.backbone.get_input_embeddings()) is nn.Embedding:
        model.backbone.set_input_embeddings(QuantizedEmbedding(embedding))


def _quantize_rows(weight: torch.Tensor, max_value: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = weight.abs().amax(1, keepdim=True).clamp(min=MIN_SCALE) / max_value
    return (weight / scales).round_().to(torch.int8), scales
