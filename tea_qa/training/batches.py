"""Divide an epoch's windows among updates, accumulation steps and processes.

The windows of an update depend only on the seed and the global batch size. They are then partitioned by
token count, so that all processes finish together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from tea_qa.models.attention import pack_windows
from tea_qa.models.hardware import copy_to_device
from tea_qa.training.arguments import TEATrainingArguments
from tea_qa.training.sampling import TrainingSet, TrainingWindow


@dataclass
class Batch:
    """One packed row: the labelled windows, and then the partners of those that have one."""

    labelled_windows: list[TrainingWindow]
    # The labelled windows of the whole update, over all steps and processes.
    update_windows: list[TrainingWindow]
    config: PreTrainedConfig
    device: torch.device
    # If the last update has too few windows, a dummy batch keeps a process synchronised. Its loss is zeroed.
    is_dummy_batch: bool = False

    @cached_property
    def paired_indices(self) -> list[int]:
        """For each partner, the index of its labelled window."""
        return [index for index, window in enumerate(self.labelled_windows) if window.partner]

    @cached_property
    def windows(self) -> list[TrainingWindow]:
        return self.labelled_windows + [window.partner for window in self.labelled_windows if window.partner]

    @cached_property
    def model_inputs(self) -> dict[str, Any]:
        # A partner takes the route of a translation.
        flags = [window.example.is_original for window in self.labelled_windows]
        flags += [False] * len(self.paired_indices)
        return pack_windows([item.window for item in self.windows], flags, self.config, self.device)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.model_inputs["window_lengths"]

    @property
    def languages(self) -> list[str]:
        return [window.example.language for window in self.windows]

    @property
    def example_ids(self) -> list[str]:
        return [window.example.id for window in self.windows]

    @cached_property
    def positions(self) -> torch.Tensor:
        """(labelled windows, 2): the answer's start and end."""
        return self.create_tensor([window.label for window in self.labelled_windows])

    @cached_property
    def is_original(self) -> torch.Tensor:
        """One flag for each labelled window."""
        return self.create_tensor([window.example.is_original for window in self.labelled_windows], bool)

    @cached_property
    def token_mask(self) -> torch.Tensor:
        """(windows, tokens), in the layout of `window_logits`: false for padding."""
        return self.create_tensor(np.arange(max(self.lengths)) < np.array(self.lengths)[:, None], bool)

    @cached_property
    def passage_mask(self) -> torch.Tensor:
        """Like `token_mask`, but true only for the passage's tokens."""
        mask = np.zeros((len(self.windows), max(self.lengths)), bool)
        for row, item in zip(mask, self.windows, strict=True):
            row[item.window.passage_slice] = True
        return self.create_tensor(mask, bool)

    def create_tensor(self, values: Any, dtype: Any = np.int64) -> torch.Tensor:
        return copy_to_device(np.asarray(values, dtype), self.device)


class BatchLoader:
    """Replaces the DataLoader: packing is too quick to need workers."""

    def __init__(self, dataset: TrainingSet, args: TEATrainingArguments, config: PreTrainedConfig) -> None:
        self.dataset, self.args, self.config = dataset, args, config
        self.epoch = 0
        self.skipped_step_count = 0

    def __len__(self) -> int:
        return ceil(len(self.dataset) / self.args.global_batch_size) * self.args.gradient_accumulation_steps

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        generator = np.random.default_rng([seed, self.epoch])
        windows = self.dataset.draw_windows(generator)
        order = generator.permutation(len(windows))
        first = self.skipped_step_count // args.gradient_accumulation_steps * args.global_batch_size
        for start in range(first, len(order), args.global_batch_size):
            update = [windows[index] for index in order[start : start + args.global_batch_size]]
            parts = partition_by_token_count(update, args.gradient_accumulation_steps * args.world_size)
            for part in parts[args.process_index :: args.world_size]:
                yield Batch(part or update[:1], update, self.config, args.device, is_dummy_batch=not part)


def partition_by_token_count(
    windows: Sequence[TrainingWindow], part_count: int
) -> list[list[TrainingWindow]]:
    """Longest first, each to the part that has the fewest tokens so far."""
    parts: list[list[TrainingWindow]] = [[] for _ in range(part_count)]
    totals = np.zeros(part_count)
    for window in sorted(windows, key=_count_tokens, reverse=True):
        smallest = totals.argmin()
        parts[smallest].append(window)
        totals[smallest] += _count_tokens(window)
    return parts


def _count_tokens(item: TrainingWindow) -> int:
    return len(item.window.input_ids) + (_count_tokens(item.partner) if item.partner else 0)
