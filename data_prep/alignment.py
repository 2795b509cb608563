"""Encodes a text and its translation, and aligns their tokens.

The constants were chosen on the tuning split of benchmarks/projection.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from data_prep.translation.local import explain_load_errors, use_all_cores
from data_prep.translation.sentences import split_sentences
from tea_qa.models.hardware import DTYPES, get_default_device, get_default_precision
from tea_qa.models.loading import NO_FOREIGN_CODE, suppress_transformers_logging

# Higher layers specialise in the pretraining task, and lose word meaning. This is layer 8 of 12.
RELATIVE_DEPTH = 2 / 3
SENTENCES_PER_BATCH = 16
TEMPERATURE = 0.05
SINKHORN_STEPS = 5
SENTENCE_BONUS = 0.2
DISTANCE_PENALTY = 0.25
NEIGHBOUR_BONUS = 0.1
# Shrinks the mean of a very short text, which is mostly the meaning of its few words.
CENTERING_PRIOR_TOKENS = 3


class Sentence(NamedTuple):
    """`token_ranges` count from `start`. `vectors` are float16, because a document keeps all of them."""

    start: int
    end: int
    token_ranges: np.ndarray
    vectors: np.ndarray


class Tokens(NamedTuple):
    """One row per token: its character range, its centred unit vector, and the index of its sentence."""

    ranges: np.ndarray
    vectors: np.ndarray
    sentence_indices: np.ndarray


class Alignment(NamedTuple):
    """Rows are source tokens and columns target tokens.

    Each row of `forward` sums to 1, as does each column of `backward` and of `balanced`. `balanced` also
    spreads the links evenly over the rows.
    """

    source: Tokens
    target: Tokens
    similarity: np.ndarray
    forward: np.ndarray
    backward: np.ndarray
    balanced: np.ndarray


class TokenEncoder:
    """Computes contextual token vectors in a space that all languages share."""

    def __init__(self, model: str) -> None:
        self.device = get_default_device()
        dtype = DTYPES[get_default_precision(self.device)]
        # Transformers would warn of the upper layers, which are left out on purpose.
        with explain_load_errors(model, "--alignment_model"), suppress_transformers_logging():
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
            config.num_hidden_layers = max(1, round(RELATIVE_DEPTH * config.num_hidden_layers))
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            encoder = AutoModel.from_pretrained(
                model, trust_remote_code=False, config=config, dtype=dtype, **NO_FOREIGN_CODE
            )
        self.encoder = encoder.to(self.device).eval()

    def encode_texts(self, texts: Sequence[tuple[str, str]]) -> list[list[Sentence]]:
        """The sentences of each (text, language), without those that have no tokens."""
        sentences = [
            [(start, text[start:end]) for start, end in split_sentences(text, language)]
            for text, language in texts
        ]
        encoded = self._encode_sentences({sentence for text in sentences for _, sentence in text})
        return [
            [
                Sentence(start, start + len(sentence), *encoded[sentence])
                for start, sentence in text
                if len(encoded[sentence][0])
            ]
            for text in sentences
        ]

    @torch.inference_mode()
    @use_all_cores()
    def _encode_sentences(self, sentences: set[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        encoded = {}
        by_length = sorted(sentences, key=lambda sentence: (len(self.tokenizer.tokenize(sentence)), sentence))
        for start in range(0, len(by_length), SENTENCES_PER_BATCH):
            batch = by_length[start : start + SENTENCES_PER_BATCH]
            inputs = self.tokenizer(
                batch,
                padding=True,
                truncation=True,
                max_length=self.encoder.config.max_position_embeddings - 2,
                return_offsets_mapping=True,
                return_tensors="pt",
            )
            batch_offsets = inputs.pop("offset_mapping").numpy()
            batch_vectors = self.encoder(**inputs.to(self.device)).last_hidden_state.half().cpu().numpy()
            for sentence, offsets, vectors in zip(batch, batch_offsets, batch_vectors, strict=True):
                is_text = offsets[:, 1] > offsets[:, 0]
                encoded[sentence] = offsets[is_text], vectors[is_text]
        return encoded


def align_tokens(source_sentences: Sequence[Sentence], target_sentences: Sequence[Sentence]) -> Alignment:
    """Time and memory are proportional to the product of the two token counts."""
    source, target = _join_sentences(source_sentences), _join_sentences(target_sentences)
    similarity = source.vectors @ target.vectors.T
    sentence_similarity = embed_sentences(source_sentences) @ embed_sentences(target_sentences).T
    source_positions, target_positions = (
        (np.arange(size, dtype=np.float32) + 0.5) / size for size in similarity.shape
    )
    scores = (
        similarity
        + SENTENCE_BONUS * sentence_similarity[np.ix_(source.sentence_indices, target.sentence_indices)]
        - DISTANCE_PENALTY * np.abs(source_positions[:, None] - target_positions)
    )
    # Phrases move as a whole, so a link is likelier when the links around it are.
    logits = (scores + NEIGHBOUR_BONUS * _sum_neighbours(_apply_sinkhorn(scores / TEMPERATURE))) / TEMPERATURE
    forward, backward = apply_softmax(logits, axis=1), apply_softmax(logits, axis=0)
    return Alignment(source, target, similarity, forward, backward, _apply_sinkhorn(logits))


def _join_sentences(sentences: Sequence[Sentence]) -> Tokens:
    vectors = _normalize_rows(np.concatenate([sentence.vectors for sentence in sentences], dtype=np.float32))
    return Tokens(
        np.concatenate([sentence.token_ranges + sentence.start for sentence in sentences]),
        _center_rows(vectors, np.ones(len(vectors))),
        np.repeat(np.arange(len(sentences)), count_tokens(sentences)),
    )


def embed_sentences(sentences: Sequence[Sentence]) -> np.ndarray:
    """The centred unit vector of each sentence."""
    sums = [_normalize_rows(sentence.vectors.astype(np.float32)).sum(axis=0) for sentence in sentences]
    return _center_rows(np.stack(sums), count_tokens(sentences))


def count_tokens(sentences: Sequence[Sentence]) -> np.ndarray:
    return np.array([len(sentence.vectors) for sentence in sentences])


def _center_rows(sums: np.ndarray, token_counts: np.ndarray) -> np.ndarray:
    """Remove from sums of token vectors the text's mean, which is its language and topic, and normalise."""
    shares = token_counts / (token_counts.sum() + CENTERING_PRIOR_TOKENS)
    return _normalize_rows(sums - np.outer(shares.astype(np.float32), sums.sum(axis=0)))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)


def apply_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def _apply_sinkhorn(logits: np.ndarray) -> np.ndarray:
    """Normalise rows and columns in turn, so that no token is aligned to everything."""
    weights = apply_softmax(logits) + 1e-20
    for _ in range(SINKHORN_STEPS):
        weights /= weights.sum(axis=1, keepdims=True)
        weights /= weights.sum(axis=0, keepdims=True)
    return weights


def _sum_neighbours(weights: np.ndarray) -> np.ndarray:
    padded = np.pad(weights, 1)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - weights
