"""Choose the labelled windows of each epoch.

A question gets one window around its answer, so that a long document costs no more than a long paragraph.
Some also get a window without it, which teaches the model that its best span can be wrong.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tea_qa.corpus.example import Example
from tea_qa.errors import UserError
from tea_qa.flags import flag
from tea_qa.windows import NO_ANSWER, TokenizedExample, TokenSpan, Window, Windower

# A tokenizer's output is many times larger than its ids, so only this much text's output exists at a time.
CHUNK_CHARACTERS = 500_000
# The overlap holds this share of the training answers. One outlier must not multiply the number of windows.
OVERLAP_QUANTILE = 0.99
# The passage tokens that a cropped window has besides its answer.
CROP_TOKENS = 80
# At least this share of those tokens is on each side of the answer, as its sentence is needed to find it.
MARGIN = 0.2
NEGATIVE_ATTEMPT_COUNT = 8

# From an example's (language, id) to its partner, such as its back-translation.
Pairs = Mapping[tuple[str, str], Example]


@dataclass
class SamplingArguments:
    _argument_group_name = "training windows"

    all_windows: bool = flag(False, "train on every window of each passage and no others, as the paper does")
    crop_fraction: float = flag(0.5, f"the share of windows cropped to the answer and {CROP_TOKENS} tokens")
    negative_fraction: float = flag(0.25, "the share of questions that also get a window without the answer")

    def __post_init__(self) -> None:
        for name in ("crop_fraction", "negative_fraction"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise UserError(f"--{name} must be from 0 to 1, got {value}")
            if self.all_windows and value != getattr(SamplingArguments, name):
                raise UserError(f"--{name} needs --all_windows false")


@dataclass(slots=True, eq=False)
class TrainingWindow:
    """`partner` is the corresponding window of the example's partner."""

    example: Example
    window: Window
    label: TokenSpan
    partner: "TrainingWindow | None" = None


def create_training_set(
    examples: Sequence[Example],
    windower: Windower,
    arguments: SamplingArguments,
    pairs: Pairs | None = None,
    **fixed_settings: Any,
) -> "TrainingSet":
    """Also fits the settings of `windower.config` that are not in `fixed_settings` to the examples."""
    items = tokenize_examples(examples, windower, pairs)
    _fit_window_settings(items, windower, fixed_settings)
    return TrainingSet(items, windower, arguments)


