"""Answer questions with a trained model. Only a model that runs in torch imports it, which takes seconds."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from tea_qa.calibration import calibrate_score
from tea_qa.corpus.example import Example, validate_text
from tea_qa.decoding import Answer, ScoredPassage, decode_answers
from tea_qa.errors import UserError
from tea_qa.models.onnx_model import OnnxModel, is_onnx_export, load_onnx_model
from tea_qa.windows import Window, Windower

if TYPE_CHECKING:
    import torch

# Each precision's name, and that of its torch dtype.
PRECISIONS = {
    "fp32": "torch.float32",
    "bf16": "torch.bfloat16",
    "fp16": "torch.float16",
    "int8": "torch.int8",
}
# A CPU is fastest while a batch fits its cache; a GPU needs far more tokens to be busy.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 16384
CHUNK_CHARACTERS_PER_BATCH_TOKEN = 32

Item = TypeVar("Item")
# An example, the index of one of its windows, and that window.
WindowRow = tuple[Example, int, Window]


class Reader:
    """`Reader.from_pretrained("runs/tea-seed42").answer(question, context).text`"""

    def __init__(self, model: Any, tokenizer: Any, min_score: float = 0.0) -> None:
        """Use a model on its device and in its precision. `from_pretrained` gives a faster one."""
        self.model, self.device, self.min_score = model, model.device, min_score
        self.batch_tokens = CPU_BATCH_TOKENS if str(self.device) == "cpu" else GPU_BATCH_TOKENS
        self.windower = Windower(tokenizer, model.config)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        allow_no_answer: bool = False,
        min_score: float = 0.0,
    ) -> Self:
        """Load a run directory, an export or any extractive checkpoint.

        `dtype` is a name in `PRECISIONS` or a torch dtype. `allow_no_answer` lets a stock SQuAD 2.0
        checkpoint abstain. Answers that score below `min_score` are withheld.
        """
        if not isinstance(name, str | Path) or not name:
            raise UserError(f"name must be a model directory or a Hub repository, got {name!r}")
        precision = next((key for key, value in PRECISIONS.items() if str(dtype) in (key, value)), None)
        if dtype is not None and precision is None:
            raise UserError(
                f"dtype must be one of {', '.join(PRECISIONS)}, or its torch dtype, got {dtype!r}"
            )
        if not isinstance(min_score, Real) or not 0 <= min_score <= 1:
            raise UserError(f"min_score must be a probability from 0 to 1, got {min_score!r}")
        if precision == "int8" or is_onnx_export(name):
            model, tokenizer = load_onnx_model(name, device, precision)
        else:
            from tea_qa.models.inference import load_for_inference

            model, tokenizer = load_for_inference(name, device, precision)
        model.config.allows_no_answer |= allow_no_answer
        return cls(model, tokenizer, min_score)

    def answer(self, question: str, context: str, *, is_original: bool = True) -> Answer:
        return self.top_answers(question, context, 1, is_original=is_original)[0]

    def top_answers(self, question: str, context: str, k: int, *, is_original: bool = True) -> list[Answer]:
        """Up to `k` answers with distinct texts, best first."""
        _validate_answer_count(k, "k")
        return self.answer_chunk(list(_convert_pairs([(question, context)], is_original)), k)[0]

    def answer_from_contexts(
        self, question: str, contexts: Iterable[str], top_k: int = 1, *, is_original: bool = True
    ) -> list[Answer]:
        """Up to `top_k` answers over all of `contexts`, best first, each with its `context_index`."""
        _validate_answer_count(top_k, "top_k")
        if not _is_ordered(contexts):
            raise UserError(f"contexts must be a list of str, got {_describe_value(contexts)}")
        examples = list(_convert_pairs(((question, context) for context in contexts), is_original))
        return self.answer_groups([examples], top_k)[0]

    def answer_all(self, pairs: Iterable[tuple[str, str]], *, is_original: bool = True) -> Iterator[Answer]:
        """Answer a stream of (question, context), in order and in bounded memory."""
        for chunk in self.split_into_chunks(_convert_pairs(pairs, is_original)):
            yield from (answers[0] for answers in self.answer_chunk(chunk))

    def split_into_chunks(
        self, items: Iterable[Item], get_examples: Callable[[Any], Sequence[Example]] = lambda item: [item]
    ) -> Iterator[list[Item]]:
        """The items that are answered together. A chunk gives the same numbers on any process."""

        def count_characters(item: Item) -> int:
            # The constant bounds a stream of empty rows too.
            return 16 + sum(len(example.question) + len(example.context) for example in get_examples(item))

        return group_by_size(items, count_characters, self.batch_tokens * CHUNK_CHARACTERS_PER_BATCH_TOKEN)

    def answer_chunk(self, examples: Sequence[Example], top_k: int = 1) -> list[list[Answer]]:
        return self.answer_groups([[example] for example in examples], top_k)

    def answer_groups(self, groups: Sequence[Sequence[Example]], top_k: int = 1) -> list[list[Answer]]:
        """A group has one example for each passage of a question."""
        passages = self._score_passages([example for group in groups for example in group])
        return [self._select_answers(list(islice(passages, len(group))), top_k) for group in groups]

    def _score_passages(self, examples: Sequence[Example]) -> Iterator[ScoredPassage]:
        has_translations = not all(example.is_original for example in examples)
        if has_translations and getattr(self.model.config, "original_text_only", None):
            raise UserError(
                "an exported or int8 TEA model reads only original text. For translated text, load the run "
                "directory in another precision."
            )
        tokenized = self.windower.tokenize(examples)
        windows = [self.windower.cut(item) for item, _ in tokenized]
        logits = iter(self.compute_logits(examples, windows))
        for (item, passage), own in zip(tokenized, windows, strict=True):
            yield ScoredPassage(item.example.context, passage, own, list(islice(logits, len(own))))

    def _select_answers(self, passages: Sequence[ScoredPassage], top_k: int) -> list[Answer]:
        calibration = getattr(self.model.config, "calibration", None)
        answers = [
            replace(answer, score=calibrate_score(answer.score, calibration))
            for answer in decode_answers(passages, self.model.config, top_k)
        ]
        return [answer for answer in answers if answer.score >= self.min_score] or [Answer("", 0, 0, 0.0)]

    def compute_logits(
        self, examples: Sequence[Example], windows: Sequence[list[Window]]
    ) -> list[np.ndarray]:
        """One (2, tokens) array for each window of each example, in order."""
        rows = [
            (example, index, window)
            for example, own in zip(examples, windows, strict=True)
            for index, window in enumerate(own)
        ]
        lengths = np.array([len(window.input_ids) for _, _, window in rows])
        # Sorted for the encoders that pad.
        order = np.argsort(-lengths, kind="stable")
        batches = group_by_size(order, lengths.__getitem__, self.batch_tokens)
        logits = self.run_batches([[rows[index] for index in batch] for batch in batches])
        if not np.isfinite(logits).all():
            raise UserError(
                "the model's logits are not finite: its training diverged (lower --learning_rate), its "
                "weights are corrupt, or they overflow in fp16"
            )
        sorted_logits = np.split(logits, lengths[order].cumsum()[:-1], axis=1)
        return [sorted_logits[rank] for rank in order.argsort()]

    def run_batches(self, batches: Sequence[Sequence[WindowRow]]) -> np.ndarray:
        """(2, tokens) logits. They are copied from a GPU once, so that the host never waits for a batch."""
        if isinstance(self.model, OnnxModel):
            return self.model.compute_logits([window for rows in batches for _, _, window in rows])
        import torch

        if self.model.training:
            self.model.eval()
        with torch.inference_mode():
            return torch.cat([self.run_batch(rows) for rows in batches], dim=1).float().cpu().numpy()

    def run_batch(self, rows: Sequence[WindowRow]) -> "torch.Tensor":
        """(2, tokens) logits."""
        from tea_qa.models.inference import compute_packed_logits

        is_original = [example.is_original for example, _, _ in rows]
        return compute_packed_logits(self.model, [window for _, _, window in rows], is_original)


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `load_reader` reads, except `--model`."""
    add = parser.add_argument
    add("--device", help="such as cpu, cuda or cuda:1 (default: the accelerator, if there is one)")
    add(
        "--precision",
        choices=PRECISIONS,
        help="int8 runs on the CPU (default: 16 bits on a device with them)",
    )
    add("--min_score", type=float, default=0.0, metavar="P", help="abstain below this probability")
    add("--allow_no_answer", action="store_true", help="let a stock SQuAD 2.0 checkpoint abstain")


