"""Packed rows: windows are concatenated without padding, and each attends only to itself."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from modeling_tea import PACKED_ATTENTION, TEAModel
from tea_qa.models.hardware import copy_to_device
from tea_qa.windows import Window

BERT_LIKE_ENCODERS = ("xlm-roberta-tea", "roberta", "camembert", "bert")
PACKED_ENCODERS = (*BERT_LIKE_ENCODERS, "modernbert")
# These number positions from one past the padding id.
OFFSET_POSITION_ENCODERS = (
    "xlm-roberta-tea",
    "roberta",
    "camembert",
    "xlm-roberta-xl",
    "mpnet",
    "longformer",
)
# The fused kernels need aligned rows.
LENGTH_MULTIPLE = 16
DROPOUT_LEVELS = 2**16


def get_encoder_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return getattr(config, "encoder_config", config)


def get_first_position(config: PreTrainedConfig) -> int:
    return config.pad_token_id + 1 if get_encoder_config(config).model_type in OFFSET_POSITION_ENCODERS else 0


def pack_windows(
    windows: Sequence[Window], is_original: Sequence[bool], config: PreTrainedConfig, device: torch.device
) -> dict[str, Any]:
    """The model's keyword arguments. Lengths and flags stay on the host, which then never waits for them."""
    lengths = tuple(len(window.input_ids) for window in windows)
    first_position = get_first_position(config)
    rows: dict[str, Any] = {
        "input_ids": [window.input_ids for window in windows],
        "position_ids": [np.arange(first_position, first_position + length) for length in lengths],
    }
    if windows[0].token_type_ids is not None:
        rows["token_type_ids"] = [window.token_type_ids for window in windows]
    tensors = {
        name: copy_to_device(np.concatenate(row, dtype=np.int64)[None], device) for name, row in rows.items()
    }
    return {**tensors, "window_lengths": lengths, "is_original": tuple(is_original)}


def use_packed_attention(model: TEAModel) -> None:
    """Padded batches still work, and the choice is not saved. Other encoders pad their windows."""
    if get_encoder_config(model.config).model_type in PACKED_ENCODERS:
        AttentionInterface.register(PACKED_ATTENTION, compute_attention)
        AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
        model.set_attn_implementation(PACKED_ATTENTION)


def compute_attention(
    module: nn.Module,
    *states_and_mask: Any,
    dropout: float,
    scaling: float,
    window_lengths: tuple[int, ...] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if window_lengths is None:
        return AttentionInterface()["sdpa"](
            module, *states_and_mask, dropout=dropout, scaling=scaling, **kwargs
        )
    # From (1, heads, tokens, size) to (tokens, heads, size), which is their layout in memory.
    states = [tensor.squeeze(0).transpose(0, 1) for tensor in states_and_mask[:3]]
    # ModernBERT's local layers attend to the tokens at a distance below this.
    reach = kwargs.get("sliding_window")
    if states[0].device.type == "cpu":
        output = attend_per_window(states, window_lengths, dropout, scaling, reach)
    elif supports_flash_attention(states[2].device, states[2].dtype) and states[2].shape[-1] % 8 == 0:
        output = attend_with_flash(states, window_lengths, dropout, scaling, reach)
    else:
        output = attend_padded(states, window_lengths, dropout, scaling, reach)
    return output.unsqueeze(0), None


def attend_per_window(
    states: Sequence[torch.Tensor],
    lengths: tuple[int, ...],
    dropout: float,
    scaling: float,
    reach: int | None,
) -> torch.Tensor:
    """For CPUs: one window's scores stay in the cache, and plain products beat the fused kernel."""
    query, key, value = states
    outputs = []
    windows = zip((query * scaling).split(lengths), key.split(lengths), value.split(lengths), strict=True)
    for queries, keys, values in windows:
        scores = torch.bmm(queries.transpose(0, 1), keys.permute(1, 2, 0))
        if reach:
            scores = scores.masked_fill(~_build_local_mask(len(keys), reach, scores.device), -torch.inf)
        weights = apply_dropout(scores.softmax(-1), dropout)
        outputs.append(torch.bmm(weights, values.transpose(0, 1)).transpose(0, 1))
    return torch.cat(outputs)


@lru_cache
def supports_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    is_nvidia = (
        device.type == "cuda" and torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    )
    return is_nvidia and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


def attend_with_flash(
    states: Sequence[torch.Tensor],
    lengths: tuple[int, ...],
    dropout: float,
    scaling: float,
    reach: int | None,
) -> torch.Tensor:
    """One kernel for all windows. The operator is private: the public `varlen_attn` has no dropout."""
    query, key, value = (tensor.to(states[2].dtype) for tensor in states)
    boundaries = get_window_boundaries(lengths, query.device)
    sizes = (boundaries, boundaries, max(lengths), max(lengths))
    window = {"window_size_left": reach - 1, "window_size_right": reach - 1} if reach else {}
    flash_attention = torch.ops.aten._flash_attention_forward
    return flash_attention(query, key, value, *sizes, dropout, False, False, scale=scaling, **window)[0]


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # Training may read the cached tensor later.
def get_window_boundaries(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return copy_to_device(np.cumsum([0, *lengths], dtype=np.int32), device)


def attend_padded(
    states: Sequence[torch.Tensor],
    lengths: tuple[int, ...],
    dropout: float,
    scaling: float,
    reach: int | None,
) -> torch.Tensor:
    """For fp32 and older GPUs: pad for attention alone, so that one fused kernel serves all windows."""
    token_indices, real_slots, is_real = get_padded_layout(lengths, states[0].device)
    query, key, value = (tensor[token_indices].transpose(1, 2) for tensor in states)
    mask = is_real[:, None, None, :]
    if reach:
        # A padded query attends to everything, as a row without any key would be NaN.
        mask = mask & _build_local_mask(mask.shape[-1], reach, mask.device) | ~mask.mT
    output = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, real_slots)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def get_padded_layout(lengths: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """The packed token in each (window, slot), the flat indices of the real slots, and their mask."""
    is_real = np.arange(max(lengths) + -max(lengths) % LENGTH_MULTIPLE) < np.array(lengths)[:, None]
    # Padding repeats a window's last token.
    token_indices = is_real.cumsum().reshape(is_real.shape) - 1
    return tuple(copy_to_device(array, device) for array in (token_indices, np.flatnonzero(is_real), is_real))


def _build_local_mask(length: int, reach: int, device: torch.device) -> torch.Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1 - reach).tril(reach - 1)


def apply_dropout(values: torch.Tensor, probability: float) -> torch.Tensor:
    """On a CPU, masks from raw random bits are several times faster than torch's."""
    dropped_levels = round(probability * DROPOUT_LEVELS)
    if values.device.type != "cpu" or not 0 < dropped_levels < DROPOUT_LEVELS:
        return nn.functional.dropout(values, probability)
    # Seeded from torch, so that seeds, resuming and activation checkpointing govern these masks too.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    is_kept = (draws >= dropped_levels).reshape(values.shape)
    # torch converts bytes far faster than booleans.
    scale = torch.from_numpy(is_kept.view(np.uint8)).to(values.dtype)
    return values * scale.mul_(DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped_levels))
