import fractions
import os
import shutil

import ctranslate2
import psutil
import pytest
import torch
from safetensors.torch import load_file
from translation.tiny_translators import FAMILIES, PHRASES, train_checkpoint

from data_prep.alignment import TokenEncoder
from data_prep.translation.local import MULTILINGUAL_MODEL, LocalTranslator, select_model
from tea_qa.errors import UserError

GERMAN = PHRASES["de"]
both_engines = pytest.mark.parametrize("uses_torch", [False, True], ids=["ctranslate2", "torch"])


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory):
    return train_checkpoint(request.param, tmp_path_factory.mktemp("translator"))


@pytest.fixture(scope="module")
def marian_checkpoint(tmp_path_factory):
    return train_checkpoint("marian", tmp_path_factory.mktemp("marian"))


def create_translator(checkpoint, target="de", uses_torch=False):
    """With `uses_torch`, the GPU's code path runs on the CPU."""
    translator = LocalTranslator("en", target, str(checkpoint), device="cpu")
    translator.uses_torch = uses_torch
    return translator


def copy_with_bin_weights(checkpoint, directory, **extra_entries):
    shutil.copytree(checkpoint, directory)
    torch.save(load_file(directory / "model.safetensors") | extra_entries, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    return str(directory)


@both_engines
def test_each_family_reproduces_its_phrase_book(checkpoint, uses_torch, capsys):
    for language, book in PHRASES.items():
        translator = create_translator(checkpoint, language, uses_torch)
        assert translator.translate(list(book)) == list(book.values())
        assert translator.retry(list(book)) == list(book.values())
    assert capsys.readouterr().err.count("Converting") == (0 if uses_torch else 1)
    assert translator.translate(["cat " * 600, "a dog runs"]) == [None, book["a dog runs"]]
    assert translator.tokenize_source("a </s> dog").count("</s>") == 1


@both_engines
def test_output_that_reaches_the_length_limit_is_none(marian_checkpoint, uses_torch, monkeypatch):
    translator = create_translator(marian_checkpoint, uses_torch=uses_torch)
    name = "_decode_in_torch" if uses_torch else "_decode_in_ctranslate2"
    decode = getattr(translator, name)
    monkeypatch.setattr(
        translator, name, lambda sources, beam_size, max_length: decode(sources, beam_size, 3)
    )
    assert translator.translate(["a dog runs"]) == [None]


@pytest.mark.parametrize("pair", [("en", "te"), ("te", "de")])
def test_unsupported_pair_is_rejected(checkpoint, pair):
    with pytest.raises(UserError, match="does not translate the language 'te'|not te to de"):
        LocalTranslator(*pair, checkpoint)


def test_other_models_are_rejected(tiny_checkpoint, tmp_path):
    with pytest.raises(UserError, match="is a xlm-roberta model"):
        create_translator(tiny_checkpoint)
    with pytest.raises(UserError, match="cannot load"):
        create_translator(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_rejected():
    with pytest.raises(UserError, match="no usable GPU"):
        LocalTranslator("en", "de", "never/loaded", device="cuda")


@both_engines
def test_bin_weights_load_unless_they_hold_objects(marian_checkpoint, uses_torch, tmp_path):
    model = copy_with_bin_weights(marian_checkpoint, tmp_path / "tensors")
    assert create_translator(model, uses_torch=uses_torch).translate(list(GERMAN)) == list(GERMAN.values())
    model = copy_with_bin_weights(marian_checkpoint, tmp_path / "objects", ratio=fractions.Fraction(1, 2))
    with pytest.raises(UserError, match="more than tensors"):
        create_translator(model, uses_torch=uses_torch).translate(list(GERMAN))


def test_alignment_model_loads_bin_weights(tiny_checkpoint, tmp_path):
    models = [str(tiny_checkpoint), copy_with_bin_weights(tiny_checkpoint, tmp_path / "tensors")]
    (expected,), (actual,) = (TokenEncoder(model).encode_texts([("the fox", "en")]) for model in models)
    assert (actual[0].vectors == expected[0].vectors).all()


def test_batches_are_limited_by_tokens_and_shrink_when_memory_runs_out(marian_checkpoint, monkeypatch):
    translator = create_translator(marian_checkpoint)
    decode, token_counts, memory_limit = translator._decode_in_ctranslate2, [], 300

    def decode_within_limit(sources, *arguments):
        token_counts.append(len(sources) * max(map(len, sources)))
        if token_counts[-1] > memory_limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return decode(sources, *arguments)

    monkeypatch.setattr(translator, "_decode_in_ctranslate2", decode_within_limit)
    long_sentences = ["cat " * count for count in range(60, 100)]
    assert translator.translate([*GERMAN, *long_sentences])[:2] == list(GERMAN.values())
    assert memory_limit < token_counts[0] <= 2048
    assert max(token_counts[3:]) <= memory_limit
    memory_limit = 1
    with pytest.raises(UserError, match="out of memory"):
        translator.translate(list(GERMAN))


@pytest.mark.parametrize("variable", ["ACCELERATE_DYNAMO_BACKEND", "LOCAL_WORLD_SIZE", "UNRELATED"])
def test_all_cores_are_used_under_a_launcher(marian_checkpoint, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(6), raising=False)
    monkeypatch.setattr(ctranslate2, "Translator", lambda directory, **options: options)
    torch.set_num_threads(1)
    assert create_translator(marian_checkpoint).engine["intra_threads"] == (
        1 if variable == "UNRELATED" else 6
    )
    assert torch.get_num_threads() == 1


def test_select_model():
    assert select_model([], "de", "en") == "Helsinki-NLP/opus-mt-de-en"
    assert select_model([], "en", "sw") == select_model([], "de", "fr") == MULTILINGUAL_MODEL
    assert select_model(["general", "EN-deu=specific"], "en", "de") == "specific"
    assert select_model(["general", "EN-deu=specific"], "de", "en") == "general"
