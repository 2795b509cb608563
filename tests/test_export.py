"""Exports and int8. Each conversion to ONNX takes seconds, so the tests share them."""

import json
import shutil
import sys
from dataclasses import replace

import families
import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoTokenizer

import tea_cli
from tea_qa import Reader
from tea_qa.errors import UserError
from tea_qa.models import onnx_export
from tea_qa.models.loading import load_config, load_model, load_tokenizer, save_model

PAIRS = [(example.question, example.context) for example in tiny.create_examples("en", 24, seed=5)]
QUESTION, CONTEXT = PAIRS[0]
SETTINGS = {"doc_stride": 8, "max_answer_length": 40, "calibration": {"slope": 0.5, "intercept": -1.0}}
LIST_HEAVY_IMPORTS = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
import tea_cli
tea_cli.main(sys.argv[1:])
print({"torch", "transformers", "onnxruntime"} & sys.modules.keys(), os.environ["ORT_DISABLE_TELEMETRY"])
"""


def write_tea_model(directory, checkpoint, head_scale=1, **settings):
    config = load_config(checkpoint, 48, **{"projection": "otp"} | SETTINGS | settings)
    torch.manual_seed(0)
    model = tiny.perturb_weights(load_model(checkpoint, config, for_training=True))
    model.config.calibration = SETTINGS["calibration"]
    if head_scale != 1:
        model.qa_outputs.weight.data *= head_scale
    save_model(model, load_tokenizer(checkpoint), directory)
    return directory


def export_model(model, output_directory, *flags):
    tea_cli.main(["export", "--model", str(model), "--output_dir", str(output_directory), *flags])
    return output_directory


def encode_pairs(directory, pairs):
    return AutoTokenizer.from_pretrained(directory)(
        *map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt"
    )


@torch.no_grad()
def compute_torch_logits(directory, batch):
    output = AutoModelForQuestionAnswering.from_pretrained(directory)(**batch)
    return torch.stack([output.start_logits, output.end_logits])[:, batch["attention_mask"].bool()].numpy()


def compute_onnx_logits(path, batch):
    outputs = onnxruntime.InferenceSession(path).run(None, {key: ids.numpy() for key, ids in batch.items()})
    return np.stack(outputs)[:, batch["attention_mask"].bool()]


def compute_relative_error(actual, expected):
    return (actual - expected).std() / expected.std(axis=1).mean()


def answer_pairs(model, **options):
    return list(Reader.from_pretrained(model, device="cpu", **options).answer_all(PAIRS))


def assert_same_answers(actual, expected):
    assert actual == [replace(answer, score=pytest.approx(answer.score, abs=1e-4)) for answer in expected]


@pytest.fixture(scope="module")
def tea_model(tiny_checkpoint, tmp_path_factory):
    return write_tea_model(tmp_path_factory.mktemp("tea"), tiny_checkpoint)


@pytest.fixture(scope="module")
def exports(tea_model, tmp_path_factory):
    return {
        name: export_model(tea_model, tmp_path_factory.mktemp(name), "--format", name)
        for name in ("transformers", "onnx")
    }


@pytest.fixture(scope="module")
def int8_reader(tea_model):
    return Reader.from_pretrained(tea_model, dtype="int8")


def test_the_transformers_export_is_a_stock_model_with_the_same_logits(tea_model, exports):
    directory = exports["transformers"]
    config = tiny.read_json(directory / "config.json")
    assert (config["model_type"], config["num_hidden_layers"]) == ("xlm-roberta", 3)
    assert "auto_map" not in config and not list(directory.glob("*.py"))
    batch = encode_pairs(directory, PAIRS)
    np.testing.assert_allclose(
        compute_torch_logits(directory, batch), compute_torch_logits(tea_model, batch), atol=1e-5
    )


@pytest.mark.parametrize("pairs", [PAIRS[:1], PAIRS[:2], PAIRS, [(QUESTION, "is " * 490)]], ids=len)
def test_onnx_runtime_gives_the_same_logits_for_any_batch_size_and_length(tea_model, exports, pairs):
    batch = encode_pairs(exports["onnx"], pairs)
    actual = compute_onnx_logits(exports["onnx"] / "model.onnx", batch)
    np.testing.assert_allclose(actual, compute_torch_logits(tea_model, batch), atol=1e-4)


@pytest.mark.parametrize("name", ["transformers", "onnx"])
def test_reader_gives_the_same_calibrated_answers_from_an_export(tea_model, exports, name):
    assert_same_answers(answer_pairs(exports[name], dtype="fp32"), answer_pairs(tea_model, dtype="fp32"))
    assert (
        tiny.read_json(exports[name] / "config.json").items() >= (SETTINGS | {"max_seq_length": 48}).items()
    )


@pytest.mark.parametrize("name", ["transformers", "onnx"])
def test_an_export_refuses_translated_text(exports, name):
    with pytest.raises(UserError, match="reads only original text"):
        Reader.from_pretrained(exports[name]).answer(QUESTION, CONTEXT, is_original=False)


def test_an_export_contains_no_local_path(tea_model, exports):
    for path in [path for directory in exports.values() for path in directory.iterdir()]:
        for local_path in (tea_model.parent, tiny.ROOT, sys.prefix):
            assert str(local_path).encode() not in path.read_bytes(), path


def test_haystack_gives_the_same_answers(tiny_checkpoint, tmp_path):
    from haystack import Document
    from haystack_integrations.components.readers.transformers import TransformersExtractiveReader

    # Haystack has no length penalty, which changes nothing if the model is confident.
    model = write_tea_model(tmp_path / "tea", tiny_checkpoint, head_scale=1000)
    directory = export_model(model, tmp_path / "stock")
    haystack_reader = TransformersExtractiveReader(str(directory), no_answer=False, calibration_factor=1e-4)
    haystack_reader.warm_up()
    reader = Reader.from_pretrained(model, dtype="fp32")
    pairs = [(question, context[:100].rpartition(".")[0]) for question, context in PAIRS]
    actual = [haystack_reader.run(q, [Document(content=c)])["answers"][0].data.strip() for q, c in pairs]
    assert actual == [answer.text for answer in reader.answer_all(pairs)]


@pytest.mark.parametrize("settings", [{"projection": "top"}, {"projection": "all"}, {"projection": "none"}])
def test_each_projection_exports_the_route_of_original_text(tiny_checkpoint, tmp_path, settings):
    model = write_tea_model(tmp_path / "tea", tiny_checkpoint, **settings)
    assert_same_answers(answer_pairs(export_model(model, tmp_path / "stock")), answer_pairs(model))


def test_bert_with_a_projection_layer_becomes_a_stock_bert(tmp_path, monkeypatch):
    monkeypatch.setitem(families.CONFIGS["bert"], "intermediate_size", 128)
    model = write_tea_model(tmp_path / "tea", families.write_checkpoint(tmp_path / "bert", "bert"))
    directory = export_model(model, tmp_path / "stock")
    config = AutoConfig.from_pretrained(directory)
    assert (config.model_type, config.num_hidden_layers) == ("bert", 4)
    assert_same_answers(answer_pairs(directory, dtype="fp32"), answer_pairs(model, dtype="fp32"))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (None, {"projection_init": "identity"}, "--projection_init identity.*Use --format onnx"),
        (None, {"projection_layer": "mlp"}, "--projection_layer mlp.*Use --format onnx"),
        ("modernbert", {}, "no stock form.*a modernbert encoder"),
        ("bert", {}, "no stock form.*a bert encoder"),  # Its feed-forward block is narrower than the layer's.
        (None, {"fusion_layers": [0, 2]}, "trained with FILTER"),
    ],
)
def test_a_variant_without_a_stock_form_is_refused(tiny_checkpoint, tmp_path, family, settings, message):
    checkpoint = families.write_checkpoint(tmp_path / family, family) if family else tiny_checkpoint
    with pytest.raises(SystemExit, match=message):
        export_model(write_tea_model(tmp_path / "tea", checkpoint, **settings), tmp_path / "stock")
    assert not list(tmp_path.glob("stock/*"))


def test_export_overwrites_nothing(tea_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output_directory in (tea_model, tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(SystemExit, match="exists. Name a new or an empty directory"):
            export_model(tea_model, output_directory)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_impossible_export_is_refused(tea_model, exports, tmp_path):
    with pytest.raises(SystemExit, match="int8 needs --format onnx"):
        export_model(tea_model, tmp_path, "--precision", "int8")
    with pytest.raises(SystemExit, match="is an ONNX export"):
        export_model(exports["onnx"], tmp_path)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_int8_logits_are_near_fp32_for_each_encoder_family(family, tmp_path):
    checkpoint = families.write_checkpoint(tmp_path / family, family)
    model = write_tea_model(tmp_path / "tea", checkpoint, projection_init="identity")
    directory = export_model(model, tmp_path / "int8", "--format", "onnx", "--precision", "int8")
    batch = encode_pairs(directory, PAIRS[:5])
    actual = compute_onnx_logits(directory / "model.onnx", batch)
    assert 1e-4 < compute_relative_error(actual, compute_torch_logits(model, batch)) < 0.15
    answers = [answer_pairs(path) for path in (directory, model)]
    assert [a.score for a in answers[0]] == pytest.approx([a.score for a in answers[1]], abs=0.01)


def test_int8_stays_accurate_with_an_outlier_channel(tiny_checkpoint, tmp_path):
    model = AutoModelForQuestionAnswering.from_pretrained(write_tea_model(tmp_path, tiny_checkpoint))
    # The same function, with one channel of the attention's output 100 times as large.
    for layer in model.roberta.encoder.layer:
        layer.attention.self.value.weight.data[0] *= 100
        layer.attention.self.value.bias.data[0] *= 100
        layer.attention.output.dense.weight.data[:, 0] /= 100
    model.save_pretrained(tmp_path)
    batch = encode_pairs(tmp_path, PAIRS)
    actual = compute_onnx_logits(Reader.from_pretrained(tmp_path, dtype=torch.int8).model.path, batch)
    assert compute_relative_error(actual, compute_torch_logits(tmp_path, batch)) < 0.05


def test_a_conversion_that_changes_the_logits_is_refused(tea_model, exports):
    batch = dict(encode_pairs(tea_model, PAIRS[:2]))
    logits = onnx_export.LogitsModel(AutoModelForQuestionAnswering.from_pretrained(tea_model))(batch)
    swapped_logits = torch.stack(logits[::-1]).detach().numpy()
    with pytest.raises(UserError, match="cannot be converted to ONNX in int8"):
        onnx_export._validate_logits(exports["onnx"] / "model.onnx", batch, swapped_logits, "int8")


def test_int8_answers_do_not_depend_on_the_batch_or_the_thread_count(tea_model, int8_reader, monkeypatch):
    expected = [int8_reader.answer(*pair) for pair in PAIRS]
    assert list(int8_reader.answer_all(PAIRS)) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert answer_pairs(tea_model, dtype="int8") == expected


def test_a_conversion_is_cached_by_the_content_of_the_model(tea_model, int8_reader, tmp_path, monkeypatch):
    def interrupt_conversion(name, precision, directory):
        shutil.copytree(int8_reader.model.path.parent, directory, dirs_exist_ok=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(onnx_export, "write_onnx_model", interrupt_conversion)
    model = shutil.copytree(tea_model, tmp_path / "copy")
    (model / "answers.json").write_text("{}")
    assert Reader.from_pretrained(model, dtype="int8").model.path == int8_reader.model.path
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        original = (model / name).read_bytes()
        (model / name).write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        for _ in range(2):  # An interrupted conversion is not reused.
            with pytest.raises(KeyboardInterrupt):
                Reader.from_pretrained(model, dtype="int8")
        (model / name).write_bytes(original)


def test_cached_int8_imports_neither_torch_nor_transformers_and_disables_telemetry(tea_model, int8_reader):
    flags = ["--model", tea_model, "--precision", "int8", "--question", QUESTION, "--context", CONTEXT]
    output = tiny.wait_for_process(tiny.start_python("-c", LIST_HEAVY_IMPORTS, "predict", *flags))
    line, imports = output.splitlines()
    assert json.loads(line)["score"] == int8_reader.answer(QUESTION, CONTEXT).score
    assert imports == "{'onnxruntime'} 1"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda"}, "run on the CPU, got device 'cuda'"), ({"dtype": "int8"}, "was exported in fp32")],
)
def test_an_onnx_export_refuses_another_device_or_precision(exports, options, message):
    with pytest.raises(UserError, match=message):
        Reader.from_pretrained(exports["onnx"], **options)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json"])
def test_a_truncated_onnx_export_is_reported(exports, tmp_path, name):
    path = shutil.copytree(exports["onnx"], tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="cannot load the model"):
        Reader.from_pretrained(path.parent)


def test_a_missing_extra_is_named(tea_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"pip install '.\[onnx\]'"):
        Reader.from_pretrained(tea_model, dtype="int8")
