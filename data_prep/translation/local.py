"""Pretrained models on this machine: loading them, and translating with them.

A CPU translates in CTranslate2 with 8-bit weights. A GPU translates in torch, because CTranslate2's
wheels load the cuBLAS of CUDA 12, which torch does not install.
"""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import langcodes
import regex
import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from data_prep.cache import get_cache_path
from data_prep.translation.translator import (
    Translator,
    find_model_choice,
    match_language_code,
    require_language_code,
)
from tea_qa.errors import UserError, escape_control_characters
from tea_qa.models.hardware import get_default_device, get_default_precision, restore_thread_count
from tea_qa.models.loading import NO_FOREIGN_CODE, suppress_transformers_logging

OPUS_MT_LANGUAGES = {"de", "es", "fi", "fr", "it", "nl", "ru", "sv"}
MULTILINGUAL_MODEL = "google/madlad400-3b-mt"
COMPUTE_TYPE = "int8_float32"
MAX_SENTENCE_TOKENS = 510
RETRY_BEAM_SIZE = 4
_OUT_OF_MEMORY = regex.compile(r"out of memory|(failed to|can't) allocate|bad_alloc", regex.IGNORECASE)


@contextmanager
def explain_load_errors(model: str, flag: str) -> Iterator[None]:
    """Transformers reads `.bin` weights with torch's `weights_only`, which refuses to run code."""
    # Otherwise loading them asks the Hub to open a pull request on the model's repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        yield
    except UnpicklingError as error:
        raise UserError(
            f"cannot load {model}: its .bin file is corrupt or holds more than tensors."
        ) from error
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise UserError(f"cannot load {model}: {cause}. Give a Hub name or directory with {flag}.") from error


def get_model_version(model: str) -> str:
    """Changes when a Hub model gets a new commit, or when a directory's files are written again."""
    directory = Path(str(cached_file(model, "config.json"))).parent
    if not Path(model).is_dir():
        return f"{model}@{directory.name}"
    files = sorted(
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in directory.glob("*.*")
    )
    return f"{directory.resolve().name}@{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Only the main process prepares data. Afterwards it shares the cores with the others again."""
    previous_count = torch.get_num_threads()
    restore_thread_count()
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def select_model(choices: Sequence[str], source: str, target: str) -> str:
    is_opus_pair = any({source, target} == {"en", language} for language in OPUS_MT_LANGUAGES)
    default = f"Helsinki-NLP/opus-mt-{source}-{target}" if is_opus_pair else MULTILINGUAL_MODEL
    return find_model_choice(choices, source, target) or default


