"""The sum of d(f_OTP(f_MP(x)), f_MP(x')), over each original x and its back-translation x'.

cosine:       1 - cos, as in the paper
mse:          the mean squared difference
contrastive:  the cross-entropy of finding x' among the update's back-translations, and x among its originals,
              by cos / TEMPERATURE. Identical vectors minimise the first two, but not this one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from accelerate.utils import reduce
from torch.nn.functional import cosine_similarity, normalize

from modeling_tea import TEAOutput
from tea_qa.training.batches import Batch

# The usual value for sentence vectors. It was not tuned here.
TEMPERATURE = 0.05


def window_vectors(batch: Batch, output: TEAOutput, pooling: str) -> torch.Tensor:
    """One vector for each window, in fp32: the cosines are so near 1 that 16 bits would round them to it."""
    assert output.last_hidden_state is not None
    lengths = np.array(batch.lengths)
    pooled_counts = (lengths if pooling == "mean" else np.ones_like(lengths))[:, None]
    offsets = np.arange(lengths.sum()) - (lengths.cumsum() - lengths)[:, None]
    # One product for all windows: a loop would launch several GPU kernels for each.
    weights = ((offsets >= 0) & (offsets < pooled_counts)) / pooled_counts
    return batch.create_tensor(weights, np.float32) @ output.last_hidden_state.squeeze(0).float()


def compute_distances(pairs: torch.Tensor, kind: str) -> torch.Tensor:
    """One distance for each of (pairs, 2, hidden size)."""
    originals, partners = pairs.unbind(dim=1)
    if kind == "cosine":
        return 1 - cosine_similarity(originals, partners)
    if kind == "mse":
        return (originals - partners).square().mean(dim=1)
    logits = normalize(originals) @ normalize(partners).T / TEMPERATURE
    return -(logits.log_softmax(dim=0) + logits.log_softmax(dim=1)).diagonal() / 2


@dataclass
class MappingLoss:
    kind: str
    weight: float
    pooling: str
    detach: bool
    # The vectors of all pairs of the update, if the loss needs them and one step does not hold them all.
    update_pairs: torch.Tensor | None = None

    @torch.no_grad()
    def begin_update(self, batches: Sequence[Batch], forward: Callable[[Batch], TEAOutput]) -> None:
        """Encodes the contrastive loss's negatives ahead, so that no split into steps changes the loss."""
        first, self.update_pairs = batches[0], None
        pair_count = sum(window.partner is not None for window in first.update_windows)
        is_split = len(batches) > 1 or torch.distributed.is_initialized()
        if self.kind == "contrastive" and is_split and pair_count:
            vectors = torch.zeros(pair_count, 2, first.config.hidden_size, device=first.device)
            for batch in batches:
                if batch.paired_indices and not batch.is_dummy_batch:
                    pairs = replace(batch, labelled_windows=[w for w in batch.labelled_windows if w.partner])
                    vectors[_get_pair_indices(pairs)] = self._get_pair_vectors(pairs, forward(pairs))
            self.update_pairs = reduce(vectors, "sum")

    def compute(self, batch: Batch, output: TEAOutput) -> torch.Tensor:
        """The model has routed both sides already, so the same term serves OTP and TOP."""
        pairs = self._get_pair_vectors(batch, output)
        if self.update_pairs is None:
            return self.weight * compute_distances(pairs, self.kind).sum()
        indices = _get_pair_indices(batch)
        distances = compute_distances(self.update_pairs.index_copy(0, indices, pairs), self.kind)
        # The value is that of this step's pairs. The gradient also comes from being the others' negatives.
        return self.weight * ((distances - distances.detach()).sum() + distances[indices].detach().sum())

    def _get_pair_vectors(self, batch: Batch, output: TEAOutput) -> torch.Tensor:
        vectors = window_vectors(batch, output, self.pooling)
        originals = vectors.index_select(0, batch.create_tensor(batch.paired_indices))
        partners = vectors[len(batch.labelled_windows) :]
        return torch.stack([originals, partners.detach() if self.detach else partners], dim=1)


def _get_pair_indices(batch: Batch) -> torch.Tensor:
    """The index of each of the batch's pairs among those of the update."""
    paired_windows = [window for window in batch.update_windows if window.partner]
    return batch.create_tensor([paired_windows.index(w) for w in batch.labelled_windows if w.partner])
