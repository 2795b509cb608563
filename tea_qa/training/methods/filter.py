"""FILTER (Fang et al., 2021): each translation is encoded together with its original.

The loss is the cross-entropy of both sides. A second model is then trained in the same way, and also to
match the first one's distributions on the translated side. Testing needs a source-language side too.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn.functional import cross_entropy, kl_div
from transformers import PreTrainedTokenizerFast

from modeling_tea import TEAModel, TEAOutput, XLMRobertaTEAConfig
from tea_qa.corpus.example import Example
from tea_qa.errors import NotApplicable, UserError
from tea_qa.models.acceleration import prepare_for_inference
from tea_qa.models.attention import BERT_LIKE_ENCODERS, get_encoder_config, pack_windows
from tea_qa.models.hardware import DTYPES, copy_to_device
from tea_qa.models.loading import load_config, load_model
from tea_qa.reader import Reader
from tea_qa.training.batches import Batch
from tea_qa.training.losses.span import compute_span_terms, window_logits
from tea_qa.training.method import BaseMethod, Corpora, Stage, Step
from tea_qa.training.sampling import Pairs
from tea_qa.windows import Window


class Method(BaseMethod):
    uses_source_sides = True
    stages = (Stage(), Stage())
    teacher: TEAModel | None = None

    def rows(self, data: Corpora) -> tuple[list[Example], Pairs]:
        joined = [example for example in data.translations if example in data.source_sides]
        return joined, {(example.language, example.id): data.source_sides[example] for example in joined}

    def configure(self, config: XLMRobertaTEAConfig, tokenizer: PreTrainedTokenizerFast) -> None:
        super().configure(config, tokenizer)
        if config.projection != "none" or self.map_loss != "none":
            raise UserError("--method filter needs --projection none and --map_loss none")
        if (model_type := get_encoder_config(config).model_type) not in BERT_LIKE_ENCODERS:
            raise NotApplicable(f"--method filter needs an XLM-R or BERT encoder, got {model_type}")
        # One layer apart, then 20 of large's 24 fused, or 10 of base's 12.
        fused_count = round(config.num_hidden_layers * 5 / 6)
        first = min(1, config.num_hidden_layers - fused_count)
        config.fusion_layers = [first, first + fused_count]

    def begin_stage(self, model: TEAModel, previous_stage: Path | None) -> None:
        self.model = model
        if previous_stage:
            teacher = load_model(previous_stage, load_config(previous_stage))
            self.teacher = prepare_for_inference(
                teacher, model.device, DTYPES[AcceleratorState().mixed_precision]
            )

    def forward(self, model: nn.Module, batch: Batch) -> TEAOutput:
        with fuse_windows(self.model, batch.lengths, batch.paired_indices):
            return model(**batch.model_inputs)

    def loss_terms(self, step: Step) -> dict[str, torch.Tensor]:
        batch, labelled_count = step.batch, len(step.batch.labelled_windows)
        logits = window_logits(batch, step.output)
        source_positions = batch.create_tensor([window.label for window in batch.windows])[labelled_count:]
        terms = compute_span_terms(batch, step.output)
        terms["original"] += cross_entropy(logits[labelled_count:], source_positions, reduction="sum") / 2
        if self.teacher is not None:
            with torch.no_grad(), fuse_windows(self.teacher, batch.lengths, batch.paired_indices):
                teacher_logits = window_logits(batch, self.teacher(**batch.model_inputs))
            student, teacher = (each[:labelled_count].log_softmax(dim=1) for each in (logits, teacher_logits))
            terms["teaching"] = kl_div(student, teacher, reduction="sum", log_target=True) / 2
        return terms

    def reader(
        self, model: TEAModel, tokenizer: PreTrainedTokenizerFast, source_sides: Mapping[Example, Example]
    ) -> Reader:
        return FusingReader(model, tokenizer, source_sides)


@contextmanager
def fuse_windows(model: TEAModel, lengths: Sequence[int], paired_indices: Sequence[int]) -> Iterator[None]:
    """For one packed row whose last windows are the partners of the windows at `paired_indices`.

    In the fused layers, a window and its partner are made adjacent and count as one window.
    """
    token_indices = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    fused = token_indices[: len(lengths) - len(paired_indices)]
    for index, partner in zip(paired_indices, token_indices[len(fused) :], strict=True):
        fused[index] = np.concatenate([fused[index], partner])
    order = np.concatenate(fused)
    fused_order, separate_order = (
        copy_to_device(indices, model.device) for indices in (order, order.argsort())
    )
    layers = model.backbone.encoder.layer[slice(*model.config.fusion_layers)]

    def fuse_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        hidden = args[0].index_select(1, fused_order) if layer is layers[0] else args[0]
        return (hidden, *args[1:]), kwargs | {"window_lengths": tuple(map(len, fused))}

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(fuse_inputs, with_kwargs=True))
        hooks.enter_context(
            layers[-1].register_forward_hook(lambda _, __, out: out.index_select(1, separate_order))
        )
        yield


class FusingReader(Reader):
    """Fuses each window with the window of the same index in the example's source-language side."""

    def __init__(
        self, model: TEAModel, tokenizer: PreTrainedTokenizerFast, source_sides: Mapping[Example, Example]
    ) -> None:
        super().__init__(model, tokenizer)
        self.source_sides = source_sides

    def run_batch(self, rows: Sequence[tuple[Example, int, Window]]) -> torch.Tensor:
        windows, paired_indices = [window for _, _, window in rows], []
        token_count = sum(len(window.input_ids) for window in windows)
        for row_index, (example, window_index, _) in enumerate(rows):
            if example in self.source_sides:
                ((side, _),) = self.windower.tokenize([self.source_sides[example]])
                if partner := self.windower.cut(side)[window_index : window_index + 1]:
                    windows += partner
                    paired_indices.append(row_index)
        inputs = pack_windows(windows, [True] * len(windows), self.model.config, self.device)
        with fuse_windows(self.model, inputs["window_lengths"], paired_indices):
            output = self.model(**inputs)
        return torch.cat([output.start_logits, output.end_logits])[:, :token_count]
