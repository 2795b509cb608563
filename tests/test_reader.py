import json
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, XLMRobertaForQuestionAnswering

from tea_qa import Reader
from tea_qa.corpus.example import MAX_PASSAGE_CHARACTERS, Example
from tea_qa.corpus.reading import read_corpus
from tea_qa.decoding import Answer
from tea_qa.errors import UserError

QUESTION = "Where is the fox?"
CONTEXT = "the owl is in tower. the fox is in cave. the bee is in field."
PAIRS = [(example.question, example.context) for example in tiny.create_examples("en", 12, seed=5)]
EDGE_CASE_TEXTS = [
    *["the", "fox", ".", "é", "😀", "कि", "ก้", "</s>", "<pad>", "ﬁ"],
    " ",
    "\r\n",
    "\u0301",
    "\u200d",
    "\u00a0",
    "\x00",
]
TEXTS = st.lists(st.sampled_from(EDGE_CASE_TEXTS) | st.characters(codec="utf-8"), max_size=80).map("".join)


@pytest.fixture(scope="module")
def reader(trained_run):
    return Reader.from_pretrained(trained_run, device="cpu", dtype=torch.float32)


@pytest.fixture(scope="module")
def stock_model(tiny_checkpoint, tmp_path_factory):
    directory = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("stock") / "qa")
    torch.manual_seed(0)
    XLMRobertaForQuestionAnswering.from_pretrained(tiny_checkpoint).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def cave_reader(stock_model):
    """Its logits peak at the word "cave"."""
    reader = Reader.from_pretrained(stock_model, device="cpu", dtype="fp32")
    token_id = AutoTokenizer.from_pretrained(stock_model).convert_tokens_to_ids("▁cave")
    reader.model.roberta.embeddings.word_embeddings.weight[token_id, 0] = 100
    reader.model.qa_outputs.weight.zero_()[:, 0] = 10
    return reader


@torch.no_grad()
def assert_logits_match_the_auto_class(reader, directory, **inputs):
    """Its padded route shares no windowing or packing with Reader."""
    encoded = AutoTokenizer.from_pretrained(directory)(QUESTION, CONTEXT, return_tensors="pt")
    output = AutoModelForQuestionAnswering.from_pretrained(directory)(**encoded, **inputs)
    examples = [Example("1", "en", QUESTION, CONTEXT, None, *inputs.get("is_original", ()))]
    [logits] = reader.compute_logits(
        examples, [reader.windower.cut(reader.windower.tokenize(examples)[0][0])]
    )
    torch.testing.assert_close(torch.tensor(logits), torch.cat([output.start_logits, output.end_logits]))


@pytest.mark.parametrize("is_original", [True, False])
def test_the_logits_are_those_of_the_texts_route(reader, trained_run, is_original):
    assert_logits_match_the_auto_class(reader, trained_run, is_original=[is_original])


def test_text_counts_as_original_unless_told_otherwise(reader):
    assert reader.answer(QUESTION, CONTEXT) == reader.answer(QUESTION, CONTEXT, is_original=True)
    assert reader.answer(QUESTION, CONTEXT) != reader.answer(QUESTION, CONTEXT, is_original=False)


def test_a_stock_checkpoint_gives_the_stock_logits(stock_model):
    reader = Reader.from_pretrained(stock_model, device="cpu", dtype="fp32")
    assert_logits_match_the_auto_class(reader, stock_model)


def test_the_passage_with_the_highest_logits_has_the_answer(cave_reader):
    contexts = ["the owl is in tower.", "", "is " * 3000 + "cave", "the bee is in field."]
    first, second = cave_reader.answer_from_contexts(QUESTION, iter(contexts), top_k=2)
    assert (first.text, first.start, first.context_index) == ("cave", 9000, 2)
    assert first.score > second.score
    assert contexts[second.context_index][second.start : second.end] == second.text


def test_one_passage_in_a_list_gets_the_same_answers_and_none_gets_an_empty_one(reader):
    assert reader.answer_from_contexts(QUESTION, [CONTEXT], 3) == reader.top_answers(QUESTION, CONTEXT, 3)
    assert reader.answer_from_contexts(QUESTION, []) == [Answer("", 0, 0, 0.0)]


