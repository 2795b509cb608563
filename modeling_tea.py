"""Extractive question answering with TEA's projection layer (Yu et al., ACL 2022).

    original text:    f_QA(f_OTP(f_MP(x)))
    translated text:  f_QA(f_MP(x))

This file is copied into checkpoints, so it imports only torch and transformers.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from threading import get_ident
from typing import Any, Self

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForQuestionAnswering,
    PreTrainedConfig,
    XLMRobertaConfig,
    XLMRobertaModel,
    XLMRobertaPreTrainedModel,
    initialization,
)
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import QuestionAnsweringModelOutput
from transformers.models.xlm_roberta import modeling_xlm_roberta as xlmr
from transformers.utils import can_return_tuple

# For each value of `projection`, the values of `is_original` whose rows pass through the layer.
PROJECTED_ROWS = {"otp": (True,), "top": (False,), "all": (True, False), "none": ()}
# The attention implementation that tea-qa registers for packed rows.
PACKED_ATTENTION = "tea_packed"
# Without it, a CPU pads this many consecutive windows together. They arrive sorted by length.
PADDED_GROUP_SIZE = 4
WINDOW_SETTINGS = (
    "max_seq_length",
    "doc_stride",
    "max_question_length",
    "max_answer_length",
    "mean_answer_length",
    "allows_no_answer",
)

Projection = Callable[[torch.Tensor], torch.Tensor]


class XLMRobertaTEAConfig(XLMRobertaConfig):
    # With XLM-R's own type, the Auto classes would load the stock model and silently drop the layer.
    model_type = "xlm-roberta-tea"

    pad_token_id: int = 1
    projection: str = "otp"
    projection_layer: str = "transformer"
    # This also selects the layer's architecture, so it cannot change after training.
    projection_init: str = "random"
    # Prediction cuts and decodes windows as training did.
    max_seq_length: int = 384
    doc_stride: int = 128
    max_question_length: int | None = None
    max_answer_length: int = 30
    mean_answer_length: float = 6.0
    allows_no_answer: bool = False
    # If set, this token precedes the question in translated rows.
    translation_tag_id: int | None = None


class TEAConfig(XLMRobertaTEAConfig):
    """`encoder_config` describes any encoder. The inherited sizes describe the projection layer."""

    model_type = "tea"
    sub_configs = {"encoder_config": AutoConfig}

    encoder_config: dict | PreTrainedConfig | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.encoder_config, dict):
            self.encoder_config = AutoConfig.for_model(**self.encoder_config)
        super().__post_init__(**kwargs)

    @classmethod
    def from_encoder_config(cls, encoder_config: PreTrainedConfig, **settings: Any) -> Self:
        sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers")
        dropouts = ("hidden_dropout_prob", "attention_probs_dropout_prob")
        names = (*sizes, *dropouts, *WINDOW_SETTINGS, "pad_token_id", "projection")
        values: dict[str, Any] = {name: getattr(encoder_config, name, None) for name in names}
        values = {name: value for name, value in values.items() if value is not None}
        values["intermediate_size"] = 4 * encoder_config.hidden_size
        # A copy, because the constructor resets the attention implementation of its sub-configs.
        return cls(encoder_config=copy(encoder_config), **values | settings)


@dataclass
class TEAOutput(QuestionAnsweringModelOutput):
    """`last_hidden_state` is the input of f_QA. It is set for packed rows, whose losses read it."""

    last_hidden_state: torch.Tensor | None = None


class FeedForwardLayer(nn.Module):
    """An XLM-R layer without its attention."""

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__()
        self.intermediate = xlmr.XLMRobertaIntermediate(config)
        self.output = xlmr.XLMRobertaOutput(config)

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return self.output(self.intermediate(hidden_states), hidden_states)


class ZeroLinear(nn.Linear):
    """A linear layer that `_init_weights` initialises to zero."""


class IdentityStartLayer(nn.Module):
    """A pre-LayerNorm layer whose output matrices start at zero, so that it starts as the identity."""

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__()
        size = config.hidden_size
        has_attention = config.projection_layer == "transformer"
        self.attention = xlmr.XLMRobertaSelfAttention(config) if has_attention else None
        if has_attention:
            self.attention_norm = nn.LayerNorm(size, config.layer_norm_eps)
            self.attention_output = ZeroLinear(size, size)
        self.feed_forward_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.feed_forward = xlmr.XLMRobertaIntermediate(config)
        self.feed_forward_output = ZeroLinear(config.intermediate_size, size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None = None, **kwargs: Any) -> torch.Tensor:
        if self.attention is not None:
            attended, _ = self.attention(self.attention_norm(hidden), attention_mask=mask, **kwargs)
            hidden = hidden + self.dropout(self.attention_output(attended))
        expanded = self.feed_forward(self.feed_forward_norm(hidden))
        return hidden + self.dropout(self.feed_forward_output(expanded))


def create_projection_layer(config: XLMRobertaTEAConfig) -> nn.Module | None:
    if not PROJECTED_ROWS[config.projection]:
        return None
    if config.projection_init == "identity":
        return IdentityStartLayer(config)
    return FeedForwardLayer(config) if config.projection_layer == "mlp" else xlmr.XLMRobertaLayer(config)


class TEAModel(XLMRobertaPreTrainedModel):
    """Routes rows through `otp`. A subclass supplies the encoder (f_MP) and the head (f_QA)."""

    config: XLMRobertaTEAConfig
    otp: nn.Module | None
    weight_changes: list[str]

    @property
    def backbone(self) -> Any:
        """f_MP, as a stock Transformers model."""
        return self.base_model.base_model

    def compute_logits(self, project: Projection, **inputs: Any) -> Any:
        """f_QA(project(f_MP(inputs)))"""
        raise NotImplementedError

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

        `is_original` has one flag per row, and defaults to true. The loss is the mean over the rows whose
        positions are not -100, with padding excluded from the softmax.

        `window_lengths` marks a packed row: concatenated windows with `position_ids`, and one flag each.
        """
        inputs = {"input_ids": input_ids, **kwargs}
        rows = window_lengths or (kwargs["inputs_embeds"] if input_ids is None else input_ids)
        # One route stands for a whole batch of originals, so that tracing does not fix the batch size.
        routes = self._get_routes(is_original, 1 if is_original is None and not window_lengths else len(rows))
        if window_lengths is not None:
            is_supported = self.config._attn_implementation == PACKED_ATTENTION
            forward = self._forward_packed if is_supported else self._forward_in_padded_groups
            return forward(inputs, window_lengths, routes)

        output = self._forward_padded(inputs, attention_mask, routes)
        loss = None
        if start_positions is not None and end_positions is not None:
            start_loss = _compute_position_loss(output.start_logits, start_positions, attention_mask)
            loss = (start_loss + _compute_position_loss(output.end_logits, end_positions, attention_mask)) / 2
        return TEAOutput(**{**output, "loss": loss, "last_hidden_state": None})

    def push_to_hub(self, *args: Any, private: bool | None = None, **kwargs: Any) -> str:
        """Unlike in Transformers, a new repository is private unless `private=False`."""
        return super().push_to_hub(*args, private=private is not False, **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            kwargs["private"] = kwargs.get("private") is not False
        super().save_pretrained(*args, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ZeroLinear):
            initialization.zeros_(module.weight)

    def _get_routes(self, is_original: torch.Tensor | Sequence[bool] | None, row_count: int) -> list[bool]:
        """Whether each row passes through `otp`."""
        flags = [True] * row_count if is_original is None else [bool(flag) for flag in is_original]
        if len(flags) != row_count:
            raise ValueError(f"is_original has {len(flags)} flags for {row_count} rows")
        return [flag in PROJECTED_ROWS[self.config.projection] for flag in flags]

    def _forward_padded(self, inputs: dict[str, Any], mask: Any, routes: list[bool]) -> Any:
        def project(hidden: torch.Tensor) -> torch.Tensor:
            if self.otp is None or not any(routes):
                return hidden
            if all(routes):
                return self.otp(hidden, create_bidirectional_mask(self.config, hidden, mask)).to(hidden.dtype)
            rows = torch.tensor(routes, device=hidden.device)
            layer_mask = create_bidirectional_mask(
                self.config, hidden[rows], mask if mask is None else mask[rows]
            )
            return hidden.index_put((rows,), self.otp(hidden[rows], layer_mask).to(hidden.dtype))

        return self.compute_logits(project, attention_mask=mask, **inputs)

    def _forward_packed(self, inputs: dict[str, Any], lengths: tuple[int, ...], routes: list[bool]) -> Any:
        def project(hidden: torch.Tensor) -> torch.Tensor:
            if self.otp is None or not any(routes):
                return hidden
            windows = hidden.split(lengths, dim=1)
            routed_lengths = tuple(compress(lengths, routes))
            routed = torch.cat(list(compress(windows, routes)), dim=1)
            projected = iter(self.otp(routed, window_lengths=routed_lengths).split(routed_lengths, dim=1))
            return torch.cat(
                [next(projected) if routes[i] else windows[i] for i in range(len(routes))], dim=1
            )

        # Transformers passes a 4D mask on as it is. It would otherwise build one, quadratic in the whole row.
        unused_mask = inputs["input_ids"].new_empty(1, 1, 0, 0)
        return self.compute_logits(project, attention_mask=unused_mask, window_lengths=lengths, **inputs)

    def _forward_in_padded_groups(
        self, inputs: dict[str, Any], lengths: tuple[int, ...], routes: list[bool]
    ) -> TEAOutput:
        """Takes and returns a packed row, for an encoder that only supports padded batches."""
        del inputs["position_ids"]
        windows = {name: row[0].split(lengths) for name, row in inputs.items()}
        windows["mask"] = torch.ones_like(inputs["input_ids"][0]).split(lengths)
        group_size = PADDED_GROUP_SIZE if self.device.type == "cpu" else len(lengths)
        outputs: dict[str, list[torch.Tensor]] = {
            "start_logits": [],
            "end_logits": [],
            "last_hidden_state": [],
        }
        for first in range(0, len(lengths), group_size):
            group = slice(first, first + group_size)
            batch = {name: nn.utils.rnn.pad_sequence(rows[group], True) for name, rows in windows.items()}
            mask = batch.pop("mask")
            batch["input_ids"].masked_fill_(mask == 0, self.config.pad_token_id)
            output = self._forward_padded(batch, mask, routes[group])
            for name, parts in outputs.items():
                parts.append(output[name][mask.bool()])
        return TEAOutput(**{name: torch.cat(parts)[None] for name, parts in outputs.items()})  # type: ignore[arg-type]


class XLMRobertaForTEAQuestionAnswering(TEAModel):
    config: XLMRobertaTEAConfig
    _no_split_modules = ["XLMRobertaEmbeddings", "XLMRobertaLayer", "FeedForwardLayer", "IdentityStartLayer"]
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.", r"pooler\."]

    def __init__(self, config: XLMRobertaTEAConfig) -> None:
        super().__init__(config)
        self.roberta = XLMRobertaModel(config, add_pooling_layer=False)
        self.otp = create_projection_layer(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def compute_logits(self, project: Projection, **inputs: Any) -> TEAOutput:
        encoded = self.roberta(**inputs, return_dict=True)
        hidden = project(encoded.last_hidden_state)
        logits = _apply_without_autocast(self.qa_outputs, (hidden,))
        return TEAOutput(
            start_logits=logits[..., 0].contiguous(),
            end_logits=logits[..., 1].contiguous(),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
            last_hidden_state=hidden,
        )


class TEAForQuestionAnswering(TEAModel):
    """TEA on any encoder that has a question answering head in Transformers."""

    config: TEAConfig
    base_model_prefix = "qa_model"

    def __init__(self, config: TEAConfig, qa_model: Any = None) -> None:
        super().__init__(config)
        self.qa_model = qa_model or AutoModelForQuestionAnswering.from_config(config.encoder_config)
        config.encoder_config = self.qa_model.config
        self.otp = create_projection_layer(config)
        for module in self.qa_model.children():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(_apply_without_autocast)
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Also takes a stock checkpoint, whose weights Transformers then loads under their own names."""
        if name is None or PreTrainedConfig.get_config_dict(name, **kwargs)[0].get("model_type") == "tea":
            return super().from_pretrained(name, *args, config=config, **kwargs)
        settings = {key: kwargs.pop(key) for key in list(kwargs) if key.startswith("projection")}
        returns_loading_info = kwargs.pop("output_loading_info", False)
        loaded: Any = AutoModelForQuestionAnswering.from_pretrained(name, output_loading_info=True, **kwargs)
        qa_model, loading_info = loaded
        model = cls(config or TEAConfig.from_encoder_config(qa_model.config, **settings), qa_model)
        if model.otp is not None:
            model.otp.to(qa_model.device, qa_model.dtype)
            loading_info["missing_keys"] |= {f"otp.{key}" for key in model.otp.state_dict()}
        return (model.eval(), loading_info) if returns_loading_info else model.eval()

    def compute_logits(self, project: Projection, **inputs: Any) -> TEAOutput:
        """Heads differ by family, so the stock model runs whole and a hook replaces its encoder's output."""
        thread, projected = get_ident(), []

        def replace_hidden_state(module: nn.Module, args: Any, output: Any) -> None:
            if get_ident() == thread:  # Threads can share a model.
                projected.append(project(output.last_hidden_state))
                output.last_hidden_state = projected[0].to(list(self.qa_model.parameters())[-1].dtype)

        with self.backbone.register_forward_hook(replace_hidden_state):
            output = self.qa_model(**inputs, return_dict=True)
        names = ("start_logits", "end_logits", "hidden_states", "attentions")
        return TEAOutput(**{name: output.get(name) for name in names}, last_hidden_state=projected[0])


def _apply_without_autocast(head: Any, inputs: tuple[torch.Tensor], _: Any = None) -> torch.Tensor:
    """16-bit logits are so coarse that spans tie."""
    with torch.autocast(head.weight.device.type, enabled=False):
        return nn.functional.linear(inputs[0].to(head.weight.dtype), head.weight, head.bias)


def _compute_position_loss(logits: Any, positions: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is not None:
        logits = logits.masked_fill(mask == 0, -torch.inf)
    total = nn.functional.cross_entropy(logits, positions.view(-1), reduction="sum")
    return total / (positions != -100).sum().clamp(min=1)


for config_class, model_class in (
    (XLMRobertaTEAConfig, XLMRobertaForTEAQuestionAnswering),
    (TEAConfig, TEAForQuestionAnswering),
):
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModelForQuestionAnswering.register(config_class, model_class, exist_ok=True)
    # Makes `save_pretrained` copy this file beside the weights.
    config_class.register_for_auto_class()
    model_class.register_for_auto_class("AutoModelForQuestionAnswering")
