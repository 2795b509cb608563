from math import exp

import numpy as np
import pytest

from modeling_tea import XLMRobertaTEAConfig
from tea_qa.corpus.example import Example
from tea_qa.decoding import ScoredPassage, decode_answers
from tea_qa.windows import NO_ANSWER, Windower


@pytest.fixture(scope="module")
def score_passage(xlmr_tokenizer):
    """Logits from {character offset: logit}. The no-answer token has 0, and `shift` is added to all."""

    def score(context, starts, ends, config, shift=0.0):
        windower = Windower(xlmr_tokenizer, config)
        ((tokenized, passage),) = windower.tokenize([Example("1", "en", "Who?", context)])
        windows, logits = windower.cut(tokenized), []
        for window in windows:
            logits.append(np.full((2, len(window.input_ids)), -30.0))
            logits[-1][:, NO_ANSWER] = 0
            logits[-1][:, 1] = 100  # The question is never the answer.
            for row, values in zip(logits[-1], (starts, ends), strict=True):
                for offset, value in values.items():
                    token = passage.encoding.char_to_token(offset)
                    token += passage.shares_start_with_next(token)
                    if (position := window.get_label([(token, token)])[0]) != NO_ANSWER:
                        row[position] = value
        return ScoredPassage(context, passage, windows, [each + shift for each in logits])

    return score


def test_one_softmax_covers_all_passages_and_no_answer(score_passage):
    config = XLMRobertaTEAConfig(allows_no_answer=True, mean_answer_length=1.0)
    passages = [
        score_passage("red sky", {0: 1}, {0: 1}, config, shift=9),
        score_passage("", {}, {}, config),
        score_passage("a blue sea", {2: 2}, {2: 1}, config, shift=-9),
    ]
    total = exp(3) + exp(2) + 1
    answers = decode_answers(passages, config, top_k=3)
    assert [(a.text, a.start, a.context_index) for a in answers] == [
        ("blue", 2, 2),
        ("red", 0, 0),
        ("", 0, 0),
    ]
    assert [answer.score for answer in answers] == pytest.approx([exp(3) / total, exp(2) / total, 1 / total])


@pytest.mark.parametrize(("allowed", "expected"), [(True, ""), (False, "red")])
def test_a_passage_without_the_answer_has_no_confident_winner(score_passage, allowed, expected):
    config = XLMRobertaTEAConfig(allows_no_answer=allowed)
    (answer,) = decode_answers([score_passage("red sky", {0: -3}, {0: -3}, config)], config)
    assert answer.text == expected and (answer.score > 0.99 if allowed else answer.score < 0.01)


def test_a_span_in_two_windows_keeps_its_whole_probability(score_passage):
    config = XLMRobertaTEAConfig(max_seq_length=16, doc_stride=4, allows_no_answer=True)
    passage = score_passage("one " * 8 + "red " + "two " * 30, {32: 9}, {32: 9}, config)
    assert sum(9 in logits for logits in passage.logits) == 2
    (answer,) = decode_answers([passage], config)
    assert (answer.text, answer.score) == ("red", pytest.approx(1))
    assert decode_answers([passage], config, top_k=5)[0] == answer


@pytest.mark.parametrize(("mean_length", "is_short"), [(3.0, True), (60.0, False)])
def test_a_long_span_needs_more_evidence_where_answers_are_short(score_passage, mean_length, is_short):
    config = XLMRobertaTEAConfig(max_answer_length=100, mean_answer_length=mean_length)
    context = "red " + "one " * 40 + "blue"
    (answer,) = decode_answers([score_passage(context, {0: 5}, {0: 5, len(context) - 1: 6}, config)], config)
    assert answer.text == ("red" if is_short else context)


@pytest.mark.parametrize(
    ("context", "first", "last", "expected"),
    [
        ("Er kam aus Neubrandenburg zurück", 14, 15, "Neubrandenburg"),
        ("It cost 1234567890 euros", 13, 13, "1234567890"),
        ("수도는 서울이다", 4, 5, "서울"),
        ("首都是北京的市中心", 3, 4, "北京"),
        ("ዋና ከተማዋ አዲስ አበባ ነው።", 8, 18, "አዲስ አበባ ነው"),
        ("राजधानी दिल्ली है।", 8, 17, "दिल्ली है"),
        ("دارالحکومت اسلام آباد ہے۔", 11, 24, "اسلام آباد ہے"),
        ("首都是北京。它很大", 3, 5, "北京"),
        ("It is made by Acme Inc. today", 14, 22, "Acme Inc."),
    ],
)
def test_answers_end_on_words_and_without_sentence_marks(score_passage, context, first, last, expected):
    config = XLMRobertaTEAConfig()
    (answer,) = decode_answers([score_passage(context, {first: -1}, {last: 0}, config)], config)
    assert answer.text == context[answer.start : answer.end] == expected


def test_a_confident_model_may_cut_a_word(score_passage):
    config, context = XLMRobertaTEAConfig(), "Hän asuu Neubrandenburgissa"
    (answer,) = decode_answers([score_passage(context, {9: 9}, {22: 9}, config)], config)
    assert answer.text == "Neubrandenburg"