def load_reader(args: argparse.Namespace) -> Reader:
    return Reader.from_pretrained(
        args.model,
        device=args.device,
        dtype=args.precision,
        allow_no_answer=args.allow_no_answer,
        min_score=args.min_score,
    )


def group_by_size(items: Iterable[Item], get_size: Callable[[Item], Any], size: int) -> Iterator[list[Item]]:
    """Keep the order, and close each group with the item that brings its total to `size`."""
    group: list[Item] = []
    total = 0
    for item in items:
        group.append(item)
        total += get_size(item)
        if total >= size:
            yield group
            group, total = [], 0
    if group:
        yield group


def _convert_pairs(pairs: Iterable[tuple[str, str]], is_original: bool) -> Iterator[Example]:
    """Validates a Python caller's input, on which a library would fail obscurely."""
    if not isinstance(pairs, Iterable) or isinstance(pairs, str):
        raise UserError(f"pairs must be an iterable of (question, context), got {_describe_value(pairs)}")
    if is_original not in (True, False):
        raise UserError(f"is_original must be True or False, got {_describe_value(is_original)}")
    for number, pair in enumerate(pairs, start=1):
        if not _is_ordered(pair) or len(texts := tuple(pair)) != 2:
            raise UserError(f"item {number} must be a (question, context) pair, got {_describe_value(pair)}")
        for field, text in zip(("question", "context"), texts, strict=True):
            if not isinstance(text, str):
                raise UserError(f"item {number}: {field} must be a str, got {_describe_value(text)}")
        validate_text(texts[0], texts[1], f"item {number}")
        yield Example(str(number), "und", texts[0], texts[1], is_original=is_original)


def _is_ordered(value: Any) -> bool:
    """The excluded types iterate too, but over letters, keys or an arbitrary order."""
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping | Set)


def _validate_answer_count(count: Any, name: str) -> None:
    if not isinstance(count, Integral) or count < 1:
        raise UserError(f"{name} must be an integer >= 1, got {count!r}")


def _describe_value(value: Any) -> str:
    return "None" if value is None else f"{type(value).__name__} {ascii(value)[:60]}"
