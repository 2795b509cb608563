"""XLM-R for extractive question answering, with TEA's projection layer (Yu et al., ACL 2022).

    original text:    f_QA(f_OTP(f_MP(x)))
    translated text:  f_QA(f_MP(x))

This file travels with every checkpoint, so it imports only torch and transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForQuestionAnswering, XLMRobertaConfig, initialization
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import QuestionAnsweringModelOutput
from transformers.models.xlm_roberta.modeling_xlm_roberta import (
    XLMRobertaIntermediate,
    XLMRobertaLayer,
    XLMRobertaModel,
    XLMRobertaOutput,
    XLMRobertaPreTrainedModel,
    XLMRobertaSelfAttention,
)
from transformers.utils import can_return_tuple

# For each setting of `projection`, the values of `is_original` whose rows take the layer.
PROJECTED_ROWS = {"otp": (True,), "top": (False,), "all": (True, False), "none": ()}


class XLMRobertaTEAConfig(XLMRobertaConfig):
    # With XLM-R's own type, the Auto classes would load the stock model and drop the layer unnoticed.
    model_type = "xlm-roberta-tea"

    pad_token_id: int = 1
    projection: str = "otp"
    projection_layer: str = "transformer"
    # It also decides the layer's form, so it must stay as it was in training.
    projection_init: str = "random"
    # How text was cut and answered in training, so that prediction does the same.
    max_seq_length: int = 384
    doc_stride: int = 128
    max_answer_length: int = 30
    allows_no_answer: bool = False
    # Where set, this token follows <s> in translated rows.
    translation_tag_id: int | None = None


@dataclass
class TEAOutput(QuestionAnsweringModelOutput):
    """`last_hidden_state` is what f_QA reads. It is given for packed rows, whose losses need it."""

    last_hidden_state: torch.Tensor | None = None


class FeedForwardLayer(nn.Module):
    """An XLM-R layer without its attention."""

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__()
        self.intermediate = XLMRobertaIntermediate(config)
        self.output = XLMRobertaOutput(config)

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return self.output(self.intermediate(hidden_states), hidden_states)


class ZeroLinear(nn.Linear):
    """A linear layer that `_init_weights` starts at zero."""


class IdentityStartLayer(nn.Module):
    """The parts of an XLM-R layer, with each LayerNorm before its block and each block's output at zero.

    XLM-R's own order cannot start as the identity: it would normalise the encoder's output once more.
    """

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.attention = XLMRobertaSelfAttention(config) if config.projection_layer == "transformer" else None
        if self.attention is not None:
            self.attention_norm = nn.LayerNorm(size, config.layer_norm_eps)
            self.attention_output = ZeroLinear(size, size)
        self.feed_forward_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.feed_forward = XLMRobertaIntermediate(config)
        self.feed_forward_output = ZeroLinear(config.intermediate_size, size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None = None, **kwargs: Any) -> torch.Tensor:
        if self.attention is not None:
            attended, _ = self.attention(self.attention_norm(hidden), attention_mask=mask, **kwargs)
            hidden = hidden + self.dropout(self.attention_output(attended))
        expanded = self.feed_forward(self.feed_forward_norm(hidden))
        return hidden + self.dropout(self.feed_forward_output(expanded))


LAYERS = {
    ("transformer", "random"): XLMRobertaLayer,
    ("mlp", "random"): FeedForwardLayer,
    ("transformer", "identity"): IdentityStartLayer,
    ("mlp", "identity"): IdentityStartLayer,
}


class XLMRobertaForTEAQuestionAnswering(XLMRobertaPreTrainedModel):
    config: XLMRobertaTEAConfig
    _no_split_modules = ["XLMRobertaEmbeddings", "XLMRobertaLayer", "FeedForwardLayer", "IdentityStartLayer"]
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.", r"pooler\."]

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__(config)
        self.roberta = XLMRobertaModel(config, add_pooling_layer=False)
        layer = LAYERS[config.projection_layer, config.projection_init]
        self.otp = layer(config) if PROJECTED_ROWS[config.projection] else None
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ZeroLinear):
            initialization.zeros_(module.weight)

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        is_original: torch.Tensor | Sequence[bool] | None = None,
        start_positions: torch.Tensor | None = None,
        end_positions: torch.Tensor | None = None,
        window_lengths: tuple[int, ...] | None = None,
        **kwargs: Any,
    ) -> TEAOutput:
        """Take a padded batch, like any Transformers model.

        `is_original` has one flag per row, and is true where left out. The loss is the mean over rows whose
        positions are not -100, with padding kept out of the softmax.

        `window_lengths` marks tea-qa's unpadded form: one row of windows laid end to end, with
        `position_ids`, and one flag per window. It needs the attention that tea-qa installs.
        """
        if window_lengths is not None:
            hidden = self._encode_packed(input_ids, kwargs["position_ids"], window_lengths, is_original)
            start_logits, end_logits = self._logits(hidden)
            return TEAOutput(start_logits=start_logits, end_logits=end_logits, last_hidden_state=hidden)

        encoded = self.roberta(input_ids, attention_mask=attention_mask, return_dict=True, **kwargs)
        hidden = encoded.last_hidden_state
        rows = self._takes_layer(is_original, len(hidden))
        if self.otp is not None and any(rows):
            chosen = torch.tensor(rows, device=hidden.device)
            padding = None if attention_mask is None else attention_mask[chosen]
            mask = create_bidirectional_mask(self.config, hidden[chosen], padding)
            hidden = hidden.index_put((chosen,), self.otp(hidden[chosen], mask).to(hidden.dtype))
        start_logits, end_logits = self._logits(hidden)

        loss = None
        if start_positions is not None and end_positions is not None:
            start_loss = _position_loss(start_logits, start_positions, attention_mask)
            loss = (start_loss + _position_loss(end_logits, end_positions, attention_mask)) / 2
        return TEAOutput(
            loss=loss,
            start_logits=start_logits,
            end_logits=end_logits,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )

    def push_to_hub(self, *args: Any, private: bool | None = None, **kwargs: Any) -> str:
        """Unlike in Transformers, a new repository is private unless `private=False`."""
        return super().push_to_hub(*args, private=private is not False, **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            kwargs["private"] = kwargs.get("private") is not False
        super().save_pretrained(*args, **kwargs)

    def _takes_layer(self, is_original: torch.Tensor | Sequence[bool] | None, rows: int) -> list[bool]:
        flags = [True] * rows if is_original is None else [bool(flag) for flag in is_original]
        if len(flags) != rows:
            raise ValueError(f"is_original has {len(flags)} flags for {rows} rows")
        return [flag in PROJECTED_ROWS[self.config.projection] for flag in flags]

    def _encode_packed(
        self,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor,
        lengths: tuple[int, ...],
        is_original: torch.Tensor | Sequence[bool] | None,
    ) -> torch.Tensor:
        if self.config._attn_implementation != "tea_packed":
            raise ValueError("packed rows need tea_qa.fast.attention.use_packed_attention(model)")
        # Past `self.roberta.forward`, which would build a mask that is quadratic in the whole row.
        embedded = self.roberta.embeddings(input_ids=input_ids, position_ids=position_ids)
        hidden = self.roberta.encoder(embedded, window_lengths=lengths).last_hidden_state
        rows = self._takes_layer(is_original, len(lengths))
        if self.otp is None or not any(rows):
            return hidden
        windows = hidden.split(lengths, dim=1)
        chosen_lengths = tuple(compress(lengths, rows))
        projected = self.otp(torch.cat(list(compress(windows, rows)), dim=1), window_lengths=chosen_lengths)
        parts = iter(projected.split(chosen_lengths, dim=1))
        return torch.cat([next(parts) if row else old for old, row in zip(windows, rows, strict=True)], dim=1)

    def _logits(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Out of mixed precision: 16-bit logits are so coarse that spans tie.
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.qa_outputs(hidden.to(self.qa_outputs.weight.dtype))
        return logits[..., 0].contiguous(), logits[..., 1].contiguous()


def _position_loss(logits: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is not None:
        logits = logits.masked_fill(mask == 0, -torch.inf)
    total = nn.functional.cross_entropy(logits, positions.view(-1), reduction="sum")
    return total / (positions != -100).sum().clamp(min=1)


AutoConfig.register(XLMRobertaTEAConfig.model_type, XLMRobertaTEAConfig, exist_ok=True)
AutoModelForQuestionAnswering.register(XLMRobertaTEAConfig, XLMRobertaForTEAQuestionAnswering, exist_ok=True)
# Makes `save_pretrained` put this file beside the weights.
XLMRobertaTEAConfig.register_for_auto_class()
XLMRobertaForTEAQuestionAnswering.register_for_auto_class("AutoModelForQuestionAnswering")
