"""TEA and its baselines. `--method NAME` also finds the class `Method` of a module NAME placed here."""

import math
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from modeling_tea import TEAModel, XLMRobertaTEAConfig
from tea_qa.training.losses.mapping import window_vectors
from tea_qa.training.method import BaseMethod, Stage, Step

TRANSLATION_TAG = "<translated>"


class TEA(BaseMethod):
    """Originals pass through a layer that learns to make them look like their back-translations."""

    default_projection = "otp"
    default_map_loss = "cosine"


class STT(BaseMethod):
    """Standard translate-train: the originals and their translations, treated alike."""


class ZeroShot(BaseMethod):
    """The originals alone."""

    uses_translations = False


class TST(BaseMethod):
    """Two-stage training (Wang et al., 2021): translate-train, then one more epoch on the originals."""

    stages = (Stage(), Stage(continues=True, originals_only=True, epochs=1))


class TAG(BaseMethod):
    """Tagging (Marie et al., 2020): a new token marks the translated rows. Test rows have none."""

    def configure(self, config: XLMRobertaTEAConfig, tokenizer: PreTrainedTokenizerFast) -> None:
        super().configure(config, tokenizer)
        tokenizer.add_special_tokens(
            {"extra_special_tokens": [TRANSLATION_TAG]}, replace_extra_special_tokens=False
        )
        config.translation_tag_id = tokenizer.get_added_vocab()[TRANSLATION_TAG]

    def begin_stage(self, model: TEAModel, previous_stage: Path | None) -> None:
        tag_id = model.config.translation_tag_id
        if tag_id is not None and tag_id >= model.backbone.config.vocab_size:
            model.backbone.resize_token_embeddings(tag_id + 1, mean_resizing=False)


class GRL(BaseMethod):
    """Gradient reversal (Ganin and Lempitsky, 2015).

    A classifier learns to tell original windows from translated ones. The encoder gets its gradient times
    -(2 / (1 + exp(-10 p)) - 1), where p is the fraction of training done, and so learns to make them alike.
    """

    uses_pairs = True  # It sees the rows that TEA sees.

    def begin_stage(self, model: TEAModel, previous_stage: Path | None) -> None:
        # As part of the model, it is optimised, synchronised and checkpointed with the rest.
        model.origin_classifier = self.classifier = nn.Linear(model.config.hidden_size, 1).to(model.device)
        # At a fine-tuning rate random weights barely move, so the encoder would exploit them without bound.
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def end_stage(self, model: TEAModel) -> None:
        del model.origin_classifier

    def loss_terms(self, step: Step) -> dict[str, torch.Tensor]:
        vectors = window_vectors(step.batch, step.output, "mean")
        strength = 2 / (1 + math.exp(-10 * step.progress)) - 1
        # The same values, with the gradient multiplied by -strength.
        reversed_vectors = vectors.detach() - strength * (vectors - vectors.detach())
        logits = self.classifier(reversed_vectors).squeeze(1)
        targets = step.batch.create_tensor(step.batch.model_inputs["is_original"], "float32")
        origin = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return super().loss_terms(step) | {"origin": origin}
