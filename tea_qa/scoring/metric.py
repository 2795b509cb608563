"""The scores as a Hugging Face `evaluate.Metric`. Kept apart, as `evaluate` may import torch."""

from typing import Any

import evaluate
from datasets import Features, List, Value

from tea_qa.corpus.example import Example, Span
from tea_qa.scoring.results import score


class MultilingualQA(evaluate.Metric):
    """Exact match and F1 for each language, with their median, pooled score and average."""

    def _info(self) -> evaluate.MetricInfo:
        text = Value("string")
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="A predicted text, or None, for each reference: its id, language and answers.",
            features=Features(
                {"predictions": text, "references": {"id": text, "language": text, "answers": List(text)}}
            ),
        )

    def _compute(
        self, predictions: list[str | None], references: list[dict[str, Any]], **options: Any
    ) -> dict[str, Any]:
        examples = []
        predicted: dict[str, dict[str, str]] = {}
        for prediction, reference in zip(predictions, references, strict=True):
            texts = reference["answers"]
            answers = None if texts is None else tuple(Span(text, None) for text in texts)
            examples.append(Example(reference["id"], reference["language"], "", "", answers))
            if prediction is not None:
                predicted.setdefault(reference["language"], {})[reference["id"]] = prediction
        return score(examples, predicted, **options)
