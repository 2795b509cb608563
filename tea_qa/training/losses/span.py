"""l(x, y) = (cross-entropy of the start + cross-entropy of the end) / 2, over the tokens of one window."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from modeling_tea import TEAOutput
from tea_qa.training.batches import Batch

# Its probability is exactly 0. With -inf, a KL divergence or an entropy would compute 0 * inf.
PADDING_LOGIT = -1e4


class PaddedLogits(torch.Tensor):
    """Makes `cross_entropy(..., label_smoothing=...)` smooth over a window's own tokens, not its padding."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not cross_entropy or not (smoothing := kwargs["label_smoothing"]):
            return super().__torch_function__(func, types, args, kwargs)
        logits, target = (tensor.as_subclass(torch.Tensor) for tensor in args)
        is_token = logits > PADDING_LOGIT / 2
        uniform = is_token / is_token.sum(dim=min(1, logits.ndim - 1), keepdim=True)
        options = kwargs | {"label_smoothing": 0.0}
        return (1 - smoothing) * func(logits, target, **options) + smoothing * func(
            logits, uniform, **options
        )


def window_logits(batch: Batch, output: TEAOutput) -> torch.Tensor:
    """(windows, tokens, 2): the start and end logits, with PADDING_LOGIT past each window's end."""
    assert output.start_logits is not None and output.end_logits is not None
    logits = torch.stack([output.start_logits[0], output.end_logits[0]], dim=1).float()
    lengths = np.array(batch.lengths)
    real_slots = batch.create_tensor(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))
    padded = logits.new_full((len(lengths) * lengths.max(), 2), PADDING_LOGIT).index_copy(
        0, real_slots, logits
    )
    return padded.unflatten(0, (len(lengths), -1)).as_subclass(PaddedLogits)


def compute_span_terms(batch: Batch, output: TEAOutput) -> dict[str, torch.Tensor]:
    logits = window_logits(batch, output).as_subclass(torch.Tensor)[: len(batch.positions)]
    losses = cross_entropy(logits, batch.positions, reduction="none").mean(dim=1)
    return {"original": (losses * batch.is_original).sum(), "translated": (losses * ~batch.is_original).sum()}
