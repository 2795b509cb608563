"""Figure 2's classifier of original against translated text, as a method.

The head's two outputs at a window's first token are the logits of the two classes. A test question's gold
answer is the name of its class, so a run's exact match is the accuracy.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from tea_qa.corpus.example import Example
from tea_qa.reader import Answer, Reader
from tea_qa.training.losses.span import window_logits
from tea_qa.training.method import BaseMethod, Corpora, Step
from tea_qa.training.sampling import Pairs
from tea_qa.windows import Windower

# Indexed by `is_original`.
CLASS_NAMES = ("translated", "original")


class OriginClassifier(BaseMethod):
    uses_translations = False
    uses_pairs = True

    def configure(self, config: Any, tokenizer: Any) -> None:
        super().configure(config, tokenizer)
        self.windower = Windower(tokenizer, config)

    def rows(self, data: Corpora) -> tuple[list[Example], Pairs]:
        originals = [row for row in data.originals if (row.language, row.id) in data.backtranslations]
        sides = [side for row in originals for side in (row, data.backtranslations[row.language, row.id])]
        return [replace(side, context=self._cut_to_first_window(side), answers=()) for side in sides], {}

    def loss_terms(self, step: Step) -> dict[str, torch.Tensor]:
        logits = window_logits(step.batch, step.output)[:, 0]
        return {"origin": cross_entropy(logits, step.batch.is_original.long(), reduction="sum")}

    def reader(self, model: Any, tokenizer: Any, source_sides: Any) -> Reader:
        return ClassifyingReader(model, tokenizer)

    def _cut_to_first_window(self, example: Example) -> str:
        """Otherwise the longer side of a pair would count for more."""
        ((tokenized, passage),) = self.windower.tokenize([example])
        first, *others = self.windower.cut(tokenized)
        last_token = len(first.input_ids[first.passage_slice]) - 1
        return example.context[: passage.get_character_range(last_token)[1]] if others else example.context


class ClassifyingReader(Reader):
    def answer_chunk(self, examples: Sequence[Example], top_k: int = 1) -> list[list[Answer]]:
        first_windows = [
            self.windower.cut(tokenized)[:1] for tokenized, _ in self.windower.tokenize(examples)
        ]
        logits = self.compute_logits(examples, first_windows)
        return [[Answer(CLASS_NAMES[window[:, 0].argmax()], 0, 0, 0.0)] for window in logits]