class LocalTranslator(Translator):
    is_deterministic = True

    def __init__(
        self, source: str, target: str, model: str, beam_size: int = 1, device: str = "auto"
    ) -> None:
        super().__init__(source, target)
        if beam_size < 1:
            raise UserError(f"--translation_beams must be at least 1, not {beam_size}.")
        has_gpu = get_default_device().type == "cuda"
        if device == "cuda" and not has_gpu:
            raise UserError("--translation_device is cuda, but torch finds no usable GPU.")
        self.model, self.beam_size = model, beam_size
        self.device = torch.device("cuda" if has_gpu and device != "cpu" else "cpu")
        self.uses_torch = self.device.type == "cuda"
        # A batch's tokens are its sentences × the longest one's tokens × beams.
        self.batch_size, self.max_batch_tokens = (256, 8192) if self.uses_torch else (64, 2048)
        with explain_load_errors(model, "--translation_model"):
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            self.version = get_model_version(model)
        self.source_prefix, self.target_prefix = self._get_prefixes(config)

    @property
    def name(self) -> str:
        return f"{self.version} beams {self.beam_size}"

    def translate(self, sentences: Sequence[str]) -> list[str | None]:
        return self._translate_in_batches(sentences, self.beam_size)

    def retry(self, sentences: Sequence[str]) -> list[str | None]:
        """Decoding is deterministic, so a second attempt has to decode differently."""
        beam_size = max(RETRY_BEAM_SIZE, self.beam_size)
        return self._translate_in_batches(
            sentences, beam_size, no_repeat_ngram_size=4, repetition_penalty=1.2
        )

    def release(self) -> None:
        vars(self).pop("engine", None)
        torch.cuda.empty_cache()

    def tokenize_source(self, sentence: str) -> list[str]:
        # A literal "</s>" in the text must not end the sentence.
        eos = self.tokenizer.eos_token
        return [*self.source_prefix, *self.tokenizer.tokenize(sentence.replace(eos, " ".join(eos))), eos]

    def _translate_in_batches(
        self, sentences: Sequence[str], beam_size: int, **options: Any
    ) -> list[str | None]:
        sources = {sentence: self.tokenize_source(sentence) for sentence in sentences}
        pending = [sentence for sentence, tokens in sources.items() if len(tokens) <= MAX_SENTENCE_TOKENS]
        pending.sort(key=lambda sentence: len(sources[sentence]), reverse=True)
        decode = self._decode_in_torch if self.uses_torch else self._decode_in_ctranslate2
        eos, translations = self.tokenizer.eos_token, {}
        while pending:
            longest = len(sources[pending[0]])
            batch = pending[: max(1, self.max_batch_tokens // (longest * beam_size))]
            # Enough for any real translation; a looping one stops here, without an end token.
            max_length = min(MAX_SENTENCE_TOKENS, 3 * longest + 10)
            try:
                outputs = decode([sources[sentence] for sentence in batch], beam_size, max_length, **options)
            except (RuntimeError, ValueError, MemoryError) as error:
                if len(batch) > 1 and (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
                    self.max_batch_tokens = len(batch) // 2 * longest * beam_size
                    continue
                advice = " If the GPU is the cause, pass --translation_device cpu." if self.uses_torch else ""
                raise UserError(f"cannot run {self.model}: {error}.{advice}") from error
            for sentence, output in zip(batch, outputs, strict=True):
                if eos in output:
                    tokens = output[len(self.target_prefix) : output.index(eos)]
                    translations[sentence] = self.tokenizer.convert_tokens_to_string(tokens)
            pending = pending[len(batch) :]
        return [translations.get(sentence) for sentence in sentences]

    def _decode_in_ctranslate2(
        self, sources: list[list[str]], beam_size: int, max_length: int, **options: Any
    ) -> list[list[str]]:
        results = self.engine.translate_batch(
            sources,
            target_prefix=[self.target_prefix] * len(sources) if self.target_prefix else None,
            beam_size=beam_size,
            max_decoding_length=max_length,
            return_end_token=True,
            disable_unk=True,
            **options,
        )
        return [result.hypotheses[0] for result in results]

    def _decode_in_torch(
        self, sources: list[list[str]], beam_size: int, max_length: int, **options: Any
    ) -> list[list[str]]:
        to_ids = self.tokenizer.convert_tokens_to_ids
        with suppress_transformers_logging():
            inputs = self.tokenizer.pad({"input_ids": list(map(to_ids, sources))}, return_tensors="pt")
            outputs = self.engine.generate(
                **inputs.to(self.device),
                num_beams=beam_size,
                do_sample=False,
                max_new_tokens=max_length,
                suppress_tokens=[self.tokenizer.unk_token_id],
                forced_bos_token_id=to_ids(self.target_prefix[0]) if self.target_prefix else None,
                **options,
            )
        # The first token starts the decoder, and Marian forces an end token at the limit.
        return [self.tokenizer.convert_ids_to_tokens(row) for row in outputs[:, 1:max_length].tolist()]

    @cached_property
    def engine(self) -> Any:
        """The Transformers model, or its CTranslate2 conversion."""
        if self.uses_torch:
            # Never fp16, in which T5's activations overflow.
            has_bf16 = self.device.type == "cuda" and get_default_precision(self.device) == "bf16"
            dtype = torch.bfloat16 if has_bf16 else torch.float32
            with explain_load_errors(self.model, "--translation_model"), suppress_transformers_logging():
                model = AutoModelForSeq2SeqLM.from_pretrained(
                    self.model, dtype=dtype, trust_remote_code=False, **NO_FOREIGN_CODE
                )
            return model.to(self.device)
        import ctranslate2

        directory = self._convert_model()
        with use_all_cores():
            thread_count = torch.get_num_threads()
        return ctranslate2.Translator(str(directory), compute_type=COMPUTE_TYPE, intra_threads=thread_count)

    def _convert_model(self) -> Path:
        from ctranslate2.converters import TransformersConverter

        class Converter(TransformersConverter):
            def load_tokenizer(self, *arguments: Any, **options: Any) -> Any:
                """Transformers 5 leaves M2M-100's language tokens out of the vocabulary that is converted."""
                tokenizer = super().load_tokenizer(*arguments, **options)
                tokenizer.add_tokens(list(getattr(tokenizer, "lang_token_to_id", ())), special_tokens=True)
                return tokenizer

        directory = get_cache_path("models", self.version)
        with FileLock(directory.with_suffix(".lock")), explain_load_errors(self.model, "--translation_model"):
            if not directory.exists():
                print(f"Converting {escape_control_characters(self.model)} for CTranslate2", file=sys.stderr)
                temporary = directory.with_suffix(".partial")
                Converter(self.model).convert(str(temporary), quantization=COMPUTE_TYPE, force=True)
                temporary.rename(directory)
        return directory

    def _get_prefixes(self, config: PreTrainedConfig) -> tuple[list[str], list[str]]:
        """The tokens that name the languages before the sentence, and before its translation."""
        vocabulary = self.tokenizer.get_vocab()

        def find_tokens(pattern: str) -> dict[str, str]:
            return {
                match[1]: match[0] for match in map(regex.compile(pattern).fullmatch, vocabulary) if match
            }

        def select(language: str, by_code: dict[str, str]) -> str:
            return by_code[require_language_code(language, by_code, self.model)]

        if config.model_type == "marian":
            self._validate_marian_direction()
            tokens = find_tokens(r">>(\w+)<<")
            return [select(self.target, tokens)] if tokens else [], []
        if config.model_type == "m2m_100":
            # M2M-100 and NLLB share an architecture, and differ in their tokenizers.
            tokens = getattr(self.tokenizer, "lang_code_to_token", None) or find_tokens(r"([a-z]{3}_\w{4})")
            return [select(self.source, tokens)], [select(self.target, tokens)]
        if config.model_type == "t5":
            madlad_tokens = find_tokens(r"<2(\w+)>")
            names = madlad_tokens or _get_t5_language_names(config)
            source, target = select(self.source, names), select(self.target, names)
            return self.tokenizer.tokenize(
                target if madlad_tokens else f"translate {source} to {target}:"
            ), []
        raise UserError(
            f"{self.model} is a {config.model_type} model. "
            "--translation_model takes Marian (opus-mt), NLLB, M2M-100, MADLAD-400 and T5 models."
        )

    def _validate_marian_direction(self) -> None:
        declared = self.tokenizer.source_lang, self.tokenizer.target_lang
        for expected, code in zip((self.source, self.target), declared, strict=True):
            # A longer name may stand for a group of languages (ROMANCE, gem, mul), which cannot be checked.
            is_language = code and langcodes.tag_is_valid(code) and len(langcodes.standardize_tag(code)) == 2
            if is_language and not match_language_code(expected, [code]):
                raise UserError(
                    f"{self.model} translates {' to '.join(map(str, declared))}, not {self.source} to "
                    f"{self.target}. For that, pass --translation_model {self.source}-{self.target}=NAME"
                )


def _get_t5_language_names(config: PreTrainedConfig) -> dict[str, str]:
    """T5's config lists its training tasks: translation_en_to_de, "translate English to German: "."""
    names: dict[str, str] = {}
    for task, settings in (getattr(config, "task_specific_params", None) or {}).items():
        codes = regex.fullmatch(r"translation_(\w+)_to_(\w+)", task)
        languages = regex.fullmatch(r"translate (.+) to (.+): ?", settings.get("prefix", ""))
        if codes and languages:
            names.update(zip(codes.groups(), languages.groups(), strict=True))
    return names
