"""Cut a question and its passage into windows of tokens, and label them.

Each passage is tokenised once and cut here. The tokenizer's own overflow loses windows in some releases, and
panics on long questions.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, cast

import numpy as np
from tokenizers import Encoding

from tea_qa.corpus.example import Example, Span
from tea_qa.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

# A window without a whole answer is labelled with its first token.
NO_ANSWER = 0

TokenSpan = tuple[int, int]


@dataclass(slots=True)
class Passage:
    """`character_indices` maps the tokenised text to the context, if characters were removed from it."""

    encoding: Encoding
    ids: np.ndarray
    character_indices: list[int] | None

    def get_character_range(self, token: int) -> tuple[int, int]:
        start, end = cast(tuple[int, int], self.encoding.token_to_chars(token))
        indices = self.character_indices
        return (start, end) if indices is None else (indices[start], indices[max(end - 1, 0)] + 1)

    def shares_start_with_next(self, token: int) -> bool:
        """A bare "▁" has the offset of the next word's first letter."""
        has_next = token + 1 < len(self.ids)
        return has_next and self.get_character_range(token)[0] == self.get_character_range(token + 1)[0]

    def find_tokens(self, answer: Span) -> TokenSpan | None:
        """The answer's first and last token, or None if it has no offset or no token."""
        if answer.start is None:
            return None
        start = answer.start + len(answer.text) - len(answer.text.lstrip())
        end = answer.start + len(answer.text.rstrip())
        # By bisection, as listing all offsets would take longer than the rest of labelling.
        tokens = range(len(self.ids))
        first = bisect_right(tokens, start, key=lambda token: self.get_character_range(token)[1])
        last = bisect_left(tokens, end, key=lambda token: self.get_character_range(token)[0]) - 1
        if first < last and self.shares_start_with_next(first):
            first += 1
        return (first, last) if first <= last else None


