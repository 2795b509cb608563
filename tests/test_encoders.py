"""Encoder families other than XLM-R, against their stock models."""

import json

import families
import pytest
import tiny
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from modeling_tea import TEAForQuestionAnswering
from tea_qa import Reader
from tea_qa.errors import UserError
from tea_qa.models.attention import pack_windows
from tea_qa.models.loading import copy_model, load_config, load_model, load_tokenizer
from tea_qa.windows import Windower

EXAMPLES = tiny.create_examples("en", 4) + tiny.create_examples("ru", 3, is_original=False)
FLAGS = [example.is_original for example in EXAMPLES]


@pytest.fixture(scope="module", params=families.FAMILIES)
def checkpoint(request, tmp_path_factory):
    return families.write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def encode_padded(checkpoint):
    questions, contexts = zip(*((e.question, e.context) for e in EXAMPLES), strict=True)
    return AutoTokenizer.from_pretrained(checkpoint)(questions, contexts, padding=True, return_tensors="pt")


def get_logits(output, mask=None):
    logits = torch.stack([output.start_logits, output.end_logits], dim=-1)
    return logits[0] if mask is None else logits[mask.bool()]


def test_reader_computes_the_stock_logits(checkpoint):
    batch = encode_padded(checkpoint)
    expected = get_logits(
        AutoModelForQuestionAnswering.from_pretrained(checkpoint)(**batch), batch["attention_mask"]
    )
    reader = Reader.from_pretrained(checkpoint, device="cpu", dtype=torch.float32)
    windows = [reader.windower.cut(item) for item, _ in reader.windower.tokenize(EXAMPLES)]
    actual = torch.cat([torch.tensor(array.T) for array in reader.compute_logits(EXAMPLES, windows)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_no_model_would_download_gpu_kernels(checkpoint, tiny_checkpoint):
    for name in (checkpoint, tiny_checkpoint):
        model = load_model(name, load_config(name), for_training=True)
        modules = [*model.modules(), *copy_model(model).modules()]
        assert not any(getattr(module, "use_kernels", False) for module in modules)


def test_reader_in_bf16_is_near_fp32(checkpoint):
    exact, rounded = (
        Reader.from_pretrained(checkpoint, device="cpu", dtype=dtype).answer("Where?", EXAMPLES[0].context)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded.score != exact.score and rounded.score == pytest.approx(exact.score, rel=0.1)


def test_labels_point_at_the_answers_tokens(checkpoint):
    tokenizer = load_tokenizer(checkpoint)
    windows = tiny.create_training_windows(EXAMPLES, Windower(tokenizer, load_config(checkpoint)))
    labelled = [item.window.input_ids[item.label[0] : item.label[1] + 1].tolist() for item in windows]
    assert labelled == [
        tokenizer(f" {e.answers[0].text}", add_special_tokens=False)["input_ids"] for e in EXAMPLES
    ]


def test_packed_and_padded_rows_take_the_same_routes_and_gradients(checkpoint):
    config = load_config(checkpoint, projection="otp")
    model, batch = load_model(checkpoint, config, for_training=True), encode_padded(checkpoint)
    windows = tiny.create_training_windows(EXAMPLES, Windower(load_tokenizer(checkpoint), config))
    packed = get_logits(model(**pack_windows([w.window for w in windows], FLAGS, config, model.device)))
    padded = get_logits(model(**batch, is_original=FLAGS), batch["attention_mask"])
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.square().mean(), model.parameters()) for each in (packed, padded)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)

    stock = AutoModelForQuestionAnswering.from_pretrained(checkpoint)(**batch)
    is_changed = ~torch.isclose(padded, get_logits(stock, batch["attention_mask"]), atol=1e-4).all(dim=1)
    assert [bool(row.any()) for row in is_changed.split(batch["attention_mask"].sum(1).tolist())] == FLAGS


@pytest.mark.parametrize("method", ["tea", "stt", "tag", "tst", "grl"])
def test_each_method_trains_and_its_model_reloads(checkpoint, tiny_data, tmp_path, method):
    flags = tiny.get_run_flags(checkpoint, tiny_data, tmp_path)
    tiny.run_training(*flags, "--method", method, "--max_steps", 2)
    loaded = AutoModelForQuestionAnswering.from_pretrained(tmp_path)
    stock = AutoModelForQuestionAnswering.from_pretrained(checkpoint)
    needs_tea_class = method in ("tea", "tag")
    assert type(loaded) is (TEAForQuestionAnswering if needs_tea_class else type(stock))
    assert (tmp_path / "modeling_tea.py").exists() == needs_tea_class
    trained_head = (loaded.qa_model if needs_tea_class else loaded).state_dict().popitem()[1]
    torch.testing.assert_close(trained_head, stock.state_dict().popitem()[1], atol=0.01, rtol=0)

    reader, examples = Reader.from_pretrained(tmp_path, dtype=torch.float32), tiny.create_examples("ru", 7, 2)
    assert reader.model.config.max_seq_length == 48
    answers = reader.answer_all((example.question, example.context) for example in examples)
    assert [a.text for a in answers] == list(tiny.read_json(tmp_path / "predictions/ru.json").values())


def test_from_pretrained_adds_the_layer_to_a_stock_checkpoint(checkpoint, tmp_path):
    model, batch = TEAForQuestionAnswering.from_pretrained(checkpoint), encode_padded(checkpoint)
    stock = AutoModelForQuestionAnswering.from_pretrained(checkpoint)(**batch).start_logits
    assert torch.equal(model(**batch, is_original=[False] * len(FLAGS)).start_logits, stock)
    assert not torch.allclose(model(**batch).start_logits, stock, atol=1e-4)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForQuestionAnswering.from_pretrained(tmp_path)
    assert torch.equal(reloaded(**batch).start_logits, model(**batch).start_logits)


def test_an_architecture_without_a_question_answering_head_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(UserError, match="'vit' model, which has no question answering head"):
        load_config(tmp_path)