def test_min_score_withholds_the_answers_below_it(reader, trained_run):
    ranked = reader.top_answers(QUESTION, CONTEXT, 5)
    for min_score, expected in [(ranked[1].score, ranked[:2]), (1, [Answer("", 0, 0, 0.0)])]:
        abstaining_reader = Reader.from_pretrained(
            trained_run, device="cpu", dtype="fp32", min_score=min_score
        )
        assert abstaining_reader.top_answers(QUESTION, CONTEXT, 5) == expected


def test_windows_are_those_of_training(reader):
    assert (reader.windower.config.max_seq_length, reader.windower.config.doc_stride) == (48, 8)


@settings(max_examples=150)
@given(question=TEXTS, context=TEXTS, k=st.integers(1, 6))
def test_answers_are_distinct_ranked_and_trimmed_slices_of_any_text(reader, question, context, k):
    answers = reader.top_answers(question, context, k)
    assert 1 <= len({answer.text for answer in answers}) == len(answers) <= k
    assert [answer.score for answer in answers] == sorted((answer.score for answer in answers), reverse=True)
    for answer in answers:
        assert context[answer.start : answer.end] == answer.text == answer.text.strip()
        assert 0 <= answer.score <= 1
        for cut in (answer.start, answer.end):
            if answer.text and 0 < cut < len(context) and not context[cut - 1].isspace():
                assert not unicodedata.category(context[cut]).startswith("M")


@pytest.mark.parametrize("context", ["", " \n\t"])
def test_an_empty_passage_gives_an_empty_answer(reader, context):
    [answer] = reader.top_answers(QUESTION, context, 3)
    assert (answer.text, answer.start, answer.end, answer.score) == ("", 0, 0, 0.0)


def test_a_long_question_is_cut_at_its_end(reader):
    question = QUESTION * 20
    assert reader.answer(question + " owl" * 5000, CONTEXT) == reader.answer(question, CONTEXT)


def test_a_stream_gives_the_single_answers_in_order(reader):
    pairs = [*PAIRS[:5], (QUESTION, ""), *PAIRS[5:]] * 30
    singles = [reader.answer(*pair) for pair in pairs[:13]] * 30
    streamed = list(reader.answer_all(pairs))
    assert [(a.text, a.start) for a in streamed] == [(a.text, a.start) for a in singles]
    assert [a.score for a in streamed] == pytest.approx([a.score for a in singles], rel=1e-4)


@pytest.mark.parametrize("pair", [(QUESTION, CONTEXT), ("", "")])
def test_an_endless_stream_is_read_only_a_little_ahead(reader, pair):
    counter = count()
    assert len(list(islice(reader.answer_all(pair for _ in counter), 5))) == 5
    assert next(counter) <= 2048


