import unicodedata
from itertools import pairwise

import numpy as np
import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from modeling_tea import XLMRobertaTEAConfig
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.decoding import ScoredPassage, decode_answers
from tea_qa.errors import UserError
from tea_qa.windows import Windower

EDGE_CASE_TEXTS = ["</s>", "<pad>", "<s>", " <mask>", "\r\n", *"\u200c\u200d ▁½中", "e\u0301", "కృ"]
TEXTS = st.lists(st.text(max_size=12) | st.sampled_from(EDGE_CASE_TEXTS), max_size=30).map("".join)
# Normalisers delete some of these, and turn others into spaces.
INVISIBLE = st.text(st.characters(categories=["Cc", "Cf", "Zs", "Zl", "Zp"]), max_size=3)


@pytest.fixture(scope="module")
def create_windower(xlmr_tokenizer):
    def create(max_seq_length=384, doc_stride=128, **settings):
        config = XLMRobertaTEAConfig(max_seq_length=max_seq_length, doc_stride=doc_stride, **settings)
        return Windower(xlmr_tokenizer, config)

    return create


def create_example(context, *answers, question="Who?"):
    return Example("1", "en", question, context, tuple(Span(text, context.index(text)) for text in answers))


def cut_example(windower, row):
    ((tokenized, passage),) = windower.tokenize([row])
    return passage, windower.cut(tokenized)


def create_peaked_logits(window, start, end):
    logits = np.zeros((2, len(window.input_ids)))
    logits[0, start] = logits[1, end] = 50
    return logits


def decode_labels(windower, tokenized, passage):
    windows = windower.cut(tokenized)
    logits = [create_peaked_logits(window, *window.get_label(tokenized.answers[:1])) for window in windows]
    return decode_answers(
        [ScoredPassage(tokenized.example.context, passage, windows, logits)], windower.config
    )[0]


def get_label_texts(tokenizer, windows):
    return [tokenizer.decode(item.window.input_ids[item.label[0] : item.label[1] + 1]) for item in windows]


def assert_windows_cover(passage, windows, max_length, stride):
    stops = [w.first_token + w.passage_slice.stop - w.passage_slice.start for w in windows]
    assert (windows[0].first_token, stops[-1]) == (0, len(passage.ids))
    assert [len(window.input_ids) for window in windows[:-1]] == [max_length] * (len(windows) - 1)
    assert len(windows[-1].input_ids) <= max_length
    assert [stop - stride for stop in stops[:-1]] == [window.first_token for window in windows[1:]]
    assert all(stop < following for stop, following in pairwise(stops))


def starts_with_mark(text):
    return bool(text) and unicodedata.category(text[0]).startswith("M")


def test_every_real_question_is_covered_and_its_label_decodes_to_its_answer(real_data, create_windower):
    windower = create_windower(max_answer_length=384)
    files = [*real_data.glob("tydiqa/*/tydiqa.goldp.*.json"), *real_data.glob("xquad/*.json")]
    assert len(files) >= 19
    for file in files:
        corpus = read_corpus(f"{next(part for part in file.name.split('.') if len(part) == 2)}={file}")
        assert len(corpus.trainable) > 0.99 * len(corpus.examples)
        examples, exact_count = corpus.trainable, 0
        for tokenized, passage in windower.tokenize(examples):
            assert_windows_cover(passage, windower.cut(tokenized), 384, 128)
            context, gold = tokenized.example.context, tokenized.example.answers[0]
            start = gold.start + len(gold.text) - len(gold.text.lstrip())
            end = gold.start + len(gold.text.rstrip())
            first, last = tokenized.answers[0]
            if last - first >= 128:
                continue  # It is longer than the overlap.
            answer = decode_labels(windower, tokenized, passage)
            exact_count += answer.text == gold.text.strip()
            if passage.get_character_range(first)[0] == start and passage.get_character_range(last)[1] == end:
                cuts_a_mark = starts_with_mark(context[start:]) or starts_with_mark(context[end:])
                expected = gold.text.strip().strip(" ،؛؟।。，、：；！？")
                assert cuts_a_mark or answer.text == expected, (file.name, tokenized.example.id)
            # Wider by part of a token, or short of characters that the tokenizer drops.
            assert not any(map(str.isalnum, context[start : answer.start] + context[answer.end : end]))
            extra = context[answer.start : start] + context[end : answer.end]
            assert not any(map(str.isspace, extra)), (file.name, tokenized.example.id)
        assert exact_count > 0.6 * len(examples)


@given(gaps=st.lists(INVISIBLE, min_size=6, max_size=6))
@example(gaps=["\x0b", "", "", "", "", ""])
@example(gaps=["\x01\x02", "\x7f", "", "\x0b", "\x08", "\x0b"])
def test_a_label_decodes_to_its_answer_whatever_the_normaliser_deletes(create_windower, gaps):
    answer = "tw{}ice a{} day".format(*gaps[:2])
    context = "{}Take{} it {answer} with{} food.{}".format(*gaps[2:], answer=answer)
    for text in (context, gaps[0] + context):
        windower = create_windower()
        ((tokenized, passage),) = windower.tokenize([create_example(text, answer)])
        assert decode_labels(windower, tokenized, passage).text == answer