def tokenize_examples(
    examples: Sequence[Example], windower: Windower, pairs: Pairs | None = None
) -> list[TokenizedExample]:
    """The questions of a passage share its tokens, wherever they are in `examples`."""
    partners = [(pairs or {}).get((example.language, example.id)) for example in examples]
    by_context = defaultdict(list)
    for example in [*examples, *filter(None, partners)]:
        by_context[example.context].append(example)
    chunks: dict[int, list[Example]] = defaultdict(list)
    character_count = 0
    for context, rows in by_context.items():
        character_count += len(context)
        chunks[character_count // CHUNK_CHARACTERS] += rows
    items = {id(item.example): item for chunk in chunks.values() for item, _ in windower.tokenize(chunk)}
    for example, partner in zip(examples, partners, strict=True):
        items[id(example)].partner = items[id(partner)] if partner else None
    return [items[id(example)] for example in examples]


def _fit_window_settings(
    items: Sequence[TokenizedExample], windower: Windower, fixed_settings: Mapping[str, Any]
) -> None:
    """Each limit grows from the checkpoint's value to what the data needs."""
    config, text_length = windower.config, windower.text_length
    answer_lengths = [last - first + 1 for item in items for first, last in item.answers] or [1]
    longest_question = max((len(item.question_ids) for item in items), default=0)
    typical_answer = int(np.quantile(answer_lengths, OVERLAP_QUANTILE, method="higher"))
    fitted = {
        "max_question_length": max(
            config.max_question_length or text_length // 3, min(longest_question, text_length // 2)
        ),
        "doc_stride": max(config.doc_stride, min(typical_answer - 1, text_length - 1)),
        "max_answer_length": max(config.max_answer_length, min(max(answer_lengths), text_length)),
        "mean_answer_length": float(np.mean(answer_lengths)),
        "allows_no_answer": config.allows_no_answer or any(item.example.answers == () for item in items),
    }
    config.update(fitted | {name: value for name, value in fixed_settings.items() if value is not None})


class TrainingSet:
    """Tokenised examples, from which every epoch draws the same number of windows."""

    def __init__(
        self, items: Sequence[TokenizedExample], windower: Windower, arguments: SamplingArguments
    ) -> None:
        self.windower, self.arguments = windower, arguments
        # Training a question whose answer fits no window as unanswerable would be a false label.
        self.items = [item for item in items if not item.example.answers or self._is_labelled(item)]
        self.excluded_count = len(items) - len(self.items)
        if not self.items or self.excluded_count > len(self.items):
            raise UserError(
                f"no window holds the whole answer of {self.excluded_count:,} of {len(items):,} training "
                f"questions. Raise --max_seq_length ({windower.config.max_seq_length}) or --doc_stride "
                f"({windower.config.doc_stride}), or label shorter answers."
            )
        self.negative_count = round(arguments.negative_fraction * len(self.items))

    def __len__(self) -> int:
        return len(self.all_windows) if self.arguments.all_windows else len(self.items) + self.negative_count

    def select_originals(self) -> "TrainingSet":
        originals = [item for item in self.items if item.example.is_original]
        return TrainingSet(originals, self.windower, self.arguments)

    def draw_windows(self, generator: np.random.Generator) -> list[TrainingWindow]:
        if self.arguments.all_windows:
            return self.all_windows
        positives = [self._draw_positive(item, generator) for item in self.items]
        chosen = [
            self.items[index] for index in generator.permutation(len(self.items))[: self.negative_count]
        ]
        return positives + [
            self._draw_negative(item, generator) or self._draw_positive(item, generator) for item in chosen
        ]

    def collect_token_ids(self) -> np.ndarray:
        """Every token that a window can hold."""
        arrays = {
            id(ids): ids for item in self._list_items() for ids in (item.question_ids, item.passage_ids)
        }
        return np.flatnonzero(
            np.bincount(np.concatenate([*self.windower.template_ids[::2], *arrays.values()]))
        )

    def compute_digest(self) -> str:
        """Changes with anything that changes the windows: text, labels, tokenizer, sizes or sampling."""
        digest = hashlib.sha256()
        for window in self.draw_windows(np.random.default_rng(0)):
            for part in filter(None, (window, window.partner)):
                labels = repr((part.label, part.example.is_original))
                digest.update(labels.encode() + part.window.input_ids.tobytes())
        return digest.hexdigest()

    def _list_items(self) -> Iterator[TokenizedExample]:
        return (part for item in self.items for part in filter(None, (item, item.partner)))

    def _is_labelled(self, item: TokenizedExample) -> bool:
        if self.arguments.all_windows and len(item.passage_ids) > self.windower.get_capacity(item):
            return any(window.get_label(item.answers)[1] != NO_ANSWER for window in self.windower.cut(item))
        return self._get_answer(item) is not None

    def _get_answer(self, item: TokenizedExample) -> TokenSpan | None:
        """The first answer that fits a window."""
        capacity = self.windower.get_capacity(item)
        return next(((first, last) for first, last in item.answers if last - first < capacity), None)

    @cached_property
    def all_windows(self) -> list[TrainingWindow]:
        windows = []
        for item in self.items:
            own = [_label_window(item, window) for window in self.windower.cut(item)]
            if item.partner:
                for window, partner in zip(own, self.windower.cut(item.partner), strict=False):
                    window.partner = _label_window(item.partner, partner)
            windows += own
        return windows

    def _draw_positive(self, item: TokenizedExample, generator: np.random.Generator) -> TrainingWindow:
        """For an unanswerable question, a window anywhere in its passage."""
        token_count = len(item.passage_ids)
        first, last = self._get_answer(item) or (int(generator.random() * token_count),) * 2
        length = self._draw_length(item, last - first + 1, generator)
        start = first - round((length - (last - first + 1)) * generator.uniform(MARGIN, 1 - MARGIN))
        window = _label_window(item, self.windower.create_window(item, start, length))
        if partner := item.partner:
            # A translation keeps the order of sentences, so the same relative range has the same content.
            scale = len(partner.passage_ids) / max(token_count, 1)
            start = round(window.window.first_token * scale)
            length = min(round(min(length, token_count) * scale), self.windower.get_capacity(partner))
            if answer := self._get_answer(partner):
                length = max(length, answer[1] - answer[0] + 1)
                start = min(max(start, answer[1] + 1 - length), answer[0])
            window.partner = _label_window(partner, self.windower.create_window(partner, start, length))
        return window

    def _draw_length(self, item: TokenizedExample, answer_length: int, generator: np.random.Generator) -> int:
        capacity = self.windower.get_capacity(item)
        is_cropped = generator.random() < self.arguments.crop_fraction
        return min(answer_length + CROP_TOKENS, capacity) if is_cropped else capacity

    def _draw_negative(self, item: TokenizedExample, generator: np.random.Generator) -> TrainingWindow | None:
        """Text without the answer: elsewhere in a long passage, else around a rare word of the question."""
        length = self._draw_length(item, 1, generator)
        answers = [span.text.strip() for span in item.example.answers or ()]
        answer_ids = [item.passage_ids[first : last + 1].tobytes() for first, last in item.answers]
        is_long = len(item.passage_ids) > 2 * self.windower.get_capacity(item)
        index = self._passage_indices[item.example.language]
        # A question that is asked of several passages, as of each contract, has an answer in the others too.
        stays_in_passage = is_long or index.is_repeated(item)
        for _ in range(NEGATIVE_ATTEMPT_COUNT):
            if stays_in_passage:
                source, token = item, int(generator.random() * len(item.passage_ids))
            else:
                source, token = index.draw_occurrence(item, generator)
                if source.passage_ids is item.passage_ids or any(
                    a in source.example.context for a in answers
                ):
                    continue
            question = TokenizedExample(item.example, item.question_ids, source.passage_ids, [])
            window = self.windower.create_window(question, token - int(generator.integers(length)), length)
            stop = window.first_token + length
            overlaps = source is item and any(window.first_token <= b and a < stop for a, b in item.answers)
            if not overlaps and not any(ids in window.input_ids.tobytes() for ids in answer_ids):
                return _label_window(question, window)
        return None

    @cached_property
    def _passage_indices(self) -> dict[str, "PassageIndex"]:
        by_language = defaultdict(list)
        for item in self.items:
            by_language[item.example.language].append(item)
        return {language: PassageIndex(items) for language, items in by_language.items()}


class PassageIndex:
    """Finds the occurrences of a token in the passages of some examples."""

    def __init__(self, items: Sequence[TokenizedExample]) -> None:
        self.passages = list({id(item.passage_ids): item for item in items}.values())
        self.starts = np.cumsum([0, *(len(item.passage_ids) for item in self.passages)])
        tokens = np.concatenate([item.passage_ids for item in self.passages])
        self.order = tokens.argsort(kind="stable")
        self.sorted_tokens = tokens[self.order]
        self.passages_by_question = defaultdict(set)
        for item in items:
            self.passages_by_question[item.example.question].add(id(item.passage_ids))

    def is_repeated(self, item: TokenizedExample) -> bool:
        return len(self.passages_by_question[item.example.question]) > 1

    def draw_occurrence(
        self, item: TokenizedExample, generator: np.random.Generator
    ) -> tuple[TokenizedExample, int]:
        """A passage and the index in it of one of the question's tokens, the rarer the likelier."""
        lows, highs = (self.sorted_tokens.searchsorted(item.question_ids, side) for side in ("left", "right"))
        counts_elsewhere = highs - lows - (item.passage_ids[:, None] == item.question_ids).sum(axis=0)
        weights = (counts_elsewhere > 0) / counts_elsewhere.clip(min=1)
        if not weights.any():
            return item, 0
        token = generator.choice(len(weights), p=weights / weights.sum())
        position = self.order[generator.integers(lows[token], highs[token])]
        passage = self.starts.searchsorted(position, "right") - 1
        return self.passages[passage], int(position - self.starts[passage])


def _label_window(item: TokenizedExample, window: Window) -> TrainingWindow:
    return TrainingWindow(item.example, window, window.get_label(item.answers))