def test_threads_can_share_a_reader(reader):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda pair: reader.answer(*pair).text, PAIRS * 5))
    assert answers == [reader.answer(*pair).text for pair in PAIRS] * 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_give_nearly_the_same_score(reader, trained_run, dtype):
    score = Reader.from_pretrained(trained_run, device="cpu", dtype=dtype).answer(QUESTION, CONTEXT).score
    exact = reader.answer(QUESTION, CONTEXT).score
    assert score != exact and score == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.answer(None, CONTEXT), "question must be a str, got None"),
        (lambda r: r.answer(QUESTION, float("nan")), "context must be a str, got float nan"),
        (lambda r: r.answer(QUESTION, CONTEXT.encode()), "got bytes"),
        (lambda r: r.answer([QUESTION], [CONTEXT]), "got list"),
        (lambda r: r.answer(QUESTION, "a \ud83d"), "context contains an unpaired surrogate at offset 2"),
        (lambda r: r.answer(QUESTION, "a" * (MAX_PASSAGE_CHARACTERS + 1)), "Split it"),
        (lambda r: r.answer(QUESTION, CONTEXT, is_original="no"), "True or False"),
        (lambda r: r.top_answers(QUESTION, CONTEXT, 0), "k must be an integer >= 1, got 0"),
        (lambda r: r.top_answers(QUESTION, CONTEXT, "3"), "got '3'"),
        (lambda r: r.answer_from_contexts(QUESTION, CONTEXT), "contexts must be a list of str, got str"),
        (lambda r: r.answer_from_contexts(QUESTION, [CONTEXT, None]), "item 2: context must be a str"),
        (lambda r: r.answer_from_contexts(QUESTION, [CONTEXT], 0), "top_k must be an integer >= 1, got 0"),
        (lambda r: list(r.answer_all(None)), "iterable of"),
        (lambda r: list(r.answer_all((QUESTION, CONTEXT))), "item 1 must be a"),
        (lambda r: list(r.answer_all([{"question": QUESTION, "context": CONTEXT}])), "got dict"),
        (lambda r: list(r.answer_all([PAIRS[0], ("id", QUESTION, CONTEXT)])), "item 2"),
        (lambda r: list(r.answer_all([PAIRS[0], (QUESTION, None)])), "item 2: context"),
    ],
)
def test_bad_input_is_named(reader, call, message):
    with pytest.raises(UserError, match=message):
        call(reader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be one of cpu.*got 'gpu'"),
        ({"device": "cuda:99"}, "got 'cuda:99'"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"dtype": torch.float64}, "dtype must be one of"),
        ({"min_score": float("nan")}, "min_score must be a probability"),
        ({"min_score": "0.5"}, "min_score must be a probability"),
        ({"name": "/no/such/directory", "dtype": "int8"}, "no model directory"),
        ({"name": None}, "name must be a model directory"),
        ({"name": "/no/such/directory"}, "no model directory"),
    ],
)
def test_bad_loading_options_are_named(trained_run, options, message):
    with pytest.raises(UserError, match=message):
        Reader.from_pretrained(**{"name": trained_run} | options)


def test_a_filter_checkpoint_is_refused(trained_run, tmp_path):
    config = shutil.copytree(trained_run, tmp_path / "run") / "config.json"
    config.write_text(json.dumps(tiny.read_json(config) | {"fusion_layers": [0, 2]}))
    with pytest.raises(UserError, match="trained with FILTER"):
        Reader.from_pretrained(config.parent)


def test_a_tag_model_marks_only_translated_text(tiny_checkpoint, tiny_data, tmp_path):
    flags = tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path)
    tiny.run_training(*flags, "--method", "tag", "--max_steps", 1)
    reader, rows = Reader.from_pretrained(tmp_path), []
    reader.model.register_forward_pre_hook(
        lambda _, __, inputs: rows.append(inputs["input_ids"][0].tolist()), with_kwargs=True
    )
    reader.answer(QUESTION, CONTEXT)
    reader.answer(QUESTION, CONTEXT, is_original=False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    untagged = tokenizer(QUESTION, CONTEXT)["input_ids"]
    assert rows == [untagged, [untagged[0], tokenizer.get_added_vocab()["<translated>"], *untagged[1:]]]


def test_the_releases_checkpoint_gives_the_releases_answers():
    run = tiny.ROOT / "tests/format1/runs/tea"
    examples = read_corpus(str(run.parent / "data/test.ru.json")).examples
    reader = Reader.from_pretrained(run, device="cpu", dtype=torch.float32)
    # The release chose a window's most probable span, as today's decoder does once the model is confident.
    reader.model.qa_outputs.weight.mul_(1000)
    examples = [
        item.example for item, _ in reader.windower.tokenize(examples) if len(reader.windower.cut(item)) == 1
    ]
    expected = tiny.read_json(run / "predictions/ru.json")
    assert examples
    assert [reader.answer(e.question, e.context).text for e in examples] == [expected[e.id] for e in examples]


def test_an_encoder_without_a_trained_head_is_refused(tiny_checkpoint):
    with pytest.raises(UserError, match="trained for question answering"):
        Reader.from_pretrained(tiny_checkpoint)