def test_a_window_is_the_tokenizers_own_pair_encoding(xlmr_tokenizer, create_windower):
    question, context = "Где это?", "\x0b It lies on the\r\nRhine, 中文 too."
    expected = xlmr_tokenizer(question, context, truncation=True, max_length=512)["input_ids"]
    _, (window,) = cut_example(create_windower(), create_example(context, question=question))
    assert window.input_ids.tolist() == expected


@given(question=TEXTS, context=TEXTS, seed=st.integers(0, 99), top_k=st.integers(1, 5))
def test_any_text_gives_valid_windows_and_answers(create_windower, question, context, seed, top_k):
    windower = create_windower(24, 6, max_answer_length=5)
    passage, windows = cut_example(windower, create_example(context, question=question))
    assert_windows_cover(passage, windows, 24, 6)
    for window in windows:
        assert [token for token in window.input_ids if token in (0, 1, 2, 250001)] == [0, 2, 2, 2]

    generator = np.random.default_rng(seed)
    logits = [5 * generator.normal(size=(2, len(window.input_ids))) for window in windows]
    answers = decode_answers([ScoredPassage(context, passage, windows, logits)], windower.config, top_k)
    assert 1 <= len({answer.text for answer in answers}) == len(answers) <= top_k
    assert [answer.score for answer in answers] == sorted((answer.score for answer in answers), reverse=True)
    for answer in answers:
        assert context[answer.start : answer.end] == answer.text == answer.text.strip()
        assert 0 <= answer.score <= 1
        if answer.text:
            assert not starts_with_mark(context[answer.end :])
            assert not (starts_with_mark(answer.text) and context[: answer.start][-1:].strip())


def test_only_windows_with_the_whole_answer_point_at_it(xlmr_tokenizer, create_windower):
    context = "one " * 8 + "red green blue " + "two " * 20
    windows = tiny.create_training_windows(
        [create_example(context, "red green blue")], create_windower(16, 4)
    )
    assert "red green" in xlmr_tokenizer.decode(windows[0].window.input_ids)
    assert get_label_texts(xlmr_tokenizer, windows) == ["<s>", "red green blue", "<s>", "<s>", "<s>"]


def test_a_window_with_only_the_second_gold_answer_points_at_it(xlmr_tokenizer, create_windower):
    row = create_example("red " + "one " * 18 + "blue", "red", "blue")
    windows = tiny.create_training_windows([row], create_windower(16, 4))
    assert get_label_texts(xlmr_tokenizer, windows) == ["red", "<s>", "blue"]


@pytest.mark.parametrize("answer", ["\u200b", "one " * 12 + "one"])
def test_an_answer_that_no_window_holds_is_excluded(create_windower, answer):
    labelled, unheld = create_example("a b", "b"), create_example(f"a {answer} b", answer)
    windows = tiny.create_training_windows([labelled, unheld], create_windower(16, 4))
    assert [item.example for item in windows] == [labelled]
    with pytest.raises(UserError, match="no window holds the whole answer of 2 of 3"):
        tiny.create_training_windows([labelled, unheld, unheld], create_windower(16, 4))


def test_long_training_answers_raise_the_overlap_and_the_answer_limit(xlmr_tokenizer, create_windower):
    clause = "red " * 149 + "blue"
    rows = [create_example(f"{'one ' * count}{clause} {'two ' * 300}", clause) for count in range(0, 400, 7)]
    windower = create_windower()
    windows = tiny.create_training_windows(rows, windower)
    assert (windower.config.max_answer_length, windower.config.doc_stride) == (150, 149)
    assert {item.example for item in windows if item.label[1]} == set(rows)
    assert decode_labels(windower, *windower.tokenize(rows[-1:])[0]).text == clause


def test_the_users_settings_win_over_the_data(create_windower):
    windower, clause = create_windower(), "red " * 149 + "blue"
    tiny.create_training_windows(
        [create_example(clause, clause)], windower, doc_stride=7, max_answer_length=9
    )
    assert (windower.config.max_answer_length, windower.config.doc_stride) == (9, 7)


def test_a_short_window_keeps_the_whole_question(xlmr_tokenizer, create_windower):
    row = create_example("one " * 300 + "blue", "blue", question="who " * 60)
    windows = tiny.create_training_windows([row], create_windower(160, 128))
    assert {item.window.passage_slice.start for item in windows} == {60 + 3}
    assert "blue" in get_label_texts(xlmr_tokenizer, windows)


def test_windows_pair_by_index_where_both_exist(create_windower):
    windower = create_windower(16, 4)
    original, partner = create_example("one " * 22, "one"), create_example("two " * 12)
    windows = tiny.create_training_windows([original], windower, {("en", "1"): partner})
    expected = [window.input_ids.tolist() for window in cut_example(windower, partner)[1]]
    assert [item.partner and item.partner.window.input_ids.tolist() for item in windows] == [*expected, None]