@dataclass(slots=True)
class Window:
    """`input_ids[passage_slice]` are the passage's tokens from `first_token` on."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray | None
    passage_slice: slice
    first_token: int

    def get_label(self, answers: Sequence[TokenSpan]) -> TokenSpan:
        """The positions of the first of `answers` that this window holds whole."""
        shift = self.passage_slice.start - self.first_token
        for first, last in answers:
            if first >= self.first_token and last + shift < self.passage_slice.stop:
                return first + shift, last + shift
        return NO_ANSWER, NO_ANSWER


@dataclass(slots=True)
class TokenizedExample:
    example: Example
    question_ids: np.ndarray
    passage_ids: np.ndarray
    answers: list[TokenSpan]
    partner: "TokenizedExample | None" = None


class Windower:
    """Reads the window settings from `config` at each call, so it follows `fit_window_settings`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: "PreTrainedConfig") -> None:
        self.backend, self.config = tokenizer.backend_tokenizer, config
        self.unknown_id = tokenizer.unk_token_id
        self.control_ids = frozenset([*tokenizer.all_special_ids, config.translation_tag_id]) - {
            self.unknown_id
        }
        self.is_deleted = cache(self._is_deleted)

        # The special tokens around a pair differ by family, so they are read from the encoding of one.
        self._reset_backend()
        template = self.backend.encode("a", "a")
        parts = template.sequence_ids
        question, passage = ([i for i, part in enumerate(parts) if part == index] for index in (0, 1))
        cuts = [question[0], question[-1] + 1, passage[0], passage[-1] + 1]
        self.template_ids = np.split(np.array(template.ids, np.int32), cuts)
        self.template_types = np.split(np.array(template.type_ids, np.int8), cuts)
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names
        self.text_length = config.max_seq_length - parts.count(None)
        if self.text_length < 3:
            raise UserError(f"--max_seq_length {config.max_seq_length} leaves no room for text")

    def tokenize(self, examples: Sequence[Example]) -> list[tuple[TokenizedExample, Passage]]:
        self._reset_backend()
        contexts = list(dict.fromkeys(example.context for example in examples))
        texts = [self._remove_deleted_characters(context) for context in contexts]
        encodings = self.backend.encode_batch([text for text, _ in texts], add_special_tokens=False)
        passages = {
            context: Passage(encoding, self._get_ids(encoding), indices)
            for context, encoding, (_, indices) in zip(contexts, encodings, texts, strict=True)
        }
        questions = self.backend.encode_batch_fast([e.question for e in examples], add_special_tokens=False)
        results = []
        for example, question in zip(examples, questions, strict=True):
            passage, question_ids = passages[example.context], self._get_ids(question)
            if not example.is_original and self.config.translation_tag_id is not None:
                question_ids = np.insert(question_ids, 0, self.config.translation_tag_id)
            answers = list(filter(None, map(passage.find_tokens, example.answers or ())))
            results.append((TokenizedExample(example, question_ids, passage.ids, answers), passage))
        return results

    def cut(self, tokenized: TokenizedExample) -> list[Window]:
        """Overlapping windows that cover the passage."""
        capacity = self.get_capacity(tokenized)
        # The overlap yields to a long question, so that each window still advances by an eighth.
        overlap = min(self.config.doc_stride, capacity - max(capacity // 8, 1))
        token_count = len(tokenized.passage_ids)
        return [
            self.create_window(tokenized, first, min(capacity, token_count - first))
            for first in range(0, max(token_count - overlap, 1), capacity - overlap)
        ]

    def get_capacity(self, tokenized: TokenizedExample) -> int:
        """The number of passage tokens that fit beside the question."""
        return self.text_length - len(self._get_question(tokenized))

    def create_window(self, tokenized: TokenizedExample, first: int, length: int) -> Window:
        """The window of `length` passage tokens from `first`, shifted to lie within the passage."""
        question = self._get_question(tokenized)
        first = max(min(first, len(tokenized.passage_ids) - length), 0)
        part = tokenized.passage_ids[first : first + length]
        prefix, _, separator, _, suffix = self.template_ids
        start = len(prefix) + len(question) + len(separator)
        types = self._build_token_types(len(question), len(part)) if self.has_token_types else None
        input_ids = np.concatenate([prefix, question, separator, part, suffix])
        return Window(input_ids, types, slice(start, start + len(part)), first)

    def _get_question(self, tokenized: TokenizedExample) -> np.ndarray:
        return tokenized.question_ids[: self.config.max_question_length or self.text_length // 3]

    def _reset_backend(self) -> None:
        """A saved tokenizer, or any call of it, can leave these enabled."""
        self.backend.no_truncation()
        self.backend.no_padding()

    def _build_token_types(self, question_length: int, passage_length: int) -> np.ndarray:
        prefix, question, separator, passage, suffix = self.template_types
        return np.concatenate(
            [
                prefix,
                question[:1].repeat(question_length),
                separator,
                passage[:1].repeat(passage_length),
                suffix,
            ]
        )

    def _is_deleted(self, character: str) -> bool:
        normalizer = self.backend.normalizer
        return bool(normalizer) and normalizer.normalize_str(f"a{character}a") == normalizer.normalize_str(
            "aa"
        )

    def _remove_deleted_characters(self, text: str) -> tuple[str, list[int] | None]:
        """SentencePiece's normaliser shifts all later offsets when it deletes a leading character."""
        deleted = (
            () if text.isprintable() else {c for c in set(text) if not c.isprintable() and self.is_deleted(c)}
        )
        if not deleted:
            return text, None
        indices = [index for index, character in enumerate(text) if character not in deleted]
        return "".join(text[index] for index in indices), [*indices, len(text)]

    def _get_ids(self, encoding: Encoding) -> np.ndarray:
        """A literal `</s>` or `<pad>` in the text must not act as that control token."""
        ids = encoding.ids
        if not self.control_ids.isdisjoint(ids) and self.unknown_id is not None:
            ids = [self.unknown_id if token in self.control_ids else token for token in ids]
        return np.array(ids, np.int32)
